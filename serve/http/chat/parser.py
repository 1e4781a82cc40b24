"""Splitting a reply into reasoning, content and tool calls as it arrives."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from ....base.data.call_forms import Call
from ...request import Output


@dataclass(frozen=True)
class Outline:
    """How to parse the replies to one request."""

    tokenizer: Any
    # A response template with the text fields "content", "reasoning" and "calls". The last runs to the reply's end.
    template: Mapping[str, Any]
    prefix: str  # the prompt, or as much of it as says in which field the reply begins
    markers: Mapping[int, str]  # the special tokens that the template looks for, which the engine's text leaves out
    read_calls: Callable[[str], tuple[list[Call], str]]  # the calls in that last field, and the text around them
    parallel: bool  # whether calls after the first are kept


@dataclass
class MessageParts:
    """A whole message, or what one delta adds to it."""

    reasoning: str = ""
    content: str = ""
    calls: list[Call] = field(default_factory=list)


class MessageParser:
    """Parses one reply. transformers' parser gets it token by token, so that rounds cannot change the result.

    Calls come with the last delta: only a whole call is known to be well formed, and any other is content.
    White space that merely sets the parts apart is dropped.
    """

    def __init__(self, outline: Outline) -> None:
        self._outline = outline
        self._parser = outline.tokenizer.get_response_parser(outline.template, prefix=outline.prefix)
        if any(event["field"] == "calls" for event in self._parser.initial_events):  # the rest of the prompt is no call
            self._parser = outline.tokenizer.get_response_parser(outline.template, prefix="")
        self._waiting: deque[tuple[str, str]] = deque()  # the text and marker of each token that is not parsed yet
        self._released = 0  # how much of their text the engine has let through
        self._parts = MessageParts()
        self._blank = ""  # white space that is kept only if more of the same field follows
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
        """Each token's text, once it is clear of stop strings, with the markers put back.

        With the stop "ow", the pieces "Hel", "lo" and "w" come with the texts "Hel", "l" and "". The first delta
        yields "Hel", the second nothing, and the last "l".
        """
        markers = [self._outline.markers.get(token, "") for token in delta.token_ids]
        if delta.finish_reason == "stop" and markers:
            markers[-1] = ""  # a stop token is no part of the text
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
            elif name == "reasoning":  # it opens or closes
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
        calls, around = self._outline.read_calls(text)
        self._add_text("content", around)
        if calls:
            self._parts.calls, self._blank = calls if self._outline.parallel else calls[:1], ""
