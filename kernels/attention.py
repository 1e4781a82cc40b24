"""Paged attention in PyTorch: gather each request's slots, then call SDPA under a mask."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from .rows import CausalRows, Rows, TreeRows, slots_of

Attend = Callable[[Tensor, Tensor], Tensor]  # queries [T, num_q_heads, D], one layer's cache -> [T, num_q_heads * D]

# Slots gathered at once: few enough that the copy is still in the CPU's cache when SDPA reads it.
GATHERED_SLOTS = 2048


def plan_attention(rows: Rows) -> Attend:
    """Prepare softmax(q k / sqrt(D)) v for all layers of one pass. Slots that no row may see are never read."""
    groups = _causal_groups(rows) if isinstance(rows, CausalRows) else _tree_groups(rows)
    if len(groups) == 1:
        return groups[0].attend
    sizes = [group.size for group in groups]
    return lambda q, cache: torch.cat([group.attend(part, cache) for group, part in zip(groups, q.split(sizes))])


class _Group:
    """Neighbouring requests with the same number of rows, padded to one length."""

    def __init__(self, slots: Tensor, visible: Tensor, first_draft: int | None = None) -> None:
        """`slots` is [B, length] and `visible` [B, R, length]. No entry before `first_draft` holds a draft."""
        self.first_draft = first_draft
        self.requests, self.rows, self.length = visible.shape
        self.size = self.requests * self.rows
        self.slots = slots.flatten()
        self.visible = None if visible.all() else visible
        self.mask: Tensor | None = None

    def attend(self, q: Tensor, cache: Tensor) -> Tensor:
        _, _, num_kv_heads, size = cache.shape
        kv = cache.index_select(0, self.slots).view(self.requests, self.length, 2, num_kv_heads, size)
        if self.first_draft is not None:
            # NaN passes through a mask, so a draft that overflows would take the other nodes with it.
            kv[:, self.first_draft :].nan_to_num_(0, 0, 0)
        keys, values = kv.permute(2, 0, 3, 1, 4).unbind()
        # Queries that share a KV head become extra rows, so that its keys are read once.
        if self.rows == 1:
            folded = q.view(self.requests, num_kv_heads, -1, size)
        else:
            folded = q.view(self.requests, self.rows, num_kv_heads, -1, size).transpose(1, 2).flatten(2, 3)
        if self.mask is None and self.visible is not None:
            hidden = ~self.visible.repeat_interleave(q.shape[1] // num_kv_heads, 1)[:, None]
            self.mask = q.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
        out = F.scaled_dot_product_attention(folded, keys, values, self.mask)
        if self.rows > 1:
            out = out.unflatten(2, (self.rows, -1)).transpose(1, 2)
        return out.reshape(self.size, -1)


def _causal_groups(rows: CausalRows) -> list[_Group]:
    groups = []
    for table, prefix, count in zip(rows.tables, rows.prefix.tolist(), rows.starts.diff().tolist()):
        entries = torch.arange(prefix + count, device=table.device)
        visible = entries <= entries[prefix:, None]
        groups.append(_Group(slots_of(table[None], entries[None], rows.page_size), visible[None]))
    return groups


def _tree_groups(rows: Rows) -> list[_Group]:
    assert isinstance(rows, TreeRows)
    lines = rows.prefix[:, None, None] + rows.ancestors
    length = int(lines.max()) + 1
    entries = torch.arange(length, device=lines.device)
    visible = (entries < rows.prefix[:, None, None]).repeat(1, lines.shape[1], 1).scatter_(2, lines, True)
    # Entries that no row sees may hold NaN, which a mask does not stop: read the request's first entry instead.
    slots = slots_of(rows.tables, entries * visible.any(1), rows.page_size)
    ends = (lines.flatten(1).amax(1) + 1).tolist()
    step = max(1, GATHERED_SLOTS // length)
    groups = []
    for first in range(0, len(ends), step):
        some, end = slice(first, first + step), max(ends[first : first + step])
        first_draft = int(rows.prefix[some].min()) + 1 if lines.shape[1] > 1 else None
        groups.append(_Group(slots[some, :end], visible[some, :, :end], first_draft))
    return groups
