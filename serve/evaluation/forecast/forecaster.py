"""Holds the measurements behind a forecast. eval-head and train-head each bring their own replies to it."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import replace

from ...loading import Models
from ...options import EngineOptions
from ...request import Request
from ...shape import MAX_ROWS
from .prediction import SampledTurn, predict, simulate
from .prefill import PrefillTimer, TimedPrompt
from .result import Outlook
from .rounds import TIMED_REPLY, RoundTimer

LONGEST_PROMPT, LONGEST_REPLY = 8192, 4096  # these bound the KV cache
WAVE = 16  # the most replies that are generated at once
CPU_CHUNK = 128  # the tokens of prefill per step, which is how finely a long prompt is timed
LARGEST_CPU_BATCH = 64  # a CPU is limited by arithmetic long before this, so a request costs the same in any larger one


class Forecaster:
    def __init__(self, models: Models, options: EngineOptions, sizes: Sequence[int], seconds_per_prompt: float) -> None:
        """Start the engines. `models` holds a head, and a prompt is shortened to take about `seconds_per_prompt`."""
        on_cpu, self._options = models.device.type == "cpu", options
        self._timed_sizes = {size: min(size, LARGEST_CPU_BATCH if on_cpu else MAX_ROWS) for size in sizes}
        requests = max(WAVE, *self._timed_sizes.values())
        tokens = 2 * LONGEST_PROMPT + LONGEST_REPLY + 2 * TIMED_REPLY * requests
        chunk = min(options.max_num_batched_tokens, CPU_CHUNK) if on_cpu else options.max_num_batched_tokens
        capacity = min(tokens, 2 * requests * models.max_model_len)
        self._rounds = RoundTimer(
            models, replace(options, max_num_seqs=requests, kv_cache_tokens=capacity, max_num_batched_tokens=chunk)
        )
        self.engine = self._rounds.plain
        self._caches_prefixes = bool(options.enable_prefix_caching) and not models.target.recurrent_shape
        self._prefill = PrefillTimer(self.engine, LONGEST_PROMPT, seconds_per_prompt, self._caches_prefixes)
        self._prompts = 0
        self.sweeps, self.sweep_seconds = 0, 0.0

    def prefill(self, request: Request, timed: bool = True) -> TimedPrompt:
        """Take the traffic's next request. Unless it is `timed`, nothing runs and its time is estimated."""
        self._prompts += 1
        if not timed:
            return self._prefill.skip(request)
        if not self._caches_prefixes:  # the engines need their prefix cache, but no other request may find this prompt
            request = replace(request, params=replace(request.params, cache_salt=f"prompt {self._prompts}"))
        return self._prefill.measure(request)

    def sweep(self, prompts: Sequence[TimedPrompt], deadline: float) -> None:
        """Time rounds at each batch size, on prompts that were prefilled recently."""
        started, sizes = time.monotonic(), sorted(set(self._timed_sizes.values()))
        for done, size in enumerate(sizes):
            now = time.monotonic()
            self._rounds.sweep(
                [prompt.request for prompt in prompts], size, now + (deadline - now) / (len(sizes) - done)
            )
        self.sweeps += 1
        self.sweep_seconds += time.monotonic() - started

    def has_time_to_sweep(self, deadline: float) -> bool:
        return not self.sweeps or time.monotonic() + self.sweep_seconds / self.sweeps < deadline

    def outlooks(self, turns: Sequence[SampledTurn], scale: float) -> list[Outlook]:
        """Return an outlook per batch size, for traffic that is `scale` times as large as `turns`."""
        simulation, rate = simulate(turns, self._options, scale), self._prefill.rate()
        return [
            replace(predict(turns, scale, simulation, rate, self._rounds.costs(timed), timed), batch_size=size)
            for size, timed in sorted(self._timed_sizes.items())
        ]
