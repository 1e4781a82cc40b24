"""Gated delta nets, as in Qwen3.5 and Qwen3-Next. transformers has no seam inside them, so this is their forward."""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ....kernels.interface import Kernels
from ..recurrence import RecurrentShape
from .forward_context import current_pass

_PARTS = ("conv1d", "A_log", "dt_bias", "num_v_heads", "head_k_dim", "head_v_dim", "norm", "out_proj")


def is_delta_net(module: nn.Module) -> bool:
    has_projections = hasattr(module, "in_proj_qkvz") or hasattr(module, "in_proj_z")
    return has_projections and all(hasattr(module, name) for name in _PARTS)


def recurrent_shape_of(nets: list[Any]) -> RecurrentShape:
    first = nets[0]
    channels, _, width = first.conv1d.weight.shape
    return RecurrentShape(len(nets), width, channels, first.num_v_heads, first.head_k_dim, first.head_v_dim)


class DeltaNet:
    def __init__(self, module: Any, layer: int, kernels: Kernels) -> None:
        """`layer` counts the delta nets alone. The module must be on its device."""
        self.module, self.layer, self.kernels = module, layer, kernels
        self.filter = module.conv1d.weight.data[:, 0].T.contiguous()
        self.wide = torch.promote_types(self.filter.dtype, torch.float32)
        self.log_decay = -module.A_log.data.to(self.wide).exp()  # for a step of 1

    def __call__(self, hidden_states: Tensor, **_: Any) -> Tensor:
        """From [T, 1, H] to the same."""
        module, kernels, recurrence = self.module, self.kernels, current_pass.get().recurrence
        assert recurrence is not None
        qkv, gate, rate_logits, step_logits = self._project(hidden_states)
        decay = (self.log_decay * F.softplus(step_logits.to(self.wide) + module.dt_bias)).exp()
        rate = rate_logits.sigmoid().to(self.wide)
        histories, memories = (tensor[self.layer] for tensor in recurrence.state)
        convolved = recurrence.walk(functools.partial(kernels.convolve, qkv, self.filter, histories))
        recalled = recurrence.walk(functools.partial(kernels.delta_rule, convolved, decay, rate, memories))
        gated = module.norm(recalled.flatten(0, 1), gate.reshape(-1, module.head_v_dim))
        return module.out_proj(gated.view(hidden_states.shape[0], 1, -1))

    def _project(self, x: Tensor) -> list[Tensor]:
        """The queries, keys and values side by side; the output's gate; and two logits a head. All are [T, width]."""
        module = self.module
        if hasattr(module, "in_proj_z"):
            layers = (module.in_proj_qkv, module.in_proj_z, module.in_proj_b, module.in_proj_a)
            return [layer(x).flatten(1) for layer in layers]
        parts = module.fix_query_key_value_ordering(module.in_proj_qkvz(x), module.in_proj_ba(x))
        queries, keys, values, *others = (part.flatten(1) for part in parts)
        return [torch.cat((queries, keys, values), 1), *others]
