"""Linear layers in PyTorch."""

from __future__ import annotations

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ...base.models.weights import Weight, dequantized


@dataclass(frozen=True)
class TorchLinear:
    weight: Tensor
    bias: Tensor | None
    result_dtype: torch.dtype

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias).to(self.result_dtype)

    @property
    def outputs(self) -> int:
        return len(self.weight)

    def look_up(self, outputs: Tensor) -> Tensor:
        return self.weight.index_select(0, outputs)


def pack_linear(
    weight: Weight, bias: Tensor | None = None, *, logits: bool = False, rounded: bool = False
) -> TorchLinear:
    """Return a layer that computes y = x @ weight.T + bias.

    With `logits`, the result is in at least float32. With `rounded`, a backend may round a plain weight to 8 bits,
    which suits drafters. The C and Triton kernels keep an `EightBit` weight in 8 bits. The C kernels also keep a
    `BlockQuantized` weight quantized, and round its inputs to 8 bits in groups of 32.
    """
    weight = dequantized(weight)
    return TorchLinear(weight, bias, torch.promote_types(weight.dtype, torch.float32) if logits else weight.dtype)
