"""The records in which a weight reaches the kernels, whichever file or rounding it comes from.

A weight is a plain tensor, or a `Quantized` record with a scheme, values and scales. Every backend's `pack_linear`
takes any of them, and dequantizes the schemes for which it has no arithmetic.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

SMALLEST_BLOCK = 32
ROUNDED_AT_ONCE = 2**18  # A CPU rounds this many weights at a time, which is several times faster within its cache.
EIGHT_BIT_FORMATS = {"int8": (torch.int8, 127), "fp8": (torch.float8_e4m3fn, 448)}  # the dtype and its largest number


@dataclass(frozen=True)
class Scheme:
    """One of GGUF's quantization schemes, in which a weight is scale * (code - zero) - minimum.

    Each block of a row has a float16 scale. In a K-quant, a block has several groups, and a group's scale is the
    block's times a small integer factor. Minimums, where a scheme has them, are stored in the same way.
    """

    name: str
    bits: int  # bits per code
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
ROUNDINGS = ("q8_0", "q4_0")  # the block schemes that a model can be rounded to at load


@dataclass(frozen=True)
class Quantized:
    """A quantized matrix [outputs, inputs]. A stack of experts has one more dimension in front.

    Each of its tensors starts with the outputs, so rows are selected and joined in the same way in every scheme.
    """

    values: Tensor
    scales: Tensor

    @property
    def device(self) -> torch.device:
        return self.values.device

    def to(self, device: torch.device) -> Self:
        return self._map(lambda tensor: tensor.to(device))

    def __getitem__(self, index: int | slice | Tensor) -> Self:
        """Select rows, or one expert of a stack."""
        return self._map(lambda tensor: tensor[index])

    def as_stack(self, experts: int) -> Self:
        """Divide the rows evenly among that many experts."""
        return self._map(lambda tensor: tensor.unflatten(0, (experts, len(tensor) // experts)))

    def followed_by(self, *others: Self) -> Self:
        """Append the rows of `others`, which must have the same scheme."""
        return self._map(lambda *tensors: torch.cat(tensors), *others)

    def _map(self, change: Callable[..., Tensor], *others: Self) -> Self:
        """Replace each tensor with `change` of it and of the same field in `others`."""
        changed = {}
        for name, own in vars(self).items():
            if isinstance(own, Tensor):
                # PyTorch cannot index or join float8 tensors on every device, so bytes stand in for them.
                raw_dtype = torch.uint8 if own.itemsize == 1 else own.dtype
                tensors = (getattr(record, name).view(raw_dtype) for record in (self, *others))
                changed[name] = change(*tensors).view(own.dtype)
        return replace(self, **changed)


@dataclass(frozen=True)
class EightBit(Quantized):
    """A matrix in int8 or FP8, in which weight[n, k] = values[n, k] * scales[n, k // group]."""

    values: Tensor  # [outputs, inputs] int8 or float8_e4m3fn
    scales: Tensor  # [outputs, groups] float32
    group: int  # the number of inputs that share a scale: all of them, unless the checkpoint is scaled by blocks
    dtype: torch.dtype  # the dtype of the dequantized weight

    @property
    def scheme(self) -> tuple[torch.dtype, int]:
        return self.values.dtype, self.group

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    def dequantize(self) -> Tensor:
        scale_per_input = self.scales
        if self.group < self.shape[-1]:
            scale_per_input = scale_per_input.repeat_interleave(self.group, -1)[..., : self.shape[-1]]
        return (self.values.float() * scale_per_input).to(self.dtype)


@dataclass(frozen=True)
class BlockQuantized(Quantized):
    """A matrix in one of GGUF's `SCHEMES`. A CPU runs these on integer arithmetic.

    Each code takes a whole byte here. The C kernels pack the codes as tightly as a file does.
    """

    values: Tensor  # [outputs, inputs padded to whole blocks] uint8 codes
    scales: Tensor  # [outputs, blocks, 1] float16, or [outputs, blocks, 2] with the scales of the minimums
    factors: Tensor  # [outputs, groups, 1 or 2] int8; the last dimension is empty if a block is a single group
    scheme: Scheme
    inputs: int
    dtype: torch.dtype  # the dtype of the dequantized weight

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.values.shape[:-1], self.inputs))

    def dequantize(self) -> Tensor:
        scheme = self.scheme
        per_group = self.scales.float()
        if scheme.group < scheme.block:
            per_group = per_group.repeat_interleave(scheme.block // scheme.group, -2) * self.factors
        weights = self.values.unflatten(-1, (-1, scheme.group)).float().sub_(scheme.zero).mul_(per_group[..., :1])
        if scheme.has_minimums:
            weights -= per_group[..., 1:]
        return weights.flatten(-2)[..., : self.inputs].to(self.dtype)


@dataclass(frozen=True)
class Segments:
    """A matrix whose rows have several schemes, as when a GGUF file has q and k in Q4_K but v in Q6_K."""

    parts: Sequence[Part]

    @property
    def shape(self) -> torch.Size:
        return torch.Size((sum(part.shape[0] for part in self.parts), self.parts[0].shape[1]))

    @property
    def device(self) -> torch.device:
        return self.parts[0].device

    @property
    def dtype(self) -> torch.dtype:
        return self.parts[0].dtype

    def dequantize(self) -> Tensor:
        return torch.cat([dequantized(part) for part in self.parts])

    def to(self, device: torch.device) -> Segments:
        return Segments([part.to(device) for part in self.parts])


Part = Tensor | EightBit | BlockQuantized  # a matrix in a single scheme
Weight = Part | Segments


def dequantized(weight: Weight) -> Tensor:
    return weight if isinstance(weight, Tensor) else weight.dequantize()


def join_rows(weights: Sequence[Weight]) -> Weight:
    """Make one matrix of the rows of `weights`, in as few segments as their schemes allow."""
    parts = [part for weight in weights for part in (weight.parts if isinstance(weight, Segments) else [weight])]
    runs: list[list] = [list(run) for _, run in itertools.groupby(parts, lambda part: getattr(part, "scheme", None))]
    if len(runs) > 1 and any(isinstance(part, EightBit) for part in parts):  # only GGUF's schemes form segments
        return torch.cat([dequantized(part) for part in parts])
    joined = [torch.cat(run) if isinstance(run[0], Tensor) else run[0].followed_by(*run[1:]) for run in runs]
    return joined[0] if len(joined) == 1 else Segments(joined)


def round_weight(weight: Tensor, rounding: str, is_vocabulary: bool) -> Part:
    """Round a matrix as `--quantization` asks.

    The vocabulary layers, which are the embedding and the output layer, are more sensitive than the others. They get
    8 bits in a block scheme, and stay as they are with int8 and fp8.
    """
    if rounding in ROUNDINGS:
        return round_blocks(weight, "q8_0" if is_vocabulary else rounding)
    return weight if is_vocabulary else round_rows(weight, rounding)


def round_rows(weight: Tensor, name: str = "int8") -> EightBit:
    """Round to "int8" or "fp8" with one scale per row, so that matrices round alike whether apart or joined."""
    dtype, largest = EIGHT_BIT_FORMATS[name]
    scales = weight.abs().amax(-1, keepdim=True).float().clamp(min=1e-30) / largest
    scaled = weight / scales
    values = scaled.round_() if dtype == torch.int8 else scaled.clamp_(-largest, largest)
    return EightBit(values.to(dtype), scales, weight.shape[-1], weight.dtype)


def round_blocks(weight: Tensor, name: str) -> BlockQuantized:
    """Round to "q8_0" or "q4_0". The codes and scales are those that llama.cpp's quantizer would give."""
    scheme, inputs = SCHEMES[name.upper()], weight.shape[-1]
    rows_at_once = max(1, ROUNDED_AT_ONCE // inputs)
    if weight.is_cpu and weight.ndim == 2 and len(weight) > rows_at_once:
        first, *others = (round_blocks(rows, name) for rows in weight.split(rows_at_once))
        return first.followed_by(*others)
    blocks = F.pad(weight.float(), (0, -inputs % scheme.block)).unflatten(-1, (-1, scheme.block))
    if scheme.bits == 8:
        scales = blocks.abs().amax(-1, keepdim=True) / 127
    else:  # Q4_0 runs from -8 to 7, so the sign of its scale is chosen to map the largest weight to -8.
        scales = blocks.gather(-1, blocks.abs().argmax(-1, keepdim=True)) / -8
    scaled = blocks * scales.reciprocal().nan_to_num(0, 0, 0)
    if scheme.bits == 8:
        codes = scaled.frac().mul_(2).trunc_().add_(scaled.trunc_()).add_(scheme.zero)  # ties round away from 0
    else:
        codes = scaled.add_(scheme.zero + 0.5).clamp_(max=15)
    no_factors = scales[..., :0].to(torch.int8)
    return BlockQuantized(codes.to(torch.uint8).flatten(-2), scales.half(), no_factors, scheme, inputs, weight.dtype)
