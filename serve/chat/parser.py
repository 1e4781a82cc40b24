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
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from ...base.data.call_arguments import conformed
from ...base.data.call_forms import GAP, Call, CallForm, ReasoningForm, Schemas, object_text, read_calls
from ...base.data.dialect import REASONING_FIELDS, Dialect, Json, unescaped
from ..request import Output, Request, StopRule
from ..scheduling.stop_strings import StopStrings
from .grammars import ReasoningState

_DELIMITERS = ("open", "open_pattern", "close", "close_pattern")
_NEVER = "(?!)"
AnswerTags = Literal["are text", "may follow reasoning", "are expected", "are open"]


class ReplyStart(NamedTuple):
    """Where the prompt leaves the assistant's message."""

    reasoning: ReasoningState
    answer: str = ""  # the text of a continued message after any reasoning
    answer_tags: AnswerTags = "are text"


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
    call_in_reasoning: str | None = None  # matches the opening of a call that counts if no answer follows it
    answer_so_far: str = ""  # what a continued message already has, which may be the start of a call
    markup: tuple[str, ...] = ()  # A stop string that holds one of these is aimed at it, and not at the content.


@dataclass(frozen=True)
class ContentStops:
    """The stop strings that end a reply's content, and count nowhere else. This is a request's `new_stop_rule`."""

    config: ParserConfig
    strings: tuple[str, ...]
    min_tokens: int

    def __call__(self) -> StopRule:
        """Return the rule by which the engine ends a reply at the token where its parser will find a stop string."""
        parser = MessageParser(self.config, self)
        return lambda token, piece: parser.feed(piece + self.config.markers.get(token, ""))


def with_stops_on_content(request: Request, config: ParserConfig | None) -> Request:
    """Hand the request's stop strings, which include the model's own, from the engine to the parser."""
    stops = request.params.stop_strings
    if config is None or not stops:
        return request
    on_markup = [stop for stop in stops if any(marker in stop for marker in config.markup)]
    on_content = tuple(stop for stop in stops if stop not in on_markup)
    rule = ContentStops(config, on_content, int(request.params.min_tokens)) if on_content else None
    return replace(request, params=replace(request.params, stop=on_markup), new_stop_rule=rule)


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

    A model may start a call without ending its reasoning, but it may also just be thinking about one. So reasoning is
    held back from the opening of a call on, and the call counts only if no answer follows it.
    """

    def __init__(self, config: ParserConfig, new_stop_rule: Callable[[], StopRule] | None) -> None:
        self._config = config
        self._parser = config.tokenizer.get_response_parser(config.template, prefix=config.prefix)
        # A call in the prompt would make the whole reply look like a part of that call.
        if any(event["field"] == "calls" for event in self._parser.initial_events):
            self._parser = config.tokenizer.get_response_parser(config.template, prefix="")
        self._reasoning_parser = self._new_reasoning_parser()
        self._waiting: deque[tuple[str, str]] = deque()  # the text and marker of each token that is not parsed yet
        self._released = 0  # how many characters of their text the engine has released
        self._parts = MessageParts()
        self._blanks = {"reasoning": "", "content": ""}  # whitespace that is kept only if more of its field follows
        self._skips_newlines = False
        for event in self._parser.initial_events:
            self._skips_newlines = event["type"] != "region_chunk" or not event["text"].strip()
        stops = new_stop_rule if isinstance(new_stop_rule, ContentStops) else None
        self._stops = StopStrings(stops.strings) if stops else None
        self._min_tokens = stops.min_tokens if stops else 0
        self._tokens, self._has_stopped, self._has_answer = 0, False, False
        self._already_sent = len(config.answer_so_far)  # The client has this many of the content's next characters.
        self._handle(self._parser.feed(config.answer_so_far))

    def take(self, delta: Output) -> MessageParts:
        for text in self._released_texts(delta):
            self.feed(text)
        if delta.finish_reason and not self._has_stopped:
            self._finish(is_cut_off=delta.finish_reason != "stop")
        parts, self._parts = self._parts, MessageParts()
        return parts

    def feed(self, text: str) -> bool:
        """Parse the text of one token, and return whether a stop string has ended the content."""
        self._tokens += 1
        self._handle(self._parser.feed(text))
        return self._has_stopped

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

    def _finish(self, is_cut_off: bool) -> None:
        self._handle(self._parser.finalize()[1])
        self._settle_reasoning(may_call=not self._has_answer, is_cut_off=is_cut_off)
        if not self._parts.calls:
            self._send("content", self._blanks["content"])
        if self._stops:
            self._parts.content += self._stops.unsent

    def _handle(self, events: list[dict[str, Any]]) -> None:
        for event in events:
            kind, name = event["type"], event["field"]
            if name == "calls":
                if kind == "region_close":
                    self._add_calls(_text_of_calls(event))
            elif kind == "region_chunk" and name == "content":
                self._add_content(event["text"])
            elif kind == "region_chunk":
                self._add_reasoning(self._without_leading_newlines(event["text"]))
            elif name == "reasoning":  # The reasoning opens or closes.
                self._blanks["content"], self._skips_newlines = "", True
                if kind == "region_open":
                    self._settle_reasoning(may_call=False)
                    self._blanks["reasoning"] = ""

    def _without_leading_newlines(self, text: str) -> str:
        if self._skips_newlines:
            text = text.lstrip("\n")
            self._skips_newlines = not text
        return text

    def _new_reasoning_parser(self) -> Any:
        """Return a parser that passes reasoning on up to the opening of a call, or None if no call counts there."""
        if not (opening := self._config.call_in_reasoning):
            return None
        template = {"start_anchor_pattern": r"\A", "fields": {"reasoning": {}, "calls": _calls_field(opening)}}
        return self._config.tokenizer.get_response_parser(template, prefix="")

    def _add_reasoning(self, text: str) -> None:
        if self._reasoning_parser:
            text = _reasoning_in(self._reasoning_parser.feed(text))
        self._add_text("reasoning", text)

    def _settle_reasoning(self, may_call: bool, is_cut_off: bool = False) -> None:
        """Report the reasoning that was held back, either as calls or as reasoning."""
        if not self._reasoning_parser:
            return
        events = self._reasoning_parser.finalize()[1]
        self._reasoning_parser = self._new_reasoning_parser()
        held = "".join(
            _text_of_calls(event) for event in events if (event["type"], event["field"]) == ("region_close", "calls")
        )
        calls, around = self._config.read_calls(held) if may_call and held else ([], held)
        if calls and not (is_cut_off and around.strip()):  # A model that was cut off later on was still thinking.
            self._keep_calls(calls)
            held = around
        self._add_text("reasoning", _reasoning_in(events) + held)

    def _add_content(self, text: str) -> None:
        text, self._already_sent = text[self._already_sent :], max(0, self._already_sent - len(text))
        if text.strip() and not self._has_answer:
            self._has_answer = True
            self._settle_reasoning(may_call=False)
        self._add_text("content", self._without_leading_newlines(text))

    def _add_text(self, name: str, text: str) -> None:
        # Whitespace may be a stop string. It has to wait only if it may be what separates the content from a call.
        sends_blanks = name == "content" and self._stops and "calls" not in self._config.template["fields"]
        if visible := text if sends_blanks else text.rstrip():
            self._send(name, self._blanks[name] + visible)
            self._blanks[name] = ""
        self._blanks[name] += text[len(visible) :]

    def _send(self, name: str, text: str) -> None:
        if self._has_stopped:
            return
        if name == "content" and self._stops:
            may_stop = self._tokens >= self._min_tokens
            text, self._has_stopped = self._stops.release(text, may_stop, is_last=False)
        setattr(self._parts, name, getattr(self._parts, name) + text)

    def _add_calls(self, text: str) -> None:
        calls, around = self._config.read_calls(text)
        if calls:
            self._keep_calls(calls)
            self._has_answer, self._already_sent = True, 0
        self._add_content(around)

    def _keep_calls(self, calls: list[Call]) -> None:
        self._parts.calls = calls if self._config.parallel else calls[:1]


def _text_of_calls(closing_event: Json) -> str:
    return closing_event["value"]["opening"] + closing_event["value"]["rest"]


def _reasoning_in(events: list[Json]) -> str:
    return "".join(
        event["text"] for event in events if (event["type"], event["field"]) == ("region_chunk", "reasoning")
    )


def config_from_forms(
    dialect: Dialect, schemas: Schemas, parallel: bool, start: ReplyStart, is_enforced: bool
) -> ParserConfig | None:
    """Build a response template from the dialect's forms. Return None if the reply can only be content.

    If a grammar is enforced, only what that grammar treats as a call is parsed as one.
    """
    calls, thinking = dialect.calls, dialect.reasoning
    fields: dict[str, Json] = {}
    markers: list[str] = []
    prefix, answer_start = "", r"\A"
    if thinking and (start.reasoning != "is over" or thinking.framing):
        # After the start, <think> is ordinary text. Only gpt-oss and Gemma may reason again.
        anchor = "" if thinking.framing else rf"\A{GAP}"
        fields["reasoning"] = {"open_pattern": anchor + re.escape(thinking.opening), "close": thinking.closing}
        prefix = thinking.opening if start.reasoning == "has begun" else ""
        answer_start = rf"(?:\A|(?<={re.escape(thinking.closing)}))"
        markers += thinking.markers
    if schemas:
        anywhere, at_start = _trigger_patterns(calls) if is_enforced else (calls.opening, calls.bare_opening)
        fields["calls"] = _calls_field(anywhere + (f"|{answer_start}{GAP}(?:{at_start})" if at_start else ""))
        markers += calls.markers
    framing = thinking and (thinking.framing or _answer_tags_pattern(thinking, start.answer_tags))
    if not fields and not framing:
        return None
    has_unenforced_calls = "reasoning" in fields and "calls" in fields and not is_enforced
    fields["content"] = {"close_pattern": framing} if framing else {}
    return ParserConfig(
        dialect.tokenizer,
        {"start_anchor_pattern": r"\A", "fields": fields},
        prefix,
        _special_among(dialect, markers),
        functools.partial(read_calls, calls, schemas=schemas),
        parallel,
        call_in_reasoning=calls.opening if has_unenforced_calls else None,
        answer_so_far=start.answer,
    )


def _answer_tags_pattern(form: ReasoningForm, state: AnswerTags) -> str | None:
    """Match the tags around the whole answer. Any others are text, such as the XML that a user asked for."""
    if form.answer_tags is None or state == "are text":
        return None
    opening, closing = map(re.escape, form.answer_tags)
    at_end = rf"{GAP}{closing}{GAP}(?:\Z|(?=<\|?tool_call))"
    if state == "are open":
        return at_end
    after_reasoning = rf"(?<={re.escape(form.closing)})"
    answer_start = rf"(?:\A|{after_reasoning})" if state == "are expected" else after_reasoning
    opened = rf"{answer_start}{GAP}{opening}"
    return rf"{opened}\n{{0,16}}|{at_end}(?<={opened}(?s:.*))"


def config_from_response_template(dialect: Dialect, schemas: Schemas, parallel: bool, prompt: str) -> ParserConfig:
    """Adapt the tokenizer's own response template, by removing whatever can fail on a malformed reply.

    The complete template is used only to parse the calls, once they have ended.
    """
    own = dialect.response_template
    assert own is not None
    fields: dict[str, Json] = {}
    any_opening = None
    for name, spec in own["fields"].items():
        if name == "content" or name in REASONING_FIELDS:
            delimiters = {key: spec[key] for key in _DELIMITERS if key in spec}
            # A pattern may have named groups only if there is a transform.
            fields["content" if name == "content" else "reasoning"] = delimiters | {"transform": "{content}"}
        elif name == "tool_calls" and schemas and (opening := _opening_pattern(spec)):
            known = f"|{dialect.calls.opening}" if dialect.knows_call_form else ""
            # Our own pattern's group is unnamed here, because it could clash with one of the template's.
            any_opening = opening + known.replace("?P<name>", "?:")
            fields["calls"] = _calls_field(any_opening)
    fields = fields or {"content": {}}
    template = {key: value for key, value in own.items() if key.startswith("start_anchor")} | {"fields": fields}
    tools = [{"name": name, "parameters": schema} for name, schema in schemas.items()]

    def read_own_calls(text: str) -> tuple[list[Call], str]:
        if dialect.knows_call_form and (found := read_calls(dialect.calls, text, schemas))[0]:
            return found  # This reader is more lenient than transformers', and knows more of JSON Schema.
        try:
            parser = dialect.tokenizer.get_response_parser(prefix="", tools=tools)
            parser.feed(text)
            message = parser.finalize()[0]
            calls = _calls_in_message(message.get("tool_calls", []), schemas)
        except (ValueError, KeyError, TypeError, RecursionError):
            return [], text
        return (calls, str(message.get("content") or "")) if calls else ([], text)

    template_text = unescaped(own["fields"] if schemas else fields)
    markers = [token for token in dialect.added_tokens if token in template_text]
    markers += dialect.calls.markers if any_opening and dialect.knows_call_form else ()
    special = _special_among(dialect, markers)
    call_in_reasoning = any_opening if "reasoning" in fields else None
    return ParserConfig(dialect.tokenizer, template, prompt, special, read_own_calls, parallel, call_in_reasoning)


def _calls_in_message(parsed: Any, schemas: Schemas) -> list[Call]:
    """Convert the `tool_calls` that transformers parsed. Raise ValueError unless every one is well formed."""
    if isinstance(parsed, list):
        return [call for item in parsed for call in _calls_in_message(item, schemas)]
    function = parsed.get("function", parsed) if isinstance(parsed, dict) else None
    if not isinstance(function, dict) or not isinstance(name := function.get("name"), str) or name not in schemas:
        raise ValueError("the call does not name one of the tools")
    arguments = function.get("arguments", {})
    if isinstance(arguments, dict):
        arguments = {key: conformed(value, schemas[name], (key,)) for key, value in arguments.items()}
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
