"""Keeping the target's features as the engine computes them, so that training need not run the target again."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ...kernels.rows import slots_of
from ..batch import DecodeBatch
from ..targets.protocol import KVShape
from .lookup.drafter import HintBuffer, LookupDrafter
from .protocol import FinalTokens
from .tree import Accepted, Tree

KeepFeatures = Callable[[list[int], Tensor], None]  # takes T tokens, and the features [T - 1, taps * H] before the last


class FeatureKeeper(LookupDrafter):
    """Drafts by lookup, and stores each final token's features where a head would store its KV.

    They thus share the target's pages, and are right after a prefix hit or a preemption as any KV is.
    """

    def __init__(
        self, hints: HintBuffer, taps: Sequence[int], hidden_size: int, page_size: int, keep: KeepFeatures
    ) -> None:
        super().__init__(hints)
        self.keep = keep
        self.taps, self.width, self.page_size = taps, len(taps) * hidden_size, page_size
        self.kv_shape = KVShape(1, 1, -(-self.width // 2))  # half in place of a key, and half in place of a value

    def prefill(self, final: FinalTokens, kv: Tensor) -> None:
        assert final.features is not None
        self._by_slot(kv).index_copy_(0, final.rows.slots, final.features)

    def observe(self, batch: DecodeBatch, tree: Tree, accepted: Accepted, features: Tensor | None, kv: Tensor) -> None:
        """Rows past a path's end land beyond the new root, and are written over."""
        assert features is not None
        entries = batch.prefix[:, None] + torch.arange(accepted.path.shape[1], device=features.device)
        slots = slots_of(batch.tables, entries, self.page_size).flatten()
        self._by_slot(kv).index_copy_(0, slots, features.index_select(0, accepted.rows.flatten()))

    def finish(self, tokens: list[int], pages: Sequence[int], count: int, kv: Tensor) -> None:
        table, entries = torch.tensor([list(pages)], device=kv.device), torch.arange(count, device=kv.device)
        slots = slots_of(table, entries[None], self.page_size)[0]
        self.keep(tokens, self._by_slot(kv)[slots])

    def _by_slot(self, kv: Tensor) -> Tensor:
        return kv[0].flatten(1)[:, : self.width]
