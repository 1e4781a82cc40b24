"""How often a guessed token turns out to be right, learned separately for each kind of evidence."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from .ngrams import CONTESTED, JUST_MISSED, NO_TOKEN, STATES, TOKEN_BITS, Integers

PRIOR_WEIGHT = 4  # the prior counts as this many outcomes
REMEMBERED = 256  # after this many outcomes, old ones start to fade
LOWEST = 1e-4  # a hit rate of 0 would mean that there is no guess
SOURCES = 2  # the request's own text, and the replies of its partition
RELATIONS = 3  # the other source guesses the same token, another token, or none
_DIFFERENCES = np.array([0, NO_TOKEN >> 1])  # these tell the relations apart by the XOR of both tokens


class HitRates:
    """The evidence for a guess is its source, its relation to the other source's guess, and its kind of match.

    Evidence holds no text, so the requests of all partitions can share what is learned about it.
    """

    def __init__(self, lengths: Sequence[int]) -> None:
        """Prepare for n-grams of these lengths, longest first."""
        by_kind = [_prior(length, state) for length in lengths for state in range(STATES)]
        # Two more kinds follow those of the table's matches.
        self.no_guess = len(by_kind) << TOKEN_BITS | NO_TOKEN
        self.forced = len(by_kind) + 1 << TOKEN_BITS  # add the token that a grammar forces to this
        by_kind += [0.0, 1.0]
        self.rates = np.array(by_kind * SOURCES * RELATIONS)
        self._outcomes = np.full(len(self.rates), PRIOR_WEIGHT)
        self._starts = np.arange(0, len(self.rates), len(by_kind)).reshape(SOURCES, RELATIONS)
        self._start_lists = self._starts.tolist()

    def evidence(self, matches: Integers, tokens: Integers) -> Integers:
        """Return the indices into `rates` for both sources' `matches` [2, B], whose tokens are `tokens`."""
        relations = _DIFFERENCES.searchsorted(tokens[0] ^ tokens[1])
        return (matches >> TOKEN_BITS) + self._starts.take(relations, 1)

    def evidence_of_one(self, own: int, shared: int) -> list[int]:
        """Return what `evidence` would for one request's matches."""
        difference = (own ^ shared) & NO_TOKEN
        relation = (difference > 0) + (difference > NO_TOKEN >> 1)
        return [(match >> TOKEN_BITS) + starts[relation] for match, starts in zip((own, shared), self._start_lists)]

    def record_one(self, evidence: int, was_right: bool) -> None:
        outcomes = self._outcomes[evidence] = min(self._outcomes.item(evidence) + 1, REMEMBERED)
        rate = self.rates.item(evidence)
        self.rates[evidence] = max(rate + (was_right - rate) / outcomes, LOWEST)

    def record(self, evidence: Integers, was_right: NDArray[np.bool_]) -> None:
        """Update the hit rates with the outcomes of these guesses."""
        tries = np.bincount(evidence).take(evidence)  # how many of the guesses share each one's evidence
        hits = np.bincount(evidence, was_right).take(evidence)
        outcomes = self._outcomes[evidence] = np.minimum(self._outcomes.take(evidence) + tries, REMEMBERED)
        rates = self.rates.take(evidence)
        self.rates[evidence] = np.maximum(rates + (hits - tries * rates) / np.maximum(outcomes, tries), LOWEST)


def _prior(length: int, state: int) -> float:
    """Return the hit rate to start from: 0.2 for a match of one token, 0.43 for two and 0.73 for six.

    It is lower if other tokens have followed the n-gram too.
    """
    by_length = (length - 0.5) / (length + 1.5)
    return by_length * (0.5 if state >= JUST_MISSED else 0.75 if state >= CONTESTED else 1)
