"""A round's input, as tensors on the device. kernels/rows.py has the shape legend."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from ..kernels.records import Penalties, Sampling
from .shape import Shape


@dataclass(frozen=True)
class TreeMasks:
    """What grammars allow at each node, and the trees that this was worked out for."""

    active: Tensor  # [B] whether the request has a grammar
    bits: Tensor  # [B, N, V / 32] int32
    tokens: Tensor  # [B, N]
    parents: Tensor  # [B, N]


@dataclass(frozen=True)
class DecodeBatch:
    shape: Shape
    request_indices: Tensor  # [B] each request's row in state that outlives the round
    prefix: Tensor  # [B] entries before the root, which is also the root's position
    roots: Tensor  # [B]
    tables: Tensor  # [B, P]
    forced: Tensor  # [B, K + 1] tokens to emit at each depth; -1 where the sample stands
    sampling: Sampling
    penalties: Penalties | None  # None if no request changes its logits
    masks: TreeMasks | None = None  # likewise

    def __len__(self) -> int:
        return self.roots.shape[0]
