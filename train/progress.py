"""The progress of a whole run: one bar on a terminal, or plain lines in a log.

Each part of a run reports through `stage` and `spending`, which do nothing outside `showing_progress`.
"""

from __future__ import annotations

import contextlib
import logging
import sys
import time
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

Phase = Literal["text", "features", "training", "evaluation"]
SECONDS_BETWEEN_LINES = 30
SECONDS_BETWEEN_REDRAWS = 0.2
Activity = Literal["loading", "text", "planning", "optimizer steps", "learning curve", "evaluation", "other"]
ESTIMATE_STEPS = 4  # In predicting the rest of training, the first estimate counts as much as this many real steps.
MIN_STEPS_FOR_RATE = 3  # Without an estimate, training goes by its own rate after this many steps.


@dataclass
class RunClock:
    """When the run started, how it has spent its time, and what is known about when it will end."""

    started: float
    deadline: float | None = None
    expected: dict[Phase, float] = field(default_factory=dict)  # the seconds for each phase that has not begun
    text_head_start: float = 0.0  # what the replies that were generated for the estimate save the text phase
    spent: dict[Activity, float] = field(default_factory=lambda: dict.fromkeys(get_args(Activity), 0.0))
    activity: Activity = "loading"

    def switch_to(self, activity: Activity) -> Activity:
        """Book the time since the last switch, and return the activity that has ended."""
        ended, self.activity = self.activity, activity
        self.spent[ended] += time.monotonic() - self.started - sum(self.spent.values())
        return ended


_clock: ContextVar[RunClock | None] = ContextVar("clock", default=None)


class Stage(tqdm):
    """Counts the work of one stage, but draws the elapsed and the remaining time of the whole run."""

    def __init__(self, clock: RunClock | None, expected_seconds: float | None, **options: Any) -> None:
        self.clock, self.expected_seconds = clock, expected_seconds
        self._measured_seconds: float | None = None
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
            return later_phases if "training" in clock.expected else None
        own_seconds = self._own_seconds_left(self.expected_seconds)
        return None if own_seconds is None else later_phases + own_seconds

    def _own_seconds_left(self, expected: float) -> float | None:
        """Correct the stage's estimate by the speed that it has shown so far."""
        elapsed = self.format_dict["elapsed"]
        if self.unit != "step" or not self.total:
            return max(0.0, (self._measured_seconds or expected) - elapsed)
        done, left = self.n - self.initial, max(0, self.total - self.n)
        if not expected:
            return elapsed * left / done if done >= MIN_STEPS_FOR_RATE else None
        expected_per_step = expected / max(1, self.total - self.initial)
        return left * (elapsed + ESTIMATE_STEPS * expected_per_step) / (done + ESTIMATE_STEPS)

    def has_reached(self, share: float) -> None:
        """Predict the stage's time from this share of its work. Texts differ too much for their count to predict it."""
        if self.clock is not None and self.expected_seconds is not None:
            head_start = self.clock.text_head_start
            self._measured_seconds = (head_start + self.format_dict["elapsed"]) / share - head_start


def stage(label: str, total: int | None = None, unit: str = "", done: int = 0, phase: Phase | None = None) -> Stage:
    """Start showing a stage; use it in a `with` statement. `phase` names the estimate that covers it, if any does."""
    clock, expected_seconds = _clock.get(), None
    if clock is not None and phase is not None:
        # Without an estimate, only training's own rate says when the run will end, since little follows it.
        expected_seconds = clock.expected.pop(phase, 0.0 if phase == "training" else None)
    return Stage(clock, expected_seconds, desc=label, total=total, unit=unit, initial=done)


def expect(seconds_by_phase: dict[Phase, float], deadline: float | None = None, text_head_start: float = 0) -> None:
    """Tell the display how long each phase should take, or when a run with a time budget will end."""
    if clock := _clock.get():
        clock.expected, clock.deadline, clock.text_head_start = seconds_by_phase, deadline, text_head_start


def expect_evaluation(seconds: float) -> None:
    if clock := _clock.get():
        clock.expected["evaluation"] = seconds


@contextlib.contextmanager
def spending(activity: Activity) -> Iterator[None]:
    """Book this block's time under `activity`, except what a block inside it books."""
    clock = _clock.get() or RunClock(0.0)
    outer = clock.switch_to(activity)
    try:
        yield
    finally:
        clock.switch_to(outer)


def seconds_spent() -> dict[Activity, float]:
    """Return how the command has spent all its time so far."""
    clock = _clock.get()
    assert clock is not None
    clock.switch_to(clock.activity)
    return dict(clock.spent)


def describe_spending(spent: dict[Activity, float]) -> str:
    total = sum(spent.values())
    shares = (f"{activity} {seconds / total:.0%}" for activity, seconds in spent.items() if seconds >= 0.005 * total)
    return f"Time spent: {tqdm.format_interval(total)}, of which {', '.join(shares)}."


@contextlib.contextmanager
def showing_progress(started: float) -> Iterator[None]:
    from transformers.utils import logging as transformers_logging

    with contextlib.ExitStack() as stack:
        stack.callback(_clock.reset, _clock.set(RunClock(started)))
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
    if seconds < 235:  # Whole minutes would be off by up to a quarter.
        return f"{round(seconds, -1):.0f} seconds"
    if seconds < 100 * 60:
        return f"{round(seconds / 60)} minutes"
    if seconds < 48 * 3600:
        return f"{seconds / 3600:.1f} hours"
    return f"{seconds / 86400:.1f} days"
