"""Faster replacements for some of transformers' modules, which do the same work in fewer launches.

The general route needs none of them. They are chosen by class, because results alone would not reveal a clamp, or a
scale that starts at a later position. check.py then compares each layer with the unmodified one, and the model is
loaded again without them if one differs.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ....kernels.interface import Kernels
from ....kernels.records import Linear
from ....kernels.rows import Rows
from .layers import ForwardPass, KernelNorm, current_pass, is_silu, run_experts

# It packs linear layers that share their input into one, or returns None and leaves them as they are.
Join = Callable[[Sequence[nn.Linear]], Linear | None]

_HYBRIDS = ("Qwen3_5", "Qwen3_5Moe", "Qwen3Next")
# For each kind of module, the families in which it computes what its replacement does. A class's name joins the two.
_FAMILIES = {
    "Attention": ("Qwen3Moe", "Mixtral", "Granite", "GraniteMoe", "Gemma2", "Gemma3"),
    "MLP": ("Qwen3Moe", "Granite", *_HYBRIDS),
    "TopKRouter": ("Qwen3Moe", "Mixtral", "Qwen3_5Moe", "Qwen3Next"),
    "SparseMoeBlock": ("Qwen3Moe", "Mixtral"),  # it has no shared expert
    "RMSNormGated": _HYBRIDS,
    "DecoderLayer": ("Qwen3Moe", "Mixtral", *_HYBRIDS),
}
_KINDS = {family + kind: kind for kind, families in _FAMILIES.items() for family in families}


def _kind_of(module: nn.Module) -> str | None:
    is_transformers_own = type(module).__module__.startswith("transformers.models.")
    return _KINDS.get(type(module).__name__) if is_transformers_own else None


def fused_forward(module: Any, kernels: Kernels, join: Join, device: torch.device) -> Callable[..., Any] | None:
    """Return a faster forward pass for `module`, or None if there is none. Its norms must be replaced already."""
    match _kind_of(module):
        case "Attention":
            return FusedAttention.build(module, join)
        case "MLP" if is_silu(module.act_fn) and (gate_up := join([module.gate_proj, module.up_proj])):
            return functools.partial(_swiglu_mlp, module, kernels, gate_up)
        case "TopKRouter":
            return functools.partial(_route, module, kernels)
        case "RMSNormGated" if getattr(module, "activation", "silu") == "silu":
            weight = module.weight.data.to(device, torch.promote_types(module.weight.dtype, torch.float32))
            return lambda x, gate: kernels.gated_norm(x, gate, weight, module.variance_epsilon)
        case "DecoderLayer" if isinstance(module.post_attention_layernorm.forward, KernelNorm):
            return functools.partial(_pre_norm_layer, module, kernels)
    return None


@dataclass(frozen=True)
class FusedAttention:
    """Llama's or Qwen3's attention, with one matmul for q, k and v, and one kernel to norm, rotate and store them."""

    module: Any
    qkv: Linear
    qk_norm: Tensor | None
    eps: float

    @staticmethod
    def build(module: Any, join: Join) -> FusedAttention | None:
        qk_norm, eps = None, 0.0
        if hasattr(module, "q_norm"):
            of_queries, of_keys = module.q_norm.forward, module.k_norm.forward
            if not (isinstance(of_queries, KernelNorm) and isinstance(of_keys, KernelNorm)):
                return None
            q_heads, kv_heads = (each.out_features // module.head_dim for each in (module.q_proj, module.k_proj))
            qk_norm = torch.cat((of_queries.weight.expand(q_heads, -1), of_keys.weight.expand(kv_heads, -1)))
            eps = of_queries.eps
        qkv = join([module.q_proj, module.k_proj, module.v_proj])
        return None if qkv is None else FusedAttention(module, qkv, qk_norm, eps)

    def __call__(self, hidden_states: Tensor, position_embeddings: Sequence[Tensor], **_: Any) -> tuple[Tensor, None]:
        forward = current_pass.get()
        call = forward.next_call()
        cache, qkv = forward.kv[call.kv_layer], self.qkv(hidden_states[:, 0])
        angles, rows = _rotation(forward, *position_embeddings)
        queries = forward.kernels.rotate_and_store(qkv, angles, cache, rows, self.qk_norm, self.eps)
        return self.module.o_proj(forward.attend(queries, cache, call.shape.scoring)[:, None]), None


def _rotation(forward: ForwardPass, cos: Tensor, sin: Tensor) -> tuple[Tensor, Rows]:
    """Turn the family's own cosines and sines [T, 1, D] into a rotary table, and rows whose positions index it.

    Layers that get the same cosines share the result.
    """
    if cos not in forward.rotations:
        first_half, second_half = sin.chunk(2, -1)
        angles = torch.cat((cos, -first_half, second_half), -1).unflatten(-1, (2, -1))
        forward.rotations[cos] = angles, replace(forward.rows, positions=torch.arange(len(cos), device=cos.device))
    return forward.rotations[cos]


def _swiglu_mlp(module: Any, kernels: Kernels, gate_up: Linear, x: Tensor) -> Tensor:
    return module.down_proj(kernels.swiglu(gate_up(x.reshape(-1, x.shape[-1])))).view(x.shape)


def _route(module: Any, kernels: Kernels, hidden_states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the router's logits, and the weights and indices of each token's experts."""
    logits = F.linear(hidden_states.reshape(-1, hidden_states.shape[-1]), module.weight)
    return logits, *kernels.choose_experts(logits, module.top_k, bool(getattr(module, "norm_topk_prob", True)))


def _pre_norm_layer(
    layer: Any, kernels: Kernels, hidden_states: Tensor, position_embeddings: Sequence[Tensor], **_: Any
) -> Tensor:
    """Run a decoder layer, and let the kernels that are next to its two residual additions do them."""
    x = layer.input_layernorm(hidden_states)
    if hasattr(layer, "linear_attn"):
        mixed = layer.linear_attn(x)
    else:
        mixed = layer.self_attn(x, position_embeddings=position_embeddings, attention_mask=None)[0]
    norm: KernelNorm = layer.post_attention_layernorm.forward
    x, stream = kernels.add_norm(mixed[:, 0], hidden_states[:, 0], norm.weight, norm.eps)
    if _kind_of(layer.mlp) != "SparseMoeBlock":
        return stream[:, None] + layer.mlp(x[:, None])
    _, weights, chosen = layer.mlp.gate(x)
    return run_experts(layer.mlp.experts, x, chosen, weights, residual=stream)[:, None]
