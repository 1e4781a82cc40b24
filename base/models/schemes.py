"""Matrices quantized in small groups, by the schemes of GGUF files. On a CPU they run on integer arithmetic."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

SMALLEST_BLOCK = 32


@dataclass(frozen=True)
class Scheme:
    """A weight is scale * (code - zero) - minimum.

    Each block of a row has a float16 scale. In a K-quant, a block has several groups, and a group's scale is the
    block's times a small integer factor. Minimums, where a scheme has them, are stored in the same way.
    """

    name: str
    bits: int  # per code
    zero: int
    block: int = SMALLEST_BLOCK  # weights per block
    group: int = SMALLEST_BLOCK  # weights per group
    has_minimums: bool = False


SCHEMES = {
    scheme.name: scheme
    for scheme in (
        Scheme("Q8_0", bits=8, zero=128),
        Scheme("Q4_0", bits=4, zero=8),
        Scheme("Q5_0", bits=5, zero=16),
        Scheme("Q4_K", bits=4, zero=0, block=256, has_minimums=True),
        Scheme("Q5_K", bits=5, zero=0, block=256, has_minimums=True),
        Scheme("Q6_K", bits=6, zero=32, block=256, group=16),
    )
}
ROUNDINGS = ("q8_0", "q4_0")  # the schemes that a model can be rounded to at load


@dataclass(frozen=True)
class Quantized:
    """A matrix [outputs, inputs] in a `Scheme`. A stack of experts has one more dimension in front.

    A code takes a whole byte here. The kernels pack codes as tightly as a file does.
    """

    scheme: Scheme
    codes: Tensor  # [outputs, inputs padded to whole blocks] uint8
    scales: Tensor  # [outputs, blocks, 1] float16; with minimums [outputs, blocks, 2], the second being theirs
    factors: Tensor  # [outputs, groups, 1 or 2] int8, likewise; empty in the last dimension if a block is one group
    inputs: int
    dtype: torch.dtype  # of the weight that it stands for

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.codes.shape[:-1], self.inputs))

    @property
    def device(self) -> torch.device:
        return self.codes.device

    def widen(self) -> Tensor:
        scheme = self.scheme
        by_group = self.scales.float()
        if scheme.group < scheme.block:
            by_group = by_group.repeat_interleave(scheme.block // scheme.group, -2) * self.factors
        weights = self.codes.unflatten(-1, (-1, scheme.group)).float().sub_(scheme.zero).mul_(by_group[..., :1])
        if scheme.has_minimums:
            weights -= by_group[..., 1:]
        return weights.flatten(-2)[..., : self.inputs].to(self.dtype)

    def _with_each(self, change: Callable[[Tensor], Tensor]) -> Quantized:
        return replace(self, codes=change(self.codes), scales=change(self.scales), factors=change(self.factors))

    def to(self, device: torch.device) -> Quantized:
        return self._with_each(lambda tensor: tensor.to(device))

    def __getitem__(self, index: int | slice | Tensor) -> Quantized:
        """Select rows, or an expert."""
        return self._with_each(lambda tensor: tensor[index])

    def as_stack(self, experts: int) -> Quantized:
        """Divide the rows evenly among that many experts."""
        return self._with_each(lambda tensor: tensor.unflatten(0, (experts, len(tensor) // experts)))

    @staticmethod
    def join(parts: Sequence[Quantized]) -> Quantized:
        """Make one matrix of the rows of `parts`, which have the same scheme."""
        codes, scales, factors = map(torch.cat, zip(*((part.codes, part.scales, part.factors) for part in parts)))
        return replace(parts[0], codes=codes, scales=scales, factors=factors)


def round_blocks(weight: Tensor, name: str) -> Quantized:
    """Round to "q8_0" or "q4_0". The codes and scales are those that llama.cpp's quantizer would give."""
    scheme, inputs = SCHEMES[name.upper()], weight.shape[-1]
    blocks = F.pad(weight.float(), (0, -inputs % scheme.block)).unflatten(-1, (-1, scheme.block))
    extremes = blocks.gather(-1, blocks.abs().argmax(-1, keepdim=True))
    # Q4_0 runs from -8 to 7, so the sign of its scale is chosen to give the extreme weight the longer side.
    scales = extremes.abs() / 127 if scheme.bits == 8 else extremes / -8
    scaled = blocks * scales.reciprocal().nan_to_num(0, 0, 0)
    if scheme.bits == 8:
        sizes = scaled.abs()
        codes = (sizes.floor() + (sizes.frac() >= 0.5)).copysign_(scaled).add_(scheme.zero)  # a tie goes away from 0
    else:
        codes = scaled.add_(scheme.zero + 0.5).clamp_(max=15)
    no_factors = scales[..., :0].to(torch.int8)
    return Quantized(scheme, codes.to(torch.uint8).flatten(-2), scales.half(), no_factors, inputs, weight.dtype)
