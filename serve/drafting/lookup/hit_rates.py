"""How often a guessed token turns out to be right, learned separately for each kind of match."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from .ngrams import Match

PRIOR_WEIGHT = 4  # the prior counts as this many outcomes
REMEMBERED = 256  # after this many outcomes, old ones start to fade


class Evidence(NamedTuple):
    """The kind of match that a guess rests on. There are a few hundred kinds.

    It holds no text, so the requests of all partitions can share what is learned about it.
    """

    source: str  # own, shared or grammar
    length: int  # the length of the n-gram that matched
    support: int  # 1 if the token followed the n-gram once, 2 if up to three times, 3 if more often
    majority: int  # 2 if no other token did, 1 if this one did more than half of the time, 0 otherwise
    agreement: int  # 1 if the other index guesses the same token, -1 if another, 0 if none


FORCED_BY_GRAMMAR = Evidence("grammar", 0, 0, 0, 0)


def evidence_for(source: str, match: Match, other: Match | None) -> Evidence:
    support = 1 if match.votes == 1 else 2 if match.votes <= 3 else 3
    majority = 2 if match.votes == match.occurrences else int(2 * match.votes > match.occurrences)
    agreement = 0 if other is None else 1 if other.token == match.token else -1
    return Evidence(source, match.length, support, majority, agreement)


@dataclass(slots=True)
class _Rate:
    right: float  # the share of outcomes that were hits
    outcomes: int


class HitRates:
    def __init__(self) -> None:
        self._rates: dict[Evidence, _Rate] = {}

    def of(self, evidence: Evidence) -> float:
        """Return the probability that a guess with this evidence is right."""
        if evidence not in self._rates:
            self._rates[evidence] = _Rate(_prior(evidence), PRIOR_WEIGHT)
        return self._rates[evidence].right

    def record(self, evidence: Evidence, was_right: bool) -> None:
        """Update the hit rate for this kind of match. `of` must have been called for it before."""
        rate = self._rates[evidence]
        rate.outcomes = min(rate.outcomes + 1, REMEMBERED)
        rate.right += (was_right - rate.right) / rate.outcomes


def _prior(evidence: Evidence) -> float:
    """Return the hit rate to start from: 0.2 for a match of one token, 0.43 for two and 0.79 for eight.

    It is lower if other tokens have followed the n-gram too.
    """
    if evidence == FORCED_BY_GRAMMAR:
        return 1.0
    by_length = (evidence.length - 0.5) / (evidence.length + 1.5)
    return by_length * (evidence.majority + 2) / 4
