"""The device as the engine's loop sees it. The executor launches work, and collects its results later."""

from __future__ import annotations

import functools
import logging
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...base.errors import first_line, is_out_of_memory
from ...base.hardware import synchronize
from ..batch import DecodeBatch
from ..options import EngineOptions
from ..shape import MAX_ROWS, Shape
from .cache import KVCache
from .device_queue import Task, download, queue_for
from .graphs import Capture, capture_for
from .inputs import InputBuffers, Layout, MaskBuffers, PenaltyTables, RequestSettings
from .logprobs import round_logprobs
from .prefill import Prefiller
from .records import Admission, Logprobs, MakeMasks, PrefillChunk, RoundInput, RoundResult
from .runner import RoundTensors, Runner, Stages

logger = logging.getLogger(__name__)
# A CPU replays rounds of up to 16 rows, or up to 32 if there are few requests. In larger rounds Python's overhead is
# negligible, and each recording would hold on to its logits.
CPU_REPLAY_ROWS, CPU_REPLAY_ROWS_OF_FEW, FEW_REQUESTS = 16, 32, 4
CPU_REPLAY_AFTER = 12  # this many eager rounds of a layout lose about as much time as recording it takes
NAN_CHECK_INTERVAL = 16  # in rounds that have drafts
TIMINGS = 2
WINDOWS_PER_REQUEST = 2  # the second is room for the prefix cache


def padded_size(requests: int, max_requests: int) -> int:
    """Round a batch size up to the next of 1, 2, 4, 8, 16, 32, 48, 64 and so on."""
    rounded = 1 << (requests - 1).bit_length() if requests <= 16 else -(-requests // 16) * 16
    return min(rounded, max_requests)


class _Downloads(NamedTuple):
    """A round's outputs. All except `tensors` are on the host."""

    tensors: RoundTensors
    counts: Tensor
    path: Tensor
    sampled: Tensor
    drafts_hold_nan: Tensor | None  # None if this round was not checked


class LaunchedRound(NamedTuple):
    """A round that has not been collected. If it needs masks, only its first two stages have been submitted."""

    settings: list[RequestSettings]
    stages: Stages
    whole: Task[_Downloads] | None = None
    first_stages: tuple[Task[tuple[Tensor, Tensor]], Task[None]] | None = None


class Executor:
    """Runs prefill and rounds. Its cache starts with only the scratch page, which is enough for rounds of padding.

    Only one round may be in flight. Until it has been collected or `queue` has been cleared, nothing else may be
    launched or admitted.
    """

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
        self.graphs: dict[Layout, Stages] = {}
        self.queue = queue_for(self.device)
        self._settings: dict[int, RequestSettings] = {}
        self._batches: dict[Layout, DecodeBatch] = {}
        self._eager_runs = Counter[Layout]()
        self._drafted_rounds = 0
        # A drafter with a sliding window has at most this many pages, however many the target has.
        self.most_window_pages: int | None = None
        if (context := runner.drafter.context_tokens) is not None:
            pages_per_request = -(-(context + self.lookahead) // self.page_size) + 2  # both ends may be within a page
            self.most_window_pages = WINDOWS_PER_REQUEST * options.max_num_seqs * pages_per_request
        self.cache = KVCache(runner.target, runner.drafter.kv_shape, self.spare_index + 1)
        self.prefiller = Prefiller(runner, self.cache, self.spare_index, max_pages)
        self.allocate(0)

    def _input_buffers(self, requests: int, pages: int) -> InputBuffers:
        return InputBuffers(requests, pages, self.spare_index, self.page_size, self.device, self.runner.drafter)

    @property
    def pads(self) -> bool:
        """Return whether every round is padded to fit one of a few graphs, which are all captured at start-up."""
        return self.capture is not None and self.device.type != "cpu"

    def allocate(self, num_pages: int) -> None:
        """Replace the KV cache with one of that many pages, besides the scratch page."""
        self.graphs.clear()
        self.prefiller.graphs.clear()
        self.cache.allocate((num_pages + 1) * self.page_size, (self.drafter_pages(num_pages) + 1) * self.page_size)
        if self.most_window_pages is not None:  # it stands for the pages behind the window, and masks do not stop NaN
            self.cache.drafter[:, : self.page_size].zero_()

    def drafter_pages(self, num_pages: int) -> int:
        """Return how many pages the drafter has if the target has `num_pages`."""
        return min(num_pages, self.most_window_pages or num_pages)

    def padded(self, requests: int) -> int:
        return padded_size(requests, self.max_requests) if self.pads else requests

    def admit(self, admission: Admission) -> None:
        self._settings[admission.request_index] = RequestSettings.of(admission.params, admission.seed)
        if admission.params.adjusts_logits:
            self.penalties.admit(admission)

    def finish(self, tokens: list[int], pages: Sequence[int], count: int) -> None:
        """Show the drafter a finished request, before its pages are released."""
        self.runner.drafter.finish(tokens, pages, count, self.cache.drafter)

    def launch_prefill(self, chunks: Sequence[PrefillChunk], drafter_only: bool = False) -> Task[list[list[Logprobs]]]:
        """Start writing the chunks' KV. The result is each chunk's logprobs at its scored positions."""
        return self.queue.submit(self.prefiller.prepare(chunks, drafter_only))

    def prefill(self, chunks: Sequence[PrefillChunk], drafter_only: bool = False) -> list[list[Logprobs]]:
        return self.launch_prefill(chunks, drafter_only).result()

    def launch(self, round_input: RoundInput) -> LaunchedRound:
        """Start a round after any prefill that has been launched. Nothing in `round_input` is read after this call."""
        settings = [self._settings[index] for index in round_input.request_indices]
        count = len(settings)
        # Padded rounds always run the penalty kernel. When it is idle, it costs less than a second set of graphs.
        penalties = self.pads or True in [own.has_penalties for own in settings]
        layout = Layout(self.padded(count), round_input.shape, penalties)
        stages = self.prepare(layout, if_common=True)
        self.inputs.write(layout, round_input, settings)
        if not round_input.needs_masks:
            return LaunchedRound(settings, stages, whole=self.queue.submit(lambda: self._download(stages(), count)))

        def draft() -> tuple[Tensor, Tensor]:
            tree = stages.draft()
            return download(tree.tokens), download(tree.parents)

        return LaunchedRound(settings, stages, first_stages=(self.queue.submit(draft), self.queue.submit(stages.score)))

    def collect(self, launched: LaunchedRound, make_masks: MakeMasks | None = None) -> RoundResult:
        """Wait for a round. If it needs masks, `make_masks` is called as soon as its trees have been drafted."""
        task, count, seconds, mask_seconds = launched.whole, len(launched.settings), 0.0, 0.0
        if task is None:
            assert make_masks is not None
            task, seconds, mask_seconds = self._accept_with_masks(launched, make_masks)
        outputs = task.result()
        counts, nodes, sampled = outputs.counts.tolist()[:count], outputs.path.tolist(), outputs.sampled.tolist()
        alternatives = [own.logprobs for own in launched.settings]
        return RoundResult(
            nodes=nodes,
            samples=[tokens[: length + 1] for tokens, length in zip(sampled, counts)],
            logprobs=round_logprobs(self.runner, outputs.tensors, counts, alternatives),
            seconds=seconds + mask_seconds + task.seconds,
            mask_seconds=mask_seconds,
            broken_drafts=bool(outputs.drafts_hold_nan),
        )

    def _accept_with_masks(
        self, launched: LaunchedRound, make_masks: MakeMasks
    ) -> tuple[Task[_Downloads], float, float]:
        """Compute the masks while the target's pass runs, and submit the last stage.

        Return that stage, the time that the first two took, and the time that the masks added to them.
        """
        assert launched.first_stages is not None
        (drafting, scoring), count = launched.first_stages, len(launched.settings)
        tokens, parents = (tensor.tolist()[:count] for tensor in drafting.result())
        started = time.perf_counter()
        self.masks.write(tokens, make_masks(tokens, parents))
        masking = time.perf_counter() - started
        accepting = self.queue.submit(lambda: self._download(launched.stages.accept(), count))
        scoring.result()
        added = max(0.0, masking - scoring.seconds) if self.queue.is_concurrent else masking
        return accepting, drafting.seconds + scoring.seconds, added

    def _download(self, tensors: RoundTensors, requests: int) -> _Downloads:
        """Start copying a round's outputs. NaN in the drafts decides only a warning, so few rounds look for it."""
        accepted, drafts, holds_nan = tensors.accepted, tensors.drafts, None
        if drafts is not None and drafts.chances is not None:
            self._drafted_rounds += 1
            if self._drafted_rounds % NAN_CHECK_INTERVAL == 1:
                holds_nan = download(drafts.chances[:requests].isnan().any())
        counts, path, sampled = download(accepted.counts), download(accepted.path), download(accepted.sampled)
        return _Downloads(tensors, counts, path, sampled, holds_nan)

    def prepare(self, layout: Layout, if_common: bool = False) -> Stages:
        """Return a round that runs on the input buffers' contents. It is recorded and replayed where that is possible.

        A CPU records only small layouts. With `if_common`, it also waits until a layout has come often enough to repay
        the recording.
        """
        if layout in self.graphs:
            return self.graphs[layout]
        self._eager_runs[layout] += 1
        is_due = not if_common or self._eager_runs[layout] > CPU_REPLAY_AFTER
        most_rows = CPU_REPLAY_ROWS_OF_FEW if layout.requests <= FEW_REQUESTS else CPU_REPLAY_ROWS
        is_small = layout.requests * layout.shape.nodes <= most_rows
        capture, eager = self.capture, self.eager(layout)
        if capture is None or not (self.pads or (is_small and is_due)):
            return eager
        self.inputs.write_padding(layout)  # a capture may run the round for real
        try:
            self.graphs[layout] = Stages(capture(eager.draft), capture(eager.score), capture(eager.accept))
        except Exception as error:
            if self.device.type == "cpu" and is_out_of_memory(error):
                raise
            self.stop_replaying(f"a graph could not be captured ({first_line(error)})")
        return self.graphs.get(layout, eager)

    def eager(self, layout: Layout) -> Stages:
        return self.runner.stages(self._batch(layout), self.cache)

    def _batch(self, layout: Layout) -> DecodeBatch:
        if layout not in self._batches:
            self._batches[layout] = self.inputs.batch(layout, self.penalties, self.masks)
        return self._batches[layout]

    def stop_replaying(self, cause: str) -> None:
        logger.warning("warning: %s. Running eagerly, which is slower.", cause)
        self.capture = None
        self.graphs.clear()
        self.prefiller.graphs.clear()

    def time_round(self, requests: int, shape: Shape) -> float:
        return self._time(lambda batch: self.runner.run_round(batch, self.cache), Layout(requests, shape, False))

    def time_drafting(self, requests: int, shape: Shape) -> float:
        drafter, kv = self.runner.drafter, self.cache.drafter
        return self._time(lambda batch: drafter.propose(batch.for_drafter(), kv), Layout(requests, shape, False))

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
