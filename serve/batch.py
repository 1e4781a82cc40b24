"""The input of a round or of a prefill, as tensors on the device. The legend of shapes is in kernels/rows.py."""

from __future__ import annotations

from dataclasses import dataclass, replace

from torch import Tensor

from ..kernels.records import NgramDrafts, Penalties, Sampling
from ..kernels.rows import CausalRows
from .shape import Shape


@dataclass(frozen=True)
class TreeMasks:
    """The tokens that the grammars allow at each node. The host writes them during the target's pass."""

    active: Tensor  # [B] whether the request has a grammar
    bits: Tensor  # [B, N, V / 32] int32
    tokens: Tensor  # [B, N] the nodes' tokens; negative for a node that has no mask, so that it matches no sample


@dataclass(frozen=True)
class DecodeBatch:
    shape: Shape
    request_indices: Tensor  # [B] each request's row in the state that is kept between rounds
    prefix: Tensor  # [B] the number of KV entries before the root, which is also the root's position
    roots: Tensor  # [B]
    tables: Tensor  # [B, P]
    forced: Tensor  # [B, K + 1] the token to emit at each depth, or -1 to emit the sample
    sampling: Sampling
    penalties: Penalties | None  # None if no request changes its logits
    masks: TreeMasks | None = None  # None whenever `penalties` is
    ngram_drafts: NgramDrafts | None = None  # [B, K]; None in a round without drafts
    window_tables: Tensor | None = None  # [B, P] the page tables of a drafter that has a sliding window

    def __len__(self) -> int:
        return self.roots.shape[0]

    def for_drafter(self) -> DecodeBatch:
        return self if self.window_tables is None else replace(self, tables=self.window_tables)


@dataclass(frozen=True)
class PrefillBatch:
    rows: CausalRows  # a request that is padding may have no rows
    tokens: Tensor  # [T]
    next_tokens: Tensor  # [T]
    request_indices: Tensor  # [B]


@dataclass(frozen=True)
class WindowPrefill:
    """The part of a prefill that a drafter with a sliding window takes, on the drafter's own pages."""

    batch: PrefillBatch | None  # None if all the rows are behind the window
    target_rows: Tensor | None = None  # the row of the target's pass for each of its rows; None if they are the same
