"""Steps through a dialogue one assistant turn at a time, and gives the prompt that the server would build for each."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from ..errors import UserError
from .call_forms import Schemas, function_of
from .chat import effort_options, encode, encode_document, render_prompt, tokenizer_fingerprint
from .conversations import Dialogue
from .dialect import default_dialect
from .generated import generated_message
from .messages import Message

# This text is put in a message to find out where a template prints it. Trimming and JSON escaping do not change it.
PROBE = "Zq7ProbeOfDrafthead7qZ"
_MARKER = re.compile(r"<[^<>]+>|\[[^\[\]]+\]")  # such as <|im_start|> or [INST]


class Turns:
    """A position in a dialogue: `history` holds the messages so far, and an assistant turn comes next."""

    def __init__(self, tokenizer: Any, dialogue: Dialogue) -> None:
        self.tokenizer, self.dialogue = tokenizer, dialogue
        self.tools, self.token_ids = dialogue.tools, dialogue.token_ids
        self._is_completion = dialogue.request is not None and not dialogue.request.is_chat
        self._has_template = bool(tokenizer.chat_template) and not self._is_completion
        self._asked = dialogue.request.fields if dialogue.request else {}
        self.history: list[Message] = []
        self._rest = list(dialogue.messages)
        self._advance()

    def __bool__(self) -> bool:
        """Return whether any assistant turn is left."""
        return bool(self._rest)

    @property
    def given(self) -> Message | None:
        """Return the reply that the data has for this turn, if it has one."""
        return self._rest[0]

    @property
    def can_call_tools(self) -> bool:
        """Return whether a tool call is a reply that this model could give here."""
        if not self._has_template:
            return False
        dialect = default_dialect(self.tokenizer)
        return dialect.shows.calls or dialect.offers_tools or dialect.accepts_tools(self.dialogue.tool_choice)

    def render(self, *more: Message) -> str:
        """Render the history, followed by `more` as finished turns. Without `more`, add the generation prompt."""
        continues = bool(self._asked.get("continue_final_message"))
        opens_turn = not more and self._asked.get("add_generation_prompt", not continues)
        options = {"continue_final_message": True} if continues and not more else {}
        return self.render_messages([*self.history, *more], opens_turn, **options)

    def render_messages(
        self, messages: list[Message], add_generation_prompt: bool, moves_dropped: bool = True, **options: Any
    ) -> str:
        """Render any messages with this dialogue's tools and template options."""
        if not self._has_template:
            return "".join(message["content"] for message in messages)
        return render_prompt(
            default_dialect(self.tokenizer),
            messages,
            tools=self.tools,
            tool_choice=self.dialogue.tool_choice,
            add_generation_prompt=add_generation_prompt,
            options=effort_options(self.dialogue.reasoning_effort) | self.dialogue.template_kwargs | options,
            moves_dropped=moves_dropped,
        )

    def prompt_text(self) -> str:
        """Return this turn's prompt. Text that is already rendered is only cut off before its last reply."""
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
        if not self._has_template and not self._is_completion:
            return encode_document(self.tokenizer, self.render())
        return encode(self.tokenizer, self.prompt_text(), self._asked.get("add_special_tokens", self._is_completion))

    def is_rendered(self) -> bool:
        """Return whether the prompt came as one string that starts the way the template's output does."""
        text, bos = (self.dialogue.bare_prompt or "").lstrip(), self.tokenizer.bos_token or ""
        has_bos = bool(bos) and text.startswith(bos)
        if not self._has_template or not (has_bos or _MARKER.match(text)):
            return False
        template_start = self._around_a_prompt()[0]
        marker = _MARKER.search(template_start.removeprefix(bos)) or _MARKER.search(template_start)
        return marker is not None and (text.startswith(marker[0]) or (has_bos and marker[0] in text))

    @property
    def schemas(self) -> Schemas:
        """Return the parameters of each tool that a reply may call."""
        if not (self.tools and default_dialect(self.tokenizer).accepts_tools(self.dialogue.tool_choice)):
            return {}
        named = [function for function in map(function_of, self.tools) if isinstance(function.get("name"), str)]
        parameters = {function["name"]: function.get("parameters") for function in named}
        return {name: schema if isinstance(schema, dict) else {} for name, schema in parameters.items()}

    @property
    def shows_new_reply(self) -> bool:
        """Return whether a later prompt would show a reply that is generated for this turn.

        If a tool's result comes next, the data's own reply is kept instead, because the result answers its call.
        """
        given, *later = self._rest[:2]
        return bool(later) and not (given and later[0] and later[0]["role"] == "tool")

    def answer(self, message: Message | None = None) -> None:
        """Add `message`, or else the data's own reply, to the history and move on to the next assistant turn."""
        given = self._rest.pop(0)
        self.history.append(message or given or {"role": "assistant", "content": ""})
        self._advance()

    def answer_with(self, tokens: Sequence[int]) -> None:
        """Move on after a generated reply. It enters the history as it would if a client of the server sent it back."""
        if not self.shows_new_reply:
            self.answer()
        elif self._has_template:
            self.answer(generated_message(default_dialect(self.tokenizer), self.prompt_text(), tokens, self.schemas))
        else:
            self.answer({"role": "assistant", "content": self.tokenizer.decode(tokens, skip_special_tokens=True)})

    def _around_a_prompt(self) -> tuple[str, str]:
        """Return the text that the template puts before and after a single user message."""
        before, _, after = self.render_messages([{"role": "user", "content": PROBE}], True).partition(PROBE)
        return before, after

    def _advance(self) -> None:
        while self._rest and (message := self._rest[0]) is not None:
            # An assistant's greeting that comes before any question counts as context, and not as a reply.
            is_reply = message["role"] == "assistant" and len(self.history) >= self.dialogue.context
            if is_reply and any(earlier["role"] == "user" for earlier in self.history):
                return
            self.history.append(message)
            del self._rest[0]
