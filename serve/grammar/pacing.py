"""Deciding on which thread each mask is computed, so that one request's grammar does not hold up the others."""

from __future__ import annotations

from collections.abc import Collection
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

from .cursor import GrammarCursor, MaskBudget

# In one step, the engine's thread spends on masks at most this much CPU time, or this many rounds' if that is more.
BUDGET_SECONDS, BUDGET_ROUNDS = 0.02, 1
HEAVY_SECONDS = 0.03  # Work that is expected to take longer goes to the thread for heavy work.
WAIT_SECONDS = 0.005  # A step that has nothing else to do waits this long for a mask.


class MaskPacer:
    """Gets each reply the mask for its next token. A reply sits out the rounds while another thread computes that mask.

    Most masks take under 0.1 ms, which a change of threads would double, so the engine's thread computes them, during
    the target's pass. A reply whose last mask was slow, or for which the step's budget has no time left, is handed to
    one of two other threads. Heavy work has a thread to itself, and takes turns on it, shortest first.
    """

    def __init__(self) -> None:
        self.round_seconds = 0.0  # the time that the last round took, without its masks
        self._budget, self._whole_budget = MaskBudget(), 0.0
        self._reserved: dict[GrammarCursor, float] = {}  # the time set aside for the masks that `finish` computes
        self._light, self._heavy = ThreadPoolExecutor(1, "masks"), ThreadPoolExecutor(1, "heavy-masks")
        self._jobs: dict[GrammarCursor, Future[None]] = {}
        self._heavy_job: Future[None] | None = None

    def prepare(self, cursors: Collection[GrammarCursor]) -> set[GrammarCursor]:
        """Start a step, and return the cursors that cannot take part in its round. The others need `finish`."""
        self._budget.seconds = self._whole_budget = max(BUDGET_SECONDS, BUDGET_ROUNDS * self.round_seconds)
        self._reserved = {}
        for cursor in [cursor for cursor, job in self._jobs.items() if job.done()]:
            self._jobs.pop(cursor).result()
        unready = set()
        for cursor in sorted(cursors, key=lambda cursor: cursor.expected_seconds):
            cursor.budget = self._budget
            if cursor in self._jobs:
                unready.add(cursor)
                continue
            if cursor.is_ready:
                continue
            if cursor.has_time:
                self._reserved[cursor] = cursor.expected_seconds
                self._budget.seconds -= cursor.expected_seconds
            else:
                unready.add(cursor)
                self._hand_over(cursor)
        return unready

    def finish(self, cursor: GrammarCursor) -> bool:
        """Compute the mask that `prepare` set time aside for, and return whether the reply now has its mask.

        It has none if its matcher has just failed, or if masks were so much slower than expected that the step has
        spent twice its budget.
        """
        self._budget.seconds += self._reserved.pop(cursor, 0.0)
        if not cursor.is_ready and not cursor.is_costly and self._budget.seconds > -self._whole_budget:
            cursor.prepare(in_background=False)
        return cursor.is_ready

    def wait(self) -> None:
        """Wait until another thread has finished some work, but only briefly, since new requests may have come."""
        jobs = {*self._jobs.values()}
        if self._heavy_job and not self._heavy_job.done():  # Its request may have ended.
            jobs.add(self._heavy_job)
        wait(jobs, WAIT_SECONDS, FIRST_COMPLETED)

    def forget(self, cursor: GrammarCursor) -> None:
        """Start no more work for a reply that has ended. llguidance cannot be interrupted within a mask."""
        if job := self._jobs.pop(cursor, None):
            job.cancel()

    def _hand_over(self, cursor: GrammarCursor) -> None:
        if cursor.expected_seconds <= HEAVY_SECONDS and not cursor.is_costly:
            self._jobs[cursor] = self._light.submit(cursor.prepare, in_background=True)
        elif self._heavy_job is None or self._heavy_job.done():
            self._jobs[cursor] = self._heavy_job = self._heavy.submit(cursor.prepare, in_background=True)
