"""Combines the sampled replies with the measured costs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from ...options import EngineOptions
from ...shape import Shape
from .lookup_replay import LookupReplay
from .prefill import PrefillRate, TimedPrompt
from .result import Outlook, Prediction
from .rounds import RoundCosts
from .simulation import Simulation

ACCEPTANCE_LENGTHS = (1.25, 1.5, 1.75, 2.0, 2.5, 3.0, 3.5)
# The verdict assumes a head with this accuracy, which is an acceptance length of 2.2. Heads do better on repetitive
# traffic, so it also has at least lookup's accuracy plus this share of the rest.
GOOD_ACCURACY, GOOD_SHARE_OF_MISSES = 0.6, 0.4


class SampledTurn(NamedTuple):
    prompt: TimedPrompt
    reply: list[int]


def simulate(turns: Sequence[SampledTurn], options: EngineOptions, scale: float) -> Simulation:
    """Replay the turns in order. The whole traffic is `scale` times as large as they are."""
    replay = LookupReplay(options)
    drafts = [replay.drafts_along(prompt.request.prompt, reply, prompt.request) for prompt, reply in turns]
    return Simulation(drafts, _weights(turns, scale))


def _weights(turns: Sequence[SampledTurn], scale: float) -> list[float]:
    """Let the later turns stand for the traffic that did not run, since the first ones found the caches empty."""
    cold = math.ceil((len(turns) - 1) / 3)
    warm = len(turns) - cold
    return [1.0] * cold + [(len(turns) * scale - cold) / warm] * warm


def predict(
    turns: Sequence[SampledTurn], scale: float, simulation: Simulation, rate: PrefillRate, costs: RoundCosts, size: int
) -> Outlook:
    """Return the outlook for a server that always decodes `size` requests at once."""
    weighted = list(zip(turns, _weights(turns, scale)))
    prefill = sum(weight * rate.seconds(turn.prompt) for turn, weight in weighted)
    prefilled_tokens = sum(weight * (len(turn.prompt.tokens) - 1 - turn.prompt.cached) for turn, weight in weighted)
    prefill_with_head = prefill + prefilled_tokens * costs.head_prefill

    # Rounds were timed on shorter contexts if prompts had to be shortened. Prefill shows what the rest adds per node.
    context = sum(weight * len(reply) * (len(prompt.tokens) + len(reply) / 2) for (prompt, reply), weight in weighted)
    attention = rate.per_position * max(context / simulation.tokens - costs.context, 0)

    def per_request(seconds: float, nodes: int) -> float:
        return seconds / size + attention * (nodes + 1)

    head = {shape: per_request(seconds, shape.nodes) for shape, seconds in costs.head.items()}
    lookup = {
        Shape(shape.depth, shape.drafts, tail=shape.depth): per_request(seconds, shape.nodes)
        for shape, seconds in costs.lookup.items()
    }
    plain = prefill + simulation.tokens * per_request(costs.plain, 1)

    def with_head(accuracy: float) -> Prediction:
        seconds = prefill_with_head + simulation.seconds(head, accuracy, by_grade=size == 1)
        return Prediction(round(simulation.acceptance_length(accuracy), 3), plain / seconds)

    highest = simulation.acceptance_length(1.0)
    accuracies = [simulation.accuracy_for(length) for length in ACCEPTANCE_LENGTHS if length < highest - 0.1]
    beyond_lookup = simulation.lookup_accuracy + GOOD_SHARE_OF_MISSES * (1 - simulation.lookup_accuracy)
    at_best = min(prefill + simulation.seconds_at_best(lookup), prefill_with_head + simulation.seconds_at_best(head))
    return Outlook(
        batch_size=size,
        plain_tokens_per_second=simulation.tokens / plain,
        prefill_share=prefill / plain,
        lookup_speedup=plain / (prefill + simulation.seconds(lookup, 0.0, by_grade=size == 1)),
        best_speedup=plain / at_best,
        speedups=[with_head(accuracy) for accuracy in ([0.0, *accuracies, 1.0] if highest > 1 else [0.0])],
        good_head=with_head(max(GOOD_ACCURACY, beyond_lookup)),
    )
