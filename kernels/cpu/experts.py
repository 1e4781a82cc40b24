"""Mixtures of experts, which call experts.c."""

from __future__ import annotations

import torch
from torch import Tensor

from ...base.models.weights import Segments, Weight
from ..records import ExpertPairs
from .calls import Struct, call, launch
from .layers import swiglu
from .matmul import PanelLinear
from .panels import GROUP


def choose_experts(logits: Tensor, top_k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    tokens, count = logits.shape
    weights, chosen = logits.new_empty(tokens, top_k), logits.new_empty(tokens, top_k, dtype=torch.long)
    launch("choose_experts", tokens, logits, count, top_k, renormalize, weights, chosen)
    return weights, chosen


def sort_pairs(chosen: Tensor, count: int) -> ExpertPairs:
    order, starts = chosen.new_empty(chosen.numel()), chosen.new_empty(count + 1)
    call("sort_pairs", chosen, chosen.numel(), count, order, starts)
    return ExpertPairs(order, starts, chosen.shape[1])


class PanelExperts:
    """A stack of experts, each of which is a `PanelLinear`."""

    def __init__(self, weight: Weight, bias: Tensor | None) -> None:
        assert not isinstance(weight, Segments)
        self.count, self.outputs, self.inputs = weight.shape
        self.experts = [
            PanelLinear(weight[expert], None if bias is None else bias[expert]) for expert in range(self.count)
        ]
        self.struct = Struct(*(expert.struct for expert in self.experts))

    def __call__(self, x: Tensor, pairs: ExpertPairs, gated: bool = False) -> Tensor:
        rows, sharing = pairs.order.shape[0], pairs.top_k // x.shape[1]
        y = x.new_empty(rows, self.outputs)
        scratch = [x.new_empty(rows, width) for width in (self.inputs, self.outputs, self.inputs + GROUP)]
        call("run_experts", self.struct, self.count, pairs.order, pairs.starts, sharing, x, y, *scratch)
        return (swiglu(y) if gated else y).unflatten(0, (-1, pairs.top_k))

    def unpack(self) -> tuple[Tensor, Tensor | None]:
        weights = torch.stack([expert.look_up(torch.arange(self.outputs)) for expert in self.experts])
        biases = [expert.bias for expert in self.experts if expert.bias is not None]
        return weights, torch.stack(biases) if biases else None


def pack_experts(weight: Weight, bias: Tensor | None = None) -> PanelExperts:
    return PanelExperts(weight, bias)


def weighted_sum(outputs: Tensor, weights: Tensor, residual: Tensor | None = None) -> Tensor:
    out = outputs.new_empty(outputs.shape[0], outputs.shape[2])
    launch("weighted_sum", len(out), outputs, weights.float(), residual, *outputs.shape[1:], out)
    return out
