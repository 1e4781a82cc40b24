"""Says, from one head's reports on two targets, whether the head should be trained further for the changed one."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from .advice import HARDLY_ANY, MIN_PROMPTS
from .estimate import counted, paired_difference
from .results import OTHER_ROUNDING, SAME_WEIGHTS, Results

NOTABLE_LOSS = 0.03  # as a share of the acceptance length, to which the speed is about proportional


class RefreshAdvice(NamedTuple):
    target: str  # of the two, the one that is further from the target that the head was trained on
    refresh: bool | None  # None if these prompts do not decide it
    text: str


def advise_on_refresh(first: Results, second: Results, command_for: Callable[[str], str]) -> RefreshAdvice:
    """Judge by the paired difference. `command_for` gives the command that refreshes the head for a target."""
    original, changed = sorted((first, second), key=_distance_from_training)
    name, original_name = changed.setup.target, original.setup.target
    before, after = original.acceptance, changed.acceptance
    difference = paired_difference(after, before) if before and after else None
    if before is None or after is None or difference is None:
        text = f"No prompt ran in the engine on both {original_name} and {name}, so there is no advice on a refresh."
        return RefreshAdvice(name, None, text)
    prompts = min(before.num_prompts, after.num_prompts)
    if difference.interval is None or prompts < MIN_PROMPTS:
        text = f"To tell whether {name} needs a refresh takes at least {MIN_PROMPTS} prompts, and this had {prompts}."
        return RefreshAdvice(name, None, text)
    if max(before.mean, after.mean) < 1 + HARDLY_ANY:
        text = (
            f"Hardly a draft is accepted on {original_name} either, so the change of target is not the cause. The head "
            f"needs more training on such requests: {command_for(name)}"
        )
        return RefreshAdvice(name, True, text)

    low, high = difference.interval
    loss, largest_loss = -difference.mean / before.mean, -low / before.mean
    lengths = f"the acceptance length is {after.mean:.2f} there, and {before.mean:.2f} on {original_name}"
    if high < 0 and loss >= NOTABLE_LOSS:
        text = (
            f"Refresh the head for {name}: {lengths}, a loss of {loss:.0%}. Train on other requests than these "
            f"prompts: {command_for(name)}"
        )
        return RefreshAdvice(name, True, text)
    if high < 0 or largest_loss < NOTABLE_LOSS:
        size = f"a loss of only {loss:.1%}" if high < 0 else f"which rules out a loss of {NOTABLE_LOSS:.0%}"
        return RefreshAdvice(name, False, f"The head needs no refresh for {name}: {lengths}, {size}.")
    text = (
        f"These {counted(prompts, 'prompt')} do not show whether {name} needs a refresh: {lengths}, but the loss may "
        f"be anything up to {largest_loss:.0%}. Four times as many --prompts would halve the interval."
    )
    return RefreshAdvice(name, None, text)


def _distance_from_training(report: Results) -> int:
    weights = report.diagnosis.target_weights if report.diagnosis else None
    return 0 if weights == SAME_WEIGHTS else 1 if weights == OTHER_ROUNDING else 2
