"""A hash of the rows that a run uses, which is the same whatever they were stored in."""

from __future__ import annotations

import hashlib
import json
from typing import Any

from ...base.data.chat import REASONING_FIELDS
from ...base.data.conversations import Dialogue, Message
from .examples import Encoder

_ALWAYS_HASHED = ("role", "content", "tool_calls", *REASONING_FIELDS)


class RowDigest:
    def __init__(self, encoder: Encoder, as_stored: bool = False) -> None:
        """Unless `as_stored`, fields of messages that the template never names (a time, a rating) do not count."""
        self._encoder, self._as_stored = encoder, as_stored
        self._template = str(encoder.tokenizer.chat_template)
        self._hash = hashlib.sha256()
        self.count = 0
        self.are_plain = True  # every row is roles and text that no template has rendered, and nothing more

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
        additions: dict[str, Any] = {"template_kwargs": dialogue.template_kwargs, "is_rendered": turns.is_rendered()}
        additions["reply_ids"] = dialogue.reply_ids
        additions = {name: value for name, value in additions.items() if value}
        self._hash.update(json.dumps(row | additions, default=str).encode())
        self.count += 1
        only_text = all(message.keys() == {"role", "content"} for message in messages if message)
        self.are_plain &= only_text and not dialogue.tools and not additions and bool(turns.tokenizer.chat_template)

    def hexdigest(self) -> str:
        return self._hash.hexdigest()

    def _fields_that_count(self, message: Message) -> Message:
        if self._as_stored:
            return message
        return {name: value for name, value in message.items() if name in _ALWAYS_HASHED or name in self._template}
