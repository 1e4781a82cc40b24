"""Estimates the acceptance length with a confidence interval.

The rounds of one reply resemble each other, so the sampling unit is the prompt and not the round.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...base.stats import margin_of_mean, ratio_residuals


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
        mean, margin = _length(prompts), margin_of_mean(_residuals(prompts))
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
    margin = margin_of_mean([first - second for first, second in zip(_residuals(ours), _residuals(theirs))])
    return Difference(mean, None if margin is None else [mean - margin, mean + margin])


def counted(count: int, noun: str) -> str:
    """Return "1 prompt" or "2 prompts"."""
    return f"{count} {noun}{'s' * (count != 1)}"


def _length(prompts: Sequence[PromptAcceptance]) -> float:
    return 1 + sum(prompt.accepted for prompt in prompts) / sum(prompt.rounds for prompt in prompts)


def _residuals(prompts: Sequence[PromptAcceptance]) -> list[float]:
    return ratio_residuals([(prompt.accepted, prompt.rounds) for prompt in prompts])
