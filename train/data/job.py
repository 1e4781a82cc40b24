"""One job's loop: claim rows whenever the batch has room, generate their replies, and store their examples."""

from __future__ import annotations

import contextlib
import itertools
import logging
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import pyarrow as pa

from ...base.data.conversations import Dialogue
from ..progress import Stage
from .claims import Claim, RowClaims
from .examples import Example
from .generation import ReplyOrder, Sample, SampleRunner
from .stored_replies import StoredReplies, append_to_journal, reply_key

logger = logging.getLogger(__name__)
FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.02, 2.0


class RowCursor:
    """Takes ranges of rows from data that can only be read in order."""

    def __init__(self, read_rows: Callable[[], Iterator[Dialogue]]) -> None:
        self._read_rows, self._rows, self._position = read_rows, read_rows(), 0

    def take(self, numbers: range) -> list[Dialogue]:
        if numbers.start < self._position:
            self._rows, self._position = self._read_rows(), 0
        skipped, self._position = numbers.start - self._position, numbers.stop
        return list(itertools.islice(self._rows, skipped, skipped + len(numbers)))


@dataclass
class GenerationJob:
    claims: RowClaims
    runner: SampleRunner
    stored: StoredReplies
    batch_size: int
    samples_of: Callable[[range], list[Sample[list[Example]]]]
    table_of: Callable[[Mapping[int, list[Example]]], pa.Table]
    progress: Stage

    def run(self, shards: Mapping[int, range]) -> None:
        """Return once these shards exist. When other jobs hold the remaining rows, wait in case one of them dies."""
        total, passed = sum(map(len, shards.values())), 0
        for shard, samples in shards.items():
            for claim in self._claims_in(shard):
                self._start(claim)
                self._show_progress(passed + claim.samples.stop - samples.start, total)
            passed += len(samples)
        self.runner.wait()
        pause = FIRST_PAUSE_SECONDS
        while unsaved := self.claims.unsaved(list(shards)):
            if pause < LONGEST_PAUSE_SECONDS <= 2 * pause:
                logger.info("Other jobs hold the remaining rows. This one waits, and takes over if one of them stops.")
            time.sleep(pause)
            pause = min(2 * pause, LONGEST_PAUSE_SECONDS)
            for claim in itertools.chain.from_iterable(map(self._claims_in, unsaved)):
                self._start(claim)
            self.runner.wait()
        generated, reused = self.runner.generated, self.runner.reused["replies"]
        prompts = f"{generated['prompts']} prompts and " if generated["prompts"] else ""
        stored = f", and reused {reused} that were stored" if reused else ""
        logger.info("This job generated %s%d replies%s.", prompts, generated["replies"], stored)

    def _claims_in(self, shard: int) -> Iterable[Claim]:
        return self.claims.claim_in(shard) if self.claims.unsaved([shard]) else ()

    def _show_progress(self, passed: int, total: int) -> None:
        """Count the work of all jobs. Each has claimed rows in order, so `passed` rows are finished or under way."""
        under_way = self.runner.under_way
        if self.progress.total and passed - under_way >= self.batch_size:
            self.progress.update(max(0, (passed - under_way) * self.progress.total // total - self.progress.n))
            self.progress.has_reached((passed - under_way / 2) / total)

    def _start(self, claim: Claim) -> None:
        """Start the claim's samples, and return once the batch has room for another."""
        self.stored.add_journals(claim.earlier_journals)
        samples, finished = self.samples_of(claim.samples), dict[int, list[Example]]()

        def record(order: ReplyOrder, reply: list[int]) -> None:
            with contextlib.suppress(FileNotFoundError):  # A job that took these rows over has saved their shard.
                append_to_journal(claim.journal, reply_key(order), reply)

        def finish(number: int, examples: list[Example]) -> None:
            finished[number] = examples
            if len(finished) == len(samples):
                self.claims.finish(claim, self.table_of(finished))

        for number, sample in zip(claim.samples, samples):
            self.runner.start(sample, partial(finish, number), record)
            self.runner.wait(self.batch_size - 1)
        if self.runner.takes_whole_batches:  # Its replies depend on the batch, which must not depend on other jobs.
            self.runner.wait()
