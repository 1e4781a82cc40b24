"""How an evaluation shares out a time limit. Without a limit, every deadline is infinitely far."""

from __future__ import annotations

import math
from time import monotonic

# The engine's part is not measured until the reference is gone, so the time kept for it is a guess. It then takes as
# many prompts as fit, which absorbs the error.
LOADING_SHARE = 0.15  # of the limit
ENGINE_COST = 0.4  # of all its arms, against the reference's on the same prompts
ENGINE_SHARE = 0.7  # of the limit, at most


class Deadline:
    def __init__(self, seconds: float = math.inf) -> None:
        self.seconds, self._started = seconds, monotonic()

    @property
    def is_set(self) -> bool:
        return self.seconds < math.inf

    @property
    def spent(self) -> float:
        return monotonic() - self._started

    @property
    def left(self) -> float:
        return self.seconds - self.spent

    def fitting(self, seconds_each: float) -> int | float:
        """How many more pieces of work end closest to the deadline."""
        return max(0, round(self.left / max(seconds_each, 1e-6))) if self.is_set else math.inf

    def for_reference(self, seconds_for_all: float = math.inf) -> Deadline:
        """When the reference must stop, given how long it would take over every prompt."""
        if not self.is_set:
            return self
        engine_needs = LOADING_SHARE * self.seconds + ENGINE_COST * seconds_for_all
        return Deadline(self.left - min(engine_needs, ENGINE_SHARE * self.seconds))
