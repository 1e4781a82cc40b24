"""The pass under way. transformers' modules cannot be handed it, so our seams in them find it here."""

from __future__ import annotations

from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ....kernels.interface import Kernels
from ....kernels.records import Attend
from ....kernels.rows import Rows
from ..protocol import AttentionShape
from ..recurrence import Recurrence


@dataclass(frozen=True)
class AttentionCall:
    """One of the model's calls of attention, which come in the same order in every pass."""

    shape: AttentionShape
    kv_layer: int
    writes: bool  # False if it reads an earlier layer's keys and values


@dataclass
class ForwardPass:
    rows: Rows
    attend: Attend
    kernels: Kernels
    dtype: torch.dtype  # of activations
    kv: Tensor
    recurrence: Recurrence | None
    calls: Sequence[AttentionCall]
    taps: Sequence[int]
    calls_made: int = 0
    streams: dict[int, Tensor] = field(default_factory=dict)  # by tap


current_pass: ContextVar[ForwardPass] = ContextVar("current_pass")
