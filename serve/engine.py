"""The Python API for generation, and under it the small interface that the server, evaluation and trainer drive."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..base.data.chat import Conversation, encode, encode_chat
from ..base.errors import UserError
from ..base.stats import Stats
from ..heads.modules import Head
from ..kernels.backends import activated
from .containers import unpack_prompt, unpack_prompts
from .drafting.feature_keeper import FeatureKeeper
from .loading import Models, Name
from .options import EngineOptions
from .params import SamplingParams
from .request import Delta, Output, Request
from .scheduling.intake import Intake
from .scheduling.loop import EngineLoop, OpenRequest
from .startup import start_loop, swap_drafter

Prompt = str | Sequence[int]
Params = SamplingParams | Sequence[SamplingParams] | None


class Load(NamedTuple):
    running: int
    waiting: int
    kv_usage: float  # the share of pages that requests hold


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
        self._start(Models(target, head, draft_model, settings), settings, with_model=True)

    @classmethod
    def on(cls, models: Models, options: EngineOptions, with_model: bool = True) -> Engine:
        """An engine that shares its weights. `with_model=False` leaves the head or draft model out, for a baseline."""
        engine = cls.__new__(cls)
        engine._start(models, options, with_model)
        return engine

    @classmethod
    def keeping_features(
        cls, models: Models, options: EngineOptions, taps: Sequence[int], keep: Callable[[list[int], Tensor], None]
    ) -> Engine:
        """As each request ends, `keep` gets the T tokens, and the features [T - 1, taps * H] of all but the last."""
        engine = cls.__new__(cls)
        engine._start(models, options, with_model=False, kept_taps=taps)
        cache, keeper = engine._loop.executor.cache, engine._loop.planner.drafter
        assert isinstance(keeper, FeatureKeeper)

        def hand_over(sequence: OpenRequest) -> None:
            keep(sequence.tokens, keeper.read(sequence.pages, sequence.computed, cache.drafter))

        engine._loop.on_finish = hand_over
        return engine

    def _start(self, models: Models, options: EngineOptions, with_model: bool, kept_taps: Sequence[int] = ()) -> None:
        loop, capacity = start_loop(models, options, with_model, kept_taps)
        self._open_loop: EngineLoop | None = loop
        self._models: Models | None = models
        self._capacity = capacity
        self._turnstile = threading.Lock()  # steps follow each other so closely that a swap would never get the lock
        self._device = models.device
        self._lock = threading.Lock()
        self._aborting: deque[Request] = deque()
        self._unread: dict[Request, deque[Delta]] = {}  # of the requests that this object's own methods wait for
        self.exact = models.exact  # whether a request's logits always have the same bits
        self.options, self.tokenizer = options, models.source.tokenizer
        self.intake = Intake(models.source, models.max_model_len, capacity)
        self.head_config = models.head.config if with_model and models.head else None
        self.max_depth = loop.planner.depth
        self.stats: Stats = loop.stats

    @property
    def _loop(self) -> EngineLoop:
        if self._open_loop is None:
            raise UserError("this engine is closed. Create a new one.")
        return self._open_loop

    def generate(self, prompts: Prompt | Sequence[Prompt], params: Params = None) -> list[Output]:
        """One result a prompt, in order. `params` is one for all, or one each."""
        batch = unpack_prompts(prompts)
        each = list(params) if isinstance(params, Sequence) else [params] * len(batch)  # type: ignore[list-item]
        if len(each) != len(batch):
            raise UserError(f"there are {len(batch)} prompts but {len(each)} SamplingParams. Give one, or one each.")
        return self.complete([self._request(prompt, settings) for prompt, settings in zip(batch, each)])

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
        is_chat = isinstance(given, Sequence) and given and isinstance(given[0], Mapping) and "role" in given[0]
        tokens = encode_chat(self.tokenizer, given) if is_chat else unpack_prompt(given)
        return self._stream(self._request(tokens, params))

    def load_head(self, head: Name | Head) -> None:
        """Draft with this head from now on. Any thread may call it, with requests in flight, and no reply changes.

        Raises `UserError`, and keeps the drafter that it has, if the head does not load, fit or pass its self-check.
        """
        with self._turnstile, self._lock, torch.no_grad(), activated(self._device):
            loop, old = self._loop, self._models
            assert old is not None
            new = old.with_head(head, self.options)
            swap_drafter(loop, old, new, replace(self.options, kv_cache_tokens=self._capacity))
            assert new.head is not None
            self._models, self.head_config, self.max_depth = new, new.head.config, loop.planner.depth

    def close(self) -> None:
        """Free the weights and the KV pool."""
        with self._lock:
            self._open_loop = self._models = None
        torch.cuda.empty_cache()

    def __enter__(self) -> Engine:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    # The interface for callers inside drafthead. They make their requests with `self.intake`.

    def add(self, request: Request) -> None:
        with self._lock:
            self._loop.add(request)

    def step(self) -> list[Delta]:
        """Advance every request that has room. Returns the new deltas of those that came through `add`."""
        with self._turnstile:
            pass
        with self._lock, torch.no_grad(), activated(self._device, self.exact):
            return self._sort(self._apply_aborts() + self._loop.step() + self._apply_aborts())

    def abort(self, requests: Iterable[Request]) -> list[Delta]:
        """Returns their last deltas, unless the engine is at work: then they come from that step or the next.

        The garbage collector may call this at any point, even from within a step, so it never waits for the lock.
        """
        self._aborting.extend(requests)
        if self._open_loop is None or not self._lock.acquire(blocking=False):
            return []
        try:
            return self._sort(self._apply_aborts())
        finally:
            self._lock.release()

    @property
    def busy(self) -> bool:
        return self._loop.busy

    @property
    def load(self) -> Load:
        scheduler = self._loop.scheduler
        kv_usage = 1 - scheduler.pool.available / scheduler.pool.num_pages
        return Load(len(scheduler.running), len(scheduler.waiting), kv_usage)

    def reset_caches(self, running_too: bool = False) -> None:
        """Forget the KV of ended requests, and the replies that lookup shares. `running_too` preempts the others."""
        with self._lock:
            if running_too:
                self._loop.preempt_all()
            self._loop.scheduler.pool.drop_cached()
            self._loop.planner.forget_replies()

    def complete(self, requests: Sequence[Request], on_delta: Callable[[Delta], object] | None = None) -> list[Output]:
        """Run `requests` to their ends."""
        outputs = {request: Output() for request in requests}
        deltas = self._run(requests)
        try:
            for delta in deltas:
                outputs[delta.request].extend(delta)
                if on_delta:
                    on_delta(delta)
        finally:
            deltas.close()
        return list(outputs.values())

    def prefill(self, texts: Sequence[Sequence[int]]) -> None:
        """Run these tokens and write no reply, for an engine that keeps features."""
        no_reply = replace(self.intake.new_request([0], SamplingParams(max_tokens=1)), max_tokens=0)
        for output in self.complete([replace(no_reply, prompt=tuple(text)) for text in texts]):
            if output.error:
                raise UserError(output.error)

    def _request(self, prompt: Prompt, params: SamplingParams | None) -> Request:
        tokens = encode(self.tokenizer, prompt) if isinstance(prompt, str) else prompt
        return self.intake.new_request(tokens, params or SamplingParams())

    def _stream(self, request: Request) -> Generator[Output, None, None]:
        deltas = self._run([request])
        try:
            for delta in deltas:
                yield Output().extend(delta)
        finally:
            deltas.close()

    def _run(self, requests: Sequence[Request]) -> Generator[Delta, None, None]:
        """Their deltas as they come. Several such callers may step in turn, each also advancing the others."""
        unread: deque[Delta] = deque()
        unfinished = len(requests)
        try:
            for request in requests:
                self._unread[request] = unread
                self.add(request)
            while unfinished:
                while not unread:
                    self.step()
                delta = unread.popleft()
                unfinished -= delta.finish_reason is not None
                yield delta
        finally:
            for request in requests:
                self._unread.pop(request, None)
            if unfinished:
                self.abort(requests)

    def _apply_aborts(self) -> list[Delta]:
        deltas = []
        while self._aborting:
            deltas += self._loop.abort(self._aborting.popleft())
        return deltas

    def _sort(self, deltas: list[Delta]) -> list[Delta]:
        """Pass deltas on to the callers of `_run` that wait for them, and return the rest."""
        rest: list[Delta] = []
        for delta in deltas:
            self._unread.get(delta.request, rest).append(delta)
        return rest
