"""The Python API for generation."""

from __future__ import annotations

import threading
from collections.abc import Generator, Mapping, Sequence
from typing import Any

import torch

from ..base.chat import Conversation, encode, encode_chat
from ..base.errors import UserError
from ..heads.modules import Head
from .core import Core
from .loading import Models, Name
from .options import EngineOptions
from .params import SamplingParams
from .request import Output, Request
from .stats import Stats

Prompt = str | Sequence[int]
Params = SamplingParams | Sequence[SamplingParams] | None


class Engine:
    """Runs `target`, drafting with a head or a draft model, and with n-gram lookup.

    `target` may be None when the head records it. `options` are the other fields of `EngineOptions`.
    """

    def __init__(
        self,
        target: Name | None = None,
        head: Name | Head | None = None,
        draft_model: Name | None = None,
        lookup: bool = True,
        num_speculative_tokens: int | str = "auto",
        tree_nodes: int | str = "auto",
        **options: Any,
    ) -> None:
        drafting = {"lookup": lookup, "num_speculative_tokens": num_speculative_tokens, "tree_nodes": tree_nodes}
        settings = EngineOptions.parse(options | drafting)
        self._open_core: Core | None = Core(Models(target, head, draft_model, settings), settings)
        self._lock = threading.RLock()
        self.stats: Stats = self._core.stats
        self.tokenizer = self._core.tokenizer

    @property
    def _core(self) -> Core:
        if self._open_core is None:
            raise UserError("this engine is closed. Create a new one.")
        return self._open_core

    def generate(self, prompts: Prompt | Sequence[Prompt], params: Params = None) -> list[Output]:
        """One result a prompt, in order. `params` is one for all, or one each."""
        batch: Any = [prompts] if isinstance(prompts, str) or (prompts and isinstance(prompts[0], int)) else prompts
        each = list(params) if isinstance(params, Sequence) else [params] * len(batch)  # type: ignore[list-item]
        if len(each) != len(batch):
            raise UserError(f"there are {len(batch)} prompts but {len(each)} SamplingParams. Give one, or one each.")
        requests = [self._request(prompt, settings) for prompt, settings in zip(batch, each)]
        with self._lock:
            return self._core.complete(requests)

    def chat(
        self, conversations: Conversation | Sequence[Conversation], params: Params = None, **template_options: Any
    ) -> list[Output]:
        """Like `generate`, for lists of messages. `template_options` go to the chat template."""
        batch: Any = [conversations] if conversations and isinstance(conversations[0], Mapping) else conversations
        return self.generate([encode_chat(self.tokenizer, messages, **template_options) for messages in batch], params)

    def stream(
        self, prompt: Prompt | Conversation, params: SamplingParams | None = None
    ) -> Generator[Output, None, None]:
        """Yield what each round adds. Closing the iterator aborts the request."""
        given: Any = prompt
        is_chat = len(given) and isinstance(given[0], Mapping)
        return self._stream(self._request(encode_chat(self.tokenizer, given) if is_chat else given, params))

    def _stream(self, request: Request) -> Generator[Output, None, None]:
        with self._lock:
            self._core.add(request)
        try:
            while request.deltas or not request.finished:
                with self._lock:
                    while not request.deltas:
                        self._core.step()
                yield request.deltas.popleft()
        finally:
            with self._lock:
                if self._open_core is not None:
                    self._core.abort(request)

    def _request(self, prompt: Prompt, params: SamplingParams | None) -> Request:
        tokens = encode(self.tokenizer, prompt) if isinstance(prompt, str) else prompt
        return self._core.new_request(tokens, params or SamplingParams())

    def close(self) -> None:
        """Free the weights and the KV pool."""
        with self._lock:
            self._open_core = None
        torch.cuda.empty_cache()

    def __enter__(self) -> Engine:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
