"""Loosens the schema of a tool that is not strict, so that a grammar can enforce the rest of it.

A loosened schema allows every value that the original allows.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any

from ...base.data.call_arguments import Schema, referenced

_TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_LOOK_AROUND_OR_BACKREFERENCE = re.compile(r"\(\?(?:<?[=!]|P=)|\\[1-9bBk]")
# These keywords hold one schema, a list of schemas, and a mapping from names to schemas.
_HOLD_ONE = ("items", "additionalItems", "additionalProperties")
_HOLD_LIST = ("items", "prefixItems", "anyOf", "oneOf", "allOf")
_HOLD_MAPPING = ("properties", "patternProperties", "$defs", "definitions")
_STRUCTURE = frozenset({"type", "enum", "const", "required", "$ref", *_HOLD_ONE, *_HOLD_LIST, *_HOLD_MAPPING}) - {
    "patternProperties"
}
_ENFORCEABLE = _STRUCTURE | {
    "patternProperties", "minProperties", "maxProperties", "minItems", "maxItems", "minLength", "maxLength", "pattern",
    "format", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "x-guidance",
}  # fmt: skip


def _without_unenforceable_keywords(schema: Schema) -> Schema:
    return _keeping(_ENFORCEABLE, schema, schema)


def _structure_only(schema: Schema) -> Schema:
    return _keeping(_STRUCTURE, schema, schema)


def any_object(schema: Schema) -> Schema:
    return {"type": "object"}


# Only the compiler can tell whether it takes a pattern or a combination of keywords, so these are tried in turn.
LOOSENINGS: tuple[Callable[[Schema], Schema], ...] = (_without_unenforceable_keywords, _structure_only, any_object)


def _keeping(keywords: frozenset[str], schema: Any, root: Schema) -> Any:
    if not isinstance(schema, Mapping):
        return schema if isinstance(schema, bool) else {}
    kept: dict[str, Any] = {}
    for keyword, value in schema.items():
        if keyword not in keywords or not _is_usable(keyword, value, root):
            continue
        if keyword in _HOLD_MAPPING and isinstance(value, Mapping):
            value = {name: _keeping(keywords, item, root) for name, item in value.items()}
        elif keyword in _HOLD_LIST and isinstance(value, list):
            value = [_keeping(keywords, item, root) for item in value]
        elif keyword in _HOLD_ONE:
            value = _keeping(keywords, value, root)
        kept[keyword] = value
    if "patternProperties" in schema and "patternProperties" not in kept:
        kept.pop("additionalProperties", None)  # It would now apply to the keys that the patterns allowed.
    if "oneOf" in kept:  # A grammar cannot rule out a value that matches two alternatives.
        kept.setdefault("anyOf", kept.pop("oneOf"))
    return kept


def _is_usable(keyword: str, value: Any, root: Schema) -> bool:
    match keyword:
        case "type":
            return all(name in _TYPES for name in (value if isinstance(value, list) else [value]))
        case "format":
            return value in _FORMATS
        case "pattern" | "patternProperties":
            patterns = value if isinstance(value, Mapping) else [value]
            return not any(_LOOK_AROUND_OR_BACKREFERENCE.search(str(pattern)) for pattern in patterns)
        case "required" | "enum":
            return isinstance(value, list)
        case "$ref":
            return referenced(root, value) is not None
    return True
