"""A hash of the rows that a run uses. It does not depend on the format in which they were stored."""

from __future__ import annotations

import contextlib
import hashlib
import json
from typing import Any

from ...base.data.control_tokens import BREAK, control_tokens
from ...base.data.conversations import Dialogue
from ...base.data.dialect import REASONING_FIELDS, default_dialect
from ...base.data.generated import can_have_parts
from ...base.data.messages import Message
from ...base.data.rows import Unusable
from ...base.data.turns import Turns
from ...base.errors import UserError
from .examples import Encoder
from .replies import reply_text

_ALWAYS_HASHED = ("role", "content", "tool_calls", *REASONING_FIELDS)
# Raise this when `render_prompt` changes the tokens of rows with tools, so that their stored text is not reused.
_TOOL_RENDERING_VERSION = 1


class RowDigest:
    def __init__(self, encoder: Encoder, generates: bool = True) -> None:
        """`generates` tells whether the target generates the replies, or the rows' own are used."""
        self._encoder, self._generates = encoder, generates
        self._template = str(encoder.tokenizer.chat_template)
        self._hash = hashlib.sha256()
        self.count = 0
        # This second hash covers what else decides the tokens of some rows, such as those with tools. It stays None if
        # there are no such rows, so that a change in how they are rendered leaves other rows' stored text usable.
        self.rendering: str | None = None
        self.has_requests = False  # whether some row has settings of its own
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
            "request": dialogue.request and dialogue.request.to_json(),
            "context": dialogue.context,
        }
        additions = {name: value for name, value in optional.items() if value}
        self._hash.update(json.dumps(row | additions, default=str).encode())
        self._add_rendering(dialogue)
        self.count += 1
        self.has_requests |= dialogue.request is not None
        only_text = all(message.keys() == {"role", "content"} for message in messages if message)
        self.are_plain &= only_text and not dialogue.tools and not additions and bool(turns.tokenizer.chat_template)

    def hexdigest(self) -> str:
        return self._hash.hexdigest()

    def _add_rendering(self, dialogue: Dialogue) -> None:
        messages = [message for message in dialogue.messages if message]
        result_ids = [message.get("tool_call_id") for message in messages if message["role"] == "tool"]
        has_calls = any(message.get("tool_calls") for message in messages)
        if dialogue.tools or has_calls or result_ids or dialogue.reasoning_effort:
            self._extend_rendering(
                _TOOL_RENDERING_VERSION, self.count, dialogue.tool_choice, dialogue.reasoning_effort, result_ids
            )
        if rules := self._special_rules(dialogue):
            self._extend_rendering(self.count, sorted(rules))

    def _extend_rendering(self, *inputs: Any) -> None:
        self.rendering = hashlib.sha256(json.dumps([self.rendering, *inputs], default=str).encode()).hexdigest()

    def _special_rules(self, dialogue: Dialogue) -> set[str]:
        """Name the rules that apply to few rows, and that give this one other tokens than the template alone would."""
        turns, rules = self._encoder.turns(dialogue), set[str]()
        is_document = dialogue.is_text and not self._generates
        if not turns.tokenizer.chat_template or dialogue.token_ids or is_document or turns.is_rendered():
            return rules
        dialect = default_dialect(turns.tokenizer)
        supplied = [dialogue.messages, dialogue.tools, turns.dialogue.template_kwargs]
        # Most rows have nothing to escape, and need not be rendered. Arguments may hide a token in JSON's escapes.
        has_calls = any(message and message.get("tool_calls") for message in dialogue.messages)
        may_hold_tokens = has_calls or control_tokens(dialect).escape(supplied) != supplied
        while turns:
            if may_hold_tokens and self._keeps_a_token_as_text(turns):
                rules.add("control tokens as text")
            if self._moves_a_message(turns):
                rules.add("dropped messages moved")
            is_replaced = self._generates and turns.shows_new_reply
            if is_replaced and can_have_parts(dialect, turns.schemas):
                rules.add("generated replies in parts")
            turns.answer({"role": "assistant", "content": ""} if is_replaced else None)
        return rules

    def _keeps_a_token_as_text(self, turns: Turns) -> bool:
        with contextlib.suppress(UserError, Unusable):  # A turn that is left out gives no tokens.
            uses_reply = not self._generates and turns.given is not None
            return BREAK in turns.render() or (uses_reply and BREAK in reply_text(turns, lambda _: None))
        return False

    def _moves_a_message(self, turns: Turns) -> bool:
        """Return whether the renderer moves or refuses a message of this turn that the template alone would drop."""

        def rendered(messages: list[Message], moves_dropped: bool) -> str | None:
            try:
                return turns.render_messages(messages, messages is turns.history, moves_dropped)
            except UserError:
                return None

        conversations = [turns.history] if len(turns.history) > 1 else []
        if not self._generates and turns.given and turns.given.get("tool_calls"):
            conversations.append([*turns.history, turns.given])
        return any(rendered(messages, True) != rendered(messages, False) for messages in conversations)

    def _fields_that_count(self, message: Message) -> Message:
        """Leave out the fields that the template never names, such as a time or a rating."""
        return {name: value for name, value in message.items() if name in _ALWAYS_HASHED or name in self._template}
