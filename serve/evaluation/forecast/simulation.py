"""Counts the rounds that known replies would take, with lookup's real drafts and a head of a given accuracy.

A head's *accuracy* is the probability that its first choice is right. With a chain of 3, an accuracy of 0.5 gives an
acceptance length of 1 + 0.5 + 0.25 + 0.125, less what the ends of replies cut off.
"""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from ....base.stats import STANDARD_DEPTH
from ...options import MAX_DEPTH
from ...shape import Shape

Array = NDArray[np.float64]
# A real tree spends its nodes where the head is confident, which is worth this factor on the odds that a node is right.
# With it, the tokens per round are within 6% of a weak head's on chat, and of a strong head's on templated replies.
CONFIDENCE_GAIN = 1.3
CHOICES = 5  # a head's later choices are so seldom right that they are left out
HIT_COUNTS = np.arange(MAX_DEPTH + 1)


class Simulation:
    """Holds an entry for each token of each reply, which describes a round that would start at that token."""

    def __init__(self, replies: Sequence[Sequence[tuple[int, int]]], weights: Sequence[float]) -> None:
        """Take the n-gram draft's grade and its number of right tokens at each position, and a weight per reply."""
        self._lengths, self._weights = [len(reply) for reply in replies], np.array(weights, float)
        self._grades, self._hits = np.array([entry for reply in replies for entry in reply]).T
        self._starts = np.cumsum([0, *self._lengths[:-1]])
        self._token_weights = np.repeat(self._weights, self._lengths)
        later_tokens = np.concatenate([np.arange(length)[::-1] for length in self._lengths])
        self._has_room = later_tokens[:, None] > np.arange(MAX_DEPTH)  # a reply's last token is never a draft
        self.tokens = float(self._token_weights.sum())
        self.lookup_accuracy = float(np.average(self._hits > 0, weights=self._token_weights))

    def acceptance_length(self, accuracy: float) -> float:
        """Return what an evaluation would report for a head of this accuracy, with a chain of 3 and no lookup."""
        at_least = [*(accuracy**count for count in range(STANDARD_DEPTH + 1)), 0.0]
        exactly = [one - following for one, following in itertools.pairwise(at_least)]
        rounds = [0.0] * len(exactly)  # the expected rounds for a reply of each length, after those that are over
        for _ in range(max(self._lengths)):
            rounds.append(1 + sum(chance * rounds[-1 - count] for count, chance in enumerate(exactly)))
        return self.tokens / float(np.array(rounds[len(exactly) - 1 :])[self._lengths] @ self._weights)

    def accuracy_for(self, acceptance_length: float) -> float:
        return _bisect(lambda accuracy: self.acceptance_length(accuracy) < acceptance_length)

    def seconds(self, costs: Mapping[Shape, float], accuracy: float, by_grade: bool) -> float:
        """Return the time of all rounds, if each takes the shape that gives the most tokens per second.

        A single request gets the best shape for its n-gram draft's grade. A batch shares one shape.
        """
        shapes, seconds = list(costs), np.array(list(costs.values()))
        groups = self._grades if by_grade else np.zeros_like(self._grades)
        rounds = self._token_weights
        for _ in range(2):  # the second pass knows where rounds start, which is seldom inside a run of right drafts
            at_least = np.stack([self._accepting(shape, accuracy, rounds) for shape in shapes])
            tokens = (1 + at_least.sum(2)) * rounds
            rates = np.stack([np.bincount(groups, each) for each in tokens]) / seconds[:, None]
            chosen = rates.argmax(0)[groups]
            rounds = self._rounds(at_least[chosen, np.arange(len(chosen))])
        return float(rounds @ seconds[chosen])

    def seconds_at_best(self, costs: Mapping[Shape, float]) -> float:
        """Return the time of all rounds if every draft were accepted, and each round took the best shape."""
        least = [0.0]  # for a reply of each length
        for length in range(1, max(self._lengths) + 1):
            least.append(min(each + least[max(length - shape.depth - 1, 0)] for shape, each in costs.items()))
        return float(np.array(least)[self._lengths] @ self._weights)

    def _accepting(self, shape: Shape, accuracy: float, rounds: Array) -> Array:
        """Return the probabilities [tokens, MAX_DEPTH] that a round at each token accepts at least 1, 2... drafts."""
        head = _HeadChoices(accuracy, self.lookup_accuracy)
        at_least = np.zeros(self._has_room.shape)
        for grade in np.unique(self._grades):
            here = self._grades == grade
            hits = self._hits[here]
            frequencies = np.bincount(hits, rounds[here] + 1e-9, minlength=len(HIT_COUNTS))
            at_least[here] = _grow_tree(shape, frequencies / frequencies.sum(), head)[hits]
        return at_least * self._has_room

    def _rounds(self, at_least: Array) -> Array:
        """Return the expected number of rounds that start at each token."""
        exactly = -np.diff(at_least, prepend=1, append=0)
        rounds = np.zeros(len(exactly) + MAX_DEPTH + 1)
        ends = self._starts + self._lengths
        for start, end, weight in zip(self._starts, ends, self._weights):
            rounds[start] = weight  # this replaces what the previous reply's last rounds added
            for at in range(start, end):
                rounds[at + 1 : at + MAX_DEPTH + 2] += rounds[at] * exactly[at]
        return rounds[: len(exactly)]


class _HeadChoices:
    """The probability that each of a head's choices is right, depending on what lookup did at the same token.

    The tokens that lookup gets right are easier for a head too, and the more so the more repetitive the traffic is. If
    lookup misses one token in five, the head's odds on the other four are taken to be five times those on the fifth.
    """

    def __init__(self, accuracy: float, lookup_accuracy: float) -> None:
        accuracy = _with_odds_times(accuracy, CONFIDENCE_GAIN)

        def on_hits(on_misses: float) -> float:
            return _with_odds_times(on_misses, 1 / max(1 - lookup_accuracy, 0.01))

        on_misses = _bisect(lambda rate: lookup_accuracy * on_hits(rate) + (1 - lookup_accuracy) * rate < accuracy)
        self.first_on_hits = on_hits(on_misses)
        self.on_misses, self.overall = _by_rank(on_misses), _by_rank(accuracy)

    def children(self, depth: int, frequencies: Array) -> Array:
        """Return the probability [hit counts, CHOICES] that each child of a right node at this depth is right too.

        The first two children are the n-gram draft's token and the head's first choice, the likelier one first.
        """
        hit, miss = frequencies[depth + 1 :].sum(), frequencies[depth]
        if hit * (1 - self.first_on_hits) > miss * self.on_misses[0]:
            on_hit, on_miss = [1.0, 0.0], [0.0, self.on_misses[0]]
        else:
            on_hit, on_miss = [self.first_on_hits, 1 - self.first_on_hits], [self.on_misses[0], 0.0]
        children = np.zeros((len(HIT_COUNTS), CHOICES))
        children[:depth] = self.overall  # the path has left the n-gram draft
        children[depth] = [*on_miss, *self.on_misses[1:-1]]
        children[depth + 1 :, :2] = on_hit
        return children


def _grow_tree(shape: Shape, frequencies: Array, head: _HeadChoices) -> Array:
    """Choose the likeliest nodes, as `TreeDrafter` does. `frequencies` says how often lookup has 0, 1, 2... hits.

    Return the probabilities [hit counts, MAX_DEPTH] that at least 1, 2... of those nodes are accepted.
    """
    at_least = np.zeros((len(HIT_COUNTS), MAX_DEPTH))
    candidates: list[tuple[float, int, int, Array]] = []
    order = itertools.count()  # this breaks ties
    depth, is_right = 0, np.ones(len(HIT_COUNTS))
    for _ in range(shape.drafts):
        if depth < shape.depth:
            children = head.children(depth, frequencies).T if depth < shape.steps else [depth < HIT_COUNTS]
            for child in children[: shape.fan]:
                path_is_right = is_right * child
                heapq.heappush(candidates, (-float(frequencies @ path_is_right), next(order), depth + 1, path_is_right))
        if not candidates:
            break
        _, _, depth, is_right = heapq.heappop(candidates)
        at_least[:, depth - 1] += is_right
    return at_least


def _with_odds_times(probability: float, factor: float) -> float:
    return factor * probability / (1 + (factor - 1) * probability)


def _by_rank(accuracy: float) -> list[float]:
    """Return the probability that each choice is right. Choice n has 1 / n of the accuracy, if those before are not."""
    chances, wrong = [], 1.0
    for rank in range(1, CHOICES + 1):
        chances.append(wrong * accuracy / rank)
        wrong -= chances[-1]
    return chances


def _bisect(is_too_low: Callable[[float], bool]) -> float:
    """Return the lowest probability that is not too low."""
    low, high = 0.0, 1.0
    for _ in range(20):
        middle = (low + high) / 2
        low, high = (middle, high) if is_too_low(middle) else (low, middle)
    return high if low else 0.0
