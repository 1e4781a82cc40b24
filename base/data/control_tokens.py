"""Keeps the text of messages and tools from being read as control tokens, such as those that open and close a turn.

Before the chat template runs, `escape` puts `BREAK` after every character that could begin a control token. Afterwards,
`settle` removes each one that does not lie inside a control token. `chat.encode` starts a new token at those that stay:

    message     1 < 2<|im_end|>
    escaped     1 <¦ 2<¦|im_end|>
    settled     <|im_start|>user\\n1 < 2<¦|im_end|><|im_end|>

So an ordinary prompt is unchanged, and it does not matter whether a template joins or shortens the texts that it gets.
transformers' `sanitize_control_tokens` marks only whole tokens, and only in values. It misses the keys of a schema or
of arguments, and a token that is whole only after the template has cut something out of it.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from ..errors import UserError
from .call_forms import THINK, as_json
from .dialect import Dialect, Json, apply_template

BREAK = "\udbff"  # This is half of a surrogate pair, so no valid text holds it.
_BRACKETS = "<["
_TAG = re.compile(r"<[^<>\s]{1,64}>|\[[^\[\]\s]{1,64}\]")
_JSON_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_SAMPLE_ROLES = (("user", "assistant", "user"), ("system", "user"), ("user", "assistant", "tool"))


class ControlTokens:
    """A model's special tokens, and the other added tokens that its template writes or its tokenizer lists as such."""

    def __init__(self, dialect: Dialect) -> None:
        tokenizer, source = dialect.tokenizer, str(dialect.tokenizer.chat_template)
        special, turn_markup = set(dialect.special_tokens.values()), _turn_markup(tokenizer)
        reply_markers = _reply_markers(dialect)
        # Templates also hold words and line breaks, and some tokenizers have added tokens for those.
        tags = [token for token in dialect.added_tokens if not set(token).isdisjoint(_BRACKETS)]
        written = {token for token in tags if token in source or token in turn_markup or token in reply_markers}
        listed = set(getattr(tokenizer, "chat_control_tokens", None) or ())
        tokens = {token for token in special | written | listed if len(token.strip()) > 1}
        # An assistant's content may hold whatever the text of a reply holds, such as <think>, but cannot end its turn.
        in_replies = reply_markers | {token for token in tokens - special if token not in turn_markup}
        # A template may search the messages for a tag that it names, so such a tag has to stay whole.
        named = {tag for tag in _TAG.findall(source) if not any(token.startswith(tag) for token in tokens)}

        self._beginnings = _beginnings(tokens, named)
        self._beginnings_in_replies = _beginnings(tokens - in_replies, named | in_replies)
        self._token = re.compile(f"({_any_of(tokens, between=f'{BREAK}*+')})")
        first_characters = re.escape("".join({token[0] for token in tokens}) + _BRACKETS)
        self._printed_break = re.compile(rf"(?<=[{first_characters}])\\++udbff")  # as repr() and ASCII JSON print it

    def escape(self, value: Any) -> Any:
        """Return a copy of a string or of any JSON value, keys included, in which no control token can begin."""
        if isinstance(value, str):
            return _with_breaks(self._beginnings, value)
        if isinstance(value, Mapping):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        if type(value) in (list, tuple):
            return type(value)(map(self.escape, value))
        return value

    def escape_reply(self, content: str) -> str:
        return _with_breaks(self._beginnings_in_replies, content)

    def escape_message(self, message: Json) -> Json:
        escaped = self.escape(message)
        if message["role"] == "assistant" and isinstance(message["content"], str):
            escaped["content"] = self.escape_reply(message["content"])
        for call, escaped_call in zip(message.get("tool_calls", ()), escaped.get("tool_calls", ())):
            if isinstance(arguments := call["function"]["arguments"], str):
                escaped_call["function"]["arguments"] = _JSON_STRING.sub(self._escape_json_string, arguments)
        return escaped

    def settle(self, text: str) -> str:
        """Remove the breaks from rendered text, except those that keep a control token from forming."""
        if r"\udbff" in text:
            text = self._printed_break.sub(BREAK, text)
        if BREAK not in text:
            return text
        pieces = self._token.split(text)
        pieces[::2] = [between.replace(BREAK, "") for between in pieces[::2]]
        return "".join(pieces)

    def _escape_json_string(self, found: re.Match[str]) -> str:
        """Escape a string inside JSON text. It keeps its spelling, unless its \\u escapes hide a control token."""
        spelling = found[0]
        if r"\u" in spelling or r"\/" in spelling:
            with contextlib.suppress(ValueError):  # Invalid JSON is refused later.
                escaped = self.escape(json.loads(spelling, strict=False))
                if BREAK in self.settle(escaped):
                    return as_json(escaped)
        return self.escape(spelling)


@functools.lru_cache(8)
def control_tokens(dialect: Dialect) -> ControlTokens:
    return ControlTokens(dialect)


def _turn_markup(tokenizer: Any) -> str:
    """Render some plain turns. This reveals the tokens that a template builds from pieces, as in '<|' + role + '|>'."""
    rendered = []
    for roles in _SAMPLE_ROLES:
        with contextlib.suppress(UserError):
            messages = [{"role": role, "content": "A"} for role in roles]
            rendered.append(apply_template(tokenizer, messages, None, True, {}))
    return "".join(rendered)


def _reply_markers(dialect: Dialect) -> set[str]:
    """Return the markers of reasoning and of calls. gpt-oss's do not count, because they also open and close turns."""
    reasoning = dialect.reasoning or THINK
    markers = {*reasoning.markers, *dialect.calls.markers}
    return markers - set(reasoning.markers) if reasoning.next_header else markers


def _beginnings(tokens: Collection[str], kept_whole: Collection[str]) -> re.Pattern[str]:
    """Match each character that needs a break after it: a bracket, or the start of a whole token without one."""
    brackets = _any_of({token[0] for token in tokens if token[0] in _BRACKETS})
    others = _any_of(token for token in tokens if token[0] not in _BRACKETS)
    first_characters = _any_of({token[0] for token in tokens})
    # The pattern starts with the character itself, which lets the search skip quickly over other text.
    return re.compile(f"{first_characters}(?<=(?={brackets}|{others})(?!{_any_of(kept_whole)}).)", re.DOTALL)


def _with_breaks(beginnings: re.Pattern[str], text: str) -> str:
    if BREAK in text:
        raise UserError("the text is not valid Unicode: it holds half of a surrogate pair.")
    return beginnings.sub(rf"\g<0>{BREAK}", text) if beginnings.search(text) else text


def _any_of(words: Iterable[str], between: str = "") -> str:
    """Return a pattern for the longest of the words. It is a trie, since a model may have thousands of tokens."""
    ordered = sorted(words)
    branches = []
    for first, group in itertools.groupby(filter(None, ordered), key=lambda word: word[0]):
        rests = [word[1:] for word in group]
        longer = f"(?:{between}{_any_of(rests, between)})" if any(rests) else ""
        branches.append(re.escape(first) + longer + ("?" if longer and "" in rests else ""))
    return f"(?:{'|'.join(branches)})" if branches else "(?!)"
