"""Packing weights into the panels that float_tile.c and integer_tile.c read."""

from __future__ import annotations

import ctypes

import torch
import torch.nn.functional as F
from torch import Tensor

from ...base.models.weights import BlockQuantized, Scheme
from .build import library
from .memory import HugePages

GROUP = 32  # inputs are padded to a multiple of this
STEPS = GROUP // 4
WEIGHTS_AT_ONCE = 2**21  # codes are packed in chunks, so that the intermediate tensors stay in the cache
_memory = HugePages()


def _lanes() -> int:
    return ctypes.c_int64.in_dll(library(), "vector_lanes").value


def _by_panel(rows: Tensor) -> Tensor:
    """Reshape [outputs, ...] to [panels, ..., 2, lanes], and fill up the last panel with zeros."""
    lanes = _lanes()
    if missing := -len(rows) % (2 * lanes):
        rows = torch.cat((rows, rows.new_zeros(missing, *rows.shape[1:])))
    return rows.unflatten(0, (len(rows) // (2 * lanes), 2, lanes)).movedim((1, 2), (-2, -1))


def float_panels(weight: Tensor) -> Tensor:
    """Pack the weight as [panels, inputs, 2, lanes], or in bfloat16 as [panels, inputs / 2, 2, lanes, 2]."""
    raw = weight.view(torch.int8) if weight.itemsize == 1 else weight  # PyTorch has few operations for float8
    padded = F.pad(raw, (0, -weight.shape[1] % GROUP)).contiguous()
    panels = _by_panel(padded.view(torch.int32) if weight.dtype == torch.bfloat16 else padded)
    return _memory.empty(panels.shape, panels.dtype).copy_(panels).view(weight.dtype)


def integer_panels(weight: BlockQuantized) -> Tensor:
    """Pack the weight as [panels, bytes], with as many bytes per weight as a GGUF file takes."""
    outputs, inputs = weight.shape
    panel = 2 * _lanes()
    panels_at_once = max(1, WEIGHTS_AT_ONCE // (panel * inputs))
    panels = _memory.empty((-(-outputs // panel), _pack_blocks(weight[:1]).numel()), torch.uint8)
    for first in range(0, len(panels), panels_at_once):
        rows = slice(first * panel, (first + panels_at_once) * panel)
        panels[first : first + panels_at_once] = _pack_blocks(weight[rows]).flatten(1)
    return panels


def _pack_blocks(weight: BlockQuantized) -> Tensor:
    """Pack some rows as [panels, blocks, bytes], in the order that integer_tile.c describes."""
    scheme, blocks = weight.scheme, weight.scales.shape[1]
    parts = [_by_panel(weight.scales)]
    if scheme.has_minimums:
        parts.append(_pack_six_bit_factors(_by_panel(weight.factors).view(torch.uint8)))
    elif weight.factors.numel():
        parts.append(_by_panel(weight.factors))
    four_codes = weight.values.contiguous().view(torch.int32).unflatten(1, (-1, STEPS))
    parts.append(_pack_codes(_by_panel(four_codes).contiguous(), scheme))
    return torch.cat([part.contiguous().view(torch.uint8).view(len(part), blocks, -1) for part in parts], 2)


def _pack_six_bit_factors(factors: Tensor) -> Tensor:
    """Pack [panels, groups, 2, 2, lanes] into [panels, groups, 3, lanes]. The top two bits hold the fourth vector."""
    first_three, fourth = factors.flatten(2, 3).split([3, 1], 2)
    two_bits_each = fourth >> torch.tensor([[0], [2], [4]], dtype=torch.uint8)
    return first_three | two_bits_each << 6


def _pack_codes(codes: Tensor, scheme: Scheme) -> Tensor:
    """Pack words of four codes, [panels, groups, STEPS, 2, lanes], into [panels, groups, 2 * bits, lanes]."""
    if scheme.bits == 8:
        return codes ^ ctypes.c_int32.in_dll(library(), "flipped_bits").value
    low = codes & 0x0F0F0F0F
    nibbles = low[:, :, :, 0] | low[:, :, :, 1] << 4
    if scheme.bits == 4:
        return nibbles
    high_bits = scheme.bits - 4
    by_vector = ((codes ^ low) >> 4).unflatten(2, (high_bits, -1))  # each vector holds the bits of several steps
    first_bits = torch.arange(0, 8, high_bits, dtype=torch.int32)[:, None, None]
    high = (by_vector << first_bits).sum(3, dtype=torch.int32)
    return torch.cat((nibbles, high.flatten(2, 3)), 2)
