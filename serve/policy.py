"""Chooses each round's shape from what drafting has lately cost and earned."""

from __future__ import annotations

import math
import statistics
from collections import defaultdict, deque

from .tree import PLAIN, Shape

TREES = (Shape(1, 1), Shape(2, 3), Shape(3, 5), Shape(4, 7), Shape(5, 11), Shape(5, 15), Shape(6, 31))
CHAINS = tuple(Shape(depth, depth) for depth in (1, 2, 3, 5, 7, 11))
MAX_ROWS = 512  # far past the point where verifying stops being free
MEMORY = 0.993  # how much of the evidence about acceptance outlives a round
PROBE_BUDGET = 0.01  # share of the time that may go to trying a larger shape


def ladder_for(depth: int | str, drafts: int | str, max_depth: int, branches: bool) -> list[Shape]:
    """The shapes that the settings allow, smallest first."""
    if depth == 0 or max_depth == 0:
        return [PLAIN]
    if isinstance(depth, int):
        return [Shape(depth, drafts if isinstance(drafts, int) and branches else depth)]
    if isinstance(drafts, int):
        return [PLAIN, *(Shape(d, drafts if branches else d) for d in range(1, min(drafts, max_depth, 6) + 1))]
    return [PLAIN, *(Shape(min(shape.depth, max_depth), shape.drafts) for shape in (TREES if branches else CHAINS))]


class Policy:
    """Picks the rung of a ladder of shapes with the most tokens a second, and now and then tries its neighbours.

    Both estimates are paired comparisons, so a machine or a text that drifts does not mislead them. Cost comes from
    consecutive rounds on different rungs. Gain comes from every round at or above a rung: a tree's nodes are in
    order of promise, so the accepted path shows what each smaller tree would have accepted.
    """

    def __init__(self, ladder: list[Shape]) -> None:
        self.ladder = ladder
        # By batch size, then rung: log(time of this rung / time of the rung below).
        self._steps: dict[int, list[deque[float]]] = defaultdict(lambda: [deque(maxlen=9) for _ in ladder])
        # By situation, then rung: the extra drafts it accepted over the rung below, and out of how many rounds.
        self._gains: dict[int, list[list[float]]] = defaultdict(lambda: [[0.0, 0.0] for _ in ladder])
        self._since_probe: dict[tuple[int, int], int] = defaultdict(int)
        self._previous: tuple[int, int, float] | None = None

    def shapes_for(self, requests: int) -> list[Shape]:
        return self.ladder[:1] + [shape for shape in self.ladder[1:] if requests * (shape.drafts + 1) <= MAX_ROWS]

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
                return self.ladder[best + 1 if self._previous and self._previous[:2] == (requests, best) else best]
            loss = rates[best] / rates[best + 1] - 1
            if self._since_probe[key] >= max(4, loss / PROBE_BUDGET):
                self._since_probe[key] = 0
                return self.ladder[best + 1]
        return self.ladder[best - 1 if best and self._since_probe[key] % 32 == 31 else best]

    def record(self, shape: Shape, situation: int, seconds: float | None, paths: list[list[int]]) -> None:
        """`paths` holds each request's accepted nodes; `seconds` is None for a round that took unusually long."""
        rung, requests, gains = self.ladder.index(shape), len(paths), self._gains[situation]
        below = 0
        for index in range(1, len(self.ladder)):
            gains[index] = [value * MEMORY for value in gains[index]]
            if index <= rung:
                smaller = self.ladder[index]
                accepted = sum(node <= smaller.drafts for path in paths for node in path[: smaller.depth])
                gains[index] = [gains[index][0] + (accepted - below) / requests, gains[index][1] + 1]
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
