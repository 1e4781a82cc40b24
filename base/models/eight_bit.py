"""Matrices in 8 bits: small numbers, and scales that bring them back to size."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

FORMATS = {"int8": (torch.int8, 127), "fp8": (torch.float8_e4m3fn, 448)}  # the dtype, and its largest number


@dataclass(frozen=True)
class EightBit:
    """weight[n, k] = values[n, k] * scales[n, k // group]. A stack of experts has one more dimension in front."""

    values: Tensor  # [outputs, inputs] int8 or float8_e4m3fn
    scales: Tensor  # [outputs, groups] float32
    group: int  # inputs that share a scale; all of them, unless the checkpoint is scaled by blocks
    dtype: torch.dtype  # of the weight that it stands for

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    @property
    def device(self) -> torch.device:
        return self.values.device

    def widen(self) -> Tensor:
        by_input = self.scales
        if self.group < self.shape[-1]:
            by_input = by_input.repeat_interleave(self.group, -1)[..., : self.shape[-1]]
        return (self.values.float() * by_input).to(self.dtype)

    def to(self, device: torch.device) -> EightBit:
        return EightBit(self.values.to(device), self.scales.to(device), self.group, self.dtype)

    def __getitem__(self, index: int | slice | Tensor) -> EightBit:
        """Select rows, or an expert."""
        values = self.values.view(torch.uint8)[index].view(self.values.dtype)  # PyTorch can do little with float8
        return EightBit(values, self.scales[index], self.group, self.dtype)

    @staticmethod
    def join(parts: Sequence[EightBit], shape: torch.Size) -> EightBit:
        """One matrix, or stack of them, from the rows of `parts`."""
        values = torch.cat([part.values.view(torch.uint8) for part in parts]).view(parts[0].values.dtype)
        scales = torch.cat([part.scales for part in parts])
        return EightBit(values.view(shape), scales.view(*shape[:-1], -1), parts[0].group, parts[0].dtype)


def round_rows(weight: Tensor, name: str = "int8") -> EightBit:
    """Each row gets a scale of its own, so matrices round alike whether they are apart or joined."""
    dtype, largest = FORMATS[name]
    scales = weight.abs().amax(-1, keepdim=True).float().clamp(min=1e-30) / largest
    scaled = weight / scales
    values = scaled.round_() if dtype == torch.int8 else scaled.clamp_(-largest, largest)
    return EightBit(values.to(dtype), scales, weight.shape[-1], weight.dtype)
