"""The progress of a whole run: one bar on a terminal, or plain lines in a log.

Each part of a run reports through `stage`, which shows nothing outside `showing_progress`.
"""

from __future__ import annotations

import contextlib
import logging
import sys
import time
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

Phase = Literal["text", "training", "evaluation"]
SECONDS_BETWEEN_LINES = 30
SECONDS_BETWEEN_REDRAWS = 0.2
RELIABLE_SHARE = 0.15  # Once this share of a stage is done, its own rate predicts better than the first estimate.
MIN_UNITS_FOR_RATE = 3  # A stage that has no estimate goes by its own rate after this many steps.


@dataclass
class RunClock:
    """When the run started, and what is known about when it will end."""

    started: float
    deadline: float | None
    expected: dict[Phase, float] = field(default_factory=dict)  # the seconds for each phase that has not begun


_clock: ContextVar[RunClock | None] = ContextVar("clock", default=None)


class Stage(tqdm):
    """Counts the work of one stage, but draws the elapsed and the remaining time of the whole run."""

    def __init__(self, clock: RunClock | None, expected_seconds: float | None, **options: Any) -> None:
        self.clock, self.expected_seconds = clock, expected_seconds
        self.note = ""  # It is shown after the count.
        self.on_terminal = sys.stderr.isatty()
        interval = SECONDS_BETWEEN_REDRAWS if self.on_terminal else SECONDS_BETWEEN_LINES
        super().__init__(
            disable=clock is None, leave=False, dynamic_ncols=True, mininterval=interval, miniters=0, **options
        )

    def __str__(self) -> str:
        assert self.clock is not None
        count = f"{self.n}/{self.total}" if self.total else self.n
        details = ", ".join(filter(None, (count and f"{count} {self.unit}s", self.note)))
        text = f"{self.desc}: {details}" if details else self.desc
        elapsed, left = time.monotonic() - self.clock.started, self._seconds_left(self.clock)
        if left is not None:
            text += f" (about {duration_in_words(left)} to go)"
        if not self.on_terminal:
            return f"[{self.format_interval(elapsed)}] {text}"
        share_done = 0 if left is None else elapsed / (elapsed + left)
        layout = "{percentage:3.0f}%|{bar:16}| {elapsed} {desc}"
        return self.format_meter(share_done, 1, elapsed, self.format_dict["ncols"], text, bar_format=layout)

    def display(self, msg: str | None = None, pos: int | None = None) -> Any:
        if self.on_terminal:
            return super().display(msg, pos)
        if msg is None:  # tqdm passes an empty message to erase the bar, which a log does not need.
            print(self, file=sys.stderr, flush=True)
        return False

    def _seconds_left(self, clock: RunClock) -> float | None:
        """Return the time until the run ends, or None if nothing predicts it yet."""
        if clock.deadline is not None:
            return max(0.0, clock.deadline - time.monotonic())
        later_phases = sum(clock.expected.values())
        if self.expected_seconds is None:
            return later_phases or None
        elapsed, done = self.format_dict["elapsed"], self.n - self.initial
        needed = RELIABLE_SHARE * ((self.total or 0) - self.initial) if self.expected_seconds else MIN_UNITS_FOR_RATE
        if self.total and done >= max(1, needed):
            return later_phases + elapsed * max(0, self.total - self.n) / done
        return later_phases + max(0.0, self.expected_seconds - elapsed) if self.expected_seconds else None


def stage(label: str, total: int | None = None, unit: str = "", done: int = 0, phase: Phase | None = None) -> Stage:
    """Start showing a stage; use it in a `with` statement. `phase` names the estimate that covers it, if any does."""
    clock, expected_seconds = _clock.get(), None
    if clock is not None and phase is not None:
        # Without an estimate, only training's own rate says when the run will end, since little follows it.
        expected_seconds = clock.expected.pop(phase, 0.0 if phase == "training" else None)
    return Stage(clock, expected_seconds, desc=label, total=total, unit=unit, initial=done)


def expect(seconds_by_phase: dict[Phase, float], deadline: float | None = None) -> None:
    """Tell the display how long each phase should take, or when a run with a time budget will end."""
    if clock := _clock.get():
        clock.expected, clock.deadline = seconds_by_phase, deadline


@contextlib.contextmanager
def showing_progress(started: float) -> Iterator[None]:
    from transformers.utils import logging as transformers_logging

    with contextlib.ExitStack() as stack:
        stack.callback(_clock.reset, _clock.set(RunClock(started, None)))
        if transformers_logging.is_progress_bar_enabled():  # It would draw its own bar for each model that it loads.
            transformers_logging.disable_progress_bar()
            stack.callback(transformers_logging.enable_progress_bar)
        if sys.stderr.isatty():
            stack.enter_context(logging_redirect_tqdm([logging.getLogger("drafthead")]))
        yield


def duration_in_words(seconds: float) -> str:
    """Round a duration to what an estimate can tell, such as "40 seconds", "12 minutes" or "3.5 hours"."""
    if seconds < 100:
        return f"{max(2, round(seconds))} seconds"
    if seconds < 100 * 60:
        return f"{round(seconds / 60)} minutes"
    if seconds < 48 * 3600:
        return f"{seconds / 3600:.1f} hours"
    return f"{seconds / 86400:.1f} days"
