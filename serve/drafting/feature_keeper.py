"""Keeping the target's features as the engine computes them, so that training does not have to run the target again."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ...kernels.rows import slots_of
from ..batch import DecodeBatch
from ..targets.protocol import KVShape
from .lookup.drafter import LookupDrafter
from .protocol import FinalTokens
from .tree import Accepted, Tree

# It takes a request's T tokens, and the features [T - 1, taps * H] of all except the last.
KeepFeatures = Callable[[list[int], Tensor], None]


class FeatureKeeper(LookupDrafter):
    """Drafts by lookup, and stores each final token's features where a head would store its KV.

    The features therefore share the target's pages, and stay correct after a prefix hit or a preemption just as KV
    does. When a request finishes, its features are passed to `keep`.
    """

    def __init__(self, taps: Sequence[int], hidden_size: int, page_size: int, keep: KeepFeatures) -> None:
        self.keep = keep
        self.taps, self.width, self.page_size = taps, len(taps) * hidden_size, page_size
        self.kv_shape = KVShape(1, 1, -(-self.width // 2))  # half is stored as the key, and half as the value

    def prefill(self, final: FinalTokens, kv: Tensor) -> None:
        assert final.features is not None
        self._by_slot(kv).index_copy_(0, final.rows.slots, final.features)

    def observe(self, batch: DecodeBatch, tree: Tree, accepted: Accepted, features: Tensor | None, kv: Tensor) -> None:
        """Store the accepted path's features. Rows past its end land after the new root, and are overwritten later."""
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
