"""Mixtures of experts, on experts.c."""

from __future__ import annotations

import torch
from torch import Tensor

from ...base.models.weights import Segments, Weight
from .calls import Struct, call, launch
from .matmul import PanelLinear
from .panels import GROUP


class PanelExperts:
    def __init__(self, weight: Weight, bias: Tensor | None) -> None:
        assert not isinstance(weight, Segments)
        self.count, self.outputs, self.inputs = weight.shape
        self.experts = [
            PanelLinear(weight[expert], None if bias is None else bias[expert]) for expert in range(self.count)
        ]
        self.struct = Struct(*(expert.struct for expert in self.experts))

    def __call__(self, x: Tensor, chosen: Tensor) -> Tensor:
        pairs, sharing = chosen.numel(), chosen.shape[1] // x.shape[1]
        y = x.new_empty(*chosen.shape, self.outputs)
        scratch = [x.new_empty(pairs, width) for width in (self.inputs, self.outputs, self.inputs + GROUP)]
        call("run_experts", self.struct, self.count, chosen, pairs, sharing, x, y, *scratch)
        return y

    def unpack(self) -> tuple[Tensor, Tensor | None]:
        weights = torch.stack([expert.look_up(torch.arange(self.outputs)) for expert in self.experts])
        biases = [expert.bias for expert in self.experts if expert.bias is not None]
        return weights, torch.stack(biases) if biases else None


def pack_experts(weight: Weight, bias: Tensor | None = None) -> PanelExperts:
    return PanelExperts(weight, bias)


def weighted_sum(outputs: Tensor, weights: Tensor) -> Tensor:
    out = outputs.new_empty(outputs.shape[0], outputs.shape[2])
    launch("weighted_sum", len(out), outputs, weights.float(), *outputs.shape[1:], out)
    return out
