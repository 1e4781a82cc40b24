"""Reads the arguments of tool calls that are not spelled in JSON, and gives each value the type that its schema wants.

Each reader takes a text, the position at which the arguments begin, and the tool's schema. It returns the arguments
and the position at which they end, or raises ValueError.
"""

from __future__ import annotations

import ast
import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from urllib.parse import unquote

Schema = Mapping[str, Any]
ValuePath = tuple[str | int, ...]  # the keys and indices that lead from the arguments to one value
ArgumentsReader = Callable[[str, int, Schema], tuple[dict[str, Any], int]]

GEMMA_QUOTE = '<|"|>'
_CONSTANTS = {"true": True, "false": False, "null": None, "none": None}  # Templates also print True and None.
_JSON_TYPES = {
    type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object",
}  # fmt: skip

_PARAMETER = re.compile(r"\s*<\s*parameter\s*=\s*(?P<key>[^>\n]+)>")
# A closing tag is part of the value unless more of the call follows it.
_PARAMETER_END = re.compile(
    r"(?P<closed><\s*/\s*parameter\s*>)(?=\s*(?:<\s*parameter\s*=|</function>|</tool_call>))"
    r"|<parameter=(?P<next_key>[^>\n]{1,256})>|(?P<call_end></function>\s*</tool_call>)"
)
_FUNCTION_END = re.compile(r"\s*</function>|(?=\s*</tool_call>)")
_GLM_ARGUMENT = re.compile(
    r"\s*<arg_key>(?P<key>[^<]*)</arg_key>\s*<arg_value>(?P<text>.*?)</arg_value>(?=\s*(?:<arg_key>|</tool_call>|\Z))",
    re.DOTALL,
)
_GLM_END = re.compile(r"\s*</tool_call>")
_GEMMA_STRING = rf"{re.escape(GEMMA_QUOTE)}(?P<quoted>.*?){re.escape(GEMMA_QUOTE)}"
_GEMMA_KEY = re.compile(rf'(?:{_GEMMA_STRING}|"(?P<json>[^"]*)"|(?P<bare>[^:,{{}}<]+))\s*:\s*', re.DOTALL)
_GEMMA_SCALAR = re.compile(rf'{_GEMMA_STRING}|(?P<json>"(?:[^"\\]|\\.)*")|(?P<bare>[^,}}\])<]+)', re.DOTALL)
_GEMMA_SEPARATOR = re.compile(r"[\s,]*")
_CLOSING_BRACKETS = {"{": "}", "(": ")", "[": "]"}


def read_qwen_tags(text: str, position: int, schema: Schema) -> tuple[dict[str, Any], int]:
    """Read `<parameter=days>\\n3\\n</parameter></function>`, which gives {"days": 3} unless the schema wants text."""
    arguments: dict[str, Any] = {}
    behind_reference = referenced(schema, schema.get("$ref"))
    declared = (behind_reference if isinstance(behind_reference, Mapping) else schema).get("properties")
    declared_keys = declared.keys() if isinstance(declared, Mapping) else set()
    while tag := _PARAMETER.match(text, position):
        key = tag["key"].strip()
        # Models sometimes leave a closing tag out. The tag of one of the tool's other parameters then ends the value.
        other_keys = declared_keys - {key, *arguments}
        ends = _PARAMETER_END.finditer(text, tag.end())
        end = next((found for found in ends if not found["next_key"] or found["next_key"] in other_keys), None)
        if end is None or end["call_end"]:
            raise ValueError("a parameter's tag is not closed")
        value = text[tag.end() : end.start()].removeprefix("\n").removesuffix("\n")
        arguments[key] = _typed(value, schema, (key,))
        position = end.end() if end["closed"] else end.start()
    return arguments, _match(_FUNCTION_END, text, position).end()


def read_glm_tags(text: str, position: int, schema: Schema) -> tuple[dict[str, Any], int]:
    """Read `<arg_key>days</arg_key><arg_value>3</arg_value></tool_call>`."""
    arguments = {}
    while tag := _GLM_ARGUMENT.match(text, position):
        key = tag["key"].strip()
        arguments[key], position = _typed(tag["text"], schema, (key,)), tag.end()
    return arguments, _match(_GLM_END, text, position).end()


def read_gemma_object(text: str, position: int, schema: Schema) -> tuple[dict[str, Any], int]:
    """Read `{city:<|"|>Oslo<|"|>,days:[1,2]}`. Strings have no escapes, and the outer brackets may be round."""
    return _read_gemma_value(text, position, schema, ())


def _read_gemma_value(text: str, position: int, schema: Schema, path: ValuePath) -> tuple[Any, int]:
    bracket = text[position : position + 1]
    if bracket not in _CLOSING_BRACKETS:
        scalar = _match(_GEMMA_SCALAR, text, position)
        if scalar["bare"]:
            return _typed(scalar["bare"].strip(), schema, path), scalar.end()
        string = json.loads(scalar["json"], strict=False) if scalar["json"] else scalar["quoted"]
        return conformed(string, schema, path), scalar.end()
    items: dict[Any, Any] = {}
    position = _match(_GEMMA_SEPARATOR, text, position + 1).end()
    while not text.startswith(_CLOSING_BRACKETS[bracket], position):
        key: str | int = len(items)
        if bracket != "[":
            found = _match(_GEMMA_KEY, text, position)
            key, position = found["quoted"] or found["json"] or (found["bare"] or "").strip(), found.end()
        items[key], position = _read_gemma_value(text, position, schema, (*path, key))
        position = _match(_GEMMA_SEPARATOR, text, position).end()
    return (list(items.values()) if bracket == "[" else items), position + 1


def _match(pattern: re.Pattern[str], text: str, position: int) -> re.Match[str]:
    if not (found := pattern.match(text, position)):
        raise ValueError("the arguments are malformed")
    return found


def conformed(value: Any, schema: Schema, path: ValuePath) -> Any:
    """Return `value`, or its other reading if only that fits the schema: 3 for "3", or "3" for 3."""
    others = _parsed(value) if isinstance(value, str) else [json.dumps(value, ensure_ascii=False)]
    return _best_fit([value, *others], schema, path)


def _typed(text: str, schema: Schema, path: ValuePath) -> Any:
    """Return the value that unquoted `text` stands for. If a string and another type both fit, the other type wins."""
    readings = _parsed(text)
    # Templates print a string without quotes, so quotes are part of it unless the schema says otherwise.
    is_quoted = any(isinstance(reading, str) for reading in readings)
    return _best_fit([text, *readings] if is_quoted else [*readings, text], schema, path)


def _parsed(text: str) -> list[Any]:
    """Return a list of the one value that `text` spells in JSON or in Python, or an empty list."""
    text = text.strip()
    if text.lower() in _CONSTANTS:
        return [_CONSTANTS[text.lower()]]
    for parse in (json.loads, ast.literal_eval) if text.startswith(("[", "{")) else (json.loads,):
        try:
            # The round trip refuses what a reply cannot hold: sets, infinities and halves of surrogate pairs.
            return [json.loads(json.dumps(parse(text), ensure_ascii=False, allow_nan=False).encode())]
        except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
            continue
    return []


def _best_fit(readings: list[Any], schema: Schema, path: ValuePath) -> Any:
    """Return the first reading that the schema allows, or else the first of an allowed type, or else the first."""
    if len(readings) > 1:
        for by_type_only in (False, True):
            for reading in readings:
                if _allows(schema, path, reading, by_type_only):
                    return reading
    return readings[0]


def _allows(root: Schema, path: ValuePath, value: Any, by_type_only: bool) -> bool:
    """Return whether the schema's types, enums and constants allow `value` at `path`. Other keywords are ignored."""
    verdicts: dict[tuple[int, int], bool] = {}  # References may form cycles, or reach one schema in many ways.

    def allows(schema: Any, depth: int) -> bool:
        if not isinstance(schema, Mapping):
            return schema is not False
        if (key := (id(schema), depth)) not in verdicts:
            verdicts[key] = True
            verdicts[key] = all(conditions(schema, depth))
        return verdicts[key]

    def conditions(schema: Schema, depth: int) -> Iterator[bool]:
        if depth == len(path):
            yield _allows_here(schema, value, by_type_only)
        else:
            yield _allows_here(schema, [] if isinstance(path[depth], int) else {}, by_type_only=True)
            yield allows(_schema_of_member(schema, path[depth]), depth + 1)
        for part in (referenced(root, schema.get("$ref")), *_as_list(schema.get("allOf"))):
            yield allows(part, depth)
        for keyword in ("anyOf", "oneOf"):
            yield any(allows(option, depth) for option in _as_list(schema.get(keyword)))

    return allows(root, 0)


def _allows_here(schema: Schema, value: Any, by_type_only: bool) -> bool:
    if value is None and schema.get("nullable") is True:  # OpenAPI and transformers mark an optional value this way.
        return True
    kinds = _types_of(value)
    types = [name for name in _as_list(schema.get("type")) if name in _JSON_TYPES.values()]
    if types and kinds.isdisjoint(types):
        return False
    options = [schema["const"]] if "const" in schema else schema.get("enum")
    if not isinstance(options, list):
        return True
    return any(kinds & _types_of(option) and (by_type_only or option == value) for option in options)


def _types_of(value: Any) -> set[str]:
    is_whole = type(value) is int or (type(value) is float and value.is_integer())
    return {"integer", "number"} if is_whole else {_JSON_TYPES.get(type(value), "")}


def _schema_of_member(schema: Schema, key: str | int) -> Any:
    if isinstance(key, int):
        first_items = schema.get("prefixItems")
        return first_items[key] if isinstance(first_items, list) and key < len(first_items) else schema.get("items")
    properties, by_pattern = schema.get("properties"), schema.get("patternProperties")
    if isinstance(properties, Mapping) and key in properties:
        return properties[key]
    if isinstance(by_pattern, Mapping) and len(by_pattern) == 1:  # A client's pattern is not run, since it may be slow.
        return next(iter(by_pattern.values()))
    return schema.get("additionalProperties")


def referenced(root: Schema, reference: Any) -> Any:
    """Return the part of `root` that a `$ref` such as "#/$defs/City" points to, or None if there is none."""
    if not isinstance(reference, str) or reference.split("/")[0] != "#":
        return None
    part: Any = root
    for step in unquote(reference).split("/")[1:]:
        if isinstance(part, list):
            part = {str(index): item for index, item in enumerate(part)}
        part = part.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(part, Mapping) else None
    return part


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
