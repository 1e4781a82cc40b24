"""The checks of a request's `structured_outputs`, and its translation into an llguidance grammar."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from ...base.errors import UserError, first_line, suggest

KINDS = ("json", "regex", "choice", "json_object", "grammar")
OPTIONS = ("after", "prefix", "disable_any_whitespace")
MAX_GRAMMAR_CHARACTERS = 256 * 1024
MAX_MARKER_BYTES = 128
# The parser follows all the optional properties of an object at once, and has room for about this many.
MAX_OPTIONAL_PROPERTIES = 2000
# The parts of a JSON value may be separated by one space, or by one line break and its indentation. With unlimited
# white space, a model could generate it forever.
JSON_WHITESPACE = r"\x20|\x0A[\x20\x09]{0,20}"
# By default llguidance allows \u escapes only for control characters, so a model that began \u00e9 would get \u0019.
_DEFAULTS = {"json_allow_general_unicode_escapes": True}
# Turning on either of these options would allow replies that break the schema.
_STRICT = {"lenient": False, "coerce_one_of": False}


def check_spec(spec: Mapping[str, Any]) -> None:
    """Refuse unknown keys and values of the wrong type. A key that holds None counts as absent."""
    for key in spec.keys() - {*KINDS, *OPTIONS}:
        raise UserError(f"structured_outputs has no key {key!r:.60}. {suggest(str(key), [*KINDS, *OPTIONS])}")
    kind = kind_of(spec)
    value, marker = spec[kind], spec.get("after")
    expected, is_valid = {
        "json": ("a JSON schema or a pydantic class", isinstance(value, str | Mapping) or _is_pydantic_class(value)),
        "regex": ("a string", isinstance(value, str)),
        "choice": ("a list of one or more strings", _is_list_of_strings(value)),
        "json_object": ("True", value is True),
        "grammar": ("a string in Lark's syntax", isinstance(value, str)),
    }[kind]
    if not is_valid:
        raise UserError(f"structured_outputs[{kind!r}] must be {expected}, not {value!r:.60}.")
    if marker is not None and not (isinstance(marker, str) and 0 < len(_utf8(marker)) <= MAX_MARKER_BYTES):
        expected = f"a string of 1 to {MAX_MARKER_BYTES} bytes"
        raise UserError(f"structured_outputs['after'] must be {expected}, not {marker!r:.60}.")
    for key, wanted, expected in (("prefix", str, "a string"), ("disable_any_whitespace", bool, "True or False")):
        if not isinstance(spec.get(key), wanted | None):
            raise UserError(f"structured_outputs[{key!r}] must be {expected}, not {spec[key]!r:.60}.")
    _within_limit("prefix", spec.get("prefix") or "")


def kind_of(spec: Mapping[str, Any]) -> str:
    given = [kind for kind in KINDS if spec.get(kind) is not None]
    if len(given) != 1:
        found = " and ".join(given) or "none"
        raise UserError(f"structured_outputs takes exactly one of {', '.join(KINDS)}, but has {found}.")
    return given[0]


def grammar_text(spec: Mapping[str, Any]) -> str:
    """Return the grammar in llguidance's dialect of Lark. It has not been compiled, so it may still be refused."""
    import llguidance

    kind = kind_of(spec)
    value = spec[kind]
    if kind == "grammar":
        return _within_limit(kind, value)
    if kind == "regex":
        return f"start: /{llguidance.regex_to_lark(_within_limit(kind, value), 'dw')}/" if value else 'start: ""'
    if kind == "choice":
        return "start: " + _within_limit(kind, " | ".join(json.dumps(item, ensure_ascii=False) for item in value))
    schema = _schema_text({"type": "object"} if kind == "json_object" else value, spec.get("disable_any_whitespace"))
    # Models tend to put a blank line after a marker, so a little white space is allowed there.
    after_marker = "" if spec.get("after") is None else r"/[\x20\x0A]{1,4}/? "
    return f"start: {after_marker}%json {schema}"


def _schema_text(given: Any, is_compact: bool | None) -> str:
    """Return the schema as JSON text, with our options for llguidance added."""
    try:
        if isinstance(given, str):
            schema = json.loads(_within_limit("json", given))
        else:
            schema = given.model_json_schema() if _is_pydantic_class(given) else given
        if not isinstance(schema, Mapping):
            raise TypeError(f"it must be an object, but is {schema!r:.40}")
        _within_limit("json", json.dumps(dict(schema), ensure_ascii=False, allow_nan=False, separators=(",", ":")))
        _check_optional_properties(schema)
        options = {**_DEFAULTS, **schema.get("x-guidance", {}), **_STRICT}
        if is_compact:
            options = options | {"whitespace_flexible": False, "whitespace_pattern": None}
        if "whitespace_flexible" not in options:
            options.setdefault("whitespace_pattern", JSON_WHITESPACE)
        return json.dumps({**schema, "x-guidance": options}, ensure_ascii=False)
    except UserError:
        raise
    except (ValueError, TypeError, RuntimeError) as error:  # Deep nesting and pydantic both raise a RuntimeError.
        raise UserError(f"structured_outputs['json'] is not a JSON schema: {first_line(error)}") from None


def _check_optional_properties(schema: Any) -> None:
    """Refuse an object, at any depth, that would pass llguidance's limits once a reply reached it."""
    pending = [schema]
    while pending:
        part = pending.pop()
        if isinstance(part, list | tuple):
            pending += part
        elif isinstance(part, Mapping):
            pending += part.values()
            properties, required = part.get("properties"), part.get("required")
            optional = len(properties) if isinstance(properties, Mapping) else 0
            optional -= len(required) if isinstance(required, list | tuple) else 0
            if optional > MAX_OPTIONAL_PROPERTIES:
                raise UserError(
                    f"structured_outputs['json'] has an object with {optional} optional properties, but the limit is "
                    f"{MAX_OPTIONAL_PROPERTIES}. Require some of them, or group them in nested objects."
                )


def _within_limit(kind: str, text: str) -> str:
    if len(text) > MAX_GRAMMAR_CHARACTERS:
        raise UserError(
            f"structured_outputs[{kind!r}] has {len(text)} characters, but the limit is {MAX_GRAMMAR_CHARACTERS}."
        )
    _utf8(text)
    return text


def _utf8(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError:
        raise UserError("structured_outputs holds a lone surrogate, which is not valid Unicode.") from None


def _is_pydantic_class(value: Any) -> bool:
    return isinstance(value, type) and hasattr(value, "model_json_schema")


def _is_list_of_strings(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and all(isinstance(item, str) for item in value)
