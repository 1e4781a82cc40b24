"""One display for a whole run: a bar on a terminal, and plain lines in a log.

Work reports to it through `stage`, and says nothing if no run is showing its progress.
"""

from __future__ import annotations

import contextlib
import logging
import sys
import time
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from .durations import in_words

SECONDS_BETWEEN_LINES = 30
SECONDS_BETWEEN_REDRAWS = 0.2
TRUSTED_SHARE = 0.15  # of a stage; until that much is done, its own rate says less than the estimate


@dataclass
class Stage:
    label: str
    total: int | None
    unit: str
    done: int = 0
    note: str = ""  # shown after the count
    display: Display | None = None
    started: float = field(default_factory=time.monotonic)
    _counted: int = 0  # the part of `done` that was done since it started

    def update(self, count: int = 1) -> None:
        self.done += count
        self._counted += count
        if self.display:
            self.display.show(self)

    def seconds_left(self, expected: float) -> float:
        """`expected` is an estimate for all of it."""
        elapsed = time.monotonic() - self.started
        if not self.total or self._counted < TRUSTED_SHARE * self.total:
            return max(0.0, expected - elapsed)
        return elapsed * max(0, self.total - self.done) / self._counted

    def __str__(self) -> str:
        count = f"{self.done}/{self.total} {self.unit}s" if self.total else self.done and f"{self.done} {self.unit}s"
        details = ", ".join(str(part) for part in (count, self.note) if part)
        return f"{self.label}: {details}" if details else self.label


class Display:
    def __init__(self, started: float) -> None:
        self.started = self._shown_at = started
        self.expected: tuple[float, float] | None = None  # seconds: of the stage at hand, and of all that follow it
        layout = "{percentage:3.0f}%|{bar:16}| {elapsed} {desc}"
        self.bar = tqdm(total=1, bar_format=layout, leave=False, dynamic_ncols=True) if sys.stderr.isatty() else None

    def show(self, current: Stage, at_once: bool = False) -> None:
        now = time.monotonic()
        pause = SECONDS_BETWEEN_LINES if self.bar is None else SECONDS_BETWEEN_REDRAWS
        if not at_once and now - self._shown_at < pause:
            return
        self._shown_at = now
        elapsed, text, share = now - self.started, str(current), 0.0
        if self.expected:
            left = current.seconds_left(self.expected[0]) + self.expected[1]
            text, share = f"{text} (about {in_words(left)} to go)", elapsed / (elapsed + left)
        if self.bar is None:
            print(f"[{tqdm.format_interval(elapsed)}] {text}", file=sys.stderr, flush=True)
        else:
            self.bar.n = share
            self.bar.set_description_str(text)


_display: ContextVar[Display | None] = ContextVar("display", default=None)


@contextlib.contextmanager
def showing_progress(started: float) -> Iterator[None]:
    from transformers.utils import logging as transformers_logging

    display = Display(started)
    with contextlib.ExitStack() as stack:
        stack.callback(_display.reset, _display.set(display))
        if transformers_logging.is_progress_bar_enabled():  # it would draw one of its own for each model that it loads
            transformers_logging.disable_progress_bar()
            stack.callback(transformers_logging.enable_progress_bar)
        if display.bar is not None:
            stack.enter_context(display.bar)
            stack.enter_context(logging_redirect_tqdm([logging.getLogger("drafthead")]))
        yield


def expect(seconds: float, afterwards: float) -> None:
    """How long the next stage should take, and all those after it."""
    if display := _display.get():
        display.expected = seconds, afterwards


@contextlib.contextmanager
def stage(label: str, total: int | None = None, unit: str = "", done: int = 0) -> Iterator[Stage]:
    current = Stage(label, total, unit, done, display=_display.get())
    if current.display:
        current.display.show(current, at_once=True)
    yield current
