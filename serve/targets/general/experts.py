"""A mixture of experts on the kernels, behind transformers' `ExpertsInterface`. The router stays the family's own."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ....base.models.architecture import Matrix, expert_projections
from ....base.models.weights import Weight
from ....kernels.interface import Kernels


class PackedExperts:
    def __init__(self, module: Any, kernels: Kernels, take: Callable[[Matrix], Weight]) -> None:
        """`take` moves a weight out of the module, and onto the device."""
        self.kernels, packed = kernels, []
        for name in expert_projections(module):
            weight = take(Matrix(getattr(module, name), module.is_transposed))
            bias = getattr(module, f"{name}_bias").data.to(weight.device) if module.has_bias else None
            packed.append(kernels.pack_experts(weight, bias))
        self.up, self.down = packed


def run_experts(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    packed: PackedExperts = module.packed
    chosen = top_k_index.long()
    projected = packed.up(hidden_states[:, None], chosen).flatten(0, 1)
    activated = module._apply_gate(projected) if module.has_gate else module.act_fn(projected)
    outputs = packed.down(activated.unflatten(0, chosen.shape), chosen)
    if getattr(module, "has_post_expert_norm", False):
        outputs = module._apply_post_expert_norm(outputs.flatten(0, 1), chosen.flatten()).view(outputs.shape)
    return packed.kernels.weighted_sum(outputs, top_k_weights)
