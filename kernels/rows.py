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
