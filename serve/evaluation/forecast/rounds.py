"""Times real steps of the engine in every shape: without drafts, with lookup alone, and with an untrained head."""

from __future__ import annotations

import itertools
import statistics
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ....base.errors import UserError
from ...core import EngineCore
from ...loading import Models
from ...options import EngineOptions
from ...request import Request
from ...shape import MAX_ROWS, PLAIN, Shape
from ...startup import lookup_only
from .prefill import MIN_PROMPT, shortened

TIMED_REPLY = 96  # the most tokens that a request generates while rounds are timed
STEPS_PER_SHAPE = 2  # in each sweep
PREFILL_TOKENS = 48  # the length of the prompt on which the head's prefill is compared with the target's alone
# These are in plain rounds. Cheap shapes are always timed, and costly ones only while they lower the cost per node.
CHEAP, COSTLY = 1.5, 2.5


class RoundCosts(NamedTuple):
    """What a step takes at one batch size."""

    plain: float  # seconds
    lookup: dict[Shape, float]
    head: dict[Shape, float]
    context: float  # the mean number of tokens before the timed rounds
    head_prefill: float  # the seconds that the head adds per prefilled token


class RoundTimer:
    """Three engines that share one set of caches, so a prompt that `plain` has prefilled is ready for all of them.

    Each sweep times every shape on the same requests, and divides by the plain rounds just before and after it. A drift
    in the machine's speed therefore cancels, and the sweeps' outliers are left out.
    """

    def __init__(self, models: Models, options: EngineOptions) -> None:
        """Start the engines. `models` holds a head, whose weights do not matter."""
        self._has_prefix_cache = not models.target.recurrent_shape
        # The same requests run many times, and lookup must not draft from their earlier replies.
        options = replace(options, shared_lookup=False, enable_prefix_caching=self._has_prefix_cache)
        self.plain = EngineCore(models, replace(options, num_speculative_tokens=0, tree_nodes="auto"))
        self._engines = {
            "lookup": EngineCore(models, options, lookup_only, caches_of=self.plain),
            "head": EngineCore(models, options, caches_of=self.plain),
        }
        self._plain_seconds: dict[int, list[float]] = defaultdict(list)
        self._ratios: dict[tuple[int, str], dict[Shape, list[float]]] = defaultdict(lambda: defaultdict(list))
        self._contexts: dict[int, list[float]] = defaultdict(list)
        self._head_prefill: list[float] = []
        self._sweeps = 0

    def sweep(self, requests: Sequence[Request], size: int, deadline: float) -> None:
        """Time the shapes on a batch of `size` of these requests. Past the deadline, only the cheap ones are timed."""
        first, self._sweeps = len(self._contexts[size]) * size % len(requests), self._sweeps + 1
        batch = [self._for_timing(each) for each in itertools.islice(itertools.cycle(requests), first, first + size)]
        self._contexts[size].append(statistics.fmean(len(request.prompt) for request in batch) + TIMED_REPLY / 4)
        before = self._time_plain(batch)
        for mode, engine in self._engines.items():
            seconds = _time_shapes(engine, batch, before, deadline)
            after = self._time_plain(batch)
            for shape, each in seconds.items():
                self._ratios[size, mode][shape].append(each / statistics.fmean((before, after)))
            before = after
        self._time_head_prefill(requests[first])

    def costs(self, size: int) -> RoundCosts:
        plain = _trimmed_mean(self._plain_seconds[size])
        lookup, head = (
            {shape: plain * _trimmed_mean(ratios) for shape, ratios in self._ratios[size, mode].items()}
            for mode in ("lookup", "head")
        )
        head_prefill = max(statistics.median(self._head_prefill), 0.0)
        return RoundCosts(plain, lookup, head, statistics.fmean(self._contexts[size]), head_prefill)

    def _for_timing(self, request: Request) -> Request:
        """Return a copy that has room for its reply, and that only its grammar can end early."""
        context = self.plain.intake.max_model_len
        reply = min(TIMED_REPLY, context // 2)
        request = shortened(request, context - reply if self._has_prefix_cache else min(MIN_PROMPT, context - reply))
        page_size = self.plain.options.block_size  # the prompt ends just after a page, so little is left to prefill
        pages = (len(request.prompt) - 2) // page_size
        return replace(
            request,
            prompt=request.prompt[: pages * page_size + 2] if pages > 0 else request.prompt,
            params=replace(request.params, stop=None),
            max_tokens=reply,
            stop_ids=request.stop_ids if request.grammar else frozenset(),
            new_stop_rule=None,
        )

    def _time_plain(self, batch: list[Request]) -> float:
        with _SteadyBatch(self.plain, batch) as steady:
            seconds = statistics.median(steady.time(PLAIN, 2 * STEPS_PER_SHAPE))
        self._plain_seconds[len(batch)].append(seconds)
        return seconds

    def _time_head_prefill(self, request: Request) -> None:
        length = min(PREFILL_TOKENS, self.plain.intake.max_model_len - 1)
        prompt = tuple(itertools.islice(itertools.cycle(request.prompt), length))
        seconds, engines = dict[EngineCore, float](), [self.plain, self._engines["head"]]
        for engine in engines[:: 1 if self._sweeps % 2 else -1]:
            params = replace(request.params, cache_salt=f"prefill {self._sweeps} {len(seconds)}")
            started = time.perf_counter()
            engine.complete([replace(request, prompt=prompt, params=params, max_tokens=0, grammar=None)])
            seconds[engine] = time.perf_counter() - started
        self._head_prefill.append((seconds[engines[1]] - seconds[engines[0]]) / length)


def _time_shapes(engine: EngineCore, batch: list[Request], plain: float, deadline: float) -> dict[Shape, float]:
    """Time the engine's shapes from the smallest on, and stop where arithmetic makes each further node cost as much."""
    seconds: dict[Shape, float] = {}
    with _SteadyBatch(engine, batch) as steady:
        for shape in engine.shapes:
            is_optional = shape.nodes > 2 and max(seconds.values(), default=0) > CHEAP * plain
            if seconds and len(batch) * shape.nodes > MAX_ROWS:
                break
            if is_optional and (time.monotonic() > deadline or _is_saturated(seconds, shape, plain)):
                break
            seconds[shape] = statistics.fmean(steady.time(shape, STEPS_PER_SHAPE))
    return seconds


def _is_saturated(seconds: dict[Shape, float], following: Shape, plain: float) -> bool:
    """Return whether shapes are already costly, and the last size did little to lower the cost per token at best."""
    cheapest: dict[int, float] = {}
    for shape, each in seconds.items():
        if shape.nodes < following.nodes:
            cheapest[shape.depth + 1] = min(each, cheapest.get(shape.depth + 1, each))
    if len(cheapest) < 2:
        return False
    (tokens, cost), (more_tokens, more_cost) = sorted(cheapest.items())[-2:]
    return more_cost > COSTLY * plain and more_cost / more_tokens > 0.85 * cost / tokens


class _SteadyBatch:
    """Keeps a batch decoding in an engine. When one of its requests ends, they all start again."""

    def __init__(self, engine: EngineCore, batch: list[Request]) -> None:
        self._engine, self._batch = engine, list(batch)
        self._running: list[Request] = []
        self._was_timed = False  # whether a step has been timed since the requests started

    def __enter__(self) -> _SteadyBatch:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()

    def time(self, shape: Shape, count: int) -> list[float]:
        """Return the seconds of that many whole steps in this shape, the host's work included.

        A step counts only if it follows another full round of this shape, so it holds no prefill and no other round.
        """
        self._engine.fix_shape(shape)
        seconds: list[float] = []
        follows_full_round = False
        while len(seconds) < count:
            if not self._running:
                self._start()
            started = time.perf_counter()
            deltas = self._engine.step()
            elapsed = time.perf_counter() - started
            ended = [delta.request for delta in deltas if delta.finish_reason]
            is_full = len(deltas) == len(self._batch) and not ended
            if is_full and follows_full_round:
                seconds.append(elapsed)
                self._was_timed = True
            follows_full_round = is_full
            if ended:
                self._lengthen([] if self._was_timed else ended, deltas[0].error)
                self._stop()
        return seconds

    def _start(self) -> None:
        self._running, self._was_timed = [replace(request) for request in self._batch], False
        for request in self._running:
            self._engine.add(request)

    def _stop(self) -> None:
        self._engine.abort(self._running)
        self._running = []
        while self._engine.busy:
            self._engine.step()

    def _lengthen(self, too_short: list[Request], error: str | None) -> None:
        """Replace requests that ended before a step was timed by ones that take a round for each token."""
        for request in too_short:
            if request.forced:
                cause = error or "the context is too short. Raise max_model_len, or lower the batch size."
                raise UserError(f"rounds could not be timed: {cause}")
            vocab_size = self._engine.intake.source.text_config.vocab_size
            unguessable = tuple((37 * at + 301) % vocab_size for at in range(request.max_tokens))
            lengthened = replace(request, grammar=None, stop_ids=frozenset(), forced=unguessable)
            self._batch[self._running.index(request)] = lengthened


def _trimmed_mean(values: Sequence[float]) -> float:
    """Return the mean of the middle half. Unlike a median, it still reflects a mix of two kinds of request."""
    trimmed = (len(values) + 1) // 4
    return statistics.fmean(sorted(values)[trimmed : len(values) - trimmed])
