"""A hash of the rows that a run uses. It does not depend on the format in which they were stored."""

from __future__ import annotations

import hashlib
import json
from typing import Any

from ...base.data.conversations import Dialogue, Message
from ...base.data.dialect import REASONING_FIELDS
from .examples import Encoder

_ALWAYS_HASHED = ("role", "content", "tool_calls", *REASONING_FIELDS)
# Raise this when `render_prompt` changes the tokens of rows with tools, so that their stored text is not reused.
_TOOL_RENDERING_VERSION = 1


class RowDigest:
    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self._template = str(encoder.tokenizer.chat_template)
        self._hash = hashlib.sha256()
        self.count = 0
        # This second hash covers what else decides the tokens of rows with tools or a reasoning effort. It stays None
        # if there are no such rows, so that a change in how tools are rendered leaves other rows' stored text usable.
        self.rendering: str | None = None
        self.are_plain = True  # whether every row has only roles and text, which no template has rendered yet

    def add(self, dialogue: Dialogue) -> None:
        messages = [message and self._fields_that_count(message) for message in dialogue.messages]
        row = {
            "messages": messages,
            "tools": dialogue.tools,
            "category": dialogue.category,
            "is_text": dialogue.is_text,
            "token_ids": dialogue.token_ids,
        }
        turns = self._encoder.turns(dialogue)
        # These are hashed only if they are set. Stored text is found by the hash, so it must not change for other rows.
        optional: dict[str, Any] = {
            "template_kwargs": dialogue.template_kwargs,
            "is_rendered": turns.is_rendered(),
            "reply_ids": dialogue.reply_ids,
        }
        additions = {name: value for name, value in optional.items() if value}
        self._hash.update(json.dumps(row | additions, default=str).encode())
        self._add_rendering(dialogue)
        self.count += 1
        only_text = all(message.keys() == {"role", "content"} for message in messages if message)
        self.are_plain &= only_text and not dialogue.tools and not additions and bool(turns.tokenizer.chat_template)

    def hexdigest(self) -> str:
        return self._hash.hexdigest()

    def _add_rendering(self, dialogue: Dialogue) -> None:
        messages = [message for message in dialogue.messages if message]
        result_ids = [message.get("tool_call_id") for message in messages if message["role"] == "tool"]
        has_calls = any(message.get("tool_calls") for message in messages)
        if dialogue.tools or has_calls or result_ids or dialogue.reasoning_effort:
            inputs = [_TOOL_RENDERING_VERSION, self.count, dialogue.tool_choice, dialogue.reasoning_effort, result_ids]
            self.rendering = hashlib.sha256(json.dumps([self.rendering, *inputs], default=str).encode()).hexdigest()

    def _fields_that_count(self, message: Message) -> Message:
        """Leave out the fields that the template never names, such as a time or a rating."""
        return {name: value for name, value in message.items() if name in _ALWAYS_HASHED or name in self._template}
