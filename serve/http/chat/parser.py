"""Splits a reply into reasoning, content and tool calls while it is being generated.

transformers' streaming parser does the splitting. It is driven by a response template, which says where each part
begins. That template is either built from the model's known forms or adapted from the tokenizer's own.
"""

from __future__ import annotations

import functools
import json
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from ....base.data.call_forms import GAP, Call, CallForm, Schemas, object_text, read_calls
from ....base.data.dialect import REASONING_FIELDS, Dialect, Json, unescaped
from ...request import Output
from .grammars import ReasoningState

_DELIMITERS = ("open", "open_pattern", "close", "close_pattern")
_NEVER = "(?!)"


@dataclass(frozen=True)
class ParserConfig:
    """Everything that is needed to parse the replies to one request."""

    tokenizer: Any
    # The response template has the fields "content", "reasoning" and "calls". The last one runs to the reply's end.
    template: Mapping[str, Any]
    prefix: str  # the prompt, or enough of it to tell in which field the reply begins
    markers: Mapping[int, str]  # the special tokens that the template looks for, which the engine's text leaves out
    read_calls: Callable[[str], tuple[list[Call], str]]  # splits "calls" into the calls and any other text
    parallel: bool  # whether calls after the first are kept


@dataclass
class MessageParts:
    """The parts of a whole message, or what one delta adds to them."""

    reasoning: str = ""
    content: str = ""
    calls: list[Call] = field(default_factory=list)


class MessageParser:
    """Parses one reply. It is fed token by token, so the result does not depend on how many tokens a round adds.

    Calls are reported with the last delta, because a call must be complete before we know that it is well formed. A
    malformed call becomes content. Whitespace that only separates the parts is dropped.
    """

    def __init__(self, config: ParserConfig) -> None:
        self._config = config
        self._parser = config.tokenizer.get_response_parser(config.template, prefix=config.prefix)
        # A call in the prompt would make the whole reply look like a part of that call.
        if any(event["field"] == "calls" for event in self._parser.initial_events):
            self._parser = config.tokenizer.get_response_parser(config.template, prefix="")
        self._waiting: deque[tuple[str, str]] = deque()  # the text and marker of each token that is not parsed yet
        self._released = 0  # how many characters of their text the engine has released
        self._parts = MessageParts()
        self._blank = ""  # whitespace that is kept only if more of the same field follows
        self._skips_newlines = False
        for event in self._parser.initial_events:
            self._skips_newlines = event["type"] != "region_chunk" or not event["text"].strip()

    def take(self, delta: Output) -> MessageParts:
        for text in self._released_texts(delta):
            self._handle(self._parser.feed(text))
        if delta.finish_reason:
            self._handle(self._parser.finalize()[1])
            self._parts.content += self._blank
        parts, self._parts = self._parts, MessageParts()
        return parts

    def _released_texts(self, delta: Output) -> Iterator[str]:
        """Yield each token's text once it cannot be part of a stop string, and put the markers back into it.

        With the stop string "ow", the pieces "Hel", "lo" and "w" come with the texts "Hel", "l" and "". The first delta
        yields "Hel", the second nothing, and the last "l".
        """
        markers = [self._config.markers.get(token, "") for token in delta.token_ids]
        if delta.finish_reason == "stop" and markers:
            markers[-1] = ""  # A stop token is not part of the text.
        self._waiting += zip(delta.pieces, markers)
        self._released += len(delta.text)
        while self._waiting and len(self._waiting[0][0]) <= self._released:
            piece, marker = self._waiting.popleft()
            self._released -= len(piece)
            yield piece + marker
        if delta.finish_reason and self._waiting:
            yield self._waiting[0][0][: self._released]

    def _handle(self, events: list[dict[str, Any]]) -> None:
        for event in events:
            kind, name = event["type"], event["field"]
            if name == "calls":
                if kind == "region_close":
                    self._add_calls(event["value"]["opening"] + event["value"]["rest"])
            elif kind == "region_chunk":
                self._add_text(name, event["text"])
            elif name == "reasoning":  # The reasoning opens or closes.
                self._blank, self._skips_newlines = "", True

    def _add_text(self, name: str, text: str) -> None:
        if self._skips_newlines:
            text = text.lstrip("\n")
            self._skips_newlines = not text
        if visible := text.rstrip():
            setattr(self._parts, name, getattr(self._parts, name) + self._blank + visible)
            self._blank = ""
        self._blank += text[len(visible) :]

    def _add_calls(self, text: str) -> None:
        calls, around = self._config.read_calls(text)
        self._add_text("content", around)
        if calls:
            self._parts.calls, self._blank = calls if self._config.parallel else calls[:1], ""


def config_from_forms(
    dialect: Dialect, schemas: Schemas, parallel: bool, reasoning: ReasoningState, is_enforced: bool
) -> ParserConfig | None:
    """Build a response template from the dialect's forms. Return None if the reply can only be content.

    If a grammar is enforced, only what that grammar treats as a call is parsed as one.
    """
    calls, thinking = dialect.calls, dialect.reasoning
    fields: dict[str, Json] = {}
    markers: list[str] = []
    prefix, answer_start = "", r"\A"
    if thinking and (reasoning != "is over" or thinking.framing):
        # After the start, <think> is ordinary text. Only gpt-oss may reason in any of its messages.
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
    return ParserConfig(dialect.tokenizer, template, prefix, _special_among(dialect, markers), reader, parallel)


def config_from_response_template(dialect: Dialect, schemas: Schemas, parallel: bool, prompt: str) -> ParserConfig:
    """Adapt the tokenizer's own response template, by removing whatever can fail on a malformed reply.

    The complete template is used only to parse the calls, once they have ended.
    """
    own = dialect.response_template
    assert own is not None
    fields: dict[str, Json] = {}
    for name, spec in own["fields"].items():
        if name == "content" or name in REASONING_FIELDS:
            delimiters = {key: spec[key] for key in _DELIMITERS if key in spec}
            # A pattern may have named groups only if there is a transform.
            fields["content" if name == "content" else "reasoning"] = delimiters | {"transform": "{content}"}
        elif name == "tool_calls" and schemas and (opening := _opening_pattern(spec)):
            fields["calls"] = _calls_field(opening)
    fields = fields or {"content": {}}
    template = {key: value for key, value in own.items() if key.startswith("start_anchor")} | {"fields": fields}
    tools = [{"name": name, "parameters": schema} for name, schema in schemas.items()]

    def read_own_calls(text: str) -> tuple[list[Call], str]:
        try:
            parser = dialect.tokenizer.get_response_parser(prefix="", tools=tools)
            parser.feed(text)
            message = parser.finalize()[0]
            calls = _calls_in_message(message.get("tool_calls", []), schemas)
        except (ValueError, KeyError, TypeError, RecursionError):
            return [], text
        return (calls, str(message.get("content") or "")) if calls else ([], text)

    template_text = unescaped(own["fields"] if schemas else fields)
    markers = _special_among(dialect, (token for token in dialect.added_tokens if token in template_text))
    return ParserConfig(dialect.tokenizer, template, prompt, markers, read_own_calls, parallel)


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
    """Return two patterns: for triggers that count anywhere, and for those that count only at the answer's start."""
    triggers = "|".join(map(re.escape, form.triggers))
    return (_NEVER, triggers) if form.bare_opening and not form.follows_text else (triggers, None)


def _calls_field(opening: str) -> Json:
    return {
        "open_pattern": f"(?P<opening>{opening})",
        "content_args": {"strip": False},
        "transform": {"opening": "{opening}", "rest": "{content}"},
    }


def _opening_pattern(spec: Json) -> str | None:
    literals = [spec["open"]] if isinstance(spec.get("open"), str) else spec.get("open", [])
    return spec.get("open_pattern") or "|".join(map(re.escape, literals))


def _special_among(dialect: Dialect, markers: Iterable[str]) -> dict[int, str]:
    tokens = {dialect.added_tokens[marker] for marker in markers if marker in dialect.added_tokens}
    return {token: dialect.special_tokens[token] for token in tokens & dialect.special_tokens.keys()}
