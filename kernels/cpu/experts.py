"""Mixtures of experts, on experts.c."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from ..records import Weight
from .calls import Struct, call
from .matmul import STRIP, PanelLinear


class PanelExperts:
    def __init__(self, weight: Weight, bias: Tensor | None) -> None:
        self.count, self.outputs, self.inputs = weight.shape
        self.experts = [
            PanelLinear(_of_expert(weight, expert), None if bias is None else bias[expert])
            for expert in range(self.count)
        ]
        self.struct = Struct(*(expert.struct for expert in self.experts))

    def __call__(self, x: Tensor, chosen: Tensor) -> Tensor:
        pairs, sharing = chosen.numel(), chosen.shape[1] // x.shape[1]
        y = x.new_empty(*chosen.shape, self.outputs)
        scratch = [x.new_empty(pairs, width) for width in (self.inputs, self.outputs, self.inputs + STRIP)]
        call("run_experts", self.struct, self.count, chosen, pairs, sharing, x, y, *scratch)
        return y

    def unpack(self) -> tuple[Tensor, Tensor | None]:
        weights, biases = zip(*(expert.unpack() for expert in self.experts))
        return torch.stack(weights), None if biases[0] is None else torch.stack(biases)


def _of_expert(weight: Weight, expert: int) -> Weight:
    if isinstance(weight, Tensor):
        return weight[expert]
    return replace(weight, values=weight.values[expert], scales=weight.scales[expert])


def pack_experts(weight: Weight, bias: Tensor | None = None) -> PanelExperts:
    return PanelExperts(weight, bias)


def weighted_sum(outputs: Tensor, weights: Tensor) -> Tensor:
    out = outputs.new_empty(outputs.shape[0], outputs.shape[2])
    call("weighted_sum", outputs, weights.float(), *outputs.shape, out)
    return out
