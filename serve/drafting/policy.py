"""Chooses each round's shape: the one that is expected to give the most tokens a second."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..shape import MAX_ROWS, PLAIN, Shape
from .costs import CostModel

# Steps of the draft model, and drafts.
TREES = ((1, 1), (1, 2), (2, 3), (2, 5), (3, 7), (4, 11), (5, 15), (6, 31))
HINTED_TREES = ((0, 1), (0, 3), (1, 5), (2, 7), (3, 11), (5, 15), (6, 31))  # a good hint needs no model at first
CHAINS = tuple(Shape(depth, depth) for depth in (1, 2, 3, 5, 7, 11))
HINT_DEPTH = 8
GOOD_HINTS = 3  # the grade from which HINTED_TREES apply
MEMORY = 0.993  # how much of the evidence about acceptance outlives a round
FIRST_GUESS, GUESS_WEIGHT = 0.4, 4.0  # until rounds say otherwise, draft i lands FIRST_GUESS / i of the time
EXPLORATION = 0.01  # share of the time that may go to trying other shapes


def shapes_allowed(
    depth: int | str, drafts: int | str, max_depth: int, branches: bool, lookup: bool
) -> list[list[Shape]]:
    """The shapes that the settings allow, smallest first; and a second such list, if any, for good hints."""
    if depth == 0 or max_depth == 0:
        return [[PLAIN]]
    if isinstance(depth, int):
        return [[Shape(depth, drafts if isinstance(drafts, int) and branches else depth)]]
    if isinstance(drafts, int):
        depths = range(1, min(drafts, max_depth, 6) + 1)
        return [[PLAIN, *(Shape(depth, drafts if branches else depth) for depth in depths)]]
    if not branches:
        return [[PLAIN, *CHAINS]]

    def tree(steps: int, drafts: int) -> Shape:
        steps = min(steps, max_depth)
        depth = min(drafts, HINT_DEPTH) if lookup else steps
        return Shape(depth, drafts, tail=depth - steps)

    families = (TREES, HINTED_TREES) if lookup else (TREES,)
    return [[PLAIN, *(tree(*size) for size in sizes)] for sizes in families]


class Outcome(NamedTuple):
    """One request's round."""

    path: Sequence[int]  # the accepted drafts, as nodes
    hinted: int  # how many of its first tokens the hint foretold

    def accepted_by(self, shape: Shape) -> int:
        """What a smaller shape would have accepted. Nodes are in order of promise, so it holds the first few."""
        hinted = min(self.hinted, shape.depth)
        if not shape.steps:
            return hinted
        reachable = self.path[: max(shape.steps, hinted)]
        return sum(node <= shape.drafts for node in reachable)


@dataclass(slots=True)
class Gain:
    """The drafts that a shape accepted beyond those of the next smaller one, and in how many tries."""

    accepted: float
    tries: float


class Policy:
    """Chooses among `shapes`, which are in order of size.

    Acceptance is learned apart for each grade of hint, and shared by all batch sizes. A round teaches about its own
    shape and every smaller one, so a larger one is tried now and then, as the budget for exploration allows.
    """

    def __init__(self, shapes: list[Shape], costs: CostModel) -> None:
        self.shapes, self.costs = shapes, costs
        self._gains: dict[int, list[Gain]] = defaultdict(self._first_guess)
        self.best = shapes[0]  # at the last choice, which may have explored another
        self._credit = 0.0  # in rounds
        self._explorations = 0

    def _first_guess(self) -> list[Gain]:
        gains = []
        for smaller, shape in zip([PLAIN, *self.shapes], self.shapes):
            chance = sum(FIRST_GUESS / draft for draft in range(smaller.drafts + 1, shape.drafts + 1))
            gains.append(Gain(chance * GUESS_WEIGHT, GUESS_WEIGHT))
        return gains

    def choose(self, grades: Sequence[int], padded: int) -> Shape:
        """`grades` has an entry for each request, and `padded` counts the requests with their padding."""
        shapes = [shape for shape in self.shapes if padded * shape.nodes <= MAX_ROWS]
        if len(shapes) == 1:
            self.best = shapes[0]
            return self.best
        rates = self._rates(shapes, grades, padded)
        best = rates.index(max(rates))
        self.best = shapes[best]
        # In turn: the next shape; the one after, since a deeper tree may pay where a wider one does not; and the one
        # before, whose cost may have been overrated.
        trial = max(0, min(best + (1, 2, -1)[self._explorations % 3], len(shapes) - 1))
        price = max(rates[best] / rates[trial] - 1, 4 * EXPLORATION) if trial != best else 0.0
        self._credit += EXPLORATION
        if self._credit < price:
            return self.best
        self._credit -= price
        self._explorations += 1
        return shapes[trial]

    def _rates(self, shapes: list[Shape], grades: Sequence[int], padded: int) -> list[float]:
        """Tokens a second for each shape."""
        groups = [(count, self._gains[grade]) for grade, count in Counter(grades).items()]
        tokens, rates = float(len(grades)), []
        for index, shape in enumerate(shapes):
            for count, gains in groups:
                tokens += count * gains[index].accepted / gains[index].tries
            rates.append(tokens / self.costs.seconds(padded, shape))
        return rates

    def record(self, shape: Shape, grades: Sequence[int], outcomes: Sequence[Outcome]) -> None:
        for grade in set(grades):
            for gain in self._gains[grade]:
                if gain.tries > 1:  # old evidence fades, but its verdict stands until there is new
                    gain.accepted, gain.tries = gain.accepted * MEMORY, gain.tries * MEMORY
        tried = self.shapes[1 : self.shapes.index(shape) + 1]
        for (grade, outcome), count in Counter(zip(grades, outcomes)).items():
            smaller = 0
            for gain, each in zip(self._gains[grade][1:], tried):
                accepted = outcome.accepted_by(each)
                gain.accepted, gain.tries = gain.accepted + count * (accepted - smaller), gain.tries + count
                smaller = accepted
