"""Gated delta nets, on recurrence.c."""

from __future__ import annotations

from torch import Tensor

from ..rows import Lines
from .calls import Struct, call


def convolve(x: Tensor, weight: Tensor, histories: Tensor, lines: Lines) -> Tensor:
    out = x.new_empty(x.shape)
    call("convolve", _lines_struct(lines), x, weight, *weight.shape, histories, out)
    return out


def delta_rule(qkv: Tensor, decay: Tensor, rate: Tensor, memories: Tensor, lines: Lines) -> Tensor:
    _, heads, key_size, value_size = memories.shape
    out = qkv.new_empty(qkv.shape[0], heads, value_size)
    call("delta_rule", _lines_struct(lines), qkv, qkv.shape[1], decay, rate, memories, heads, key_size, value_size, out)
    return out


def _lines_struct(lines: Lines) -> Struct:
    return Struct(lines.rows, lines.lengths, lines.request_indices, lines.prefix, *lines.rows.shape, lines.commits)
