"""Running chunks of prompts: padded to the size of a captured graph where one fits, and otherwise eagerly."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...kernels.rows import CausalRows
from ..batch import PrefillBatch, WindowPrefill
from ..shape import PLAIN
from .cache import KVCache
from .device_queue import upload
from .logprobs import chunk_logprobs
from .records import Logprobs, PrefillChunk
from .runner import Runner

CHUNKS_PER_GRAPH = 15  # one more request holds the padding
# Up to 128 rows, a pass costs about as much as reading the weights, so padding is nearly free. A pass of over 2,048
# rows takes the device so long that launching its kernels one by one does little harm.
GRAPH_ROWS = (16, 32, 64, 128, 192, *range(256, 1024, 128), *range(1024, 2049, 256))


class PrefillLayout(NamedTuple):
    """Everything that determines a padded prefill's tensor shapes and operations, and therefore its graph."""

    rows: int
    drafter_only: bool = False
    target_only: bool = False  # for rows that are all behind the drafter's sliding window


class Prefiller:
    """Prepares prefills for the device's queue. `graphs` is filled at start-up, and stays empty on a CPU."""

    def __init__(self, runner: Runner, cache: KVCache, spare_index: int, max_pages: int) -> None:
        self.runner, self.cache, self.spare_index, self.max_pages = runner, cache, spare_index, max_pages
        self.context_tokens = runner.drafter.context_tokens
        self.graphs: dict[PrefillLayout, Callable[[], None]] = {}

    def layouts(self, budget: int) -> list[PrefillLayout]:
        """Return the layouts that hold prefills of up to `budget` tokens, largest first."""
        max_padding = self.runner.target.max_positions  # the padding is a request too, and has positions
        steps = itertools.pairwise((0, *GRAPH_ROWS))
        sizes = [rows for smaller, rows in steps if smaller < budget and rows - smaller <= max_padding]
        kinds = (False,) if self.runner.drafter.keeps_up(PLAIN) else (False, True)
        layouts = [PrefillLayout(rows, drafter_only) for rows in reversed(sizes) for drafter_only in kinds]
        if self.context_tokens is not None:  # a smaller pass costs the drafter no more than its window does
            layouts += [PrefillLayout(rows, target_only=True) for rows in reversed(sizes) if rows > self.context_tokens]
        return sorted(layouts, key=lambda layout: -layout.rows)

    def padded_pass(self, layout: PrefillLayout) -> Callable[[], None]:
        """Fill the graphs' buffers with padding, and return a function that runs a pass on whatever they hold."""
        batch, *on_window_pages = (buffers.batch(layout.rows, layout.rows) for buffers in self._buffers)
        window = WindowPrefill(None if layout.target_only else on_window_pages[0]) if on_window_pages else None
        longest = self.runner.target.max_positions
        counts = [min(longest, layout.rows - done) for done in range(0, layout.rows, longest)]
        self._write_padded(self._pack_padded([self.padding(count) for count in counts], layout.rows))

        def run() -> None:
            self.runner.prefill(batch, self.cache, layout.drafter_only, window)

        return run

    def padding(self, count: int) -> PrefillChunk:
        """Return a chunk of that many rows on the scratch page."""
        return PrefillChunk(self.spare_index, [0] * (count // self.runner.page_size + 1), 0, [0] * (count + 1))

    def prepare(self, chunks: Sequence[PrefillChunk], drafter_only: bool) -> Callable[[], list[list[Logprobs]]]:
        """Return a function that writes the chunks' KV, and returns each chunk's logprobs at its scored positions."""
        rows = sum(chunk.rows for chunk in chunks)
        # A graph does not keep the final states, which logprobs need.
        if any(chunk.scored for chunk in chunks) or self._smallest_graph(rows, drafter_only) is None:
            return functools.partial(self.run_eagerly, chunks, self.pack(chunks), drafter_only, self._in_window(chunks))
        passes = []
        for first in range(0, len(chunks), CHUNKS_PER_GRAPH):
            some = chunks[first : first + CHUNKS_PER_GRAPH]
            layout = self._smallest_graph(sum(chunk.rows for chunk in some), drafter_only)
            assert layout is not None
            target_only = layout._replace(target_only=True)
            if target_only in self.graphs and all(chunk.rows_behind_window == chunk.rows for chunk in some):
                layout = target_only
            passes.append((self._pack_padded(some, layout.rows), self.graphs[layout]))

        def replay() -> list[list[Logprobs]]:
            for packed, graph in passes:
                self._write_padded(packed)
                graph()
            return [[] for _ in chunks]

        return replay

    def pack(self, chunks: Sequence[PrefillChunk]) -> PackedChunks:
        return PackedChunks(chunks, self.runner.page_size)

    def _in_window(self, chunks: Sequence[PrefillChunk]) -> PackedChunks | None:
        """Pack the rows that a drafter with a sliding window needs, if there are any."""
        if self.context_tokens is None:
            return None
        parts = [chunk.on_window_pages(chunk.rows_behind_window) for chunk in chunks]
        return self.pack(needed) if (needed := [part for part in parts if part.rows]) else None

    def run_eagerly(
        self, chunks: Sequence[PrefillChunk], packed: PackedChunks, drafter_only: bool, in_window: PackedChunks | None
    ) -> list[list[Logprobs]]:
        window = None if self.context_tokens is None else WindowPrefill(None)
        if in_window is not None:
            target_rows = None
            if in_window.rows < packed.rows:
                is_needed = np.concatenate([np.arange(chunk.rows) >= chunk.rows_behind_window for chunk in chunks])
                target_rows = torch.empty(in_window.rows, dtype=torch.long, device=self.runner.target.device)
                upload(target_rows, torch.from_numpy(np.flatnonzero(is_needed)))
            window = WindowPrefill(self._uploaded(in_window), target_rows)
        hidden = self.runner.prefill(self._uploaded(packed), self.cache, drafter_only, window)
        first_rows = itertools.accumulate((chunk.rows for chunk in chunks), initial=0)
        return [
            [] if hidden is None else chunk_logprobs(self.runner, chunk, hidden[first:])
            for chunk, first in zip(chunks, first_rows)
        ]

    def _uploaded(self, packed: PackedChunks) -> PrefillBatch:
        requests, pages = packed.tables.shape
        buffers = PrefillBuffers(packed.rows, requests, pages, self.runner.page_size, self.runner.target.device)
        buffers.write(packed)
        return buffers.batch(packed.rows, packed.longest)

    @functools.cached_property
    def _buffers(self) -> list[PrefillBuffers]:
        """Allocate the graphs' input for the target, and a second one for a drafter that has a sliding window."""
        runner, count = self.runner, 1 if self.context_tokens is None else 2
        sizes = (GRAPH_ROWS[-1], CHUNKS_PER_GRAPH + 1, self.max_pages, runner.page_size)
        return [PrefillBuffers(*sizes, runner.target.device) for _ in range(count)]

    def _smallest_graph(self, rows: int, drafter_only: bool) -> PrefillLayout | None:
        fitting = (layout for layout in self.graphs if layout.rows >= rows and layout.drafter_only == drafter_only)
        return min(fitting, default=None)

    def _pack_padded(self, chunks: Sequence[PrefillChunk], rows: int) -> list[PackedChunks]:
        """Pack the chunks for each of `_buffers`, with one that fills the unused rows and empty ones for the rest.

        A graph's size is fixed, so a drafter with a window takes every row, and those behind it go to the scratch page.
        """
        filling = self.padding(rows - sum(chunk.rows for chunk in chunks))
        padded = [*chunks, filling, *[self.padding(0)] * (CHUNKS_PER_GRAPH - len(chunks))]
        if self.context_tokens is None:
            return [self.pack(padded)]
        return [self.pack(padded), self.pack([chunk.on_window_pages() for chunk in padded])]

    def _write_padded(self, packed: list[PackedChunks]) -> None:
        for buffers, own in zip(self._buffers, packed, strict=True):
            buffers.write(own)


class PackedChunks:
    """A copy of chunks in two tensors on the host, which stays valid whatever becomes of their requests."""

    def __init__(self, chunks: Sequence[PrefillChunk], page_size: int) -> None:
        counts = [chunk.rows for chunk in chunks]
        self.rows, self.longest = sum(counts), max(counts)
        self.tables = torch.zeros(len(chunks), max(len(chunk.pages) for chunk in chunks), dtype=torch.long)
        self.words = torch.zeros(_word_count(self.rows, len(chunks)), dtype=torch.long)
        fields = _split(self.words.numpy(), self.rows, len(chunks))
        tables, starts = self.tables.numpy(), [0, *itertools.accumulate(counts)]
        for row, chunk in enumerate(chunks):
            fields.prefix[row], fields.request_indices[row] = chunk.start, chunk.request_index
            if not chunk.rows:
                continue
            own, tokens = slice(starts[row], starts[row + 1]), np.array(chunk.tokens)
            positions = np.arange(chunk.start, chunk.start + chunk.rows)
            tables[row, : len(chunk.pages)] = chunk.pages
            fields.tokens[own], fields.next_tokens[own], fields.positions[own] = tokens[:-1], tokens[1:], positions
            fields.slots[own] = tables[row, positions // page_size] * page_size + positions % page_size
        fields.starts[:] = starts


class PrefillBuffers:
    """The input of a prefill on the device. Graphs of all sizes share one, which never moves."""

    def __init__(self, rows: int, requests: int, pages: int, page_size: int, device: torch.device) -> None:
        self._words = torch.zeros(_word_count(rows, requests), dtype=torch.long, device=device)
        self._tables, self._page_size = torch.zeros(requests, pages, dtype=torch.long, device=device), page_size

    def write(self, packed: PackedChunks) -> None:
        upload(self._words[: len(packed.words)], packed.words)
        upload(self._tables[:, : packed.tables.shape[1]], packed.tables)

    def batch(self, rows: int, longest: int) -> PrefillBatch:
        """Return a batch whose tensors are views of the buffers. No chunk has more than `longest` rows."""
        own = _split(self._words, rows, len(self._tables))
        placed = CausalRows(self._tables, own.prefix, own.positions, own.slots, self._page_size, own.starts, longest)
        return PrefillBatch(placed, own.tokens, own.next_tokens, own.request_indices)


class _Fields(NamedTuple):
    """Views of the words of a prefill, as tensors or as NumPy arrays."""

    tokens: Any  # [T]
    next_tokens: Any  # [T]
    positions: Any  # [T]
    slots: Any  # [T]
    prefix: Any  # [B]
    request_indices: Any  # [B]
    starts: Any  # [B + 1]


def _field_sizes(rows: int, requests: int) -> list[int]:
    return [rows] * 4 + [requests] * 2 + [requests + 1]


def _word_count(rows: int, requests: int) -> int:
    return sum(size + size % 2 for size in _field_sizes(rows, requests))


def _split(words: Tensor | np.ndarray, rows: int, requests: int) -> _Fields:
    """Return views of the fields. Each one is 16-byte aligned, which Triton specializes on."""
    fields, start = [], 0
    for size in _field_sizes(rows, requests):
        fields.append(words[start : start + size])
        start += size + size % 2
    return _Fields(*fields)
