"""The learning curve, and what it says to do next."""

from __future__ import annotations

from collections.abc import Sequence

from ...serve.evaluation.report import CurvePoint, LearningCurve

POINTS = 6  # after step 0, at least
MEMORISED = 1.3  # how many times more it gains on its training rows than on held-out ones
STILL_RISING = 0.02  # of the held-out acceptance length, over the second half of the run
NOISE = 0.05  # a smaller difference between training and held-out rows means nothing


def learning_curve(points: Sequence[CurvePoint]) -> LearningCurve | None:
    return LearningCurve(list(points), _verdict(points)) if len(points) > 1 else None


def _verdict(points: Sequence[CurvePoint]) -> str:
    """Gains count from step 0, since the two sets of rows may differ from the start, as they do for a warm start."""
    first, last = points[0], points[-1]
    halfway = min(points[:-1], key=lambda point: abs(point.step - last.step / 2))
    held_out_gain, training_gain = last.held_out - first.held_out, last.training - first.training
    if training_gain > max(MEMORISED * held_out_gain, held_out_gain + NOISE):
        return (
            f"More data would help most: the head accepts {last.training:.2f} on rows that it trained on, and "
            f"{last.held_out:.2f} on held-out ones."
        )
    change = f"from {halfway.held_out:.2f} at step {halfway.step} to {last.held_out:.2f} at step {last.step}"
    if last.held_out > halfway.held_out * (1 + STILL_RISING):
        return f"More steps would help: held-out acceptance was still rising, {change}."
    if last.held_out < 1 + NOISE:
        return f"More steps would help: the head has hardly begun to learn, and went {change}."
    return f"That is enough: held-out acceptance has levelled off, and went {change}."
