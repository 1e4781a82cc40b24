"""Tools and tool calls in a form that does not depend on how they were stored.

Arrow gives all rows of a column one type. So Parquet, `save_to_disk` and JSON exported from them pad each object with
nulls for the keys of other rows, and turn 1 into 1.0 if another row has 1.5. A template would print all of that.
Whatever is stored as a JSON string is safe from Arrow, and is taken exactly.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any


def from_json_text(value: Any) -> Any:
    """A list or an object that a CSV cell or a string column holds as JSON; any other value as it is."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    try:
        return json.loads(value, strict=False)
    except (ValueError, RecursionError):
        return value


def unpadded(value: Any) -> Any:
    """{"city": "Oban", "days": 2.0, "zone": None} becomes {"city": "Oban", "days": 2}."""
    if isinstance(value, Mapping):
        return {key: unpadded(item) for key, item in value.items() if item is not None or _means_null(value, key)}
    if isinstance(value, list):
        return [unpadded(item) for item in value]
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return int(value)
    return value


def _means_null(schema: Mapping[Any, Any], key: Any) -> bool:
    """A parameter that may be null often has that as its default."""
    if key != "default":
        return False
    options = schema.get("anyOf")
    choices = [schema, *(options if isinstance(options, list) else [])]
    return any(isinstance(choice, Mapping) and "null" in str(choice.get("type")) for choice in choices)


def read_tools(stored: Any) -> Any:
    if not isinstance(stored, list):
        return from_json_text(stored)
    return [from_json_text(tool) if isinstance(tool, str) else unpadded(tool) for tool in stored]


def read_tool_call(stored: Any, tools: list[Any] | None) -> Any:
    """A null argument stays if the tool requires that argument, since it then cannot be padding."""
    if not isinstance(stored, Mapping):
        return from_json_text(stored)
    call = unpadded(stored)
    arguments = _function(stored).get("arguments")
    if isinstance(arguments, Mapping):
        required = _required_parameters(_function(stored).get("name"), tools or [])
        _function(call)["arguments"] = {
            name: unpadded(value) for name, value in arguments.items() if value is not None or name in required
        }
    return call


def _function(item: Any) -> Any:
    """A tool or a call describes its function itself, or under `function`."""
    return item["function"] if isinstance(item.get("function"), Mapping) else item


def _required_parameters(name: Any, tools: list[Any]) -> list[Any]:
    for function in (_function(tool) for tool in tools if isinstance(tool, Mapping)):
        parameters = function.get("parameters")
        if function.get("name") == name and isinstance(parameters, Mapping):
            required = parameters.get("required")
            return required if isinstance(required, list) else []
    return []
