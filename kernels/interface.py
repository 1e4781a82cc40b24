"""The operations that the engine runs on. The docstring of each one's reference kernel in reference/ specifies it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .records import (
    Attend,
    Candidates,
    DraftStep,
    ExpertLinear,
    ExpertPairs,
    Layer,
    Linear,
    NgramDrafts,
    Penalties,
    Sampling,
    Stack,
)
from .reference import layers as reference_layers
from .rows import Lines, Rows, TreeRows


@dataclass(frozen=True)
class Kernels:
    """One backend's implementation of every operation."""

    name: str
    exact: bool  # whether a row's bits are independent of every other row, and of how its KV was computed
    capturable: bool  # whether no operation reads a tensor on the host, so that a round can be replayed
    pack_linear: Callable[..., Linear]
    add_norm: Callable[[Tensor, Tensor | None, Tensor, float], tuple[Tensor, Tensor]]
    rotate_and_store: Callable[..., Tensor]
    swiglu: Callable[[Tensor], Tensor]
    plan_attention: Callable[[Rows], Attend]
    move_slots: Callable[[Tensor, Tensor, Tensor, Tensor], None]
    place_tree: Callable[[Tensor, Tensor, Tensor, int, int, int], TreeRows]
    add_children: Callable[[Candidates, DraftStep, NgramDrafts, Sampling, Tensor], None]
    choose_nodes: Callable[[Candidates, range, int, int], tuple[Tensor, Tensor, Tensor]]
    penalize: Callable[[Tensor, Penalties, Tensor, TreeRows], None]
    mask_logits: Callable[[Tensor, Tensor, Tensor], None]
    sample: Callable[[Tensor, Sampling, Tensor], Tensor]
    log_normalizer: Callable[[Tensor], Tensor]
    follow_matches: Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
    # Only targets outside the Llama family use the next ten.
    activate: Callable[[str, Tensor], Tensor]
    row_sum: Callable[[Tensor], Tensor]
    pack_experts: Callable[..., ExpertLinear]
    choose_experts: Callable[[Tensor, int, bool], tuple[Tensor, Tensor]]
    sort_pairs: Callable[[Tensor, int], ExpertPairs]
    weighted_sum: Callable[..., Tensor]
    delta_gates: Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
    gated_norm: Callable[[Tensor, Tensor, Tensor, float], Tensor]
    convolve: Callable[[Tensor, Tensor, Tensor, Lines], Tensor]
    delta_rule: Callable[[Tensor, Tensor, Tensor, Tensor, Lines], Tensor]
    # Whether activations are always float32, and a matmul rounds its inputs to suit bfloat16 or `Quantized` weights.
    rounds_inputs: bool = False
    round_for_cache: Callable[[Tensor, torch.dtype], Tensor] = reference_layers.round_for_cache
    fuse_layers: Callable[[Sequence[Layer], Tensor, float], Stack] | None = None

    def stack(self, layers: Sequence[Layer], angles: Tensor, eps: float) -> Stack:
        """Return a function that runs the layers in order. `angles` is the rotary table [positions, 1, 2, D]."""
        return self.fuse_layers(layers, angles, eps) if self.fuse_layers else LayerLoop(self, layers, angles, eps)


@dataclass(frozen=True)
class LayerLoop:
    """A `Stack` that calls the small operations one by one, for backends that do not fuse layers."""

    kernels: Kernels
    layers: Sequence[Layer]
    angles: Tensor
    eps: float

    def __call__(
        self, stream: Tensor, rows: Rows, caches: Tensor, taps: Sequence[int] = (), first_input: Tensor | None = None
    ) -> dict[int, Tensor]:
        kernels, eps = self.kernels, self.eps
        attend = kernels.plan_attention(rows)
        streams: dict[int, Tensor] = {}
        update = None  # the last MLP's output, which the next norm adds to the stream
        for index, (layer, cache) in enumerate(zip(self.layers, caches)):
            if layer.attention_norm is None:
                assert first_input is not None
                x = first_input
            else:
                x, stream = kernels.add_norm(stream, update, layer.attention_norm, eps)
            if index in taps:
                streams[index] = stream
            queries = kernels.rotate_and_store(layer.qkv(x), self.angles, cache, rows, layer.qk_norm, eps)
            attended = attend(queries, cache, layer.scoring)
            x, stream = kernels.add_norm(stream, layer.out(attended), layer.mlp_norm, eps)
            update = layer.down(kernels.swiglu(layer.gate_up(x)))
        streams[len(self.layers)] = stream if update is None else stream + update
        return streams
