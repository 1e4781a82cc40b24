"""Reading the tool calls in the end of a reply."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

from .call_forms import Call, CallForm

Schemas = Mapping[str, Mapping[str, Any]]  # the parameters of each tool that may be called, by its name
_ARGUMENTS_KEY = re.compile(r'"(?:arguments|parameters)"\s*:\s*')
_PARAMETER = re.compile(r"\s*<parameter=(?P<key>[^>\n]+)>\n?(?P<text>.*?)\n?</parameter>", re.DOTALL)
_FUNCTION_END = re.compile(r"\s*</function>")
_PYTHON_CONSTANTS = {"True": True, "False": False, "None": None}  # as chat templates print them


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


_DECODER = json.JSONDecoder(parse_constant=_refuse)


def read_calls(form: CallForm, text: str, schemas: Schemas) -> tuple[list[Call], str]:
    """The calls, and the text around them.

    From the first malformed call on, all is text: what looks like a later call may be a quotation inside that one.
    """
    calls: list[Call] = []
    around, position = "", 0
    while opened := form.any_opening.search(text, position):
        try:
            found, end = _read_one_opening(opened, schemas)
        except (ValueError, RecursionError):
            break
        if not found or any(call.name not in schemas for call in found):
            break
        calls += found
        around += text[position : opened.start()]
        closed = re.compile(form.closing).match(text, end)
        position = closed.end() if closed else end
    return calls, around + text[position:]


def _read_one_opening(opened: re.Match[str], schemas: Schemas) -> tuple[list[Call], int]:
    """The calls that follow one opening, and where they end."""
    text, start, groups = opened.string, opened.end(), opened.groupdict()
    if name := groups.get("function"):
        arguments, end = _read_parameter_tags(text, start, schemas.get(name, {}))
        return [Call(name, json.dumps(arguments, ensure_ascii=False, allow_nan=False))], end
    value, end = _DECODER.raw_decode(text, start)
    if name := groups.get("name"):
        return [Call(name, _object_text(value, text[start:end]))], end
    return list(_named_in_json(value if isinstance(value, list) else [value], text[start:end])), end


def _named_in_json(items: list[Any], text: str) -> Iterator[Call]:
    """`items` were parsed from `text`. Their arguments keep its spelling, since a float would round a long number."""
    position = 0
    for item in items:
        if not isinstance(item, dict) or not isinstance(item.get("name"), str):
            raise ValueError("a call has a name")
        if item.keys() <= {"name", "type", "id"}:
            yield Call(item["name"], "{}")
            continue
        if not (key := _ARGUMENTS_KEY.search(text, position)):
            raise ValueError("a call has nothing but a name and arguments")
        arguments, position = _DECODER.raw_decode(text, key.end())
        if arguments != item.get("arguments", item.get("parameters")):
            raise ValueError("that key belongs to an inner object")
        yield Call(item["name"], _object_text(arguments, text[key.end() : position]))


def _object_text(arguments: Any, spelling: str) -> str:
    """Some models put their arguments in a string, as OpenAI's API does."""
    if isinstance(arguments, str):
        arguments, spelling = _DECODER.decode(arguments), arguments
    if not isinstance(arguments, dict):
        raise ValueError("arguments are an object")
    return spelling


def _read_parameter_tags(text: str, position: int, schema: Mapping[str, Any]) -> tuple[dict[str, Any], int]:
    """`<parameter=days>\\n3\\n</parameter></function>` is {"days": 3}, or {"days": "3"} if the schema says so."""
    properties = schema.get("properties")
    arguments = {}
    while tag := _PARAMETER.match(text, position):
        declared = properties.get(tag["key"]) if isinstance(properties, dict) else None
        arguments[tag["key"]] = _typed(tag["text"], declared)
        position = tag.end()
    if not (ending := _FUNCTION_END.match(text, position)):
        raise ValueError("the function's tag is not closed")
    return arguments, ending.end()


def _typed(text: str, schema: Any) -> Any:
    try:
        value = _PYTHON_CONSTANTS[text] if text in _PYTHON_CONSTANTS else _DECODER.decode(text)
    except ValueError:
        return text
    types = set(_types_of(schema))
    is_null = value is None and "null" in types
    return text if "string" in types and not is_null else value


def _types_of(schema: Any) -> Iterator[str]:
    if not isinstance(schema, dict):
        return
    yield from (name for name in _as_list(schema.get("type")) if isinstance(name, str))
    yield from ("string" for option in _as_list(schema.get("enum")) if isinstance(option, str))
    for option in _as_list(schema.get("anyOf")) + _as_list(schema.get("oneOf")):
        yield from _types_of(option)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def calls_in_message(parsed: Any, schemas: Schemas) -> list[Call]:
    """The `tool_calls` that transformers parsed. Raises ValueError unless every one is well formed."""
    if isinstance(parsed, list):
        return [call for item in parsed for call in calls_in_message(item, schemas)]
    function = parsed.get("function", parsed) if isinstance(parsed, dict) else None
    if not isinstance(function, dict) or not isinstance(name := function.get("name"), str) or name not in schemas:
        raise ValueError("a call names one of the tools")
    arguments = function.get("arguments", {})
    return [Call(name, _object_text(arguments, json.dumps(arguments, ensure_ascii=False, allow_nan=False)))]
