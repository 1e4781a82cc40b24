"""What the engine asks of a target."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ...kernels.interface import Kernels
from ...kernels.records import Linear
from ...kernels.rows import Rows


class KVShape(NamedTuple):
    layers: int
    num_kv_heads: int
    head_size: int

    def empty(self, num_slots: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        """Room for keys and values, [layers, S, 2, num_kv_heads, D]."""
        return torch.empty(self.layers, num_slots, 2, self.num_kv_heads, self.head_size, dtype=dtype, device=device)


class Target(Protocol):
    """Weights and maths. It keeps no state, so any number of engines can share one."""

    kernels: Kernels
    dtype: torch.dtype
    device: torch.device
    vocab_size: int
    max_positions: int
    kv_shape: KVShape
    embedding: Tensor  # [V, H]
    logits: Linear  # from final hidden states [T, H] to [T, V], in at least float32

    def __call__(
        self, tokens: Tensor, rows: Rows, kv: Tensor, taps: Sequence[int] = ()
    ) -> tuple[Tensor, Tensor | None]:
        """For `tokens` [T]: the final hidden states [T, H], and the features [T, taps * H]. Writes the rows' KV."""
