"""What `structured_outputs` may hold, and the llguidance grammar that it stands for."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from ...base.errors import UserError, first_line, suggest

KINDS = ("json", "regex", "choice", "json_object", "grammar")
MAX_GRAMMAR_CHARACTERS = 256 * 1024
MAX_MARKER_BYTES = 128
# Between the parts of a JSON value: one space, or one line break with its indentation. A model cannot loop on that.
JSON_WHITESPACE = r"\x20|\x0A[\x20\x09]{0,20}"
_STRICT = {"lenient": False, "coerce_one_of": False}  # either would let replies through that break the schema


def check_spec(spec: Mapping[str, Any]) -> None:
    """Refuse unknown keys and values of the wrong type. A key that holds None counts as absent."""
    for key in spec.keys() - {*KINDS, "after"}:
        raise UserError(f"structured_outputs has no key {key!r:.60}. {suggest(str(key), [*KINDS, 'after'])}")
    kind = kind_of(spec)
    value, marker = spec[kind], spec.get("after")
    expected, is_valid = {
        "json": ("a JSON schema or a pydantic class", isinstance(value, str | Mapping) or _is_model(value)),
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


def kind_of(spec: Mapping[str, Any]) -> str:
    given = [kind for kind in KINDS if spec.get(kind) is not None]
    if len(given) != 1:
        found = " and ".join(given) or "none"
        raise UserError(f"structured_outputs takes exactly one of {', '.join(KINDS)}, but has {found}.")
    return given[0]


def grammar_text(spec: Mapping[str, Any]) -> str:
    """In llguidance's dialect of Lark. It has not been compiled, so it may yet be refused."""
    import llguidance

    kind = kind_of(spec)
    value = spec[kind]
    if kind == "grammar":
        return _within_limit(kind, value)
    if kind == "regex":
        return f"start: /{llguidance.regex_to_lark(_within_limit(kind, value), 'dw')}/" if value else 'start: ""'
    if kind == "choice":
        return "start: " + _within_limit(kind, " | ".join(json.dumps(item, ensure_ascii=False) for item in value))
    schema = _schema_text({"type": "object"} if kind == "json_object" else value)
    after_marker = "" if spec.get("after") is None else r"/[\x20\x0A]{1,4}/? "  # models like a blank line there
    return f"start: {after_marker}%json {schema}"


def _schema_text(given: Any) -> str:
    """The schema as JSON, with our options in it."""
    try:
        if isinstance(given, str):
            schema = json.loads(_within_limit("json", given))
        else:
            schema = given.model_json_schema() if _is_model(given) else given
        if not isinstance(schema, Mapping):
            raise TypeError(f"it is {schema!r:.40}, and not an object")
        _within_limit("json", json.dumps(dict(schema), ensure_ascii=False, allow_nan=False, separators=(",", ":")))
        options = {**schema.get("x-guidance", {}), **_STRICT}
        if "whitespace_flexible" not in options:
            options.setdefault("whitespace_pattern", JSON_WHITESPACE)
        return json.dumps({**schema, "x-guidance": options}, ensure_ascii=False)
    except UserError:
        raise
    except (ValueError, TypeError, RuntimeError) as error:  # the last for deep nesting, and from pydantic
        raise UserError(f"structured_outputs['json'] is not a JSON schema: {first_line(error)}") from None


def _within_limit(kind: str, text: str) -> str:
    if len(text) > MAX_GRAMMAR_CHARACTERS:
        raise UserError(
            f"structured_outputs[{kind!r}] has {len(text)} characters, and the limit is {MAX_GRAMMAR_CHARACTERS}."
        )
    _utf8(text)
    return text


def _utf8(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError:
        raise UserError("structured_outputs holds a lone surrogate, which is not text.") from None


def _is_model(value: Any) -> bool:
    return isinstance(value, type) and hasattr(value, "model_json_schema")


def _is_list_of_strings(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and all(isinstance(item, str) for item in value)
