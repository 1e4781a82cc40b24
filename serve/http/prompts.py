"""From a checked body to the engine's requests. Runs off the event loop, since long prompts take a while."""

from __future__ import annotations

import hashlib
import inspect
from dataclasses import replace
from typing import Any

from ...base.chat import encode, render_chat
from ..request import Request
from ..scheduling.intake import Intake
from .bodies import MAX_CHOICES, MAX_TEXT_TOKENS, CompletionBody, GenerationBody, MessagesBody
from .errors import CONTEXT_OVERFLOW, ApiError

SLICE_CHARS = 2**15  # tokenizing takes a few hundred bytes a character


class PromptEncoder:
    def __init__(self, intake: Intake) -> None:
        self.intake, self.tokenizer, self.max_model_len = intake, intake.source.tokenizer, intake.max_model_len
        self.max_text_tokens = max(self.max_model_len, MAX_TEXT_TOKENS)
        self._longest_token = max(map(len, self.tokenizer.get_vocab()))
        # Template variables only: apply_chat_template's own arguments would let a client supply the template itself.
        self._reserved = {
            *inspect.signature(self.tokenizer.apply_chat_template).parameters,
            "messages",
            "tokenizer",
            "self",
        }
        encode(self.tokenizer, "a")  # the first call may change the tokenizer's settings, which is not thread-safe

    def encode(self, text: str, add_special_tokens: bool, room: int) -> list[int]:
        """The tokens of `text`. One that is far past `room` tokens is refused without being tokenized whole."""
        if len(text) > self.max_model_len * self._longest_token or self._surely_exceeds(text, room):
            raise self._too_long(f"the prompt has {len(text)} characters")
        return encode(self.tokenizer, text, add_special_tokens)

    def _surely_exceeds(self, text: str, room: int) -> bool:
        """Counts a long text's tokens slice by slice, and stops once they pass `room`."""
        if len(text) <= SLICE_CHARS or len(text.encode()) <= room:
            return False
        at_least = 0
        for start in range(0, len(text), SLICE_CHARS):
            tokens = encode(self.tokenizer, text[start : start + SLICE_CHARS], add_special_tokens=False)
            at_least += len(tokens) - 2 * self._longest_token  # a cut may shatter the token at either end
            if at_least > room:
                return True
        return False

    def render(self, body: MessagesBody) -> str:
        for name in body.chat_template_kwargs.keys() & self._reserved:
            raise ApiError(400, f"chat_template_kwargs cannot set {name}.", "chat_template_kwargs")
        opens_turn = body.add_generation_prompt
        if opens_turn is None:
            opens_turn = not body.continue_final_message
        messages = [message.for_template() for message in body.messages]
        options = {"continue_final_message": body.continue_final_message, **body.chat_template_kwargs}
        return render_chat(self.tokenizer, messages, opens_turn, **options)

    def requests(self, body: GenerationBody) -> list[Request]:
        """`n` requests a prompt. Every prompt is checked once before any is copied `n` times."""
        assert isinstance(body, MessagesBody | CompletionBody)
        params = body.sampling_params()
        prompts: list[Any] = [self.render(body)] if isinstance(body, MessagesBody) else body.prompts()
        if (choices := len(prompts) * body.n) > MAX_CHOICES:
            raise ApiError(400, f"prompts times n is {choices}, and the limit is {MAX_CHOICES}.", "n")
        reply_tokens = body.asked_tokens() or max(body.min_tokens, 1)
        checked = []
        for prompt in prompts:
            is_text = isinstance(prompt, str)
            tokens = self.encode(prompt, body.add_special_tokens, self.max_model_len) if is_text else prompt
            if len(tokens) + reply_tokens > self.max_model_len:
                raise self._too_long(f"the prompt has {len(tokens)} tokens and the reply may have {reply_tokens}")
            checked.append((tokens, self.intake.new_request(tokens, params)))
        requests = []
        for tokens, first_choice in checked:
            requests.append(first_choice)
            for choice in range(1, body.n):
                seeded = replace(params, seed=_choice_seed(params.seed, choice))
                requests.append(self.intake.new_request(tokens, seeded))
        return requests

    def _too_long(self, cause: str) -> ApiError:
        message = (
            f"This model's {CONTEXT_OVERFLOW} is {self.max_model_len} tokens, but {cause}. "
            "Shorten the prompt or ask for fewer tokens."
        )
        return ApiError(400, message, code="context_length_exceeded")


def _choice_seed(seed: int | None, choice: int) -> int | None:
    """For the choices after the first, which keeps the seed. Hashing keeps them apart from those of seed + 1."""
    if seed is None:
        return seed
    return int.from_bytes(hashlib.sha256(f"{seed} {choice}".encode()).digest()[:8])
