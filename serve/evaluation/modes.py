"""The engine's arms of an evaluation, on one copy of the weights, and the checks that run on them alone."""

from __future__ import annotations

import itertools
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakKeyDictionary

from ...base.stats import Stats
from ..engine import Engine
from ..loading import Models
from ..options import EngineOptions
from ..params import SamplingParams
from ..request import Delta, Output

HURRIED_TOKENS = 12


@dataclass(frozen=True)
class Case:
    """One turn, as the reference answered it."""

    prompt: list[int]
    reply: list[int]
    excused: set[tuple[int, int]]  # the positions and tokens that count as near-ties


@dataclass
class Decoded:
    """One turn, as an engine answered it."""

    output: Output = field(default_factory=Output)
    overridden: dict[int, int] = field(default_factory=dict)  # index in the reply -> what was sampled, if not forced
    rounds: Counter[int] = field(default_factory=Counter)  # by drafts accepted
    seconds: float = 0.0  # since it was admitted

    def add(self, delta: Delta) -> None:
        self.output.extend(delta)
        self.overridden.update(delta.overridden)
        self.rounds[delta.accepted] += 1
        self.seconds = time.monotonic() - delta.admitted_at

    @property
    def acceptance_length(self) -> float:
        return Stats(self.rounds).mean_acceptance_length


class Arms:
    def __init__(self, models: Models, options: EngineOptions, greedy: SamplingParams, hurried: bool = False) -> None:
        """`hurried` leaves out the arm with lookup alone, and shortens the warm-up and the sampling check."""
        self.models, self.options, self.greedy, self.hurried = models, options, greedy, hurried
        self.engines = {"plain": Engine.on(models, replace(options, num_speculative_tokens=0, tree_nodes="auto"))}
        if options.lookup and models.has_draft_model and not hurried:
            self.engines["lookup"] = Engine.on(models, options, with_model=False)
        self.engines["speculative"] = Engine.on(models, options)
        self.exact = all(engine.exact for engine in self.engines.values())
        # How often each engine has had each prompt since its caches were reset.
        self._asked: WeakKeyDictionary[Engine, Counter[tuple[int, ...]]] = WeakKeyDictionary()

    def run(
        self,
        engine: Engine,
        prompts: list[list[int]],
        params: SamplingParams | None = None,
        forced: Sequence[list[int]] = (),
        on_delta: Callable[[Delta], None] | None = None,
    ) -> tuple[list[Decoded], float]:
        """The replies, and the seconds that they took together."""
        decoded = {
            engine.intake.new_request(prompt, self._unseen(engine, prompt, params or self.greedy), tokens): Decoded()
            for prompt, tokens in zip(prompts, forced or itertools.repeat([]))
        }

        def collect(delta: Delta) -> None:
            decoded[delta.request].add(delta)
            if on_delta:
                on_delta(delta)

        started = time.perf_counter()
        engine.complete(list(decoded), collect)
        return list(decoded.values()), time.perf_counter() - started

    def _unseen(self, engine: Engine, prompt: list[int], params: SamplingParams) -> SamplingParams:
        """A prompt that comes again gets another partition, so that lookup cannot find its earlier reply."""
        asked = self._asked.setdefault(engine, Counter())
        copies = asked[tuple(prompt)]
        asked[tuple(prompt)] += 1
        return replace(params, cache_salt=f"copy {copies}") if copies else params

    def _reset(self, engine: Engine) -> None:
        engine.reset_caches()
        self._asked.pop(engine, None)

    def reset_caches(self) -> None:
        for engine in self.engines.values():
            self._reset(engine)

    def warm_up(self, prompts: list[list[int]]) -> None:
        """Let the policy settle, leaving nothing in the caches. A GPU's graphs are captured already."""
        for engine in self.engines.values():
            self.run(engine, prompts, self._shortened(48))
        self.reset_caches()

    def _shortened(self, max_tokens: int) -> SamplingParams:
        max_tokens = HURRIED_TOKENS if self.hurried else max_tokens
        return replace(self.greedy, max_tokens=min(max_tokens, self.greedy.max_tokens or max_tokens))

    def sampling_check(self, cases: list[Case]) -> dict[str, Any]:
        """Seeded sampling must give the same tokens with and without drafts."""
        params = replace(self._shortened(32), temperature=0.8, top_p=0.95, seed=0)
        prompts = [case.prompt for case in cases[:4]]
        plain, speculative = (self.run(self.engines[arm], prompts, params)[0] for arm in ("plain", "speculative"))
        same = sum(one.output == other.output and not one.output.error for one, other in zip(plain, speculative))
        binding = self.exact or self.models.dtype.itemsize > 2  # in 32 bits, rounding hardly ever changes a sample
        return {
            "passed": same == len(prompts) or not binding,
            "summary": f"{same} of {len(prompts)} seeded replies equal plain decoding's",
        }

    def stress_check(self, cases: list[Case]) -> dict[str, Any]:
        """All turns at once, prefilled in small chunks, in a pool so small that requests are preempted."""
        longest = max(len(case.prompt) for case in cases) + (self.greedy.max_tokens or 0)
        options = replace(self.options, kv_cache_tokens=3 * longest // 2, max_num_batched_tokens=13, block_size=4)
        engine = Engine.on(self.models, options)

        def preempt_at_least_once(delta: Delta) -> None:
            if not engine.stats.preemptions and not delta.finish_reason:
                engine.reset_caches(running_too=True)

        prompts, forced = [case.prompt for case in cases], [case.reply for case in cases]
        replies, _ = self.run(engine, prompts, forced=forced, on_delta=preempt_at_least_once)
        good = sum(
            reply.output.token_ids == case.reply and set(reply.overridden.items()) <= case.excused
            for case, reply in zip(cases, replies)
        )
        preemptions = engine.stats.preemptions
        summary = f"{good} of {len(cases)} turns agree with the reference, after {preemptions} preemptions"
        if not preemptions:
            summary += ": every reply ended in its first round, so raise max_tokens"
        return {"passed": good == len(cases) and preemptions > 0, "summary": summary, "preemptions": preemptions}

    def sweep(self, cases: list[Case], batch_size: int, params: SamplingParams | None = None) -> dict[str, float]:
        prompts = [case.prompt for case in itertools.islice(itertools.cycle(cases), batch_size)]
        self.warm_up(prompts)
        tokens, seconds = dict.fromkeys(self.engines, 0), dict.fromkeys(self.engines, 0.0)
        for arm in ("plain", "speculative", "speculative", "plain"):
            replies, elapsed = self.run(self.engines[arm], prompts, params)
            self._reset(self.engines[arm])
            tokens[arm] += sum(len(reply.output.token_ids) for reply in replies)
            seconds[arm] += elapsed
        plain, speculative = (tokens[arm] / seconds[arm] for arm in ("plain", "speculative"))
        return {"batch_size": batch_size, "plain": plain, "speculative": speculative, "speedup": speculative / plain}
