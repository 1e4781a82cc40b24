"""Times the prefill of prompts, and estimates that of prompts which would take too long."""

from __future__ import annotations

import itertools
import os
import statistics
import time
from dataclasses import replace
from typing import NamedTuple

from ...core import EngineCore
from ...request import Request

KEPT_END = 256  # a shortened prompt keeps up to this many of its last tokens, which usually hold the question
MIN_PROMPT = 64  # a prompt is never shortened to fewer tokens
FITTED_CHUNKS = 64


class TimedPrompt(NamedTuple):
    request: Request  # its prompt is shortened if the whole one would have taken too long
    tokens: tuple[int, ...]  # the whole prompt
    cached: int  # how many of those tokens a server would find in its prefix cache
    seconds: float | None  # None if the whole prompt was not prefilled


class PrefillRate(NamedTuple):
    """The seconds that a token takes, which attention makes grow with the token's position."""

    base: float
    per_position: float

    def seconds(self, prompt: TimedPrompt) -> float:
        if prompt.seconds is not None:
            return prompt.seconds
        start, end = prompt.cached, len(prompt.tokens) - 1
        return (end - start) * (self.base + self.per_position * (start + end) / 2)


def shortened(request: Request, length: int) -> Request:
    """Cut the middle out of the prompt, if it has more than `length` tokens."""
    prompt, end = request.prompt, min(KEPT_END, length // 2)
    return request if len(prompt) <= length else replace(request, prompt=prompt[: length - end] + prompt[-end:])


class PrefillTimer:
    """Prefills prompts one by one, and leaves them in the engine's prefix cache."""

    def __init__(self, engine: EngineCore, longest: int, seconds_each: float, caches_prefixes: bool) -> None:
        """Shorten prompts to `longest` tokens, or to as many as turn out to take `seconds_each`."""
        self._engine, self._longest, self._seconds_each = engine, longest, seconds_each
        self._caches_prefixes = caches_prefixes
        self._earlier: list[Request] = []
        self._chunks: list[range] = []  # the positions that each step prefilled
        self._chunk_seconds: list[float] = []

    def measure(self, request: Request) -> TimedPrompt:
        seconds = self._prefill(shortened(request, self._longest))
        prompt = self.skip(request)
        return prompt._replace(seconds=seconds) if prompt.request is request else prompt

    def skip(self, request: Request) -> TimedPrompt:
        """Count the prompt's cached tokens, and leave its time to be estimated."""
        prompt, page_size = request.prompt, self._engine.options.block_size
        earlier = [other.prompt for other in self._earlier if other.params.partition == request.params.partition]
        shared = max((len(os.path.commonprefix([prompt, other])) for other in earlier), default=0)  # noqa: RUF071
        cached = max(min(shared, len(prompt) - 1) - 1, 0) // page_size * page_size if self._caches_prefixes else 0
        self._earlier.append(request)
        return TimedPrompt(shortened(request, self._longest), prompt, cached, None)

    def _prefill(self, request: Request) -> float:
        """Prefill the prompt and return the seconds. If that takes too long, stop, and lower the longest length."""
        engine, end = self._engine, len(request.prompt) - 1
        request, cached_before = replace(request, max_tokens=0), engine.stats.cached_tokens
        started, position = time.perf_counter(), None
        engine.add(request)
        while engine.busy:
            step_started = time.perf_counter()
            engine.step()
            now = time.perf_counter()
            start = engine.stats.cached_tokens - cached_before if position is None else position
            position = min(start + engine.options.max_num_batched_tokens, end)
            if position > start:
                self._chunks.append(range(start, position))
                self._chunk_seconds.append(now - step_started)
            if now - started > self._seconds_each and MIN_PROMPT <= position < end - KEPT_END // 2:
                engine.abort([request])
                self._longest = position
        return time.perf_counter() - started

    def rate(self) -> PrefillRate:
        """Fit a line to the largest chunks' seconds per token. It is Theil and Sen's fit, which ignores outliers."""
        size = max(map(len, self._chunks), default=0)
        points = [
            (chunk.start + size / 2, seconds / size)
            for chunk, seconds in zip(self._chunks, self._chunk_seconds)
            if len(chunk) == size
        ][-FITTED_CHUNKS:]
        slopes = [
            (rate - other_rate) / (position - other_position)
            for (position, rate), (other_position, other_rate) in itertools.combinations(points, 2)
            if abs(position - other_position) >= 2 * size
        ]
        slope = max(statistics.median(slopes), 0.0) if slopes else 0.0
        base = statistics.median(rate - slope * position for position, rate in points) if points else 0.0
        return PrefillRate(max(base, 0.0), slope)
