"""Extends a run: with more steps, epochs or samples, it goes on from its checkpoint instead of being refused."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from ..recipe import Recipe, Settings

# An extension may change these keys, which would otherwise have to stay as they are.
LENGTH_KEYS = ("train.max_steps", "train.epochs", "train.schedule")


class TextGrowth(NamedTuple):
    """The sizes of a text that is a run's earlier text with more samples."""

    earlier_samples: int
    earlier_examples: int
    samples: int


@dataclass(frozen=True)
class Extension:
    """A run's latest extension. run.json stores it, so it is resumed as any run is."""

    step: int  # the step of the checkpoint that it goes on from
    steps: int | None  # the new total, or None if the epochs decide it
    added_epochs: int = 0  # If they do, it makes at least this many more passes over the text.
    text_step: int = 0  # the step at which the text last grew, and a new epoch began
    first_examples: int | None = None  # the examples that the text had before it first grew

    def total_steps(self, recipe: Recipe, steps_per_epoch: int) -> int:
        if self.steps is not None:
            return self.steps
        return max(recipe.train.epochs * steps_per_epoch, self.step + self.added_epochs * steps_per_epoch)


def plan_extension(
    before: Settings, now: Settings, earlier: Extension | None, step: int, growth: TextGrowth | None
) -> Extension | None:
    """Return how a run at `step` goes on with the settings `now`, or None if they ask for no more than `before`."""
    max_steps, earlier_max_steps = now["train.max_steps"], before["train.max_steps"]
    added_epochs = now["train.epochs"] - before["train.epochs"]
    if max_steps is not None and max_steps != earlier_max_steps:
        # An extension that is under way may also be shortened, in case it was mistyped.
        is_longer = max_steps > (step if earlier or earlier_max_steps is None else earlier_max_steps)
        if not is_longer:
            return None
        extension = Extension(step, max_steps)
    elif max_steps is not None and growth:  # The steps grow with the samples, which would otherwise go unused.
        planned = earlier.steps if earlier and earlier.steps else max_steps
        extension = Extension(step, math.ceil(planned * growth.samples / growth.earlier_samples))
    elif max_steps is None and (growth or added_epochs > 0):
        extension = Extension(step, None, max(1, added_epochs))
    else:
        return None
    if earlier:
        extension = replace(extension, text_step=earlier.text_step, first_examples=earlier.first_examples)
    if growth:
        first_examples = extension.first_examples or growth.earlier_examples
        extension = replace(extension, text_step=step, first_examples=first_examples)
    return extension
