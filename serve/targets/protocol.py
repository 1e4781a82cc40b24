"""The interface through which the engine runs a target."""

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
        """Allocate a cache of keys and values, [layers, S, 2, num_kv_heads, D]."""
        shape = (self.layers, num_slots, 2, self.num_kv_heads, self.head_size)
        return (
            HugePages().empty(shape, dtype) if device.type == "cpu" else torch.empty(shape, dtype=dtype, device=device)
        )


class AttentionShape(NamedTuple):
    num_q_heads: int
    head_size: int
    scoring: Scoring


class Parts(NamedTuple):
    """One example of each kind of operation that a target runs, for the start-up check of the kernels."""

    linears: Sequence[Linear]
    attentions: Sequence[AttentionShape]
    experts: Sequence[ExpertLinear] = ()
    qk_norm: Tensor | None = None


class TargetEnds(Protocol):
    """The parts of a target that a head shares: its embedding, its output layer and its kernels."""

    kernels: Kernels
    dtype: torch.dtype  # the dtype of activations
    device: torch.device
    vocab_size: int
    num_layers: int
    max_positions: int
    hidden_size: int
    embed: Callable[[Tensor], Tensor]  # maps tokens [T] to their embeddings [T, H]
    logits: Callable[[Tensor], Tensor]  # maps final hidden states [T, H] to logits [T, V], in at least float32


class Target(TargetEnds, Protocol):
    """A model's weights and forward pass. It keeps no state, so any number of engines can share one."""

    precision: Precision
    kv_shape: KVShape
    recurrent_shape: RecurrentShape | None  # None unless the model has recurrent layers
    parts: Parts

    def __call__(
        self, tokens: Tensor, rows: Rows, kv: Tensor, taps: Sequence[int] = (), recurrence: Recurrence | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Run `tokens` [T] and write their KV. Return the final hidden states [T, H] and features [T, taps * H]."""

    def check(self) -> str | None:
        """Raise `UnservableError` if the target differs from transformers. If it is not exact, return the reason."""


def run_from_start(target: Target, tokens: Tensor, rows: Rows, taps: Sequence[int]) -> tuple[Tensor, Tensor | None]:
    """Run one text from its first token, with temporary caches. `rows` must place it on a single page."""
    kv = target.kv_shape.empty(rows.page_size, target.precision.kv_cache, target.device)
    state = target.recurrent_shape and target.recurrent_shape.empty(1, target.dtype, target.device)
    return target(tokens, rows, kv, taps, state and Recurrence(state, rows, tokens.new_zeros(1)))
