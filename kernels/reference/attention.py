"""Paged attention in PyTorch, which gathers a request's slots and then calls SDPA with a mask."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ..records import USUAL_SCORING, Attend, Scoring
from ..rows import CausalRows, Rows, TreeRows, slots_of

MASK_CELLS = 2**22  # the most rows times entries per call of SDPA, so that a long prompt needs no large mask
# The most slots that are gathered for several requests at once. A CPU wants them in its cache, and a GPU few launches.
GATHERED_SLOTS = {"cpu": 2**11, "cuda": 2**15}


def plan_attention(rows: Rows) -> Attend:
    """Prepare attention, softmax(scores) v, for all layers of one pass. Slots that no row may see are never read."""

    @functools.cache
    def tree_groups(window: int, window_from_root: bool, two_way: bool) -> list[_Group]:
        assert isinstance(rows, TreeRows)
        return list(_tree_groups(rows, window, window_from_root, two_way))

    def attend(queries: Tensor, cache: Tensor, scoring: Scoring = USUAL_SCORING) -> Tensor:
        results, done, window = [], 0, scoring.window or 2**40
        cache = cache[:, :, : scoring.num_kv_heads]
        view = (window, scoring.window_from_root, scoring.two_way)
        for group in _causal_groups(rows, window) if isinstance(rows, CausalRows) else tree_groups(*view):
            count = group.visible.shape[0] * group.visible.shape[1]
            results.append(group.attend(queries[done : done + count], cache, scoring))
            done += count
        return torch.cat(results)

    return attend


@dataclass(frozen=True)
class _Group:
    """Neighbouring requests that have the same number of rows, with their slots padded to one length."""

    slots: Tensor  # [B, length]
    visible: Tensor  # [B, R, length]
    first_draft: int | None = None  # no earlier entry holds a draft

    def attend(self, queries: Tensor, cache: Tensor, scoring: Scoring) -> Tensor:
        gathered = cache[self.slots].to(queries.dtype)  # [B, length, 2, num_kv_heads, D]
        if self.first_draft is not None:
            # NaN passes through a mask, so a draft that overflows would otherwise corrupt the other nodes too.
            gathered[:, self.first_draft :].nan_to_num_(0, 0, 0)
        keys, values = gathered.permute(2, 0, 3, 1, 4)
        by_head = queries.unflatten(0, self.visible.shape[:2]).transpose(1, 2)
        mask = self.visible[:, None]
        if scoring.cap or scoring.sinks is not None:
            out = _attend_in_steps(by_head, keys, values, mask, scoring)
        else:
            out = _attend_fused(by_head, keys, values, mask, scoring.scale)
        return out.transpose(1, 2).reshape(len(queries), -1)


def _attend_fused(queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor, scale: float | None) -> Tensor:
    """Call SDPA with as many query heads as KV heads. On a GPU, its fused kernel for masks takes nothing else."""
    requests, heads, rows, size = queries.shape
    group = heads // keys.shape[1]
    if rows > size:  # copies of the keys are then smaller than copies of the mask
        keys, values = (each.repeat_interleave(group, 1) for each in (keys, values))
        return F.scaled_dot_product_attention(queries, keys, values, visible, scale=scale)
    as_rows = queries.reshape(requests, -1, group * rows, size)  # the heads that share keys become rows of one head
    out = F.scaled_dot_product_attention(as_rows, keys, values, visible.repeat(1, 1, group, 1), scale=scale)
    return out.reshape(queries.shape)


def _attend_in_steps(queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor, scoring: Scoring) -> Tensor:
    """Compute attention with a score cap or sinks, which SDPA lacks. The first three are [B, heads, rows, D]."""
    keys, values = (each.repeat_interleave(queries.shape[1] // each.shape[1], 1) for each in (keys, values))
    wide = torch.promote_types(queries.dtype, torch.float32)
    scores = queries.to(wide) @ keys.to(wide).mT * scoring.scale_for(queries.shape[-1])
    if scoring.cap:
        scores = (scores / scoring.cap).tanh() * scoring.cap
    scores = scores.masked_fill(~visible, -torch.inf)
    if scoring.sinks is not None:
        scores = torch.cat((scores, scoring.sinks[:, None, None].expand(*scores.shape[:3], 1)), -1)
    return scores.softmax(-1)[..., : keys.shape[2]].to(values.dtype) @ values


def _causal_groups(rows: CausalRows, window: int) -> Iterator[_Group]:
    for table, prefix, count in zip(rows.tables, rows.prefix.tolist(), rows.starts.diff().tolist()):
        end = prefix + count
        entries = torch.arange(end, device=table.device)
        slots = slots_of(table[None], entries[None], rows.page_size)
        step = max(1, MASK_CELLS // end)
        for first in range(prefix, end, step):
            in_reach = slice(max(0, first + 1 - window), first + step)
            seen, own = entries[in_reach], entries[first : first + step, None]
            yield _Group(slots[:, in_reach], ((seen <= own) & (seen > own - window))[None])


def _tree_groups(rows: TreeRows, window: int, window_from_root: bool, two_way: bool) -> Iterator[_Group]:
    lines = rows.prefix[:, None, None] + rows.ancestors
    ends = (lines.flatten(1).amax(1) + 1).tolist()
    entries = torch.arange(max(ends), device=lines.device)
    prefix, positions = rows.prefix[:, None, None], rows.positions.view(*lines.shape[:2], 1)
    oldest = (prefix.expand_as(positions) if window_from_root else positions) - window + 1
    if two_way:  # each row sees everything that the last row sees
        lines, positions = lines[:, -1:].expand_as(lines), positions[:, -1:]
    visible = (entries < prefix) & (entries >= oldest)
    steps_back = torch.arange(lines.shape[2], device=lines.device).minimum(positions - prefix)  # the root repeats
    visible.scatter_(2, lines, positions - steps_back >= oldest)
    # Entries that no row sees may hold NaN, which a mask does not stop, so the request's root is read instead.
    slots = slots_of(rows.tables, entries.where(visible.any(1), rows.prefix[:, None]), rows.page_size)
    begins = oldest.flatten(1).amin(1).minimum(rows.prefix).clamp(min=0).tolist()
    step = max(1, GATHERED_SLOTS[lines.device.type] // max(ends))
    for first in range(0, len(ends), step):
        some, end = slice(first, first + step), max(ends[first : first + step])
        begin = min(begins[some])
        first_draft = int(rows.prefix[some].min()) + 1 - begin if lines.shape[1] > 1 else None
        yield _Group(slots[some, begin:end], visible[some, :, begin:end], first_draft)
