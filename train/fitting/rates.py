"""The learning rate at each step, as a share of its peak. This module loads no torch, because the recipe reads it."""

from __future__ import annotations

import math
from collections.abc import Callable

FINAL_DECAY = 0.2  # The constant schedule decays over this share of the steps.

# Each takes the share of the steps that are done.
SCHEDULES: dict[str, Callable[[float], float]] = {
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "constant": lambda done: min(1.0, (1 - done) / FINAL_DECAY),
}


def learning_rate_share(step: int, total: int, warmup: int, schedule: str = "linear") -> float:
    """Return the share of the peak rate at `step`, counted from 0. It rises linearly and then follows `schedule`."""
    return min(warmup_share(step, total, warmup), SCHEDULES[schedule](step / total))


def warmup_share(step: int, total: int, warmup: int) -> float:
    """Return how far the rate may have risen at `step`. The warm-up takes at most a quarter of the steps."""
    return (step + 1) / max(1, min(warmup, total // 4))
