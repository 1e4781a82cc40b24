"""Paged attention in PyTorch: gather each request's slots, then call SDPA under a mask."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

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
    sizes = [group.visible.shape[0] * group.visible.shape[1] for group in groups]
    bound: list[Attend] = []

    def attend(q: Tensor, cache: Tensor) -> Tensor:
        if not bound:
            scratch = cache.new_empty(max(group.slots.numel() for group in groups), *cache.shape[1:])
            bound.extend(group.bind(scratch, q.shape[1]) for group in groups)
        if len(bound) == 1:
            return bound[0](q, cache)
        return torch.cat([each(part, cache) for each, part in zip(bound, q.split(sizes))])

    return attend


@dataclass(frozen=True)
class _Group:
    """Neighbouring requests with the same number of rows, padded to one length."""

    slots: Tensor  # [B, length]
    visible: Tensor  # [B, R, length]
    first_draft: int | None = None  # no earlier entry holds a draft

    def bind(self, scratch: Tensor, num_q_heads: int) -> Attend:
        """Make once the views that every layer needs, since at batch 1 a view costs as much as the arithmetic."""
        (requests, rows, length), (_, _, num_kv_heads, size) = self.visible.shape, scratch.shape
        slots, gathered = self.slots.flatten(), scratch[: requests * length]
        kv = gathered.unflatten(0, (requests, length))
        keys, values = kv.permute(2, 0, 3, 1, 4).unbind()
        drafts = None if self.first_draft is None else kv[:, self.first_draft :]
        # Queries that share a KV head become extra rows, so that its keys are read once.
        queries = scratch.new_empty(requests, num_kv_heads, rows, num_q_heads // num_kv_heads, size)
        by_row, folded, mask = queries.transpose(1, 2), queries.flatten(2, 3), None
        if not self.visible.all():
            hidden = ~self.visible.repeat_interleave(queries.shape[3], 1)[:, None]
            mask = scratch.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)

        def attend(q: Tensor, cache: Tensor) -> Tensor:
            torch.index_select(cache, 0, slots, out=gathered)
            if rows == 1:
                return F.scaled_dot_product_attention(q.view_as(folded), keys, values, mask).reshape(requests, -1)
            if drafts is not None:
                # NaN passes through a mask, so a draft that overflows would take the other nodes with it.
                drafts.nan_to_num_(0, 0, 0)
            by_row.copy_(q.view_as(by_row))
            out = F.scaled_dot_product_attention(folded, keys, values, mask)
            return out.view_as(queries).transpose(1, 2).reshape(requests * rows, -1)

        return attend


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
