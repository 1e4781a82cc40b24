"""The places of one forward pass's rows in the paged KV cache.

The whole project names tensor dimensions with these letters:
    B requests    R rows per request    T total rows    N nodes per tree (root included)    K tree depth
    H hidden size    D attention head size    V vocabulary    C draft vocabulary
    S slots    P pages per request

One layer's cache is [S, 2, num_kv_heads, D], keys then values. Entry i of request b lives in slot
tables[b, i // page_size] * page_size + i % page_size.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor


def slots_of(tables: Tensor, entries: Tensor, page_size: int) -> Tensor:
    """Return the cache slots [B, R] of the requests' `entries` [B, R]."""
    return tables.gather(1, entries // page_size) * page_size + entries % page_size


@dataclass(frozen=True)
class Rows:
    """The new tokens of a forward pass.

    Each row attends to its request's first `prefix` entries, and then to the new rows that lead up to it.
    """

    tables: Tensor  # [B, P] page tables
    prefix: Tensor  # [B] the number of entries already in the cache
    positions: Tensor  # [T] rotary positions
    slots: Tensor  # [T] where each row's key and value go
    page_size: int


@dataclass(frozen=True)
class CausalRows(Rows):
    """The rows of a prefill, which are any number of consecutive tokens per request."""

    starts: Tensor  # [B + 1] the first row of each request, and then T
    longest: int  # the most rows that any request has

    @staticmethod
    def build(tables: Tensor, prefix: list[int], counts: list[int], page_size: int) -> CausalRows:
        device = tables.device
        owners = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts)).to(device)
        positions = torch.cat([torch.arange(first, first + count) for first, count in zip(prefix, counts)]).to(device)
        slots = tables[owners, positions // page_size] * page_size + positions % page_size
        starts = torch.tensor([0, *counts]).cumsum(0).to(device)
        return CausalRows(tables, torch.tensor(prefix, device=device), positions, slots, page_size, starts, max(counts))


@dataclass(frozen=True)
class TreeRows(Rows):
    """The rows of a tree, R per request. A node is stored at entry prefix + index, and has position prefix + depth."""

    ancestors: Tensor  # [B, R, K + 1] the node's index, its parent's, and so on up to the root, 0, which repeats


@dataclass(frozen=True)
class Lines:
    """Sequences of rows that a recurrent layer steps through in order, each from its request's committed state.

    If `commits` is false, the state stays unchanged and only a line's last row gets a result. Every node of a tree then
    ends a line of its own, which starts at the root. If it is true, every row gets a result and the state is updated,
    so each request has only one line.
    """

    rows: Tensor  # [lines, longest] last row first, as with ancestors
    lengths: Tensor  # [lines]
    request_indices: Tensor  # [lines] the request's row in the state
    prefix: Tensor  # [lines] tokens before the line; with none, the state starts from zero whatever it holds
    commits: bool

    @staticmethod
    def of(rows: Rows, request_indices: Tensor) -> Lines:
        """Return the lines of a forward pass. A prefill commits, and so does a round without drafts."""
        device = rows.positions.device
        if isinstance(rows, CausalRows):
            backwards = rows.starts[1:, None] - 1 - torch.arange(rows.longest, device=device)
            return Lines(backwards, rows.starts.diff(), request_indices, rows.prefix, commits=True)
        assert isinstance(rows, TreeRows)
        requests, nodes, _ = rows.ancestors.shape
        root_rows = torch.arange(0, requests * nodes, nodes, device=device)
        indices, prefix = (each[:, None].expand(-1, nodes).flatten() for each in (request_indices, rows.prefix))
        backwards = (rows.ancestors + root_rows[:, None, None]).flatten(0, 1)
        return Lines(backwards, rows.positions - prefix + 1, indices, prefix, commits=nodes == 1)

    def committing(self, last_rows: Tensor) -> Lines:
        """Select the lines of a tree that end in `last_rows` [B], and make them commit."""
        columns = (self.rows, self.lengths, self.request_indices, self.prefix)
        rows, lengths, request_indices, prefix = (column.index_select(0, last_rows) for column in columns)
        return Lines(rows, lengths, request_indices, prefix, commits=True)
