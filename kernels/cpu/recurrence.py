"""Gated delta nets, on recurrence.c."""

from __future__ import annotations

from torch import Tensor

from ..rows import Lines
from .calls import Struct, launch

CHANNELS_PER_TASK = 512


def convolve(x: Tensor, weight: Tensor, histories: Tensor, lines: Lines) -> Tensor:
    out = x.new_empty(x.shape)
    tasks = len(lines.rows) * -(-x.shape[1] // CHANNELS_PER_TASK)
    launch("convolve", tasks, CHANNELS_PER_TASK, _lines_struct(lines), x, weight, *weight.shape, histories, out)
    return out


def delta_rule(qkv: Tensor, decay: Tensor, rate: Tensor, memories: Tensor, lines: Lines) -> Tensor:
    _, heads, key_size, value_size = memories.shape
    out = qkv.new_empty(qkv.shape[0], heads, value_size)
    tasks, sizes = len(lines.rows) * heads, (heads, key_size, value_size)
    launch("delta_rule", tasks, _lines_struct(lines), qkv, qkv.shape[1], decay, rate, memories, *sizes, out)
    return out


def _lines_struct(lines: Lines) -> Struct:
    return Struct(lines.rows, lines.lengths, lines.request_indices, lines.prefix, *lines.rows.shape, lines.commits)
