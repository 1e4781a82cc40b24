"""Swaps a server's head, and goes back to the previous one if the new head does clearly worse on live traffic.

Two heads never draft for the same requests, so a fall in acceptance may also come from a change in the traffic. A
roll-back is therefore checked in its turn: if the previous head now does no better, the new one returns.
"""

from __future__ import annotations

import logging
import math
from collections import deque
from enum import Enum, auto
from typing import TYPE_CHECKING, NamedTuple

from ...base.errors import UserError, first_line
from .served_heads import Counts, HeadIdentity

if TYPE_CHECKING:
    from ...heads.modules import Head
    from ..core import EngineCore
    from .metrics import Metrics

logger = logging.getLogger(__name__)
WORSE_SHARE = 0.75  # A head is clearly worse if its rate is below this share of the other's,
STANDARD_ERRORS = 4  # and the difference is this large. It is high because the test is repeated every second.
MIN_FIRST_DRAFTS, MIN_REQUESTS = 30, 3  # With less than this, a head's rate is not compared at all.
TRIAL_FIRST_DRAFTS = 3000  # A new head is watched for this long, and its predecessor is judged by as many.
RECHECK_FIRST_DRAFTS = 300


def is_measured(counts: Counts) -> bool:
    return counts.first_drafts >= MIN_FIRST_DRAFTS and counts.requests >= MIN_REQUESTS


def is_clearly_worse(new: Counts, old: Counts) -> bool:
    """Compare the shares of accepted first drafts. Against 400 of 1,000, 25 of 100 may be chance, but 15 are not."""
    if not (is_measured(new) and is_measured(old)) or new.first_draft_rate >= WORSE_SHARE * old.first_draft_rate:
        return False
    pooled = (new + old).first_draft_rate
    standard_error = math.sqrt(pooled * (1 - pooled) * (1 / new.first_drafts + 1 / old.first_drafts))
    return old.first_draft_rate - new.first_draft_rate > STANDARD_ERRORS * standard_error


class _Spare(NamedTuple):
    """The head that was in use before the current one. It stays in memory, since its files may have been replaced."""

    head: Head
    identity: HeadIdentity
    counts: Counts  # over the end of its turn


class _Phase(Enum):
    SETTLED = auto()  # The spare, if there is one, is the older head. Only an operator goes back to it.
    TRIAL = auto()  # The current head is new, and is being compared with the spare.
    RECHECK = auto()  # The spare is the newer head, which was rolled back and may yet return.


class HeadSwitch:
    """Decides which head a server drafts with. Only the watcher's thread may call its methods."""

    def __init__(self, engine: EngineCore, metrics: Metrics, rolls_back: bool = True) -> None:
        assert metrics.heads is not None
        self._engine, self._metrics, self._rolls_back = engine, metrics, rolls_back
        self._heads, self._phase = metrics.heads, _Phase.SETTLED
        self._spare: _Spare | None = None
        self._totals_seen = deque([metrics.totals])  # The first of them marks the start of the current head's end.

    def swap_in(self, head: Head, name: str) -> None:
        """Draft with a head that has appeared in the folder `name`. If it fails a check, raise `UserError`."""
        new, spare = HeadIdentity.of(head, name), self._spare
        if new.id == self._heads.current.id:
            logger.info("%s changed, but it holds head %s, which is in use already.", name, new.id)
            if self._phase is _Phase.RECHECK:  # The operator has confirmed the roll-back.
                self._spare, self._phase = None, _Phase.SETTLED
            return
        is_going_back = spare is not None and new.id == spare.identity.id and self._phase is not _Phase.RECHECK
        was_on_trial = self._phase is _Phase.TRIAL
        replaced = self._draft_with(head, new)
        logger.info("Now drafting with the new head in %s, %s, in place of %s.", name, new.id, replaced.identity.id)
        if is_going_back:  # The operator has chosen the older head, so it is not judged.
            self._spare, self._phase = None, _Phase.SETTLED
            return
        # A head that was replaced before it could be judged is no measure for the next one.
        if not was_on_trial or is_measured(replaced.counts):
            self._spare = replaced
        assert self._spare is not None
        can_compare = is_measured(self._spare.counts)
        self._phase = _Phase.TRIAL if self._rolls_back and can_compare else _Phase.SETTLED
        if self._rolls_back and not can_compare:
            logger.info("Head %s drafted too little to be compared with, so the new head stays.", replaced.identity.id)

    def review(self) -> None:
        """Judge the current head by its drafts so far, and roll it back or undo a roll-back if they call for that."""
        totals, spare, current = self._metrics.totals, self._spare, self._heads.current
        self._remember(totals)
        if spare is None or self._phase is _Phase.SETTLED:
            return
        counts = self._heads.this_turn(totals)
        comparison = f"{_describe(current, counts)}, against {_describe(spare.identity, spare.counts)}"
        if self._phase is _Phase.TRIAL and is_clearly_worse(counts, spare.counts):
            self._return_to_spare(f"warning: rolled back from head {current.id} to {spare.identity.id}: {comparison}.")
        elif self._phase is _Phase.TRIAL and counts.first_drafts >= TRIAL_FIRST_DRAFTS and is_measured(counts):
            logger.info("Head %s stays: %s.", current.id, comparison)
            self._phase = _Phase.SETTLED
        elif self._phase is _Phase.RECHECK and counts.first_drafts >= RECHECK_FIRST_DRAFTS and is_measured(counts):
            if spare.counts.first_draft_rate < WORSE_SHARE * counts.first_draft_rate:
                self._spare, self._phase = None, _Phase.SETTLED
            else:
                self._return_to_spare(f"The traffic had changed, so head {spare.identity.id} is back: {comparison}.")

    def go_back(self) -> None:
        """Return to the previous head, because an operator has asked for it."""
        current = self._heads.current
        if self._spare is None or self._phase is _Phase.RECHECK:
            logger.warning("warning: there is no earlier head to go back to, so head %s stays.", current.id)
        else:
            self._return_to_spare(f"On request, rolled back from head {current.id} to {self._spare.identity.id}.")
        self._spare, self._phase = None, _Phase.SETTLED

    def _return_to_spare(self, message: str) -> None:
        spare, is_roll_back = self._spare, self._phase is not _Phase.RECHECK
        assert spare is not None
        try:
            self._spare = self._draft_with(spare.head, spare.identity)
        except UserError as error:
            logger.warning("warning: head %s did not load again: %s", spare.identity.id, first_line(error))
            self._spare, self._phase = None, _Phase.SETTLED
            return
        self._phase = _Phase.RECHECK if is_roll_back else _Phase.SETTLED
        if is_roll_back:
            self._metrics.rollbacks += 1
            message += " The watched folder is unchanged, so put a good head in it before the server restarts."
        logger.warning("%s", message)

    def _draft_with(self, head: Head, identity: HeadIdentity) -> _Spare:
        """Load the head into the engine, and return the one that it replaces."""
        old_head = self._engine.head
        assert old_head is not None
        self._engine.load_head(head)
        totals = self._metrics.totals
        replaced = _Spare(old_head, self._heads.current, totals - self._totals_seen[0])
        self._heads = self._metrics.heads = self._heads.after_swap(identity, totals)
        self._totals_seen = deque([totals])
        return replaced

    def _remember(self, totals: Counts) -> None:
        """Keep just enough earlier totals to reach back over the last `TRIAL_FIRST_DRAFTS` first drafts."""
        seen = self._totals_seen
        if totals.first_drafts > seen[-1].first_drafts:
            seen.append(totals)
        while len(seen) > 1 and totals.first_drafts - seen[1].first_drafts >= TRIAL_FIRST_DRAFTS:
            if not is_measured(totals - seen[1]):
                break
            seen.popleft()


def _describe(head: HeadIdentity, counts: Counts) -> str:
    return f"{counts.first_draft_rate:.0%} of {counts.first_drafts} first drafts accepted for {head.id}"
