"""Where the rows of one forward pass sit in the paged KV cache.

Shape legend, for the whole project:
    B requests    R rows a request    T rows in all    N nodes a tree (root included)    K tree depth
    H hidden size    D attention head size    V vocabulary    C draft vocabulary
    S slots    P pages a request

One layer's cache is [S, 2, num_kv_heads, D], keys then values. Entry i of request b lives in slot
tables[b, i // page_size] * page_size + i % page_size.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor


def slots_of(tables: Tensor, entries: Tensor, page_size: int) -> Tensor:
    """The slots [B, R] of `entries` [B, R]."""
    return tables.gather(1, entries // page_size) * page_size + entries % page_size


@dataclass(frozen=True)
class Rows:
    """Each row attends to its request's first `prefix` entries, then to its own line of new rows."""

    tables: Tensor  # [B, P]
    prefix: Tensor  # [B]
    positions: Tensor  # [T] rotary positions
    slots: Tensor  # [T] where each row's key and value go
    page_size: int


@dataclass(frozen=True)
class CausalRows(Rows):
    """Consecutive tokens, any number a request: prefill."""

    starts: Tensor  # [B + 1] first row of each request
    longest: int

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
    """R nodes a request. A node is stored at entry prefix + its index and rotated for prefix + its depth."""

    ancestors: Tensor  # [B, R, K + 1] the node's index, its parent's, and so on up to the root, 0, which repeats


@dataclass(frozen=True)
class Lines:
    """Runs of rows, which a recurrent layer walks through in order. Each starts from its request's committed state.

    Without `commits`, the state stays as it was and only a line's last row gets a result: every node of a tree is the
    end of a line from the root. With it, every row gets a result and the state moves on, so a request has one line.
    """

    rows: Tensor  # [lines, longest] last row first, as with ancestors
    lengths: Tensor  # [lines]
    request_indices: Tensor  # [lines] the request's row in the state
    prefix: Tensor  # [lines] tokens before the line; with none, the state starts from zero whatever it holds
    commits: bool

    @staticmethod
    def of(rows: Rows, request_indices: Tensor) -> Lines:
        """Prefill commits, and so does a round without drafts."""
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
        """Of a tree's lines, those that end in `last_rows` [B]."""
        columns = (self.rows, self.lengths, self.request_indices, self.prefix)
        rows, lengths, request_indices, prefix = (column.index_select(0, last_rows) for column in columns)
        return Lines(rows, lengths, request_indices, prefix, commits=True)
