"""The device as the engine's loop sees it. The executor takes records of plain numbers and returns such records."""

from __future__ import annotations

import functools
import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from ...base.errors import first_line, is_out_of_memory
from ...base.hardware import synchronize
from ..batch import DecodeBatch, TreeMasks
from ..options import EngineOptions
from ..shape import MAX_ROWS, Shape
from .cache import KVCache
from .graphs import Capture, capture_for
from .inputs import InputBuffers, Layout, MaskBuffers, PenaltyTables, RequestSettings
from .records import Admission, Logprobs, PrefillChunk, Preview, RoundInput, RoundResult
from .runner import RoundTensors, Runner

logger = logging.getLogger(__name__)
# A CPU replays rounds of up to 16 rows, or up to 32 if there are few requests. In larger rounds Python's overhead is
# negligible, and each recording would hold on to its logits.
CPU_REPLAY_ROWS, CPU_REPLAY_ROWS_OF_FEW, FEW_REQUESTS = 16, 32, 4
CPU_REPLAY_AFTER = 12  # this many eager rounds of a layout lose about as much time as recording it takes
LOGPROB_ROWS = 64  # the most rows whose logprobs are computed at once
NAN_CHECK_INTERVAL = 16  # in rounds that have drafts
TIMINGS = 2
T = TypeVar("T")


def padded_size(requests: int, max_requests: int) -> int:
    """Round a batch size up to the next of 1, 2, 4, 8, 16, 32, 48, 64 and so on."""
    rounded = 1 << (requests - 1).bit_length() if requests <= 16 else -(-requests // 16) * 16
    return min(rounded, max_requests)


class Executor:
    """Runs prefill and rounds. Its cache starts with only the scratch page, which is enough for rounds of padding."""

    def __init__(self, runner: Runner, shapes: Sequence[Shape], options: EngineOptions) -> None:
        """Prepare for `shapes`, which are all the shapes that rounds will have, smallest first."""
        self.runner, self.shapes, self.device = runner, shapes, runner.target.device
        self.page_size, self.spare_index = runner.page_size, options.max_num_seqs
        # A round may write this many KV entries from its root on.
        self.lookahead = max(runner.drafter.lookahead, *(shape.lookahead for shape in shapes))
        self.max_requests = min(options.max_num_seqs, MAX_ROWS // shapes[0].nodes)  # per round
        self.penalties = PenaltyTables(self.spare_index + 1, runner.target.vocab_size, self.device)
        self.masks = MaskBuffers(runner.target.vocab_size, self.device)
        max_pages = (runner.target.max_positions + self.lookahead) // self.page_size + 1
        self.inputs = self._input_buffers(self.max_requests, max_pages)
        replays = runner.kernels.capturable and not options.enforce_eager
        self.capture: Capture | None = capture_for(self.device) if replays else None
        self.graphs: dict[Layout, Callable[[], RoundTensors]] = {}
        self.previews: dict[Layout, Callable[[], TreeMasks]] = {}
        self._settings: dict[int, RequestSettings] = {}
        self._batches: dict[Layout, DecodeBatch] = {}
        self._eager_runs = Counter[tuple[Layout, bool]]()  # keyed by the layout and whether it is a preview
        self._drafted_rounds = 0
        self.cache = KVCache(runner.target, runner.drafter.kv_shape, self.spare_index + 1)
        self.allocate(0)

    def _input_buffers(self, requests: int, pages: int) -> InputBuffers:
        lookahead = self.runner.drafter.lookahead
        return InputBuffers(requests, pages, self.spare_index, self.page_size, self.device, lookahead)

    @property
    def pads(self) -> bool:
        """Return whether every round is padded to fit one of a few graphs, which are all captured at start-up."""
        return self.capture is not None and self.device.type != "cpu"

    def allocate(self, num_pages: int) -> None:
        """Replace the KV cache with one of that many pages, besides the scratch page."""
        self.graphs.clear()
        self.previews.clear()
        self.cache.allocate((num_pages + 1) * self.page_size)

    def padded(self, requests: int) -> int:
        return padded_size(requests, self.max_requests) if self.pads else requests

    def admit(self, admission: Admission) -> None:
        self._settings[admission.request_index] = RequestSettings.of(admission.params, admission.seed)
        if admission.params.adjusts_logits:
            self.penalties.admit(admission)

    def finish(self, tokens: list[int], pages: Sequence[int], count: int) -> None:
        """Show the drafter a finished request, before its pages are released."""
        self.runner.drafter.finish(tokens, pages, count, self.cache.drafter)

    def prefill(self, chunks: Sequence[PrefillChunk], drafter_only: bool = False) -> list[list[Logprobs]]:
        """Write the chunks' KV, and return each chunk's logprobs at its scored positions."""
        hidden = self.runner.prefill(chunks, self.cache, drafter_only)
        scores, first_row = [], 0
        for chunk in chunks:
            scores.append([] if hidden is None else self._score_chunk(chunk, hidden[first_row:]))
            first_row += len(chunk.tokens) - 1
        synchronize(self.device)  # so that its time does not count as the next round's
        return scores

    def preview(self, round_input: RoundInput) -> Preview:
        """Return the trees that `run_round` will verify for the requests that have a grammar."""
        count = len(round_input.roots)
        if not round_input.shape.depth:
            return Preview([[root] for root in round_input.roots], [[0]] * count, 0.0)
        layout = Layout(self.padded(count), round_input.shape, True)
        draft = self.prepare_preview(layout, if_common=True)
        started = time.perf_counter()
        self.inputs.write(layout, round_input, [self._settings[index] for index in round_input.request_indices])
        trees = draft()
        return Preview(trees.tokens[:count].tolist(), trees.parents[:count].tolist(), time.perf_counter() - started)

    def run_round(self, round_input: RoundInput) -> RoundResult:
        settings = [self._settings[index] for index in round_input.request_indices]
        count = len(settings)
        # Padded rounds always run the penalty kernel. When it is idle, it costs less than a second set of graphs.
        penalties = self.pads or any(own.has_penalties for own in settings)
        layout = Layout(self.padded(count), round_input.shape, penalties)
        run = self.prepare(layout, if_common=True)
        started = time.perf_counter()
        self.inputs.write(layout, round_input, settings)
        self.masks.write(round_input.masks)
        tensors = run()
        accepted = tensors.accepted
        counts, nodes, sampled = accepted.counts.tolist()[:count], accepted.path.tolist(), accepted.sampled.tolist()
        seconds = time.perf_counter() - started
        return RoundResult(
            paths=[tuple(path[1 : length + 1]) for path, length in zip(nodes, counts)],
            samples=[tokens[: length + 1] for tokens, length in zip(sampled, counts)],
            logprobs=self._logprobs(tensors, counts, settings),
            seconds=seconds,
            broken_drafts=self._drafts_hold_nan(tensors, count),
        )

    def prepare(self, layout: Layout, if_common: bool = False) -> Callable[[], RoundTensors]:
        """Return a function that runs a round on the input buffers' contents. It is a replay where that is possible."""
        return self.graphs.get(layout) or self._record(self.eager(layout), layout, self.graphs, if_common)

    def prepare_preview(self, layout: Layout, if_common: bool = False) -> Callable[[], TreeMasks]:
        """Return a function like that of `prepare`, which only drafts the round's trees."""
        draft = functools.partial(self.runner.preview, self._batch(layout), self.cache)
        return self.previews.get(layout) or self._record(draft, layout, self.previews, if_common)

    def _record(
        self, work: Callable[[], T], layout: Layout, replays: dict[Layout, Callable[[], T]], if_common: bool
    ) -> Callable[[], T]:
        """Record `work`, store its replay in `replays` and return the replay. Return `work` if it is not recorded.

        A CPU records only small layouts. With `if_common`, it also waits until a layout has come often enough to repay
        the recording.
        """
        kind = (layout, replays is self.previews)
        self._eager_runs[kind] += 1
        is_due = not if_common or self._eager_runs[kind] > CPU_REPLAY_AFTER
        most_rows = CPU_REPLAY_ROWS_OF_FEW if layout.requests <= FEW_REQUESTS else CPU_REPLAY_ROWS
        is_small = layout.requests * layout.shape.nodes <= most_rows
        if self.capture is None or not (self.pads or (is_small and is_due)):
            return work
        self.inputs.write_padding(layout)  # a capture may run the round for real
        try:
            replays[layout] = self.capture(work)
        except Exception as error:
            if self.device.type == "cpu" and is_out_of_memory(error):
                raise
            self.stop_replaying(f"a graph could not be captured ({first_line(error)})")
            return work
        return replays[layout]

    def eager(self, layout: Layout) -> Callable[[], RoundTensors]:
        return functools.partial(self.runner.run_round, self._batch(layout), self.cache)

    def _batch(self, layout: Layout) -> DecodeBatch:
        if layout not in self._batches:
            self._batches[layout] = self.inputs.batch(layout, self.penalties, self.masks)
        return self._batches[layout]

    def stop_replaying(self, cause: str) -> None:
        logger.warning("warning: %s. Running eagerly, which is slower.", cause)
        self.capture = None
        self.graphs.clear()
        self.previews.clear()

    def time_round(self, requests: int, shape: Shape) -> float:
        return self._time(lambda batch: self.runner.run_round(batch, self.cache), Layout(requests, shape, False))

    def time_drafting(self, requests: int, shape: Shape) -> float:
        drafter, kv = self.runner.drafter, self.cache.drafter
        return self._time(lambda batch: drafter.propose(batch, kv), Layout(requests, shape, False))

    def _time(self, work: Callable[[DecodeBatch], object], layout: Layout) -> float:
        """Return the best time of a few runs on padding. The work is replayed if rounds are."""
        pages = max(layout.shape.lookahead, self.runner.drafter.lookahead) // self.page_size + 1
        inputs = self._input_buffers(layout.requests, pages)
        inputs.write_padding(layout)
        batch = inputs.batch(layout, self.penalties, self.masks)
        # Equal tokens would all go to the same experts, and make a tree look cheaper than it is.
        batch.roots.copy_((torch.arange(layout.requests) * 37 + 301) % self.runner.target.vocab_size)
        run = functools.partial(work, batch)
        if self.pads:
            run()  # this compiles the kernels, which cannot happen during a capture
        timed = self.capture(run) if self.capture else run
        times = []
        for _ in range(TIMINGS):
            synchronize(self.device)
            started = time.perf_counter()
            timed()
            synchronize(self.device)
            times.append(time.perf_counter() - started)
        return min(times)

    def _logprobs(
        self, tensors: RoundTensors, counts: list[int], settings: list[RequestSettings]
    ) -> list[list[Logprobs] | None]:
        """Return the logprobs of each request's emitted tokens, or None for a request that did not ask for them."""
        results: list[list[Logprobs] | None] = [None if own.logprobs is None else [] for own in settings]
        wanted = [(row, at) for row, own in enumerate(results) if own is not None for at in range(counts[row] + 1)]
        for first in range(0, len(wanted), LOGPROB_ROWS):
            some = wanted[first : first + LOGPROB_ROWS]
            cells = tuple(torch.tensor(some).T.to(self.device))
            hidden, tokens = tensors.hidden[tensors.accepted.rows[cells]], tensors.accepted.emitted[cells]
            scores = self._score(hidden, tokens, [settings[row].logprobs or 0 for row, _ in some])
            for (row, _), logprobs in zip(some, scores):
                own = results[row]
                assert own is not None
                own.append(logprobs)
        return results

    def _score_chunk(self, chunk: PrefillChunk, hidden: Tensor) -> list[Logprobs]:
        """Score a chunk a few rows at a time, to limit the logits' memory. `hidden` starts with the chunk's rows."""
        scores, end = [], chunk.scored.stop - chunk.start
        for first in range(chunk.scored.start - chunk.start, end, LOGPROB_ROWS):
            last = min(first + LOGPROB_ROWS, end)
            next_tokens = torch.tensor(chunk.tokens[first + 1 : last + 1]).to(self.device)
            states = hidden[first:last].clone()  # the copy is aligned, which the kernels were compiled to expect
            scores += self._score(states, next_tokens, [chunk.alternatives] * (last - first))
        return scores

    def _score(self, hidden: Tensor, tokens: Tensor, alternatives: list[int]) -> list[Logprobs]:
        """Return each row's logprob for its token, with as many of the likeliest tokens as `alternatives` asks for."""
        scores, columns = [], [column.tolist() for column in self.runner.logprobs(hidden, tokens)]
        for count, own, top, top_ids in zip(alternatives, *columns):
            ranked = sorted(zip(top_ids, top), key=lambda pair: (-pair[1], pair[0]))
            # An infinite logit makes its own logprob NaN, and those of all other tokens -inf.
            scores.append(Logprobs(math.nan if math.isnan(top[0]) else own, dict(ranked[:count])))
        return scores

    def _drafts_hold_nan(self, tensors: RoundTensors, requests: int) -> bool:
        """Check for NaN in only some rounds, since the answer decides nothing except a warning."""
        if tensors.drafts is None or tensors.drafts.chances is None:
            return False
        self._drafted_rounds += 1
        is_due = self._drafted_rounds % NAN_CHECK_INTERVAL == 1
        return is_due and bool(tensors.drafts.chances[:requests].isnan().any())
