"""The engine's arms of an evaluation, on one copy of the weights, and the checks that run on them alone."""

from __future__ import annotations

import itertools
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..core import Core
from ..loading import Models
from ..options import EngineOptions
from ..params import SamplingParams
from ..request import Output, Request


@dataclass(frozen=True)
class Case:
    """One turn, as the reference answered it."""

    prompt: list[int]
    reply: list[int]
    excused: set[tuple[int, int]]  # the positions and tokens that count as near-ties


class Arms:
    def __init__(self, models: Models, options: EngineOptions, max_tokens: int) -> None:
        self.models, self.options = models, options
        self.greedy = SamplingParams(temperature=0, max_tokens=max_tokens)
        self.cores = {"plain": Core(models, replace(options, num_speculative_tokens=0, tree_nodes="auto"))}
        if options.lookup and (models.head is not None or models.draft_model is not None):
            self.cores["lookup"] = Core(models, options, with_model=False)
        self.cores["speculative"] = Core(models, options)

    def run(
        self,
        core: Core,
        prompts: list[list[int]],
        params: SamplingParams | None = None,
        forced: Sequence[list[int]] = (),
    ) -> tuple[list[Request], list[Output], float]:
        requests = [core.new_request(prompt, params or self.greedy) for prompt in prompts]
        for request, tokens in zip(requests, forced):
            request.forced = tokens
        started = time.perf_counter()
        outputs = core.complete(requests)
        return requests, outputs, time.perf_counter() - started

    def warm_up(self, prompts: list[list[int]]) -> None:
        """Let kernels compile and the policy learn its costs, leaving nothing in the prefix cache."""
        for core in self.cores.values():
            self.run(core, prompts, replace(self.greedy, max_tokens=min(48, self.greedy.max_tokens or 48)))
            core.scheduler.pool.drop_cached()

    def sampling_check(self, cases: list[Case]) -> dict[str, Any]:
        """Seeded sampling must give the same tokens with and without drafts."""
        params = replace(
            self.greedy, temperature=0.8, top_p=0.95, seed=0, max_tokens=min(32, self.greedy.max_tokens or 32)
        )
        prompts = [case.prompt for case in cases[:4]]
        plain, speculative = (self.run(self.cores[arm], prompts, params)[1] for arm in ("plain", "speculative"))
        same = sum(one == other and one.error is None for one, other in zip(plain, speculative))
        promised = self.models.device.type == "cuda" or self.models.dtype.itemsize > 2  # not for 16 bits on a CPU
        return {
            "passed": same == len(prompts) or not promised,
            "summary": f"{same} of {len(prompts)} seeded replies equal plain decoding's",
        }

    def stress_check(self, cases: list[Case]) -> dict[str, Any]:
        """All turns at once, prefilled in small chunks, in a pool so small that requests are preempted."""
        longest = max(len(case.prompt) for case in cases) + (self.greedy.max_tokens or 0)
        options = replace(self.options, kv_cache_tokens=3 * longest // 2, max_num_batched_tokens=13, block_size=4)
        core = Core(self.models, options)
        requests, outputs, _ = self.run(core, [case.prompt for case in cases], forced=[case.reply for case in cases])
        good = sum(
            output.token_ids == case.reply and set(request.overridden.items()) <= case.excused
            for case, request, output in zip(cases, requests, outputs)
        )
        preemptions = core.stats.preemptions
        summary = f"{good} of {len(cases)} turns agree with the reference, after {preemptions} preemptions"
        return {"passed": good == len(cases), "summary": summary, "preemptions": preemptions}

    def sweep(self, cases: list[Case], batch_size: int) -> dict[str, float]:
        prompts = [case.prompt for case in itertools.islice(itertools.cycle(cases), batch_size)]
        self.warm_up(prompts)
        tokens, seconds = dict.fromkeys(self.cores, 0), dict.fromkeys(self.cores, 0.0)
        for arm in ("plain", "speculative", "speculative", "plain"):
            _, outputs, elapsed = self.run(self.cores[arm], prompts)
            self.cores[arm].scheduler.pool.drop_cached()
            tokens[arm] += sum(len(output.token_ids) for output in outputs)
            seconds[arm] += elapsed
        plain, speculative = (tokens[arm] / seconds[arm] for arm in ("plain", "speculative"))
        return {"batch_size": batch_size, "plain": plain, "speculative": speculative, "speedup": speculative / plain}
