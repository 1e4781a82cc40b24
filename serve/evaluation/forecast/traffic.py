"""Generates replies to as many of the prompts as the time allows, in batches."""

from __future__ import annotations

import random
import time
from collections import deque
from contextlib import closing
from dataclasses import replace

from ...request import Output, Request
from ...scheduling.intake import Intake
from ..job import EvalJob
from ..prompts import Exchange
from .forecaster import LONGEST_PROMPT, LONGEST_REPLY, WAVE, Forecaster
from .prediction import SampledTurn
from .prefill import TimedPrompt

FIRST_WAVE = 4
MIN_REPLY = 8  # the first replies get this many tokens, however little time there is
ENOUGH_TOKENS, ENOUGH_TURNS = 6000, 200


class TrafficSampler:
    """Takes the rows in a shuffled order, since files are often sorted by topic. Later turns follow their first."""

    def __init__(self, job: EvalJob, intake: Intake, forecaster: Forecaster) -> None:
        self.turns: list[SampledTurn] = []
        self.problems: list[str] = []
        self.cut_by_time = self.cut_by_default_limit = 0  # these count replies
        self._job, self._intake, self._forecaster = job, intake, forecaster
        self._rows = deque(random.Random(0).sample(list(enumerate(job.prompts, 1)), len(job.prompts)))
        self._unfinished: deque[Exchange[None]] = deque()
        self._seen: set[tuple[int, ...]] = set()
        self._rows_taken = 0
        self._seconds_per_turn: float | None = None

    @property
    def scale(self) -> float:
        """Return how many times larger than the sample the whole traffic is."""
        return len(self._job.prompts) / self._rows_taken

    def next_wave(self, deadline: float, usual_seconds: float) -> list[TimedPrompt]:
        """Prefill some requests one by one, and generate their replies together. Return nothing once it is done."""
        started = time.monotonic()
        seconds = min(usual_seconds, deadline - started)
        if len(self.turns) >= ENOUGH_TURNS or sum(len(turn.reply) for turn in self.turns) >= ENOUGH_TOKENS:
            return []
        size = FIRST_WAVE
        if self._seconds_per_turn is not None:
            affordable = int((deadline - started) / self._seconds_per_turn)
            size = min(WAVE, affordable, max(FIRST_WAVE, int(seconds / self._seconds_per_turn)))
        wave: dict[Exchange[None], TimedPrompt] = {}
        while len(wave) < size and (found := self._next_request(deadline)):
            wave[found[0]] = self._forecaster.prefill(found[1])
            held = sum(len(prompt.tokens) - prompt.cached for prompt in wave.values())
            if held > LONGEST_PROMPT / 2 or time.monotonic() - started > seconds * 0.7:
                break
        if not wave:
            return []
        outputs = self._generate([prompt.request for prompt in wave.values()], deadline)
        if self.turns and not all(output.finish_reason for output in outputs):
            return []  # keeping the replies that ended in time would favour short ones
        for (exchange, prompt), output in zip(wave.items(), outputs):
            self._keep(exchange, prompt, output)
        self._seconds_per_turn = (time.monotonic() - started) / len(wave)
        return list(wave.values())

    def _next_request(self, deadline: float) -> tuple[Exchange[None], Request] | None:
        """Skip requests that cannot run, and repeats, whose replies lookup would draft from the earlier copy."""
        while (self._unfinished or self._rows) and (time.monotonic() < deadline or not self._rows_taken):
            if self._unfinished:
                exchange = self._unfinished.popleft()
            else:
                exchange = Exchange(*self._rows.popleft(), self._intake, self._job.settings.max_turns)
                self._rows_taken += 1
            request = exchange.next_request(self._job.measured_params(exchange.number))
            if exchange.problem:
                self.problems.append(exchange.problem)
            elif request and request.prompt not in self._seen:
                self._seen.add(request.prompt)
                return exchange, request
        return None

    def _generate(self, requests: list[Request], deadline: float) -> list[Output]:
        outputs = {replace(each, max_tokens=min(each.max_tokens, LONGEST_REPLY)): Output() for each in requests}
        with closing(self._forecaster.engine.run(list(outputs))) as deltas:
            for delta in deltas:
                outputs[delta.request].extend(delta)
                if time.monotonic() > deadline and delta.generated > MIN_REPLY:
                    break
        return list(outputs.values())

    def _keep(self, exchange: Exchange[None], prompt: TimedPrompt, output: Output) -> None:
        exchange.answer(None, output.token_ids, output.error)
        self._unfinished.append(exchange)
        if output.token_ids and not output.error:
            self.turns.append(SampledTurn(prompt, output.token_ids))
            self.cut_by_time += output.finish_reason is None
            own = exchange.asked.own
            is_default_limit = len(output.token_ids) == self._job.settings.max_tokens
            is_default_limit &= not (own and "max_tokens" in own.fields)
            self.cut_by_default_limit += output.finish_reason == "length" and is_default_limit
