"""The layers that replace parts of a transformers model, so that those parts run on our kernels.

They are attention, gated delta nets, experts, norms and the output layer. The model sees T sequences of one token each,
so hidden states come as [T, 1, H], and queries, keys and values as [T, heads, 1, D].
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ....base.models.architecture import Matrix, expert_projections
from ....base.models.weights import Weight
from ....kernels.interface import Kernels
from ....kernels.records import Attend, Linear
from ....kernels.rows import Rows
from ..protocol import AttentionShape, KVShape
from ..recurrence import Recurrence, RecurrentShape

_DELTA_NET_PARTS = ("conv1d", "A_log", "dt_bias", "num_v_heads", "head_k_dim", "head_v_dim", "norm", "out_proj")


@dataclass(frozen=True)
class AttentionCall:
    """One of the model's calls to attention. The calls come in the same order in every forward pass."""

    shape: AttentionShape
    kv_layer: int
    writes: bool  # False if it reads an earlier layer's keys and values


@dataclass
class ForwardPass:
    """The inputs of the forward pass in progress.

    transformers' modules cannot be handed these, so our layers find them in `current_pass`.
    """

    rows: Rows
    attend: Attend
    kernels: Kernels
    dtype: torch.dtype  # the dtype of activations
    kv: Tensor
    recurrence: Recurrence | None
    calls: Sequence[AttentionCall]
    taps: Sequence[int]
    calls_made: int = 0
    streams: dict[int, Tensor] = field(default_factory=dict)  # the residual stream at each tap
    rotations: dict[Tensor, tuple[Tensor, Rows]] = field(default_factory=dict)  # see `FusedAttention`

    def next_call(self) -> AttentionCall:
        self.calls_made += 1
        return self.calls[self.calls_made - 1]


current_pass: ContextVar[ForwardPass] = ContextVar("current_pass")


def choose_implementation(decoder: nn.Module, kind: str, name: str) -> None:
    """Make the decoder use the implementation registered as `name`. `kind` is "attn" or "experts"."""
    for module in decoder.modules():
        if hasattr(config := getattr(module, "config", None), f"_{kind}_implementation"):
            setattr(config, f"_{kind}_implementation", name)


def use_kernels(decoder: nn.Module) -> None:
    """Make the decoder's attention and experts call `paged_attention` and `run_experts`."""
    from transformers import AttentionInterface
    from transformers.integrations.moe import ExpertsInterface

    ExpertsInterface.register("drafthead", run_experts)
    choose_implementation(decoder, "experts", "drafthead")
    AttentionInterface.register("drafthead", paged_attention)  # no mask function has that name, so no mask is built
    choose_implementation(decoder, "attn", "drafthead")


def kv_shape_for(calls: list[AttentionCall]) -> KVShape:
    """Return a shape whose slots fit the widest layer, and divide into a whole number of any layer's heads."""
    head_size = math.lcm(*(call.shape.head_size for call in calls))
    widest = max((call.shape.scoring.num_kv_heads or 0) * call.shape.head_size for call in calls)
    return KVShape(sum(call.writes for call in calls), -(-widest // head_size), head_size)


def paged_attention(
    module: Any, queries: Tensor, keys: Tensor, values: Tensor, *_: Any, **__: Any
) -> tuple[Tensor, None]:
    """Run paged tree attention, as an implementation of transformers' `AttentionInterface`.

    The other arguments are ignored, because `ModelTrace` has already turned them into each call's `Scoring`.
    """
    forward = current_pass.get()
    call = forward.next_call()
    num_q_heads, head_size, scoring = call.shape
    value_size = values.shape[3]
    cache = forward.kv[call.kv_layer].flatten(2).unflatten(2, (-1, head_size))
    if call.writes:
        if value_size < head_size:  # as in DeepSeek's latent attention
            values = F.pad(values, (0, head_size - value_size))
        for half, new in enumerate((keys, values)):
            rounded = forward.kernels.round_for_cache(new[:, :, 0].to(forward.dtype), cache.dtype)
            cache[:, half, : scoring.num_kv_heads].index_copy_(0, forward.rows.slots, rounded)
    out = forward.attend(queries[:, :, 0].to(forward.dtype), cache, scoring)
    return out.view(-1, 1, num_q_heads, head_size)[..., :value_size], None


def is_delta_net(module: nn.Module) -> bool:
    has_projections = hasattr(module, "in_proj_qkvz") or hasattr(module, "in_proj_z")
    return has_projections and all(hasattr(module, name) for name in _DELTA_NET_PARTS)


def recurrent_shape_of(nets: list[Any]) -> RecurrentShape:
    first = nets[0]
    channels, _, width = first.conv1d.weight.shape
    return RecurrentShape(len(nets), width, channels, first.num_v_heads, first.head_k_dim, first.head_v_dim)


class DeltaNet:
    """The forward pass of a gated delta net, as in Qwen3.5 and Qwen3-Next. transformers has no hook inside them."""

    def __init__(self, module: Any, layer: int, kernels: Kernels) -> None:
        """Wrap `module`, which must already be on its device. `layer` is its index among the delta nets."""
        self.module, self.layer, self.kernels = module, layer, kernels
        self.filter = module.conv1d.weight.data[:, 0].T.contiguous()
        wide = torch.promote_types(self.filter.dtype, torch.float32)
        self.log_decay = -module.A_log.data.to(wide).exp()  # for a step size of 1
        self.step_bias = module.dt_bias.data.to(wide)

    def __call__(self, hidden_states: Tensor, **_: Any) -> Tensor:
        """Map hidden states [T, 1, H] to the layer's output, of the same shape."""
        module, kernels, recurrence = self.module, self.kernels, current_pass.get().recurrence
        assert recurrence is not None
        qkv, gate, rate_logits, step_logits = self._project(hidden_states)
        decay, rate = kernels.delta_gates(step_logits, rate_logits, self.log_decay, self.step_bias)
        histories, memories = (tensor[self.layer] for tensor in recurrence.state)
        convolved = recurrence.walk(functools.partial(kernels.convolve, qkv, self.filter, histories))
        recalled = recurrence.walk(functools.partial(kernels.delta_rule, convolved, decay, rate, memories))
        gated = module.norm(recalled.flatten(0, 1), gate.reshape(-1, module.head_v_dim))
        return module.out_proj(gated.view(hidden_states.shape[0], 1, -1))

    def _project(self, x: Tensor) -> list[Tensor]:
        """Return the joined queries, keys and values, the output gate, and two logits per head, each as [T, width]."""
        module = self.module
        if hasattr(module, "in_proj_z"):
            layers = (module.in_proj_qkv, module.in_proj_z, module.in_proj_b, module.in_proj_a)
            return [layer(x).flatten(1) for layer in layers]
        parts = module.fix_query_key_value_ordering(module.in_proj_qkvz(x), module.in_proj_ba(x))
        queries, keys, values, *others = (part.flatten(1) for part in parts)
        return [torch.cat((queries, keys, values), 1), *others]


class PackedExperts:
    """The up and down projections of a mixture of experts, packed for the kernels."""

    def __init__(self, module: Any, kernels: Kernels, take: Callable[[Matrix], Weight]) -> None:
        """Pack the module's weights. `take` must move a weight out of the module and onto the device."""
        self.kernels, self.count, packed = kernels, len(module.down_proj), []
        for name in expert_projections(module):
            weight = take(Matrix(getattr(module, name), module.is_transposed))
            bias = getattr(module, f"{name}_bias").data.to(weight.device) if module.has_bias else None
            packed.append(kernels.pack_experts(weight, bias))
        self.up, self.down = packed
        has_usual_gate = module.has_gate and module._apply_gate.__name__ == "_default_apply_gate"
        self.is_swiglu = has_usual_gate and is_silu(module.act_fn)


def is_silu(activation: Any) -> bool:
    return type(activation).__name__ in ("SiLU", "SiLUActivation")


def run_experts(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, residual: Tensor | None = None
) -> Tensor:
    """Run the chosen experts, as an implementation of transformers' `ExpertsInterface`. The family does the routing."""
    packed: PackedExperts = module.packed
    chosen = top_k_index.long()
    pairs = packed.kernels.sort_pairs(chosen, packed.count)
    activated = packed.up(hidden_states[:, None], pairs, gated=packed.is_swiglu)
    if not packed.is_swiglu:
        activate = module._apply_gate if module.has_gate else module.act_fn
        activated = activate(activated.flatten(0, 1)).unflatten(0, chosen.shape)
    outputs = packed.down(activated, pairs)
    if getattr(module, "has_post_expert_norm", False):
        outputs = module._apply_post_expert_norm(outputs.flatten(0, 1), chosen.flatten()).view(outputs.shape)
    return packed.kernels.weighted_sum(outputs, top_k_weights, residual)


@dataclass(frozen=True)
class KernelNorm:
    """An RMS norm that runs on the `add_norm` kernel."""

    kernels: Kernels
    weight: Tensor
    eps: float

    def __call__(self, x: Tensor) -> Tensor:
        return self.kernels.add_norm(x.reshape(-1, x.shape[-1]), None, self.weight, self.eps)[0].view(x.shape)


@dataclass(frozen=True)
class OutputLayer:
    """The output layer: logits = cap * tanh(scale * linear(hidden) / cap), or just the scaled product if cap is 0."""

    kernels: Kernels
    linear: Linear
    scale: float
    cap: float

    def __call__(self, hidden: Tensor) -> Tensor:
        logits = self.linear(hidden)
        if self.cap:
            return self.kernels.activate("tanh", logits.mul_(self.scale / self.cap)).mul_(self.cap)
        return logits if self.scale == 1 else logits.mul_(self.scale)
