"""Trained heads as `DraftModel`s, which run on the target's features."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from ...heads.modules import EagleHead, Head, MedusaHead
from ...heads.rotary import rotary_table
from ...kernels.records import Layer, Linear
from ..batch import DecodeBatch
from ..options import MAX_DEPTH
from ..targets.protocol import KVShape, TargetEnds
from .models import Frontier
from .protocol import NO_KV, FinalTokens


class OnKernels(nn.Module):
    """Stands in for one of a head's linear layers or norms."""

    def __init__(self, forward: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.forward = forward

    def __call__(self, x: Tensor) -> Tensor:  # skips nn.Module's hooks, which cost as much as a small kernel
        return self.forward(x)


class ServedHead:
    """Keeps, for each request index, the head's input at the token before the root."""

    taps: Sequence[int]
    kv_shape = NO_KV
    max_depth = MAX_DEPTH

    def __init__(self, head: Head, target: TargetEnds, page_size: int, requests: int, rounded: bool) -> None:
        """`rounded` keeps 8 bits of each weight. Drafts need no exactness, and a step then reads half as much."""
        self.head = copy.deepcopy(head).to(target.device, target.dtype).requires_grad_(False)
        ids = self.head.token_ids
        ids = torch.arange(target.vocab_size, device=target.device) if ids is None else ids
        self.token_ids = ids.long().clamp(max=target.vocab_size - 1)
        self.kernels, self.page_size = target.kernels, page_size
        self.states = target.embedding.new_zeros(requests, head.config.hidden_size)
        self.taps, self.rounded = head.config.taps_for(target.num_layers), rounded
        self.embedding, self.target_logits = target.embedding, target.logits

    def _pack(self, *layers: nn.Linear, logits: bool = False) -> Linear:
        """One matrix for layers that share their input."""
        weight = torch.cat([layer.weight for layer in layers])
        bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers])
        return self.kernels.pack_linear(weight, bias, logits=logits, rounded=self.rounded)

    def _move_onto_kernels(self) -> None:
        """Replace the head's linear layers and norms, so that its own `forward` runs on the kernels."""
        add_norm = self.kernels.add_norm

        def norm(weight: Tensor, eps: float) -> Callable[[Tensor], Tensor]:
            return lambda x: add_norm(x, None, weight, eps)[0]

        for name, module in list(self.head.named_modules()):
            if isinstance(module, nn.Linear):
                self.head.set_submodule(name, OnKernels(self._pack(module, logits=name.startswith("lm_head"))))
            elif isinstance(module, nn.RMSNorm):
                self.head.set_submodule(name, OnKernels(norm(module.weight.data, module.eps or 0.0)))

    def _logits(self, readout: Tensor, depth: int) -> Tensor:
        own_layer = self.head.output_layer(depth)
        return self.target_logits(readout) if own_layer is None else own_layer(readout)


class ServedMedusa(ServedHead):
    head: MedusaHead

    def __init__(self, head: Head, target: TargetEnds, page_size: int, requests: int, rounded: bool) -> None:
        super().__init__(head, target, page_size, requests, rounded)
        self.max_depth = head.config.medusa_depth
        self._move_onto_kernels()

    def observe(self, final: FinalTokens, kv: Tensor) -> None:
        assert final.features is not None
        self.states.index_copy_(0, final.request_indices, final.features.index_select(0, final.last))

    def step(self, batch: DecodeBatch, frontier: Frontier, kv: Tensor) -> tuple[Tensor, None]:
        logits = self._logits(
            self.head(self.states.index_select(0, batch.request_indices), frontier.depth), frontier.depth
        )
        return logits[:, None].expand(-1, frontier.tokens.shape[1], -1).contiguous(), None


class ServedEagle(ServedHead):
    """Observing writes keys and values only, which keeps the head current at little cost in rounds without drafts."""

    head: EagleHead

    def __init__(self, head: Head, target: TargetEnds, page_size: int, requests: int, rounded: bool) -> None:
        super().__init__(head, target, page_size, requests, rounded)
        config, layer = head.config, self.head.layer
        # As long as the target's table, whatever length the head's config claims.
        angles = rotary_table(
            config.rope_parameters, config.head_dim, config.max_position_embeddings, target.max_positions
        )
        self.angles = angles.to(target.device, target.dtype)
        self.kv_shape = KVShape(1, config.num_kv_heads, config.head_dim)
        fused = Layer(
            attention_norm=None,
            qkv=self._pack(layer.q_proj, layer.k_proj, layer.v_proj),
            qk_norm=None,
            out=self._pack(layer.o_proj),
            mlp_norm=layer.post_attention_layernorm.weight.data,
            gate_up=self._pack(layer.gate_proj, layer.up_proj),
            down=self._pack(layer.down_proj),
        )
        self.stack = self.kernels.stack([fused], self.angles, config.rms_norm_eps)
        self.keys_and_values = self._pack(layer.k_proj, layer.v_proj)
        del self.head.layer
        self._move_onto_kernels()
        if self.head.embed_tokens is not None:
            self.embedding = self.head.embed_tokens.weight.data
        self._lacks_tokens = len(self.embedding) < target.vocab_size

    def _embed(self, tokens: Tensor) -> Tensor:
        known = tokens.clamp(max=len(self.embedding) - 1) if self._lacks_tokens else tokens
        return self.embedding.index_select(0, known)

    def observe(self, final: FinalTokens, kv: Tensor) -> None:
        assert final.features is not None
        states = self.head.first_state(final.features)
        attention_input, _ = self.head.enter(self._embed(final.next_tokens), states)
        self.kernels.rotate_and_store(self.keys_and_values(attention_input), self.angles, kv[0], final.rows)
        self.states.index_copy_(0, final.request_indices, states.index_select(0, final.last))

    def step(self, batch: DecodeBatch, frontier: Frontier, kv: Tensor) -> tuple[Tensor, Tensor]:
        prefix = (batch.prefix - 1).clamp(min=0)  # the row that embeds the root sits one position before it
        rows = self.kernels.place_tree(
            batch.tables, prefix, frontier.parents, frontier.first, frontier.depth, self.page_size
        )
        if frontier.states is None:
            inherited = self.states.index_select(0, batch.request_indices)
        else:
            parents = frontier.parents[:, frontier.first :, None].expand(-1, -1, frontier.states.shape[2])
            inherited = frontier.states.gather(1, parents).flatten(0, 1)
        attention_input, stream = self.head.enter(self._embed(frontier.tokens.flatten()), inherited)
        readout, states = self.head.leave(self.stack(stream, rows, kv, first_input=attention_input)[1])
        logits = self._logits(readout, frontier.depth).view(*frontier.tokens.shape, -1)
        states = states.view(*frontier.tokens.shape, -1)
        return logits, states if frontier.states is None else torch.cat((frontier.states, states), 1)


def serve_head(
    head: Head, target: TargetEnds, page_size: int, requests: int, rounded: bool
) -> ServedEagle | ServedMedusa:
    """`requests` is the number of request indices."""
    kind = ServedMedusa if isinstance(head, MedusaHead) else ServedEagle
    return kind(head, target, page_size, requests, rounded)
