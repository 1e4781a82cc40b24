"""Walking through a dialogue one assistant turn at a time, with the tokens that the server would see."""

from __future__ import annotations

import re
from typing import Any

from ..errors import UserError
from .chat import encode, encode_document, render_chat, tokenizer_fingerprint
from .conversations import Dialogue, Message

# Put in a message to see where a template prints it. Trimming and JSON escaping leave it as it is.
PROBE = "Zq7ProbeOfDrafthead7qZ"
_MARKER = re.compile(r"<[^<>]+>|\[[^\[\]]+\]")  # <|im_start|>, [INST]


class Turns:
    def __init__(self, tokenizer: Any, dialogue: Dialogue) -> None:
        self.tokenizer, self.dialogue = tokenizer, dialogue
        self.tools, self.token_ids = dialogue.tools, dialogue.token_ids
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
        """The history, and then `more` as finished turns or else the generation prompt."""
        return self.render_messages([*self.history, *more], add_generation_prompt=not more)

    def render_messages(self, messages: list[Message], add_generation_prompt: bool) -> str:
        """Any messages, with this dialogue's tools and template options."""
        if not self.tokenizer.chat_template:
            return "".join(message["content"] for message in messages)
        options = self.dialogue.template_kwargs
        return render_chat(self.tokenizer, messages, add_generation_prompt, tools=self.tools, **options)

    def prompt_text(self) -> str:
        """A prompt that the template has already rendered is not wrapped again, but ends before its last reply."""
        if not self.is_rendered():
            return self.render()
        text, reply_opening = (self.dialogue.bare_prompt or "").lstrip(), self._around_a_prompt()[1]
        before, found, _ = text.rpartition(reply_opening.rstrip() or reply_opening or PROBE)
        if not found:
            raise UserError(f"the text is already rendered, but no reply opens in it with {reply_opening!r}.")
        return before + reply_opening

    def prompt(self) -> list[int]:
        if self.dialogue.recorded_in:
            self.dialogue.recorded_in.check_tokenizer(tokenizer_fingerprint(self.tokenizer))
        if self.token_ids:
            return self.token_ids
        if not self.tokenizer.chat_template:
            return encode_document(self.tokenizer, self.render())
        return encode(self.tokenizer, self.prompt_text(), add_special_tokens=False)

    def is_rendered(self) -> bool:
        """Whether the prompt came as one string that starts as the template's own output does."""
        text, bos = (self.dialogue.bare_prompt or "").lstrip(), self.tokenizer.bos_token or ""
        has_bos = bool(bos) and text.startswith(bos)
        if not self.tokenizer.chat_template or not (has_bos or _MARKER.match(text)):
            return False
        template_start = self._around_a_prompt()[0]
        marker = _MARKER.search(template_start.removeprefix(bos)) or _MARKER.search(template_start)
        return marker is not None and (text.startswith(marker[0]) or (has_bos and marker[0] in text))

    def answer(self, text: str | None = None) -> None:
        """Go on after this reply, or after the given one. A tool call stays, because the next message answers it."""
        given = self._rest.pop(0)
        following = self._rest[0] if self._rest else None
        calls_tool = following is not None and following["role"] == "tool"
        if given and (text is None or calls_tool):
            self.history.append(given)
        else:
            self.history.append({"role": "assistant", "content": text or ""})
        self._advance()

    def _around_a_prompt(self) -> tuple[str, str]:
        """What the template puts before and after a lone user's message."""
        before, _, after = self.render_messages([{"role": "user", "content": PROBE}], True).partition(PROBE)
        return before, after

    def _advance(self) -> None:
        while self._rest and (message := self._rest[0]) is not None:
            # An assistant's greeting before any question is context, not a reply.
            if message["role"] == "assistant" and any(earlier["role"] == "user" for earlier in self.history):
                return
            self.history.append(message)
            del self._rest[0]
