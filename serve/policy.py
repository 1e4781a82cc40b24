"""Chooses each round's shape from what drafting has lately cost and earned."""

from __future__ import annotations

import math
import statistics
from collections import defaultdict, deque
from dataclasses import dataclass

from .tree import PLAIN, Shape

# Each rung's steps of the drafter's model, and its drafts.
TREES = ((1, 1), (1, 3), (2, 3), (3, 5), (4, 7), (5, 11), (5, 15), (6, 31))
HINTED_TREES = ((0, 1), (0, 3), (0, 5), (1, 7), (3, 11), (5, 15), (6, 31))  # a good hint needs no model at first
GOOD_HINTS = 2  # the situation from which those apply: hints that are right half the time
HINT_DEPTH = 8
CHAINS = tuple(Shape(depth, depth) for depth in (1, 2, 3, 5, 7, 11))
MAX_ROWS = 512  # far past the point where verifying stops being free
MEMORY = 0.993  # how much of the evidence about acceptance outlives a round
FIRST_GUESS = (2.0, 4.0)  # first drafts accepted, and tried: so that one early miss does not end drafting
PROBE_BUDGET = 0.01  # share of the time that may go to trying a larger shape


def ladders_for(depth: int | str, drafts: int | str, max_depth: int, branches: bool, lookup: bool) -> list[list[Shape]]:
    """The shapes that the settings allow, smallest first; and a second ladder, if any, for rounds with good hints."""
    if depth == 0 or max_depth == 0:
        return [[PLAIN]]
    if isinstance(depth, int):
        return [[Shape(depth, drafts if isinstance(drafts, int) and branches else depth)]]
    if isinstance(drafts, int):
        return [[PLAIN, *(Shape(d, drafts if branches else d) for d in range(1, min(drafts, max_depth, 6) + 1))]]
    if not branches:
        return [[PLAIN, *CHAINS]]

    def tree(steps: int, drafts: int) -> Shape:
        steps = min(steps, max_depth)
        depth = min(drafts, HINT_DEPTH) if lookup else steps
        return Shape(depth, drafts, depth - steps)

    return [[PLAIN, *(tree(*rung) for rung in rungs)] for rungs in ((TREES, HINTED_TREES) if lookup else (TREES,))]


@dataclass(frozen=True)
class Outcome:
    """What one request's round shows about the shapes below the one that ran."""

    path: list[int]  # the accepted nodes
    hinted: int  # how many of its first tokens the hint foretold

    def accepted_by(self, shape: Shape) -> int:
        hinted = min(self.hinted, shape.depth)
        return sum(node <= shape.drafts for node in self.path[: max(shape.steps, hinted)]) if shape.steps else hinted


class Policy:
    """Hands each round to the ladder for its situation: the mean trust in its hints, in quarters."""

    def __init__(self, ladders: list[list[Shape]]) -> None:
        self.ladders = [Ladder(shapes) for shapes in ladders]
        self.shapes = [shape for shapes in ladders for shape in shapes]

    def ladder(self, situation: int) -> Ladder:
        return self.ladders[-1 if situation >= GOOD_HINTS else 0]


class Ladder:
    """Picks the rung with the most tokens a second, and now and then tries its neighbours.

    Both estimates are paired comparisons, so a machine or a text that drifts does not mislead them. Cost comes from
    consecutive rounds on different rungs. Gain comes from every round at or above a rung: a tree's nodes are in
    order of promise, so the accepted path shows what each smaller tree would have accepted.
    """

    def __init__(self, shapes: list[Shape]) -> None:
        self.shapes = shapes
        # By batch size, then rung: log(time of this rung / time of the rung below).
        self._steps: dict[int, list[deque[float]]] = defaultdict(lambda: [deque(maxlen=9) for _ in shapes])
        # By situation, then rung: the extra drafts it accepted over the rung below, and out of how many tries.
        self._gains: dict[int, list[list[float]]] = defaultdict(
            lambda: [list(FIRST_GUESS) if rung == 1 else [0.0, 0.0] for rung in range(len(shapes))]
        )
        self._since_probe: dict[tuple[int, int], int] = defaultdict(int)
        self._probes: dict[tuple[int, int], int] = defaultdict(int)
        self._previous: tuple[int, int, float] | None = None

    def shapes_for(self, requests: int) -> list[Shape]:
        return self.shapes[:1] + [shape for shape in self.shapes[1:] if requests * (shape.drafts + 1) <= MAX_ROWS]

    def choose(self, requests: int, situation: int) -> Shape:
        """`situation` tells apart rounds that are known beforehand to accept differently."""
        count = len(self.shapes_for(requests))
        steps, gains = self._steps[requests.bit_length()], self._gains[situation]
        rates, tokens, cost = [1.0], 1.0, 1.0
        for rung in range(1, count):
            if not steps[rung]:
                break
            tokens += gains[rung][0] / max(gains[rung][1], 1)
            cost *= math.exp(self._step(steps[rung]))
            rates.append(tokens / cost)
        best = max(range(len(rates)), key=rates.__getitem__)
        key = (requests.bit_length(), situation)
        self._since_probe[key] += 1
        if best + 1 < count:
            if len(steps[best + 1]) < 2:  # its cost is unknown: alternate with it
                return self.shapes[best + 1 if self._previous and self._previous[:2] == (requests, best) else best]
            # Every other try skips a rung: a wider tree may earn nothing where a deeper one would.
            probe = min(best + 1 + self._probes[key] % 2, count - 1)
            known = min(probe, len(rates) - 1)
            loss = (rates[best] / rates[known] - 1) * self.shapes[probe].drafts / self.shapes[known].drafts
            if self._since_probe[key] >= max(4, loss / PROBE_BUDGET):
                self._since_probe[key], self._probes[key] = 0, self._probes[key] + 1
                return self.shapes[probe]
        return self.shapes[best - 1 if best and self._since_probe[key] % 32 == 31 else best]

    def record(self, shape: Shape, situation: int, seconds: float | None, outcomes: list[Outcome]) -> None:
        """`seconds` is None for a round that took unusually long."""
        rung, requests, gains = self.shapes.index(shape), len(outcomes), self._gains[situation]
        below = 0
        for index in range(1, len(self.shapes)):
            gains[index] = [value * MEMORY for value in gains[index]]
            if index <= rung:
                accepted = sum(outcome.accepted_by(self.shapes[index]) for outcome in outcomes)
                gains[index] = [gains[index][0] + accepted - below, gains[index][1] + requests]
                below = accepted
        if seconds and self._previous and self._previous[0] == requests and self._previous[1] != rung:
            (low, quick), (high, slow) = sorted([self._previous[1:], (rung, seconds)])
            steps = self._steps[requests.bit_length()]
            if all(steps[low + 1 : high]):
                steps[high].append(math.log(slow / quick) - sum(map(self._step, steps[low + 1 : high])))
        self._previous = (requests, rung, seconds) if seconds else None

    @staticmethod
    def _step(samples: deque[float]) -> float:
        return max(statistics.median_low(samples), 0.01)  # more work is never free, whatever the noise says
