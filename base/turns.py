"""Walking through a dialogue one assistant turn at a time, with the tokens that the server would see."""

from __future__ import annotations

from typing import Any

from .chat import encode, render_chat
from .conversations import Dialogue, Message


class Turns:
    def __init__(self, tokenizer: Any, dialogue: Dialogue) -> None:
        self.tokenizer, self.tools, self.token_ids = tokenizer, dialogue.tools, dialogue.token_ids
        self.history: list[Message] = []
        self._rest = list(dialogue.messages)
        self._advance()

    def __bool__(self) -> bool:
        """Whether an assistant's turn is next."""
        return bool(self._rest)

    @property
    def given(self) -> Message | None:
        """The data's own reply for this turn."""
        return self._rest[0]

    def render(self, *more: Message) -> str:
        messages = [*self.history, *more]
        if not self.tokenizer.chat_template:
            return "".join(message["content"] for message in messages)
        return render_chat(self.tokenizer, messages, add_generation_prompt=not more, tools=self.tools)

    def prompt(self) -> list[int]:
        return self.token_ids or encode(
            self.tokenizer, self.render(), add_special_tokens=not self.tokenizer.chat_template
        )

    def answer(self, text: str | None = None) -> None:
        """Go on after this reply, or after the given one. A tool call stays, because the next message answers it."""
        given = self._rest.pop(0)
        calls_tool = bool(self._rest and self._rest[0] and self._rest[0]["role"] == "tool")
        self.history.append(
            given if given and (text is None or calls_tool) else {"role": "assistant", "content": text or ""}
        )
        self._advance()

    def _advance(self) -> None:
        while self._rest and (message := self._rest[0]) is not None:
            # An assistant's greeting before any question is context, not a reply.
            if message["role"] == "assistant" and any(earlier["role"] == "user" for earlier in self.history):
                return
            self.history.append(message)
            del self._rest[0]
