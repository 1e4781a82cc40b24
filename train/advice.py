"""Reads a run's learning curve: whether the head overfits, and whether more data or more steps would help.

A small run is mostly noise. So the verdict gives advice only if the steps and the held-out rows suffice for it.
"""

from __future__ import annotations

import math
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from ..serve.evaluation import CurvePoint
from .recipe import Recipe

FEW_STEPS = 50  # A shorter run has hardly left the learning rate's warm-up.
AMPLE_STEPS = 200  # In a shorter run, a curve that levels off shows only the learning rate's decay.
MIN_HELD_OUT = 8  # examples
OVERFITTING_RATIO = 1.3  # A head overfits if it gains this many times more on training rows than on held-out rows.
STILL_RISING = 0.02  # Acceptance is still rising if it gains this share in the second half of the run.
NOISE = 0.05  # A smaller difference in acceptance length means nothing.


@dataclass(frozen=True)
class Learning:
    """A learning curve of at least two points, and the size of the run behind it."""

    points: Sequence[CurvePoint]
    steps_per_epoch: int
    held_out_examples: int
    margin: float | None  # half the width of the held-out acceptance length's 95% interval, if it is known

    @property
    def _noise(self) -> float:
        """Return how far the held-out figure may be off, which is infinite if too few examples were held out."""
        return self.margin if self.margin is not None and self.held_out_examples >= MIN_HELD_OUT else math.inf

    def _has_gap(self, noise: float) -> bool:
        """Gains count from step 0, since the two sets of rows may differ from the start, as in a warm start."""
        first, last = self.points[0], self.points[-1]
        held_out_gain, training_gain = last.held_out - first.held_out, last.training - first.training
        return training_gain > max(OVERFITTING_RATIO * held_out_gain, held_out_gain + max(noise, NOISE), NOISE)

    @property
    def is_overfitted(self) -> bool:
        """A run that has seen no example twice has not run out of data, whatever the gap."""
        steps = self.points[-1].step
        gap_noise = math.sqrt(2) * self._noise  # Both figures are measured on the same number of examples.
        return steps >= FEW_STEPS and steps > self.steps_per_epoch and self._has_gap(gap_noise)

    def verdict(self, recipe: Recipe, samples: int) -> str:
        """Say what would help a run on this many samples, with the command that extends it in that way."""
        last = self.points[-1]
        halfway = min(self.points[:-1], key=lambda point: abs(point.step - last.step / 2))
        rise = last.held_out - halfway.held_out
        change = f"from {halfway.held_out:.2f} at step {halfway.step} to {last.held_out:.2f} at step {last.step}"
        more_steps = f"To extend this run: {_extending(recipe)} --max-steps {max(2 * last.step, AMPLE_STEPS)}"
        if last.step < FEW_STEPS and recipe.head.start is None:
            return f"More steps would help: a new head needs hundreds, and this one had {last.step}. {more_steps}"
        if self.is_overfitted:
            return (
                f"More data would help most: the acceptance length is {last.training:.2f} on rows that the head "
                f"trained on, and {last.held_out:.2f} on held-out rows. {_way_to_more_data(recipe, samples)}"
            )
        may_overfit = last.step > self.steps_per_epoch and self._has_gap(0)
        if last.step >= FEW_STEPS and math.isfinite(self._noise) and not may_overfit:
            # Both points are measured on the same examples, so their difference varies less than either does.
            if rise > max(STILL_RISING * halfway.held_out, self._noise / 2):
                return f"More steps would help: held-out acceptance was still rising, {change}. {more_steps}"
            if last.held_out < 1 + NOISE:
                return f"The head has learned almost nothing: held-out acceptance went {change}."
            if rise < STILL_RISING * halfway.held_out and last.step >= max(AMPLE_STEPS, self.steps_per_epoch):
                return f"That is enough: held-out acceptance has levelled off, and went {change}."
        rows = "row" if self.held_out_examples == 1 else "rows"
        return (
            f"This run is too small to tell what would help: acceptance on {self.held_out_examples} held-out {rows} "
            f"went {change}."
        )


def _extending(recipe: Recipe) -> str:
    return f"train-head --output {shlex.quote(str(recipe.folder))} --resume"


def _way_to_more_data(recipe: Recipe, samples: int) -> str:
    command = f"{_extending(recipe)} --num-samples {2 * samples}"
    if recipe.data.path is None:
        return f"To extend this run: {command}"
    return f"To extend this run, see that --data has more rows after the first {samples}, and then use: {command}"
