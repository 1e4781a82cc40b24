"""Unpacking a GGUF tensor's raw blocks into a `BlockQuantized` matrix. The layouts are those of ggml's structs."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..weights import BlockQuantized, Scheme


class _Fields(NamedTuple):
    """The contents of the blocks. Each is [outputs, blocks, ...], in the order of a block's weights."""

    codes: Tensor
    scale_bytes: Tensor
    factors: Tensor


def read_blocks(raw: Tensor, scheme: Scheme, dtype: torch.dtype) -> BlockQuantized:
    """Unpack `raw`, which is [outputs, blocks, bytes per block]."""
    outputs, blocks, _ = raw.shape
    codes, scale_bytes, factors = _READERS[scheme.name](raw)
    groups = blocks * scheme.block // scheme.group
    factors = factors.reshape(outputs, groups, factors.numel() // (outputs * groups)).contiguous()
    scales = scale_bytes.clone(memory_format=torch.contiguous_format).view(torch.float16)
    return BlockQuantized(codes.flatten(1), scales, factors.view(torch.int8), scheme, blocks * scheme.block, dtype)


def _unpack(packed: Tensor, bits: int, run: int) -> Tensor:
    """Split bytes into fields of `bits` bits. Each run of bytes gives all its lowest fields first, then the next.

    With 4 bits and a run of 2, the bytes 0x31 0x42 give 1, 2, 3, 4.
    """
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8)[:, None]
    return (packed.unflatten(-1, (-1, 1, run)) >> shifts).bitwise_and_(2**bits - 1).flatten(-3)


def _six_bit_factors(packed: Tensor) -> Tensor:
    """Unpack 12 bytes into the factors [8, 2] of a block's scales and minimums.

    The first four groups have theirs in the low six bits of bytes 0 to 3 and 4 to 7. The other four have their low
    nibbles in bytes 8 to 11, and their top two bits in what the first groups left free.
    """
    scales, minimums, nibbles = packed.split(4, -1)
    early = torch.stack((scales, minimums), -1)
    late = torch.stack((nibbles & 15, nibbles >> 4), -1) | early >> 6 << 4
    return torch.cat((early & 63, late), -2)


def _read_q8_0(raw: Tensor) -> _Fields:
    scale, signed_codes = raw.split([2, 32], -1)
    return _Fields(signed_codes ^ 128, scale, raw[..., :0])


def _read_q4_0(raw: Tensor) -> _Fields:
    scale, nibbles = raw.split([2, 16], -1)
    return _Fields(_unpack(nibbles, 4, 16), scale, raw[..., :0])


def _read_q5_0(raw: Tensor) -> _Fields:
    scale, fifth_bits, nibbles = raw.split([2, 4, 16], -1)
    return _Fields(_unpack(nibbles, 4, 16) | _unpack(fifth_bits, 1, 1) << 4, scale, raw[..., :0])


def _read_q4_k(raw: Tensor) -> _Fields:
    scales, factors, nibbles = raw.split([4, 12, 128], -1)
    return _Fields(_unpack(nibbles, 4, 32), scales, _six_bit_factors(factors))


def _read_q5_k(raw: Tensor) -> _Fields:
    scales, factors, fifth_bits, nibbles = raw.split([4, 12, 32, 128], -1)
    return _Fields(_unpack(nibbles, 4, 32) | _unpack(fifth_bits, 1, 32) << 4, scales, _six_bit_factors(factors))


def _read_q6_k(raw: Tensor) -> _Fields:
    nibbles, high_bits, factors, scale = raw.split([128, 64, 16, 2], -1)
    return _Fields(_unpack(nibbles, 4, 64) | _unpack(high_bits, 2, 32) << 4, scale, factors)


_READERS: dict[str, Callable[[Tensor], _Fields]] = {
    "Q8_0": _read_q8_0,
    "Q4_0": _read_q4_0,
    "Q5_0": _read_q5_0,
    "Q4_K": _read_q4_k,
    "Q5_K": _read_q5_k,
    "Q6_K": _read_q6_k,
}
