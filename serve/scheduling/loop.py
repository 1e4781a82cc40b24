"""The engine's loop: schedule, prefill, run a round and return the deltas. Only one thread at a time may drive it."""

from __future__ import annotations

import logging
import math
import time
from typing import Any

from ...base.errors import first_line, is_out_of_memory
from ...base.stats import Stats
from ..drafting.planner import Attribution, DraftPlan, DraftPlanner
from ..execution.executor import Executor
from ..execution.records import Admission, PrefillChunk, RoundInput, RoundResult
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


class EngineLoop:
    def __init__(
        self, scheduler: Scheduler[OpenRequest], planner: DraftPlanner, executor: Executor, tokenizer: Any
    ) -> None:
        self.scheduler, self.planner, self.executor, self.tokenizer = scheduler, planner, executor, tokenizer
        self.stats = Stats()
        self._pacer = MaskPacer()
        self.open: dict[Request, OpenRequest] = {}
        self._deltas: list[Delta] = []  # if a step is interrupted, the next one returns these
        self._warned_of_nan = False

    @property
    def busy(self) -> bool:
        return bool(self.open or self._deltas)

    def add(self, request: Request) -> None:
        sequence = self.open[request] = OpenRequest(request, self.tokenizer)
        self.scheduler.add(sequence)
        self.planner.add(sequence, sequence.reply.cursor)

    def abort(self, request: Request) -> list[Delta]:
        """End the request and return its last delta. Return an empty list if it has already ended."""
        sequence = self.open.get(request)
        if sequence is None:
            return []
        self._close(sequence)
        return [sequence.reply.cut_off("abort")]

    def step(self) -> list[Delta]:
        """Prefill what the budget allows, then run a round for every request whose prompt and mask are done."""
        schedule = self.scheduler.schedule()
        self.stats.preemptions += schedule.preempted
        in_progress = schedule.admitted
        try:
            for sequence in in_progress:
                self._admit(sequence)
            if in_progress := [chunk.sequence for chunk in schedule.prefill]:
                self._prefill(schedule.prefill)
            prefilled = [sequence for sequence in schedule.decode if sequence.request in self.open]
            replying = self._with_masks(self._end_prompt_only(prefilled), may_wait=not schedule.prefill)
            for first in range(0, len(replying), self.executor.max_requests):
                in_progress = replying[first : first + self.executor.max_requests]
                self._decode(in_progress)
        except BaseException as error:
            self.preempt_all()  # the device's state may be half updated, so every request restarts from its tokens
            if not is_out_of_memory(error):
                raise
            self._fail_longest(in_progress, first_line(error))
        deltas, self._deltas = self._deltas, []
        return deltas

    def preempt_all(self) -> None:
        for sequence in self.scheduler.running[::-1]:
            self.scheduler.preempt(sequence)
            self.stats.preemptions += 1

    def release_device(self) -> None:
        """Free all KV and graphs. The loop cannot step again until `take_over` has been called."""
        for sequence in self.scheduler.running[::-1]:
            self.scheduler.preempt(sequence)
        self.executor.allocate(0)

    def take_over(self, fresh: EngineLoop) -> None:
        """Continue with the scheduler, planner and executor of a loop that has no requests."""
        for sequence in self.scheduler.waiting:
            fresh.scheduler.add(sequence)
        fresh.planner.inherit_lookup(self.planner)
        self.scheduler, self.planner, self.executor = fresh.scheduler, fresh.planner, fresh.executor
        self._warned_of_nan = False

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

    def _prefill(self, chunks: list[Chunk[OpenRequest]], drafter_only: bool = False) -> None:
        records = []
        for chunk in chunks:
            sequence, end = chunk.sequence, chunk.start + chunk.count
            tokens = sequence.tokens[chunk.start : end + 1]
            scored = range(sequence.unscored.start, min(sequence.unscored.stop, end))
            alternatives = sequence.request.params.prompt_logprobs or 0
            records.append(
                PrefillChunk(sequence.request_index, sequence.pages, chunk.start, tokens, scored, alternatives)
            )
        scores = self.executor.prefill(records, drafter_only)
        for chunk, logprobs in zip(chunks, scores):
            if any(math.isnan(entry.emitted) for entry in logprobs):
                self._fail(chunk.sequence, NAN_LOGITS)
                continue
            if logprobs:
                chunk.sequence.reply.score_prompt(chunk.sequence.unscored.start, logprobs)
            self.scheduler.commit_prefill(chunk)

    def _end_prompt_only(self, prefilled: list[OpenRequest]) -> list[OpenRequest]:
        """End the requests that asked for no tokens, and return the others."""
        for sequence in prefilled:
            if not sequence.request.max_tokens:
                self._deltas.append(sequence.reply.cut_off("length"))
                self._finish(sequence)
        return [sequence for sequence in prefilled if sequence.request.max_tokens]

    def _with_masks(self, sequences: list[OpenRequest], may_wait: bool) -> list[OpenRequest]:
        """Return the requests that can take part in a round. The others wait for a mask from another thread."""
        cursors = [sequence.reply.cursor for sequence in sequences if sequence.reply.cursor]
        if not cursors:
            return sequences
        unready = self._pacer.prepare(cursors)
        if may_wait and len(unready) == len(sequences):
            self._pacer.wait()
        return [sequence for sequence in sequences if sequence.reply.cursor not in unready]

    def _decode(self, sequences: list[OpenRequest]) -> None:
        padded = self.executor.padded(len(sequences))
        plan = self.planner.plan(sequences, padded)
        for sequence, start, count in plan.catch_up:
            self._prefill([Chunk(sequence, start, count)], drafter_only=True)

        result = self._run_round(sequences, plan)
        self.planner.index(sequences)

        attributions = self.planner.review(plan, result.paths, result.samples, result.seconds)
        for sequence, samples, logprobs, attribution in zip(sequences, result.samples, result.logprobs, attributions):
            delta = sequence.reply.take(samples, logprobs, attribution.by_lookup)
            self.scheduler.commit_round(sequence, delta.token_ids, plan.observed)
            self._deltas.append(delta)
            self._count(delta, attribution, plan.shape)
            if delta.finish_reason:
                self._finish(sequence)
        self.stats.max_depth = max(self.stats.max_depth, plan.shape.depth)
        if result.broken_drafts and not self._warned_of_nan:
            self._warned_of_nan = True
            logger.warning("warning: the drafter produced NaN. Replies are unchanged but slower. Try bfloat16.")

    def _run_round(self, sequences: list[OpenRequest], plan: DraftPlan) -> RoundResult:
        """Run a round. If a request has a grammar, draft the trees first, so that each node can be given its mask."""
        round_input, cursors = _round_input(sequences, plan), [sequence.reply.cursor for sequence in sequences]
        if not any(cursors):
            return self.executor.run_round(round_input)
        preview = self.executor.preview(round_input)
        started = time.perf_counter()
        masks = [
            cursor.tree_masks(tokens, parents) if cursor else None
            for cursor, tokens, parents in zip(cursors, preview.tokens, preview.parents)
        ]
        preparation = preview.seconds + time.perf_counter() - started
        cpu_started = time.thread_time()
        result = self.executor.run_round(round_input._replace(masks=masks))
        self._pacer.round_seconds = time.thread_time() - cpu_started
        return result._replace(seconds=preparation + result.seconds)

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
        self.executor.finish(sequence.tokens, sequence.pages, sequence.computed)
        self._close(sequence)

    def _close(self, sequence: OpenRequest) -> None:
        self.scheduler.remove(sequence)
        self.planner.forget(sequence)
        if sequence.reply.cursor:
            self._pacer.forget(sequence.reply.cursor)
        del self.open[sequence.request]


def _round_input(sequences: list[OpenRequest], plan: DraftPlan) -> RoundInput:
    shape = plan.shape
    generated, path_length = [sequence.reply.generated for sequence in sequences], shape.depth + 1
    return RoundInput(
        shape,
        request_indices=[sequence.request_index for sequence in sequences],
        prefixes=[sequence.computed for sequence in sequences],
        roots=[sequence.tokens[-1] for sequence in sequences],
        generated=generated,
        pages=[sequence.pages for sequence in sequences],
        forced=[sequence.request.forced[done : done + path_length] for sequence, done in zip(sequences, generated)],
        ngram_drafts=plan.ngram_drafts,
    )
