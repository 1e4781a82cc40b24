"""The small interface through which the Python API, the server, the evaluation and the trainer drive the engine."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple, Self

import torch

from ..base.errors import UserError
from ..base.stats import Stats
from ..heads.modules import Head
from ..kernels.backends import activated
from .execution.cache import fit_recurrent_states
from .loading import Models, Name
from .options import EngineOptions
from .params import SamplingParams
from .request import Delta, Output, Request
from .scheduling.intake import Intake
from .scheduling.loop import EngineLoop
from .shape import Shape
from .startup import MakeDrafter, model_drafter, start_loop, swap_drafter


class Load(NamedTuple):
    running: int
    waiting: int
    kv_usage: float  # the share of the KV cache's pages that requests hold


class EngineCore:
    """Runs requests on loaded models, whose weights several engines may share.

    Make a request with `intake.new_request`. Then either pass it to `complete`, or `add` it and call `step` until its
    last delta comes. `drafter` is `model_drafter`, `lookup_only` or `keeping_features(...)` from startup.py.
    """

    def __init__(
        self,
        models: Models,
        options: EngineOptions,
        drafter: MakeDrafter = model_drafter,
        caches_of: EngineCore | None = None,
    ) -> None:
        """`caches_of` lends its KV cache and recurrent state, and must have the same options for them.

        It must not have run a request yet. The two engines must then take turns, and use different cache salts.
        """
        if caches_of is None:
            options = fit_recurrent_states(models.target, options)
        elif models.target.recurrent_shape:
            options = replace(options, max_num_seqs=min(options.max_num_seqs, caches_of.options.max_num_seqs))
        loop, capacity = start_loop(models, options, drafter, caches_of._loop if caches_of else None)
        self.options: EngineOptions = options
        self.tokenizer = models.source.tokenizer
        self.intake = Intake(models.source, models.max_model_len, capacity)
        self.exact = models.exact  # whether a request's logits always have the same bits
        self.head_config = models.head.config if models.head and drafter is model_drafter else None
        self.max_depth = loop.planner.depth
        self.stats: Stats = loop.stats
        self._open_loop: EngineLoop | None = loop
        self._models: Models | None = models
        self._make_drafter, self._device = drafter, models.device
        self._lock = threading.Lock()
        # Steps follow each other so closely that `load_head` would never get the lock. It holds this one while it
        # waits, and every step has to pass it first.
        self._turnstile = threading.Lock()
        self._aborting: deque[Request] = deque()
        self._unread: dict[Request, deque[Delta]] = {}  # the deltas that callers of `run` are waiting for

    @property
    def _loop(self) -> EngineLoop:
        if self._open_loop is None:
            raise UserError("this engine is closed. Create a new one.")
        return self._open_loop

    @property
    def head(self) -> Head | None:
        """Return the head in use as it was loaded, before the engine made its own copy for the kernels."""
        return self._models.head if self._models and self.head_config else None

    @property
    def busy(self) -> bool:
        return self._loop.busy

    @property
    def load(self) -> Load:
        scheduler = self._loop.scheduler
        kv_usage = 1 - scheduler.pool.available / scheduler.pool.num_pages
        return Load(len(scheduler.running), len(scheduler.waiting), kv_usage)

    @property
    def shapes(self) -> Sequence[Shape]:
        """Return the shapes among which the engine chooses, smallest first."""
        return self._loop.planner.shapes

    def fix_shape(self, shape: Shape) -> None:
        """Give all later rounds this one of `shapes`, so that it can be timed."""
        self._loop.planner.fixed_shape = shape

    def add(self, request: Request) -> None:
        with self._lock:
            self._loop.add(request)

    def step(self) -> list[Delta]:
        """Advance every request that has room, and return the new deltas of the requests that came through `add`."""
        with self._turnstile:
            pass
        with self._lock, torch.no_grad(), activated(self._device, self.exact):
            return self._route(self._apply_aborts() + self._loop.step() + self._apply_aborts())

    def abort(self, requests: Iterable[Request]) -> list[Delta]:
        """End the requests and return their last deltas. If a step is under way, it or the next one returns them.

        The garbage collector may call this at any point, even from within a step, so it never waits for the lock.
        """
        self._aborting.extend(requests)
        if self._open_loop is None or not self._lock.acquire(blocking=False):
            return []
        try:
            return self._route(self._apply_aborts())
        finally:
            self._lock.release()

    def run(self, requests: Sequence[Request]) -> Generator[Delta, None, None]:
        """Add the requests and yield their deltas as they come. Closing the iterator aborts the unfinished ones.

        Several callers may do this at once. They step in turn, and each step also advances the others' requests.
        """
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

    def complete(self, requests: Sequence[Request], on_delta: Callable[[Delta], object] | None = None) -> list[Output]:
        """Run the requests until they have all ended, and return their results in order."""
        outputs = {request: Output() for request in requests}
        with closing(self.run(requests)) as deltas:
            for delta in deltas:
                outputs[delta.request].extend(delta)
                if on_delta:
                    on_delta(delta)
        return list(outputs.values())

    def prefill(self, texts: Sequence[Sequence[int]]) -> None:
        """Run the target on these texts and generate nothing. This is for an engine that keeps features."""
        no_reply = replace(self.intake.new_request([0], SamplingParams(max_tokens=1)), max_tokens=0)
        for output in self.complete([replace(no_reply, prompt=tuple(text)) for text in texts]):
            if output.error:
                raise UserError(output.error)

    def reset_caches(self, running_too: bool = False) -> None:
        """Forget the KV of ended requests, and the replies that lookup shares.

        With `running_too`, the running requests are preempted first, so that their KV is dropped as well.
        """
        with self._lock:
            if running_too:
                self._loop.preempt_all()
            self._loop.scheduler.drop_cached()
            self._loop.planner.forget_replies()

    def load_head(self, head: Name | Head) -> None:
        """Draft with this head from here on. Any thread may call this while requests run, and no reply changes.

        If the head does not load, does not fit the target or fails its self-check, this raises `UserError` and the
        engine keeps its drafter.
        """
        with self._turnstile, self._lock, torch.no_grad(), activated(self._device):
            loop, old = self._loop, self._models
            assert old is not None
            new = old.with_head(head, self.options)
            same_capacity = replace(self.options, kv_cache_tokens=self.intake.capacity)
            swap_drafter(loop, old, self._make_drafter, new, same_capacity)
            assert new.head is not None
            self._models, self._make_drafter = new, model_drafter
            self.head_config, self.max_depth = new.head.config, loop.planner.depth

    def close(self) -> None:
        """Free the weights and the KV cache."""
        with self._lock:
            self._open_loop = self._models = None
        torch.cuda.empty_cache()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _apply_aborts(self) -> list[Delta]:
        deltas = []
        while self._aborting:
            deltas += self._loop.abort(self._aborting.popleft())
        return deltas

    def _route(self, deltas: list[Delta]) -> list[Delta]:
        """Pass each delta to the caller of `run` that is waiting for it, and return the rest."""
        rest: list[Delta] = []
        for delta in deltas:
            self._unread.get(delta.request, rest).append(delta)
        return rest
