"""The decoding modes that an evaluation compares, and the checks that need only the engine."""

from __future__ import annotations

import itertools
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakKeyDictionary

from ...base.stats import Stats
from ..core import EngineCore
from ..loading import Models
from ..options import EngineOptions
from ..params import SamplingParams
from ..request import Delta, Output
from ..startup import lookup_only
from .prompts import PromptTurn
from .results import Reply

WARM_UP_TOKENS = 48
SAMPLED_TOKENS, SAMPLED_PROMPTS = 32, 4  # the size of the sampling check


@dataclass(frozen=True)
class StressCase:
    """One turn, the reference's reply to it, and the positions and tokens at which the engine may differ."""

    prompt: list[int]
    reply: list[int]
    near_ties: set[tuple[int, int]]


@dataclass
class Decoded:
    """An engine's reply to one turn, collected from its deltas."""

    output: Output = field(default_factory=Output)
    overridden: dict[int, int] = field(default_factory=dict)  # the engine's own token wherever another was forced
    rounds: Counter[int] = field(default_factory=Counter)  # counted by the drafts that they accepted
    seconds: float = 0.0  # since the request was admitted

    def add(self, delta: Delta) -> None:
        self.output.extend(delta)
        self.overridden.update(delta.overridden)
        self.rounds[delta.accepted] += 1
        self.seconds = time.monotonic() - delta.admitted_at

    def as_reply(self, turn: PromptTurn, status: str) -> Reply:
        length = Stats(self.rounds).mean_acceptance_length
        output = self.output
        return turn.reply(
            status, pieces=output.pieces, sources=output.sources, acceptance_length=length, seconds=self.seconds
        )


class DecodingModes:
    """One engine each for plain decoding, lookup alone and speculative decoding. They share the weights."""

    def __init__(self, models: Models, options: EngineOptions, greedy: SamplingParams) -> None:
        self.models, self.options, self.greedy = models, options, greedy
        self.engines = {"plain": EngineCore(models, replace(options, num_speculative_tokens=0, tree_nodes="auto"))}
        if options.lookup and models.has_draft_model:
            self.engines["lookup"] = EngineCore(models, options, lookup_only)
        self.engines["speculative"] = EngineCore(models, options)
        self.exact = all(engine.exact for engine in self.engines.values())
        # How often each engine has been given each prompt since its caches were reset.
        self._times_asked: WeakKeyDictionary[EngineCore, Counter[tuple[int, ...]]] = WeakKeyDictionary()

    def run(
        self,
        engine: EngineCore,
        prompts: list[list[int]],
        params: SamplingParams | None = None,
        forced: Sequence[Sequence[int]] = (),
        on_delta: Callable[[Delta], None] | None = None,
    ) -> tuple[list[Decoded], float]:
        """Decode the prompts as one batch. Return the replies, and the seconds that the batch took."""
        decoded = {
            engine.intake.new_request(prompt, self._isolated(engine, prompt, params or self.greedy), tokens): Decoded()
            for prompt, tokens in zip(prompts, forced or itertools.repeat(()))
        }

        def collect(delta: Delta) -> None:
            decoded[delta.request].add(delta)
            if on_delta:
                on_delta(delta)

        started = time.perf_counter()
        engine.complete(list(decoded), collect)
        return list(decoded.values()), time.perf_counter() - started

    def _isolated(self, engine: EngineCore, prompt: list[int], params: SamplingParams) -> SamplingParams:
        """Give a repeated prompt a cache salt of its own, so that lookup cannot draft from its earlier reply."""
        times_asked = self._times_asked.setdefault(engine, Counter())
        copies = times_asked[tuple(prompt)]
        times_asked[tuple(prompt)] += 1
        return replace(params, cache_salt=f"copy {copies}") if copies else params

    def reset_caches(self) -> None:
        for engine in self.engines.values():
            engine.reset_caches()
        self._times_asked.clear()

    def warm_up(self, prompts: list[list[int]]) -> None:
        """Let each engine's choice of shapes settle, and leave its caches empty. CUDA graphs are captured already."""
        for engine in self.engines.values():
            self.run(engine, prompts, self._at_most(WARM_UP_TOKENS))
        self.reset_caches()

    def _at_most(self, tokens: int) -> SamplingParams:
        return replace(self.greedy, max_tokens=min(tokens, self.greedy.max_tokens or tokens))

    def sampling_check(self, prompts: list[list[int]]) -> dict[str, Any]:
        """Check that seeded sampling gives the same tokens with and without drafts."""
        params = replace(self._at_most(SAMPLED_TOKENS), temperature=0.8, top_p=0.95, seed=0)
        prompts = prompts[:SAMPLED_PROMPTS]
        plain, speculative = (self.run(self.engines[mode], prompts, params)[0] for mode in ("plain", "speculative"))
        same = sum(one.output == other.output and not one.output.error for one, other in zip(plain, speculative))
        must_agree = self.exact or self.models.dtype.itemsize > 2  # in 32 bits, rounding hardly ever changes a sample
        return {
            "passed": same == len(prompts) or not must_agree,
            "summary": f"{same} of {len(prompts)} seeded replies equal plain decoding's",
        }

    def stress_check(self, cases: list[StressCase]) -> dict[str, Any]:
        """Decode all turns at once, with small prefill chunks and a KV cache so small that requests are preempted."""
        longest = max(len(case.prompt) for case in cases) + (self.greedy.max_tokens or 0)
        options = replace(self.options, kv_cache_tokens=3 * longest // 2, max_num_batched_tokens=13, block_size=4)
        engine = EngineCore(self.models, options)

        def preempt_at_least_once(delta: Delta) -> None:
            if not engine.stats.preemptions and not delta.finish_reason:
                engine.reset_caches(running_too=True)

        prompts, forced = [case.prompt for case in cases], [case.reply for case in cases]
        replies, _ = self.run(engine, prompts, forced=forced, on_delta=preempt_at_least_once)
        agreeing = sum(
            reply.output.token_ids == case.reply and set(reply.overridden.items()) <= case.near_ties
            for case, reply in zip(cases, replies)
        )
        preemptions = engine.stats.preemptions
        summary = f"{agreeing} of {len(cases)} turns agree with the reference, after {preemptions} preemptions"
        if not preemptions:
            summary += ": every reply ended in its first round, so raise max_tokens"
        return {"passed": agreeing == len(cases) and preemptions > 0, "summary": summary, "preemptions": preemptions}

    def time_batch(
        self, prompts: list[list[int]], batch_size: int, params: SamplingParams | None = None
    ) -> dict[str, float]:
        """Measure plain and speculative tokens per second at this batch size, repeating prompts to fill the batch."""
        batch = list(itertools.islice(itertools.cycle(prompts), batch_size))
        self.warm_up(batch)
        tokens, seconds = dict.fromkeys(self.engines, 0), dict.fromkeys(self.engines, 0.0)
        for mode in ("plain", "speculative", "speculative", "plain"):  # this order cancels a drift in speed
            replies, elapsed = self.run(self.engines[mode], batch, params)
            self.reset_caches()
            tokens[mode] += sum(len(reply.output.token_ids) for reply in replies)
            seconds[mode] += elapsed
        plain, speculative = (tokens[mode] / seconds[mode] for mode in ("plain", "speculative"))
        return {"batch_size": batch_size, "plain": plain, "speculative": speculative, "speedup": speculative / plain}
