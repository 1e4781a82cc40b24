"""How often a guess turns out right, learned apart for each kind of evidence that it can rest on."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from .ngrams import Match

FIRST_GUESS_WEIGHT = 4  # in outcomes
REMEMBERED = 256  # outcomes; beyond that, old ones fade


class Evidence(NamedTuple):
    """It holds no text, so all partitions can learn together. There are a few hundred kinds."""

    source: str  # own, shared or grammar
    length: int  # of the n-gram that matched
    support: int  # 1 if the token followed it once, 2 if up to three times, 3 if more often
    majority: int  # 2 if no other token did, 1 if this one did more than half of the time, 0 otherwise
    agreement: int  # 1 if the other index guesses the same token, -1 if another, 0 if none


FORCED = Evidence("grammar", 0, 0, 0, 0)


def evidence_for(source: str, match: Match, other: Match | None) -> Evidence:
    support = 1 if match.votes == 1 else 2 if match.votes <= 3 else 3
    majority = 2 if match.votes == match.occurrences else int(2 * match.votes > match.occurrences)
    agreement = 0 if other is None else 1 if other.token == match.token else -1
    return Evidence(source, match.length, support, majority, agreement)


@dataclass(slots=True)
class _Rate:
    right: float  # the share of outcomes
    outcomes: int


class Trust:
    def __init__(self) -> None:
        self._rates: dict[Evidence, _Rate] = {}

    def of(self, evidence: Evidence) -> float:
        """The chance that a guess on such evidence is right."""
        if evidence not in self._rates:
            self._rates[evidence] = _Rate(_first_guess(evidence), FIRST_GUESS_WEIGHT)
        return self._rates[evidence].right

    def record(self, evidence: Evidence, was_right: bool) -> None:
        """Of a guess whose trust was asked for."""
        rate = self._rates[evidence]
        rate.outcomes = min(rate.outcomes + 1, REMEMBERED)
        rate.right += (was_right - rate.right) / rate.outcomes


def _first_guess(evidence: Evidence) -> float:
    """Until outcomes say otherwise: 0.2 for a match of one token, 0.43 for two, 0.79 for eight; less if contested."""
    if evidence == FORCED:
        return 1.0
    by_length = (evidence.length - 0.5) / (evidence.length + 1.5)
    return by_length * (evidence.majority + 2) / 4
