"""What the engine asks of a target."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ...kernels.cpu.memory import HugePages
from ...kernels.interface import Kernels
from ...kernels.records import ExpertLinear, Linear, Scoring
from ...kernels.rows import Rows
from .precision import Precision
from .recurrence import Recurrence, RecurrentShape


class KVShape(NamedTuple):
    layers: int
    num_kv_heads: int
    head_size: int

    def empty(self, num_slots: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        """Room for keys and values, [layers, S, 2, num_kv_heads, D]."""
        shape = (self.layers, num_slots, 2, self.num_kv_heads, self.head_size)
        return (
            HugePages().empty(shape, dtype) if device.type == "cpu" else torch.empty(shape, dtype=dtype, device=device)
        )


class AttentionShape(NamedTuple):
    num_q_heads: int
    head_size: int
    scoring: Scoring


class Parts(NamedTuple):
    """One of each kind of thing that a target asks of the kernels, for their start-up check."""

    linears: Sequence[Linear]
    attentions: Sequence[AttentionShape]
    experts: Sequence[ExpertLinear] = ()
    qk_norm: Tensor | None = None


class TargetEnds(Protocol):
    """What a head borrows from its target."""

    kernels: Kernels
    dtype: torch.dtype  # of activations
    device: torch.device
    vocab_size: int
    num_layers: int
    max_positions: int
    hidden_size: int
    embed: Callable[[Tensor], Tensor]  # from tokens [T] to their rows of the embedding [T, H]
    logits: Callable[[Tensor], Tensor]  # from final hidden states [T, H] to [T, V], in at least float32


class Target(TargetEnds, Protocol):
    """Weights and maths. It keeps no state, so any number of engines can share one."""

    precision: Precision
    kv_shape: KVShape
    recurrent_shape: RecurrentShape | None  # of a hybrid
    parts: Parts

    def __call__(
        self, tokens: Tensor, rows: Rows, kv: Tensor, taps: Sequence[int] = (), recurrence: Recurrence | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """For `tokens` [T]: the final hidden states [T, H], and the features [T, taps * H]. Writes the rows' KV."""

    def check(self) -> str | None:
        """Raises `UnservableError` if it differs from transformers. Returns why its bits may vary, if they may."""


def run_from_start(target: Target, tokens: Tensor, rows: Rows, taps: Sequence[int]) -> tuple[Tensor, Tensor | None]:
    """One text on one page, with caches of its own."""
    kv = target.kv_shape.empty(rows.page_size, target.precision.kv_cache, target.device)
    state = target.recurrent_shape and target.recurrent_shape.empty(1, target.dtype, target.device)
    return target(tokens, rows, kv, taps, state and Recurrence(state, rows, tokens.new_zeros(1)))
