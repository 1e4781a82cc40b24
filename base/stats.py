"""The engine's counters, and the definition of acceptance that serving, training and evaluation share.

A round verifies some draft tokens, and emits those that the target accepts plus one token of the target's own.
"""

from __future__ import annotations

import math
import statistics
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

STANDARD_DEPTH = 3  # heads are judged by their acceptance length with a chain of this many drafts
STUDENT_T = (12.706, 4.303, 3.182, 2.776, 2.571)  # for a 95% interval, at 1 to 5 degrees of freedom


@dataclass
class Stats:
    """Running totals over every request that an engine has served."""

    rounds_by_accepted: Counter[int] = field(default_factory=Counter)  # how many rounds accepted 0, 1, 2... drafts
    drafts: int = 0  # rounds that had at least one draft token
    draft_tokens: int = 0
    model_rounds: int = 0  # rounds in which the head or draft model ran, and no n-gram draft had the first token right
    model_hits: int = 0  # how many of those rounds accepted a draft
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    preemptions: int = 0
    failed_requests: int = 0
    max_depth: int = 0

    @property
    def rounds(self) -> int:
        return self.rounds_by_accepted.total()

    @property
    def accepted_tokens(self) -> int:
        return sum(accepted * rounds for accepted, rounds in self.rounds_by_accepted.items())

    @property
    def mean_acceptance_length(self) -> float:
        """Return the tokens per round, which is 1 + accepted drafts / rounds. Rounds without a draft count too."""
        return 1 + self.accepted_tokens / max(self.rounds, 1)

    @property
    def accepted_by_position(self) -> list[int]:
        """Return a list whose entry i is the number of rounds that accepted at least i + 1 drafts."""
        counts = self.rounds_by_accepted.items()
        return [sum(rounds for accepted, rounds in counts if accepted > at) for at in range(self.max_depth)]

    @property
    def acceptance_by_position(self) -> list[float]:
        """Return a list whose entry i is the share of rounds that accepted at least i + 1 drafts."""
        return [count / max(self.rounds, 1) for count in self.accepted_by_position]

    def since(self, earlier: Stats) -> Stats:
        """Return what has been counted since the copy `earlier` was made."""
        changes = {name: value - getattr(earlier, name) for name, value in vars(self).items()}
        return replace(Stats(**changes), max_depth=self.max_depth)

    def copy(self) -> Stats:
        return self.since(Stats())


@dataclass
class HeldOutStats(Stats):
    """The rounds of several examples."""

    margin: float | None = None  # half the width of the acceptance length's 95% interval, which needs two examples


class Ratio(NamedTuple):
    """A ratio of two sums over samples, such as accepted drafts per round over prompts, with its 95% interval."""

    value: float  # 0 if there are no samples
    margin: float | None  # half the width of the interval, which needs at least two samples
    samples: int
    total: float  # the sum of the denominators

    @staticmethod
    def of(pairs: Sequence[tuple[float, float]]) -> Ratio:
        """Estimate it from each sample's numerator and denominator."""
        numerators, total = sum(pair[0] for pair in pairs), sum(pair[1] for pair in pairs)
        if not total:
            return Ratio(0.0, None, 0, 0)
        return Ratio(numerators / total, margin_of_mean(ratio_residuals(pairs)), len(pairs), total)

    @property
    def low(self) -> float:
        return -math.inf if self.margin is None else self.value - self.margin

    @property
    def high(self) -> float:
        return math.inf if self.margin is None else self.value + self.margin


def ratio_residuals(pairs: Sequence[tuple[float, float]]) -> list[float]:
    """Return each sample's residual. A ratio of two sums varies as the mean of these does.

    For example, two prompts accept 10 drafts in 10 rounds and 10 drafts in 30. That is 0.5 drafts per round, which
    predicts 5 and 15 drafts. With 20 rounds per prompt on average, the residuals are 5 / 20 and -5 / 20.
    """
    mean_numerator, mean_denominator = map(statistics.fmean, zip(*pairs))
    ratio = mean_numerator / mean_denominator
    return [(numerator - ratio * denominator) / mean_denominator for numerator, denominator in pairs]


def margin_of_mean(values: Sequence[float]) -> float | None:
    """Return half the width of the 95% interval of the values' mean, or None if there are fewer than two."""
    freedom = len(values) - 1
    if freedom < 1:
        return None
    series = 1.96 + 2.4 / freedom + 3 / freedom**2  # beyond the table, this is within 0.5% of Student's t
    t = STUDENT_T[freedom - 1] if freedom <= len(STUDENT_T) else series
    return t * statistics.stdev(values) / math.sqrt(len(values))


def teacher_forced_rounds(
    text: Sequence[int], choices: Sequence[int], reply: range, drafts_from: Callable[[int], Sequence[int]]
) -> Counter[int]:
    """Replay the engine's rounds over a known reply, and count them by how many drafts they accept.

    `reply` holds the reply's positions in `text`, and `choices` has the target's greedy choice at each position.
    `drafts_from(position)` returns the chain that the head drafts for that position and the following ones.
    If the text is the target's own greedy reply, the result equals what the engine counts.

        text      a  b | c  d  e  f  g
        round 1          c  d  x          accepts 2 drafts, and the target adds e
        round 2                   f  g    accepts 1, since a reply's last token always counts as the target's
    """
    rounds: Counter[int] = Counter()
    start = reply.start
    while start < reply.stop:
        accepted = 0
        for position, draft in zip(range(start, reply.stop - 1), drafts_from(start)):
            if draft != choices[position]:
                break
            accepted += 1
            if draft != text[position]:  # the deeper drafts continue the text, so they do not follow from this one
                break
        rounds[accepted] += 1
        start += accepted + 1
    return rounds
