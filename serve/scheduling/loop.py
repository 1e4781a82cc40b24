"""The engine's loop, which keeps the device one round ahead of the host. Only one thread at a time may drive it."""

from __future__ import annotations

import logging
import math
import time
from collections import deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...base.errors import first_line, is_out_of_memory
from ...base.stats import Stats
from ..drafting.planner import Attribution, DraftPlan, DraftPlanner
from ..execution.device_queue import Task
from ..execution.executor import Executor, LaunchedRound
from ..execution.records import Admission, Logprobs, PrefillChunk, RoundInput, RoundResult
from ..grammar.pacing import MaskPacer
from ..request import Delta, Request
from ..shape import Shape
from .reply import NAN_LOGITS, ReplyBuilder
from .scheduler import Chunk, Scheduler, SequenceState

logger = logging.getLogger(__name__)


class OpenRequest(SequenceState):
    def __init__(self, request: Request, tokenizer: Any) -> None:
        scored_positions = 0 if request.params.prompt_logprobs is None else len(request.prompt) - 1
        super().__init__(list(request.prompt), request.params.partition, range(scored_positions))
        self.request, self.reply = request, ReplyBuilder(request, tokenizer)
        self.last_turn = 0  # the number of its last round, among those that had no room for all requests


class _Round(NamedTuple):
    sequences: list[OpenRequest]
    plan: DraftPlan
    launched: LaunchedRound


@dataclass
class _InFlight:
    """The work that has been launched and not yet collected.

    Its requests may be aborted, stopped or preempted in the meantime, and their results are then ignored. Their pages
    and request indices are safe, because only `schedule` hands those out, and it never runs while work is in flight.
    """

    prefills: list[tuple[list[Chunk[OpenRequest]], Task[list[list[Logprobs]]]]] = field(default_factory=list)
    prompt_only: list[OpenRequest] = field(default_factory=list)  # these end with their prefill
    round: _Round | None = None


class _Collected(NamedTuple):
    """A round whose tokens have been committed, and whose deltas have not been made yet."""

    sequences: list[OpenRequest]
    plan: DraftPlan
    result: RoundResult
    unreported: deque[tuple[int, list[int]]]  # a request's row in the round, and its accepted tokens
    attributions: list[Attribution]  # empty until the planner has reviewed the round


class EngineLoop:
    def __init__(
        self, scheduler: Scheduler[OpenRequest], planner: DraftPlanner, executor: Executor, tokenizer: Any
    ) -> None:
        self.scheduler, self.planner, self.executor, self.tokenizer = scheduler, planner, executor, tokenizer
        self.stats = Stats()
        self._pacer = MaskPacer()
        self.open: dict[Request, OpenRequest] = {}
        self._in_flight: _InFlight | None = None
        self._collected: _Collected | None = None  # this is None between steps
        self._deltas: list[Delta] = []  # if a step is interrupted, the next one returns these
        self._at_work: list[OpenRequest] = []  # the requests that are suspected if memory runs out now
        self._turns = 0
        self._warned_of_nan = False

    @property
    def busy(self) -> bool:
        return bool(self.open or self._deltas)

    def add(self, request: Request) -> None:
        sequence = self.open[request] = OpenRequest(request, self.tokenizer)
        self.scheduler.add(sequence)
        self.planner.add(sequence, sequence.reply.cursor)
        self._let_waiting_requests_join()

    def abort(self, request: Request) -> list[Delta]:
        """End the request and return its last delta. Return an empty list if it has already ended."""
        sequence = self.open.get(request)
        if sequence is None:
            return []
        self._close(sequence)
        return [sequence.reply.cut_off("abort")]

    def step(self) -> list[Delta]:
        """Collect a round, launch the next one, and then make the collected round's deltas while the next one runs."""
        try:
            if not self._in_flight:
                self._launch()
            if self._in_flight:
                self._collect()
                if self._must_report_first():
                    self._report()
                self._launch()
                self._report()
                self.planner.index(self.scheduler.running)
            else:
                self._pacer.wait()  # no request can run until another thread has computed its mask
        except BaseException as error:
            try:
                self._report()
            finally:
                self.preempt_all()  # the device's state may be half updated, so every request restarts from its tokens
            if not is_out_of_memory(error):
                raise
            self._fail_longest(self._at_work, first_line(error))
        deltas, self._deltas, self._at_work = self._deltas, [], []
        return deltas

    def preempt_all(self) -> None:
        self.stats.preemptions += len(self.scheduler.running)
        self._stop_running()

    def release_device(self) -> None:
        """Free all KV and graphs. The loop cannot step again until `take_over` has been called."""
        self._stop_running()
        self.executor.allocate(0)

    def take_over(self, fresh: EngineLoop) -> None:
        """Continue with the scheduler, planner and executor of a loop that has no requests."""
        for sequence in self.scheduler.waiting:
            fresh.scheduler.add(sequence)
        fresh.planner.inherit_lookup(self.planner)
        self.scheduler, self.planner, self.executor = fresh.scheduler, fresh.planner, fresh.executor
        self._warned_of_nan = False

    def _launch(self) -> None:
        """Launch what prefill the budget allows, and then a round of the requests that will be prefilled by then."""
        schedule, work = self.scheduler.schedule(), _InFlight()
        self.stats.preemptions += schedule.preempted
        self._at_work = schedule.admitted
        for sequence in schedule.admitted:
            self._admit(sequence)
        if schedule.prefill:
            self._launch_prefill(work, schedule.prefill)
        replying = [sequence for sequence in schedule.decode if sequence.reply.wants_tokens]
        if len(replying) < len(schedule.decode):
            work.prompt_only = [sequence for sequence in schedule.decode if not sequence.request.max_tokens]
        if sequences := self._whose_turn(self._with_masks(replying)):
            plan = self.planner.plan(sequences, self.executor.padded(len(sequences)))
            for sequence, start, count in plan.catch_up:
                self._launch_prefill(work, [Chunk(sequence, start, count)], drafter_only=True)
            self._at_work = sequences
            work.round = _Round(sequences, plan, self.executor.launch(_round_input(sequences, plan)))
        if work.prefills or work.prompt_only or work.round:
            self._in_flight = work

    def _collect(self) -> None:
        """Wait for the work in flight, and commit its KV and its tokens. The device idles from then until `_launch`."""
        work, self._in_flight = self._in_flight, None
        assert work is not None
        for chunks, task in work.prefills:
            self._at_work = [chunk.sequence for chunk in chunks]
            self._commit_prefill(chunks, task.result())
        for sequence in work.prompt_only:
            if sequence.is_running:
                self._deltas.append(sequence.reply.cut_off("length"))
                self._finish(sequence)
        if work.round is None:
            return
        sequences, plan, launched = work.round
        self._at_work = sequences
        result = self.executor.collect(launched, lambda tokens, parents: self._masks(sequences, tokens, parents))
        unreported: deque[tuple[int, list[int]]] = deque()
        self._collected = _Collected(sequences, plan, result, unreported, [])
        commit_round, observed = self.scheduler.commit_round, plan.observed
        for row, (sequence, samples, logprobs) in enumerate(zip(sequences, result.samples, result.logprobs)):
            if sequence.request_index >= 0:  # this is `is_running`, without the cost of a call
                tokens = sequence.reply.accept(samples, logprobs)
                commit_round(sequence, tokens, observed)
                unreported.append((row, tokens))

    def _must_report_first(self) -> bool:
        """Return whether the next schedule needs the pages or the places of requests that may have just ended."""
        scheduler = self.scheduler
        if scheduler.waiting and not all(sequence.reply.wants_tokens for sequence in scheduler.running):
            return True
        return scheduler.is_short_of_pages()

    def _report(self) -> None:
        """Make the collected round's deltas, and end the requests that it has finished."""
        if self._collected is None:
            return
        sequences, plan, result, unreported, attributions = self._collected
        if not attributions:
            attributions += self.planner.review(plan, result.paths(), result.samples, result.seconds)
        while unreported:  # if this is interrupted, a second call goes on with the other requests
            row, tokens = unreported.popleft()
            sequence, attribution, drafted = sequences[row], attributions[row], len(result.samples[row]) - 1
            delta = sequence.reply.describe(tokens, drafted, result.logprobs[row], attribution.by_lookup)
            if past_the_stop := len(tokens) - len(delta.token_ids):
                self.scheduler.cut_back(sequence, past_the_stop)
            self.scheduler.publish(sequence)
            self._deltas.append(delta)
            self._count(delta, attribution, plan.shape)
            if delta.finish_reason:
                self._finish(sequence)
        self._collected, self._pacer.round_seconds = None, result.seconds - result.mask_seconds
        self.stats.max_depth = max(self.stats.max_depth, plan.shape.depth)
        if result.broken_drafts and not self._warned_of_nan:
            self._warned_of_nan = True
            logger.warning("warning: the drafter produced NaN. Replies are unchanged but slower. Try bfloat16.")

    def _let_waiting_requests_join(self) -> None:
        """Take back work that the device has not begun, so that a request need not wait for it to be admitted.

        Nothing is committed before it is collected, so the next step simply schedules that work again.
        """
        could_admit = self.scheduler.waiting and self.scheduler.free_indices
        if self._in_flight and could_admit and self.executor.queue.withdraw_all():
            self._in_flight = None

    def _drop_work(self) -> None:
        self._in_flight = None
        self.executor.queue.clear()

    def _stop_running(self) -> None:
        self._drop_work()
        self._collected = None
        for sequence in self.scheduler.running[::-1]:
            self.scheduler.preempt(sequence)

    def _fail_longest(self, suspects: list[OpenRequest], cause: str) -> None:
        """Fail the longest request after running out of memory. If the rest still do not fit, the next one follows."""
        still_open = [sequence for sequence in suspects if sequence.request in self.open]
        if still_open:
            sequence = max(still_open, key=lambda suspect: len(suspect.tokens))
            message = f"the engine ran out of memory for this request of {len(sequence.tokens)} tokens ({cause})."
            logger.warning("warning: %s", message)
            self._fail(sequence, message)

    def _fail(self, sequence: OpenRequest, message: str) -> None:
        self._close(sequence)
        self._deltas.append(sequence.reply.cut_off("error", message))
        self.stats.failed_requests += 1

    def _admit(self, sequence: OpenRequest) -> None:
        request, reply = sequence.request, sequence.reply
        so_far = sequence.tokens[len(request.prompt) :]
        self.executor.admit(
            Admission(sequence.request_index, request.params, request.seed, request.stop_ids, request.prompt, so_far)
        )
        if reply.cached_tokens is None:
            reply.cached_tokens, reply.admitted_at = sequence.computed, time.monotonic()
            self.stats.prompt_tokens += len(request.prompt)
            self.stats.cached_tokens += sequence.computed

    def _launch_prefill(self, work: _InFlight, chunks: list[Chunk[OpenRequest]], drafter_only: bool = False) -> None:
        self._at_work = [chunk.sequence for chunk in chunks]
        for_device = [_prefill_chunk(chunk, self.scheduler.page_size) for chunk in chunks]
        work.prefills.append((chunks, self.executor.launch_prefill(for_device, drafter_only)))

    def _commit_prefill(self, chunks: list[Chunk[OpenRequest]], scores: list[list[Logprobs]]) -> None:
        for chunk, logprobs in zip(chunks, scores):
            if not chunk.sequence.is_running:
                continue
            if any(math.isnan(entry.emitted) for entry in logprobs):
                self._fail(chunk.sequence, NAN_LOGITS)
                continue
            if logprobs:
                chunk.sequence.reply.score_prompt(chunk.sequence.unscored.start, logprobs)
            self.scheduler.commit_prefill(chunk)

    def _with_masks(self, sequences: list[OpenRequest]) -> list[OpenRequest]:
        """Return the requests that can take part in a round. The others wait for a mask from another thread."""
        cursors = [sequence.reply.cursor for sequence in sequences if sequence.reply.cursor]
        if not cursors:
            return sequences
        unready = self._pacer.prepare(cursors)
        return [sequence for sequence in sequences if sequence.reply.cursor not in unready]

    def _whose_turn(self, sequences: list[OpenRequest]) -> list[OpenRequest]:
        """Return as many of the requests as one round holds, preferring those that have waited longest."""
        if len(sequences) <= self.executor.max_requests:
            return sequences
        chosen = sorted(sequences, key=lambda sequence: sequence.last_turn)[: self.executor.max_requests]
        self._turns += 1
        for sequence in chosen:
            sequence.last_turn = self._turns
        return chosen

    def _masks(
        self, sequences: list[OpenRequest], tokens: list[list[int]], parents: list[list[int]]
    ) -> list[list[bytes | None] | None]:
        """Return the masks of a round's trees. This runs during the target's pass."""
        for sequence in sequences:
            if sequence.is_running and sequence.reply.cursor and not self._pacer.finish(sequence.reply.cursor):
                # Its root gets no mask after all. The round changes its state on the device, so it has to restart.
                self.scheduler.preempt(sequence)
                self.stats.preemptions += 1
        cursors = [sequence.reply.cursor if sequence.is_running else None for sequence in sequences]
        return [cursor.tree_masks(*tree) if cursor else None for cursor, *tree in zip(cursors, tokens, parents)]

    def _count(self, delta: Delta, attribution: Attribution, shape: Shape) -> None:
        stats, accepted = self.stats, delta.accepted
        stats.rounds_by_accepted[accepted] += 1
        stats.generated_tokens += len(delta.token_ids)
        stats.failed_requests += delta.error is not None
        if attribution.had_draft:
            stats.drafts += 1
            stats.draft_tokens += shape.drafts
        if attribution.model_ran and not attribution.by_lookup:
            stats.model_rounds += 1
            stats.model_hits += accepted > 0

    def _finish(self, sequence: OpenRequest) -> None:
        try:
            self.executor.finish(sequence.tokens, sequence.pages, sequence.computed)
        finally:
            self._close(sequence)

    def _close(self, sequence: OpenRequest) -> None:
        was_running = sequence.is_running
        self.scheduler.remove(sequence)
        self.planner.forget(sequence)
        if sequence.reply.cursor:
            self._pacer.forget(sequence.reply.cursor)
        del self.open[sequence.request]
        if self._in_flight and not self.scheduler.running:
            self._drop_work()
        elif was_running:
            self._let_waiting_requests_join()


def _prefill_chunk(chunk: Chunk[OpenRequest], page_size: int) -> PrefillChunk:
    sequence, end = chunk.sequence, chunk.start + chunk.count
    tokens = sequence.tokens[chunk.start : end + 1]
    scored = range(sequence.unscored.start, min(sequence.unscored.stop, end))
    alternatives = sequence.request.params.prompt_logprobs or 0
    window = sequence.window_pages, sequence.first_window_page * page_size
    return PrefillChunk(sequence.request_index, sequence.pages, chunk.start, tokens, scored, alternatives, *window)


def _round_input(sequences: list[OpenRequest], plan: DraftPlan) -> RoundInput:
    generated, path_length = [sequence.reply.accepted for sequence in sequences], plan.shape.depth + 1
    forced = [sequence.request.forced for sequence in sequences]
    cursors = [sequence.reply.cursor for sequence in sequences]
    return RoundInput(
        plan.shape,
        request_indices=[sequence.request_index for sequence in sequences],
        prefixes=[len(sequence.tokens) - 1 for sequence in sequences],  # a prefill in flight is not committed yet
        roots=[sequence.tokens[-1] for sequence in sequences],
        generated=generated,
        pages=[sequence.pages for sequence in sequences],
        forced=[tokens[done : done + path_length] for tokens, done in zip(forced, generated)] if any(forced) else (),
        ngram_drafts=plan.ngram_drafts,
        needs_masks=any(cursors),
        window_pages=[sequence.window_pages for sequence in sequences] if sequences[0].window_pages else (),
    )
