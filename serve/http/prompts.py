"""From a checked body to the engine's requests. Runs off the event loop, since long prompts take a while."""

from __future__ import annotations

import hashlib
import inspect
from dataclasses import replace
from typing import Any

from ...base.chat import encode, render_chat
from ..core import Core
from ..request import Request
from .bodies import MAX_CHOICES, ApiError, CompletionBody, GenerationBody, MessagesBody


class PromptEncoder:
    def __init__(self, core: Core) -> None:
        self.core, self.tokenizer, self.limit = core, core.tokenizer, core.models.max_model_len
        self._max_chars = self.limit * max(map(len, self.tokenizer.get_vocab()))
        # Template variables only: apply_chat_template's own arguments would let a client supply the template itself.
        self._reserved = {
            *inspect.signature(self.tokenizer.apply_chat_template).parameters,
            "messages",
            "tokenizer",
            "self",
        }
        encode(self.tokenizer, "a")  # the first call may change the tokenizer's settings, which is not thread-safe

    def text(self, text: str, add_special_tokens: bool) -> list[int]:
        if len(text) > self._max_chars:
            raise self._too_long(f"the prompt has {len(text)} characters")
        return encode(self.tokenizer, text, add_special_tokens)

    def chat(self, body: MessagesBody) -> list[int]:
        for name in body.chat_template_kwargs.keys() & self._reserved:
            raise ApiError(400, f"chat_template_kwargs cannot set {name}.", "chat_template_kwargs")
        opens_turn = body.add_generation_prompt
        if opens_turn is None:
            opens_turn = not body.continue_final_message
        messages = [message.for_template() for message in body.messages]
        options = {"continue_final_message": body.continue_final_message, **body.chat_template_kwargs}
        return self.text(render_chat(self.tokenizer, messages, opens_turn, **options), body.add_special_tokens)

    def requests(self, body: GenerationBody) -> list[Request]:
        """`n` requests a prompt."""
        params = body.sampling_params()
        if isinstance(body, MessagesBody):
            prompts: list[Any] = [self.chat(body)]
        else:
            assert isinstance(body, CompletionBody)
            is_one = isinstance(body.prompt, str) or not body.prompt or isinstance(body.prompt[0], int)
            prompts = [body.prompt] if is_one else list(body.prompt)
        if len(prompts) * body.n > MAX_CHOICES:
            raise ApiError(400, f"prompts times n is {len(prompts) * body.n}, and the limit is {MAX_CHOICES}.", "n")
        asked = body.asked_tokens() or 1
        requests = []
        for prompt in prompts:
            tokens = self.text(prompt, body.add_special_tokens) if isinstance(prompt, str) else prompt
            if len(tokens) + asked > self.limit:
                raise self._too_long(f"the prompt has {len(tokens)} tokens and the reply may have {asked}")
            requests += [
                self.core.new_request(tokens, replace(params, seed=_choice_seed(params.seed, n))) for n in range(body.n)
            ]
        return requests

    def _too_long(self, cause: str) -> ApiError:
        message = (
            f"{cause}, but the maximum context length is {self.limit} tokens. Shorten the prompt or lower max_tokens."
        )
        return ApiError(400, message, code="context_length_exceeded")


def _choice_seed(seed: int | None, choice: int) -> int | None:
    """The first choice keeps the seed, so it does not depend on n. Hashing keeps the others apart from seed + 1's."""
    if seed is None or not choice:
        return seed
    return int.from_bytes(hashlib.sha256(f"{seed} {choice}".encode()).digest()[:8])
