"""The decoding modes that an evaluation compares, and the checks that need only the engine."""

from __future__ import annotations

import itertools
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ...base.hardware import release_memory
from ...base.stats import Stats
from ..core import EngineCore
from ..loading import Models
from ..options import EngineOptions
from ..request import Delta, Output, Request
from ..startup import lookup_only
from .prompts import PromptTurn, copy_of
from .results import Reply

WARM_UP_TOKENS = 48
SAMPLED_TOKENS, SAMPLED_PROMPTS = 32, 4  # the size of the sampling check


@dataclass(frozen=True)
class StressCase:
    """One turn, and the positions and tokens at which the engine may differ from the reference's reply."""

    request: Request  # is greedy, and has the reference's reply as its forced tokens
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
    """One engine each for plain decoding, lookup alone and speculative decoding.

    They take turns on each prompt, so that a change in the machine's speed affects them alike. They share the weights,
    and also one KV cache and one set of recurrent states, so together they need the memory of one engine.
    """

    def __init__(self, models: Models, options: EngineOptions) -> None:
        self.models = models
        speculative = EngineCore(models, options)
        # Lookup alone is the baseline for a head, so a shape that was fixed for the head must not handicap it.
        baseline = replace(
            speculative.options,
            kv_cache_tokens=speculative.intake.capacity,
            num_speculative_tokens="auto",
            tree_nodes="auto",
        )
        self.engines = {"plain": EngineCore(models, replace(baseline, num_speculative_tokens=0), caches_of=speculative)}
        if options.lookup and models.has_draft_model:
            self.engines["lookup"] = EngineCore(models, baseline, lookup_only, caches_of=speculative)
        self.engines["speculative"] = speculative
        self.exact = all(engine.exact for engine in self.engines.values())
        self._times_asked = Counter[tuple[str, tuple[int, ...]]]()  # by mode and prompt, since the caches were reset

    def run(self, mode: str, requests: Sequence[Request]) -> tuple[list[Decoded], float]:
        """Decode copies of the requests as one batch. Return the replies, and the seconds that the batch took."""
        copies = [self._isolated(mode, request) for request in requests]
        started = time.perf_counter()
        replies = _decode(self.engines[mode], copies)
        return replies, time.perf_counter() - started

    def _isolated(self, mode: str, request: Request) -> Request:
        """Give each mode, and each repeat of a prompt, a cache salt of its own.

        Otherwise a mode would find its prompt prefilled by another, and lookup would draft from an earlier reply to it.
        """
        self.engines[mode].intake.check_tokens("the reference's reply", request.forced)
        self._times_asked[mode, request.prompt] += 1
        return copy_of(request, request.forced, cache_salt=f"{mode} {self._times_asked[mode, request.prompt]}")

    def close(self) -> None:
        for engine in self.engines.values():
            engine.close()
        release_caches(self.models)

    def reset_caches(self) -> None:
        for engine in self.engines.values():
            engine.reset_caches()
        self._times_asked.clear()

    def warm_up(self, requests: Sequence[Request]) -> None:
        """Let each engine's choice of shapes settle, and leave its caches empty. CUDA graphs are captured already."""
        for mode in self.engines:
            self.run(mode, [_at_most(request, WARM_UP_TOKENS) for request in requests])
        self.reset_caches()

    def sampling_check(self, requests: Sequence[Request]) -> dict[str, Any]:
        """Check that seeded sampling gives the same tokens with and without drafts."""
        sampling: dict[str, Any] = {"temperature": 0.8, "top_p": 0.95, "seed": 0}
        sampled = [copy_of(_at_most(request, SAMPLED_TOKENS), **sampling) for request in requests[:SAMPLED_PROMPTS]]
        plain, speculative = (self.run(mode, sampled)[0] for mode in ("plain", "speculative"))
        same = sum(one.output == other.output and not one.output.error for one, other in zip(plain, speculative))
        must_agree = self.exact or self.models.dtype.itemsize > 2  # in 32 bits, rounding hardly ever changes a sample
        return {
            "passed": same == len(sampled) or not must_agree,
            "summary": f"{same} of {len(sampled)} seeded replies equal plain decoding's",
        }

    def time_batch(self, requests: Sequence[Request], batch_size: int) -> dict[str, float]:
        """Measure plain and speculative tokens per second at this batch size, repeating prompts to fill the batch."""
        batch = list(itertools.islice(itertools.cycle(requests), batch_size))
        self.warm_up(batch)
        tokens, seconds = dict.fromkeys(self.engines, 0), dict.fromkeys(self.engines, 0.0)
        for mode in ("plain", "speculative", "speculative", "plain"):  # this order cancels a drift in speed
            replies, elapsed = self.run(mode, batch)
            self.reset_caches()
            tokens[mode] += sum(len(reply.output.token_ids) for reply in replies)
            seconds[mode] += elapsed
        plain, speculative = (tokens[mode] / seconds[mode] for mode in ("plain", "speculative"))
        return {"batch_size": batch_size, "plain": plain, "speculative": speculative, "speedup": speculative / plain}


def stress_check(models: Models, options: EngineOptions, cases: list[StressCase]) -> dict[str, Any]:
    """Decode all turns at once, with small prefill chunks and a KV cache so small that requests are preempted."""
    longest = max(len(case.request.prompt) + case.request.max_tokens for case in cases)
    options = replace(options, kv_cache_tokens=3 * longest // 2, max_num_batched_tokens=13, block_size=4)
    engine = EngineCore(models, replace(options, max_num_seqs=min(options.max_num_seqs, len(cases))))

    def preempt_at_least_once(delta: Delta) -> None:
        if not engine.stats.preemptions and not delta.finish_reason:
            engine.reset_caches(running_too=True)

    with engine:
        replies = _decode(engine, [case.request for case in cases], preempt_at_least_once)
    agreeing = sum(
        tuple(reply.output.token_ids) == case.request.forced and set(reply.overridden.items()) <= case.near_ties
        for case, reply in zip(cases, replies)
    )
    preemptions = engine.stats.preemptions
    summary = f"{agreeing} of {len(cases)} turns agree with the reference, after {preemptions} preemptions"
    if not preemptions:
        summary += ": every reply ended in its first round, so raise max_tokens"
    return {"passed": agreeing == len(cases) and preemptions > 0, "summary": summary, "preemptions": preemptions}


def release_caches(models: Models) -> None:
    """On a GPU, a new engine sizes its KV cache from the free memory, so earlier engines must give theirs back."""
    if models.device.type != "cpu":
        release_memory()


def _decode(
    engine: EngineCore, requests: Sequence[Request], on_delta: Callable[[Delta], None] | None = None
) -> list[Decoded]:
    decoded = {request: Decoded() for request in requests}

    def collect(delta: Delta) -> None:
        decoded[delta.request].add(delta)
        if on_delta:
            on_delta(delta)

    engine.complete(requests, collect)
    return list(decoded.values())


def _at_most(request: Request, tokens: int) -> Request:
    return copy_of(request, max_tokens=min(tokens, request.max_tokens))
