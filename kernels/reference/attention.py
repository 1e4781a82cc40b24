"""Paged attention in PyTorch: gather a request's slots, then call SDPA under a mask."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ..records import Attend
from ..rows import CausalRows, Rows, TreeRows, slots_of

MASK_CELLS = 2**22  # rows times entries in one call of SDPA, so that a long prompt needs no large mask
GATHERED_SLOTS = 2048  # for several requests at once


def plan_attention(rows: Rows) -> Attend:
    """Prepare softmax(q k / sqrt(D)) v for all layers of one pass. Slots that no row may see are never read."""
    trees = list(_tree_groups(rows)) if isinstance(rows, TreeRows) else []

    def attend(queries: Tensor, cache: Tensor) -> Tensor:
        results, done = [], 0
        for group in _causal_groups(rows) if isinstance(rows, CausalRows) else trees:
            count = group.visible.shape[0] * group.visible.shape[1]
            results.append(group.attend(queries[done : done + count], cache))
            done += count
        return torch.cat(results)

    return attend


@dataclass(frozen=True)
class _Group:
    """Neighbouring requests with the same number of rows, padded to one length."""

    slots: Tensor  # [B, length]
    visible: Tensor  # [B, R, length]
    first_draft: int | None = None  # no earlier entry holds a draft

    def attend(self, queries: Tensor, cache: Tensor) -> Tensor:
        gathered = cache[self.slots]  # [B, length, 2, num_kv_heads, D]
        if self.first_draft is not None:
            # NaN passes through a mask, so a draft that overflows would take the other nodes with it.
            gathered[:, self.first_draft :].nan_to_num_(0, 0, 0)
        keys, values = gathered.permute(2, 0, 3, 1, 4)
        by_head = queries.unflatten(0, self.visible.shape[:2]).transpose(1, 2)
        out = F.scaled_dot_product_attention(by_head, keys, values, self.visible[:, None], enable_gqa=True)
        return out.transpose(1, 2).reshape(len(queries), -1)


def _causal_groups(rows: CausalRows) -> Iterator[_Group]:
    for table, prefix, count in zip(rows.tables, rows.prefix.tolist(), rows.starts.diff().tolist()):
        end = prefix + count
        entries = torch.arange(end, device=table.device)
        slots = slots_of(table[None], entries[None], rows.page_size)
        step = max(1, MASK_CELLS // end)
        for first in range(prefix, end, step):
            seen = entries[: first + step]
            yield _Group(slots[:, : len(seen)], (seen <= seen[first:, None])[None])


def _tree_groups(rows: TreeRows) -> Iterator[_Group]:
    lines = rows.prefix[:, None, None] + rows.ancestors
    ends = (lines.flatten(1).amax(1) + 1).tolist()
    entries = torch.arange(max(ends), device=lines.device)
    visible = (entries < rows.prefix[:, None, None]).repeat(1, lines.shape[1], 1).scatter_(2, lines, True)
    # Entries that no row sees may hold NaN, which a mask does not stop: read the request's first entry instead.
    slots = slots_of(rows.tables, entries * visible.any(1), rows.page_size)
    step = max(1, GATHERED_SLOTS // max(ends))
    for first in range(0, len(ends), step):
        some, end = slice(first, first + step), max(ends[first : first + step])
        first_draft = int(rows.prefix[some].min()) + 1 if lines.shape[1] > 1 else None
        yield _Group(slots[some, :end], visible[some, :, :end], first_draft)
