"""Acceptance length as an estimate. Rounds of one reply are alike, so the prompt is the sampling unit."""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

STUDENT_T = (12.706, 4.303, 3.182, 2.776, 2.571)  # for 95%, from 1 degree of freedom on


@dataclass(frozen=True)
class PromptAcceptance:
    """One prompt, over all its turns."""

    prompt: int  # counted from 1
    id: str  # the row's own, or else its place
    category: str | None
    question: str
    rounds: int
    accepted: int  # drafts

    @property
    def length(self) -> float:
        return _length([self])


@dataclass(frozen=True)
class Acceptance:
    """The mean acceptance length at one shape."""

    shape: str  # in words
    mean: float
    interval: list[float] | None  # 95%, low and high; one prompt gives none
    num_prompts: int
    rounds: int
    by_position: list[float]
    prompts: list[PromptAcceptance]

    @staticmethod
    def over(prompts: Sequence[PromptAcceptance], accepted_by_position: Sequence[int], shape: str) -> Acceptance:
        """`accepted_by_position[i]` counts the rounds that accepted at least i + 1 drafts."""
        mean, margin = _length(prompts), _margin(_residuals(prompts))
        rounds = sum(prompt.rounds for prompt in prompts)
        interval = None if margin is None else [max(mean - margin, 1.0), mean + margin]
        by_position = [count / rounds for count in accepted_by_position]
        return Acceptance(shape, mean, interval, len(prompts), rounds, by_position, list(prompts))

    @staticmethod
    def from_json(saved: dict[str, Any]) -> Acceptance:
        return replace(Acceptance(**saved), prompts=[PromptAcceptance(**prompt) for prompt in saved["prompts"]])

    @property
    def by_category(self) -> dict[str, float]:
        groups = defaultdict(list)
        for prompt in self.prompts:
            groups[prompt.category].append(prompt)
        return {category: _length(prompts) for category, prompts in groups.items() if category}

    @property
    def basis(self) -> str:
        """What the mean rests on."""
        spread = "95% interval {:.2f} to {:.2f}".format(*self.interval) if self.interval else "no interval"
        return f"{spread}; {counted(self.num_prompts, 'prompt')}, {counted(self.rounds, 'round')}; {self.shape}"

    def __str__(self) -> str:
        return f"{self.mean:.2f}  ({self.basis})"


class Difference(NamedTuple):
    """Of two acceptance lengths."""

    mean: float
    interval: list[float] | None  # 95%

    def __str__(self) -> str:
        return f"{self.mean:+.2f}" + (" ({:+.2f} to {:+.2f})".format(*self.interval) if self.interval else "")


def paired_difference(one: Acceptance, baseline: Acceptance) -> Difference | None:
    """`one` minus `baseline`, on the prompts that both have. A prompt that is easy for both adds no spread."""
    shared = {prompt.prompt for prompt in one.prompts} & {prompt.prompt for prompt in baseline.prompts}
    if not shared:
        return None
    ours, theirs = ([prompt for prompt in each.prompts if prompt.prompt in shared] for each in (one, baseline))
    mean = _length(ours) - _length(theirs)
    margin = _margin([first - second for first, second in zip(_residuals(ours), _residuals(theirs))])
    return Difference(mean, None if margin is None else [mean - margin, mean + margin])


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _length(prompts: Iterable[PromptAcceptance]) -> float:
    accepted, rounds = map(sum, zip(*((prompt.accepted, prompt.rounds) for prompt in prompts)))
    return 1 + accepted / rounds


def _residuals(prompts: Sequence[PromptAcceptance]) -> list[float]:
    """Each prompt's pull on the mean, which is a ratio of two sums. The mean varies as the mean of these does.

    Prompts that accept 10 drafts in 10 rounds and 10 in 30 give 0.5 drafts a round. That foretells 5 and 15 drafts,
    so with 20 rounds a prompt, the residuals are 5 / 20 and -5 / 20.
    """
    drafts_a_round = _length(prompts) - 1
    rounds_a_prompt = statistics.fmean(prompt.rounds for prompt in prompts)
    return [(prompt.accepted - drafts_a_round * prompt.rounds) / rounds_a_prompt for prompt in prompts]


def _margin(residuals: Sequence[float]) -> float | None:
    """Half the width of the 95% interval of their mean. Past the table, the series for t is within 0.5%."""
    freedom = len(residuals) - 1
    if freedom < 1:
        return None
    t = STUDENT_T[freedom - 1] if freedom <= len(STUDENT_T) else 1.96 + 2.4 / freedom + 3 / freedom**2
    return t * statistics.stdev(residuals) / math.sqrt(len(residuals))
