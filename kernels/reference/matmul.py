"""Linear layers in PyTorch."""

from __future__ import annotations

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ...base.models.weights import Weight, widened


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
    """y = x @ weight.T + bias.

    `logits` asks for at least float32 out. `rounded` lets a backend keep 8 bits of each weight, which suits drafters.
    A weight that comes in 8 bits stays so in the compiled backends. The C kernels also keep a `Quantized` one as it
    is, and round each group of 32 inputs to 8 bits for it.
    """
    weight = widened(weight)
    return TorchLinear(weight, bias, torch.promote_types(weight.dtype, torch.float32) if logits else weight.dtype)
