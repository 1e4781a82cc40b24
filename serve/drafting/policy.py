"""Choosing the shape for each round that is expected to give the most tokens per second."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..options import MAX_DEPTH
from ..shape import MAX_ROWS, PLAIN, Shape
from .costs import CostModel

# Each pair is a number of passes of the draft model and a number of drafts.
TREES = ((1, 1), (1, 2), (2, 3), (2, 5), (3, 7), (4, 11), (5, 15), (6, 31))
NGRAM_TREES = ((0, 1), (0, 3), (1, 5), (2, 7), (3, 11), (5, 15), (6, 31))  # the first two run no model
# A block head drafts all depths in one pass, so its trees may be nearly as deep as they are large.
BLOCK_TREES = ((1, 1), (1, 2), (2, 3), (4, 5), (6, 7), (10, 11), (14, 15), (MAX_DEPTH, 31))
NGRAM_BLOCK_TREES = (*NGRAM_TREES[:2], *BLOCK_TREES[3:])
CHAINS = tuple(Shape(depth, depth) for depth in (1, 2, 3, 5, 7, 11))
NGRAM_DEPTH = 8
GOOD_GRADE = 3  # NGRAM_TREES are used when the n-gram drafts' mean grade is at least this
DECAY = 0.993  # the share of the evidence about acceptance that is kept after each round
PRIOR, PRIOR_WEIGHT = 0.4, 4.0  # the prior is that draft i is accepted with probability PRIOR / i
EXPLORATION = 0.01  # the share of the time that may be spent on trying other shapes


def shapes_allowed(
    depth: int | str, drafts: int | str, max_depth: int, branches: bool, lookup: bool, drafts_block: bool = False
) -> list[list[Shape]]:
    """Return the shapes that the options allow, smallest first.

    The result holds one list of shapes, or two if rounds with good n-gram drafts have shapes of their own.
    """
    if depth == 0 or max_depth == 0:
        return [[PLAIN]]
    if isinstance(depth, int):
        return [[Shape(depth, drafts if isinstance(drafts, int) and branches else depth)]]
    if isinstance(drafts, int):
        offered = (1, 2, 3, 4, 6, 8, 12, MAX_DEPTH) if drafts_block else range(1, 7)
        depths = sorted({min(depth, drafts, max_depth) for depth in offered})
        return [[PLAIN, *(Shape(depth, drafts if branches else depth) for depth in depths)]]
    if not branches:
        return [[PLAIN, *CHAINS]]

    def tree(steps: int, drafts: int) -> Shape:
        steps = min(steps, max_depth)
        depth = max(steps, min(drafts, NGRAM_DEPTH)) if lookup else steps
        return Shape(depth, drafts, tail=depth - steps)

    trees, ngram_trees = (BLOCK_TREES, NGRAM_BLOCK_TREES) if drafts_block else (TREES, NGRAM_TREES)
    families = (trees, ngram_trees) if lookup else (trees,)
    return [[PLAIN, *(tree(*size) for size in sizes)] for sizes in families]


class Outcome(NamedTuple):
    """What one request accepted in a round."""

    path: Sequence[int]  # the accepted drafts, as nodes
    ngram_hits: int  # how many of the round's first tokens the n-gram draft predicted

    def accepted_by(self, shape: Shape) -> int:
        """Return how many drafts a smaller shape would have accepted.

        Nodes are numbered from most to least likely, so a smaller tree holds the first few of them.
        """
        ngram_hits = min(self.ngram_hits, shape.depth)
        if not shape.steps:
            return ngram_hits
        reachable = self.path[: max(shape.steps, ngram_hits)]
        return sum(node <= shape.drafts for node in reachable)


@dataclass(slots=True)
class Gain:
    """How many more drafts a shape accepted than the next smaller shape would have, and in how many tries."""

    accepted: float
    tries: float


class Policy:
    """Chooses among `shapes`, which are in order of size.

    Acceptance is learned separately for each grade of n-gram draft, and is shared by all batch sizes. A round gives
    evidence about its own shape and every smaller one, but none about larger shapes. So a larger one is tried from time
    to time, as the budget for exploration allows.
    """

    def __init__(self, shapes: list[Shape], costs: CostModel) -> None:
        self.shapes, self.costs = shapes, costs
        self._gains: dict[int, list[Gain]] = defaultdict(self._prior)
        self.best = shapes[0]  # the best shape at the last choice, even if another was returned to explore it
        self._budget = 0.0  # the unspent budget for exploration, in rounds
        self._explorations = 0

    def _prior(self) -> list[Gain]:
        gains = []
        for smaller, shape in zip([PLAIN, *self.shapes], self.shapes):
            chance = sum(PRIOR / draft for draft in range(smaller.drafts + 1, shape.drafts + 1))
            gains.append(Gain(chance * PRIOR_WEIGHT, PRIOR_WEIGHT))
        return gains

    def choose(self, grades: Sequence[int], padded: int) -> Shape:
        """Return the shape for a round. `grades` has one entry per request, and `padded` also counts the padding."""
        shapes = [shape for shape in self.shapes if padded * shape.nodes <= MAX_ROWS]
        if len(shapes) == 1:
            self.best = shapes[0]
            return self.best
        rates = self._rates(shapes, grades, padded)
        best = rates.index(max(rates))
        self.best = shapes[best]
        # Three neighbours are explored in turn: the next shape, the one after it (a deeper tree may pay where a wider
        # one does not), and the previous shape (its cost may have been overestimated).
        explored = max(0, min(best + (1, 2, -1)[self._explorations % 3], len(shapes) - 1))
        price = max(rates[best] / rates[explored] - 1, 4 * EXPLORATION) if explored != best else 0.0
        self._budget += EXPLORATION
        if self._budget < price:
            return self.best
        self._budget -= price
        self._explorations += 1
        return shapes[explored]

    def _rates(self, shapes: list[Shape], grades: Sequence[int], padded: int) -> list[float]:
        """Return the expected tokens per second for each shape."""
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
                if gain.tries > 1:  # old evidence fades, but its ratio stays the same until new evidence comes
                    gain.accepted, gain.tries = gain.accepted * DECAY, gain.tries * DECAY
        tried = self.shapes[1 : self.shapes.index(shape) + 1]
        for (grade, outcome), count in Counter(zip(grades, outcomes)).items():
            smaller = 0
            for gain, each in zip(self._gains[grade][1:], tried):
                accepted = outcome.accepted_by(each)
                gain.accepted, gain.tries = gain.accepted + count * (accepted - smaller), gain.tries + count
                smaller = accepted
