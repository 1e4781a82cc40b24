"""Estimates the acceptance length with a confidence interval.

The rounds of one reply resemble each other, so the sampling unit is the prompt and not the round.
"""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

STUDENT_T = (12.706, 4.303, 3.182, 2.776, 2.571)  # for a 95% interval, at 1 to 5 degrees of freedom


@dataclass(frozen=True)
class PromptAcceptance:
    """The rounds and the accepted drafts of one prompt, summed over its turns."""

    prompt: int  # counted from 1
    id: str  # the row's own id, or else the prompt's number
    category: str | None
    question: str
    rounds: int
    accepted: int

    @property
    def length(self) -> float:
        return _length([self])


@dataclass(frozen=True)
class Acceptance:
    """The mean acceptance length at one draft shape, and the counts that it rests on."""

    shape: str  # such as "chain of 3, no lookup"
    mean: float
    interval: list[float] | None  # the two ends of the 95% interval, which needs at least two prompts
    num_prompts: int
    rounds: int
    by_position: list[float]
    prompts: list[PromptAcceptance]

    @staticmethod
    def over(prompts: Sequence[PromptAcceptance], accepted_by_position: Sequence[int], shape: str) -> Acceptance:
        """Summarize these prompts. `accepted_by_position[i]` counts the rounds that accepted at least i + 1 drafts."""
        mean, margin = _length(prompts), _margin(_residuals(prompts))
        rounds = sum(prompt.rounds for prompt in prompts)
        interval = None if margin is None else [max(mean - margin, 1.0), mean + margin]
        by_position = [count / rounds for count in accepted_by_position]
        return Acceptance(shape, mean, interval, len(prompts), rounds, by_position, list(prompts))

    @property
    def by_category(self) -> dict[str, float]:
        groups = defaultdict(list)
        for prompt in self.prompts:
            groups[prompt.category].append(prompt)
        return {category: _length(prompts) for category, prompts in groups.items() if category}

    @property
    def basis(self) -> str:
        """Describe the interval, the size of the sample and the draft shape."""
        spread = "95% interval {:.2f} to {:.2f}".format(*self.interval) if self.interval else "no interval"
        return f"{spread}; {counted(self.num_prompts, 'prompt')}, {counted(self.rounds, 'round')}; {self.shape}"

    def __str__(self) -> str:
        return f"{self.mean:.2f}  ({self.basis})"


class Difference(NamedTuple):
    """The difference between two acceptance lengths, with its 95% interval."""

    mean: float
    interval: list[float] | None

    def __str__(self) -> str:
        return f"{self.mean:+.2f}" + (" ({:+.2f} to {:+.2f})".format(*self.interval) if self.interval else "")


def paired_difference(one: Acceptance, baseline: Acceptance) -> Difference | None:
    """Return `one` minus `baseline` on the prompts that they share, or None if they share none.

    Pairing by prompt narrows the interval, because a prompt that is easy for both adds no spread.
    """
    shared = {prompt.prompt for prompt in one.prompts} & {prompt.prompt for prompt in baseline.prompts}
    if not shared:
        return None
    ours, theirs = ([prompt for prompt in each.prompts if prompt.prompt in shared] for each in (one, baseline))
    mean = _length(ours) - _length(theirs)
    margin = _margin([first - second for first, second in zip(_residuals(ours), _residuals(theirs))])
    return Difference(mean, None if margin is None else [mean - margin, mean + margin])


def counted(count: int, noun: str) -> str:
    """Return "1 prompt" or "2 prompts"."""
    return f"{count} {noun}{'s' * (count != 1)}"


def _length(prompts: Sequence[PromptAcceptance]) -> float:
    return 1 + sum(prompt.accepted for prompt in prompts) / sum(prompt.rounds for prompt in prompts)


def _residuals(prompts: Sequence[PromptAcceptance]) -> list[float]:
    """Return each prompt's residual. The acceptance length is a ratio of two sums, and varies as their mean does.

    For example, two prompts accept 10 drafts in 10 rounds and 10 drafts in 30. That is 0.5 drafts per round, which
    predicts 5 and 15 drafts. With 20 rounds per prompt on average, the residuals are 5 / 20 and -5 / 20.
    """
    drafts_per_round = _length(prompts) - 1
    rounds_per_prompt = statistics.fmean(prompt.rounds for prompt in prompts)
    return [(prompt.accepted - drafts_per_round * prompt.rounds) / rounds_per_prompt for prompt in prompts]


def _margin(residuals: Sequence[float]) -> float | None:
    """Return half the width of the 95% interval of the residuals' mean, or None if there are fewer than two."""
    freedom = len(residuals) - 1
    if freedom < 1:
        return None
    series = 1.96 + 2.4 / freedom + 3 / freedom**2  # beyond the table, this is within 0.5% of Student's t
    t = STUDENT_T[freedom - 1] if freedom <= len(STUDENT_T) else series
    return t * statistics.stdev(residuals) / math.sqrt(len(residuals))
