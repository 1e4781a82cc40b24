"""Linear layers and mixtures of experts in PyTorch."""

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


@dataclass(frozen=True)
class TorchExperts:
    weight: Tensor
    bias: Tensor | None

    def __call__(self, x: Tensor, chosen: Tensor) -> Tensor:
        inputs, y = x.expand(*chosen.shape, -1), x.new_empty(*chosen.shape, self.weight.shape[1])
        for expert in chosen.unique().tolist():
            own = chosen == expert
            y[own] = F.linear(inputs[own], self.weight[expert], None if self.bias is None else self.bias[expert])
        return y

    def unpack(self) -> tuple[Tensor, Tensor | None]:
        return self.weight, self.bias


def pack_experts(weight: Weight, bias: Tensor | None = None) -> TorchExperts:
    """Return a layer that computes y[t, j] = x[t, j] @ weight[chosen[t, j]].T + bias[chosen[t, j]]."""
    return TorchExperts(dequantized(weight), bias)


def weighted_sum(outputs: Tensor, weights: Tensor) -> Tensor:
    """Combine the experts' `outputs` [T, top_k, H] with their `weights` [T, top_k] into [T, H]."""
    return (outputs * weights[:, :, None]).sum(1).to(outputs.dtype)
