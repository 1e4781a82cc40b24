"""Mixtures of experts in PyTorch."""

from __future__ import annotations

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from ...base.models.weights import Weight, dequantized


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
    """y[t, j] = x[t, j] @ weight[chosen[t, j]].T + bias[chosen[t, j]]."""
    return TorchExperts(dequantized(weight), bias)


def weighted_sum(outputs: Tensor, weights: Tensor) -> Tensor:
    """From the experts' `outputs` [T, top_k, H] and their `weights` [T, top_k] to [T, H]."""
    return (outputs * weights[:, :, None]).sum(1).to(outputs.dtype)
