"""Response templates that tell transformers' streaming parser where reasoning, content and calls begin."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Iterable
from typing import Any

from ....base.data.call_forms import GAP, Call, CallForm, Schemas, object_text, read_calls
from ....base.data.dialect import REASONING_FIELDS, Dialect, Json, unescaped
from .grammars import Reasoning
from .parser import Outline

_DELIMITERS = ("open", "open_pattern", "close", "close_pattern")
_NEVER = "(?!)"


def outline_of_forms(
    dialect: Dialect, schemas: Schemas, parallel: bool, reasoning: Reasoning, is_enforced: bool
) -> Outline | None:
    """None if the reply can only be content. Under a grammar, only what that takes for a call is one."""
    calls, thinking = dialect.calls, dialect.reasoning
    fields: dict[str, Json] = {}
    markers: list[str] = []
    prefix, answer_start = "", r"\A"
    if thinking and (reasoning != "is over" or thinking.framing):
        # Further on, <think> is the answer's own text. gpt-oss may reason in any of its messages.
        anchor = "" if thinking.framing else rf"\A{GAP}"
        fields["reasoning"] = {"open_pattern": anchor + re.escape(thinking.opening), "close": thinking.closing}
        prefix = thinking.opening if reasoning == "has begun" else ""
        answer_start = rf"(?:\A|(?<={re.escape(thinking.closing)}))"
        markers += thinking.markers
    if schemas:
        anywhere, at_start = _trigger_patterns(calls) if is_enforced else (calls.opening, calls.bare_opening)
        fields["calls"] = _calls_field(anywhere + (f"|{answer_start}{GAP}(?:{at_start})" if at_start else ""))
        markers += calls.markers
    if not fields:
        return None
    fields["content"] = {"close_pattern": thinking.framing} if thinking and thinking.framing else {}
    template = {"start_anchor_pattern": r"\A", "fields": fields}
    reader = functools.partial(read_calls, calls, schemas=schemas)
    return Outline(dialect.tokenizer, template, prefix, _special_among(dialect, markers), reader, parallel)


def outline_of_response_template(dialect: Dialect, schemas: Schemas, parallel: bool, prompt: str) -> Outline:
    """The tokenizer's own template, less what can fail on a malformed reply. The whole one then reads the calls."""
    own = dialect.response_template
    assert own is not None
    fields: dict[str, Json] = {}
    for name, field in own["fields"].items():
        if name == "content" or name in REASONING_FIELDS:
            delimiters = {key: field[key] for key in _DELIMITERS if key in field}
            # A pattern may have named groups only if there is a transform.
            fields["content" if name == "content" else "reasoning"] = delimiters | {"transform": "{content}"}
        elif name == "tool_calls" and schemas and (opening := _opening_pattern(field)):
            fields["calls"] = _calls_field(opening)
    fields = fields or {"content": {}}
    template = {key: value for key, value in own.items() if key.startswith("start_anchor")} | {"fields": fields}
    tools = [{"name": name, "parameters": schema} for name, schema in schemas.items()]

    def reader(text: str) -> tuple[list[Call], str]:
        try:
            parser = dialect.tokenizer.get_response_parser(prefix="", tools=tools)
            parser.feed(text)
            message = parser.finalize()[0]
            calls = _calls_in_message(message.get("tool_calls", []), schemas)
        except (ValueError, KeyError, TypeError, RecursionError):
            return [], text
        return (calls, str(message.get("content") or "")) if calls else ([], text)

    spelled = unescaped(own["fields"] if schemas else fields)
    markers = _special_among(dialect, (token for token in dialect.added_tokens if token in spelled))
    return Outline(dialect.tokenizer, template, prompt, markers, reader, parallel)


def _calls_in_message(parsed: Any, schemas: Schemas) -> list[Call]:
    """Convert the `tool_calls` that transformers parsed. Raise ValueError unless every one is well formed."""
    if isinstance(parsed, list):
        return [call for item in parsed for call in _calls_in_message(item, schemas)]
    function = parsed.get("function", parsed) if isinstance(parsed, dict) else None
    if not isinstance(function, dict) or not isinstance(name := function.get("name"), str) or name not in schemas:
        raise ValueError("the call does not name one of the tools")
    arguments = function.get("arguments", {})
    return [Call(name, object_text(arguments, json.dumps(arguments, ensure_ascii=False, allow_nan=False)))]


def _trigger_patterns(form: CallForm) -> tuple[str, str | None]:
    """Those that count anywhere, and those that count only at the answer's start."""
    triggers = "|".join(map(re.escape, form.triggers))
    return (_NEVER, triggers) if form.bare_opening and not form.follows_text else (triggers, None)


def _calls_field(opening: str) -> Json:
    return {
        "open_pattern": f"(?P<opening>{opening})",
        "content_args": {"strip": False},
        "transform": {"opening": "{opening}", "rest": "{content}"},
    }


def _opening_pattern(field: Json) -> str | None:
    literals = [field["open"]] if isinstance(field.get("open"), str) else field.get("open", [])
    return field.get("open_pattern") or "|".join(map(re.escape, literals))


def _special_among(dialect: Dialect, markers: Iterable[str]) -> dict[int, str]:
    tokens = {dialect.added_tokens[marker] for marker in markers if marker in dialect.added_tokens}
    return {token: dialect.special_tokens[token] for token in tokens & dialect.special_tokens.keys()}
