"""Mixtures of experts in PyTorch."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ...base.models.weights import Weight, dequantized
from ..records import ExpertPairs
from .layers import swiglu


def choose_experts(logits: Tensor, top_k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    """Return the probabilities [T, top_k] of each token's likeliest experts, and those experts, the likeliest first.

    The probabilities are the softmax of `logits` [T, E], in at least float32. With `renormalize`, the chosen ones are
    scaled to sum to 1. Of two equally likely experts, the one with the lower index comes first.
    """
    probabilities = logits.softmax(-1, torch.promote_types(logits.dtype, torch.float32))
    weights, chosen = (column[:, :top_k] for column in probabilities.sort(dim=-1, descending=True, stable=True))
    return weights / weights.sum(-1, keepdim=True) if renormalize else weights, chosen


def sort_pairs(chosen: Tensor, count: int) -> ExpertPairs:
    """Sort the pairs by expert, and by index within an expert. `chosen` [T, top_k] holds indices below `count`."""
    in_order, order = chosen.flatten().sort(stable=True)
    starts = torch.searchsorted(in_order, torch.arange(count + 1, device=chosen.device))
    return ExpertPairs(order, starts, chosen.shape[1])


@dataclass(frozen=True)
class TorchExperts:
    weight: Tensor
    bias: Tensor | None

    def __call__(self, x: Tensor, pairs: ExpertPairs, gated: bool = False) -> Tensor:
        inputs = x.expand(-1, pairs.top_k, -1).flatten(0, 1)
        y = x.new_empty(len(inputs), self.weight.shape[1])
        for expert, (start, stop) in enumerate(itertools.pairwise(pairs.starts.tolist())):
            if start < stop:
                own = pairs.order[start:stop]
                y[own] = F.linear(inputs[own], self.weight[expert], None if self.bias is None else self.bias[expert])
        return (swiglu(y) if gated else y).unflatten(0, (-1, pairs.top_k))

    def unpack(self) -> tuple[Tensor, Tensor | None]:
        return self.weight, self.bias


def pack_experts(weight: Weight, bias: Tensor | None = None) -> TorchExperts:
    """Return a layer that computes y[t, j] = x[t, j] @ weight[e].T + bias[e], where e is token t's j-th expert."""
    return TorchExperts(dequantized(weight), bias)


def weighted_sum(outputs: Tensor, weights: Tensor, residual: Tensor | None = None) -> Tensor:
    """Combine the experts' `outputs` [T, top_k, H] with their `weights` [T, top_k], and add `residual` [T, H]."""
    total = (outputs * weights[:, :, None]).sum(1)
    return (total if residual is None else total + residual).to(outputs.dtype)
