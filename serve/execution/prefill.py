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
from ..batch import PrefillBatch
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


class Prefiller:
    """Prepares prefills for the device's queue. `graphs` is filled at start-up, and stays empty on a CPU."""

    def __init__(self, runner: Runner, cache: KVCache, spare_index: int, max_pages: int) -> None:
        self.runner, self.cache, self.spare_index, self.max_pages = runner, cache, spare_index, max_pages
        self.graphs: dict[PrefillLayout, Callable[[], None]] = {}

    def layouts(self, budget: int) -> list[PrefillLayout]:
        """Return the layouts that hold prefills of up to `budget` tokens, largest first."""
        max_padding = self.runner.target.max_positions  # the padding is a request too, and has positions
        steps = itertools.pairwise((0, *GRAPH_ROWS))
        sizes = [rows for smaller, rows in steps if smaller < budget and rows - smaller <= max_padding]
        kinds = (False,) if self.runner.drafter.keeps_up(PLAIN) else (False, True)
        return [PrefillLayout(rows, drafter_only) for rows in reversed(sizes) for drafter_only in kinds]

    def padded_pass(self, layout: PrefillLayout) -> Callable[[], None]:
        """Fill the graphs' buffers with padding, and return a function that runs a pass on whatever they hold."""
        batch, longest = self._buffers.batch(layout.rows, layout.rows), self.runner.target.max_positions
        counts = [min(longest, layout.rows - done) for done in range(0, layout.rows, longest)]
        self._buffers.write(self._pack_padded([self.padding(count) for count in counts], layout.rows))

        def run() -> None:
            self.runner.prefill(batch, self.cache, layout.drafter_only)

        return run

    def padding(self, count: int) -> PrefillChunk:
        """Return a chunk of that many rows on the scratch page."""
        return PrefillChunk(self.spare_index, [0] * (count // self.runner.page_size + 1), 0, [0] * (count + 1))

    def prepare(self, chunks: Sequence[PrefillChunk], drafter_only: bool) -> Callable[[], list[list[Logprobs]]]:
        """Return a function that writes the chunks' KV, and returns each chunk's logprobs at its scored positions."""
        rows = sum(chunk.rows for chunk in chunks)
        # A graph does not keep the final states, which logprobs need.
        if any(chunk.scored for chunk in chunks) or self._smallest_graph(rows, drafter_only) is None:
            return functools.partial(self.run_eagerly, chunks, self.pack(chunks), drafter_only)
        passes = []
        for first in range(0, len(chunks), CHUNKS_PER_GRAPH):
            some = chunks[first : first + CHUNKS_PER_GRAPH]
            layout = self._smallest_graph(sum(chunk.rows for chunk in some), drafter_only)
            assert layout is not None
            passes.append((self._pack_padded(some, layout.rows), self.graphs[layout]))

        def replay() -> list[list[Logprobs]]:
            for packed, graph in passes:
                self._buffers.write(packed)
                graph()
            return [[] for _ in chunks]

        return replay

    def pack(self, chunks: Sequence[PrefillChunk]) -> PackedChunks:
        return PackedChunks(chunks, self.runner.page_size)

    def run_eagerly(
        self, chunks: Sequence[PrefillChunk], packed: PackedChunks, drafter_only: bool
    ) -> list[list[Logprobs]]:
        requests, pages = packed.tables.shape
        buffers = PrefillBuffers(packed.rows, requests, pages, self.runner.page_size, self.runner.target.device)
        buffers.write(packed)
        hidden = self.runner.prefill(buffers.batch(packed.rows, packed.longest), self.cache, drafter_only)
        first_rows = itertools.accumulate((chunk.rows for chunk in chunks), initial=0)
        return [
            [] if hidden is None else chunk_logprobs(self.runner, chunk, hidden[first:])
            for chunk, first in zip(chunks, first_rows)
        ]

    @functools.cached_property
    def _buffers(self) -> PrefillBuffers:
        runner = self.runner
        return PrefillBuffers(
            GRAPH_ROWS[-1], CHUNKS_PER_GRAPH + 1, self.max_pages, runner.page_size, runner.target.device
        )

    def _smallest_graph(self, rows: int, drafter_only: bool) -> PrefillLayout | None:
        fitting = (layout for layout in self.graphs if layout.rows >= rows and layout.drafter_only == drafter_only)
        return min(fitting, default=None)

    def _pack_padded(self, chunks: Sequence[PrefillChunk], rows: int) -> PackedChunks:
        """Pack the chunks with one that fills the unused rows, and with empty ones for the unused requests."""
        filling = self.padding(rows - sum(chunk.rows for chunk in chunks))
        return self.pack([*chunks, filling, *[self.padding(0)] * (CHUNKS_PER_GRAPH - len(chunks))])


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
