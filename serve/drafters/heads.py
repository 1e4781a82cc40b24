"""Drafters that run a trained head on the target's features."""

from __future__ import annotations

import copy

import torch
from torch import Tensor, nn

from ...heads.modules import EagleHead, Head, MedusaHead
from ...heads.rotary import rotary_table
from ...kernels.backend import Kernels
from ...kernels.rows import TreeRows
from ..batch import Batch
from ..decoder import Decoder
from .grow import Frontier, ModelDrafter
from .protocol import Observed


class OnKernels(nn.Module):
    """Stands in for one of a head's linear layers or norms."""

    def __init__(self, module: nn.Linear | nn.RMSNorm, kernels: Kernels) -> None:
        super().__init__()
        weight = module.weight.data
        if isinstance(module, nn.Linear):
            # Drafts need no exactness; rounding to 16 bits moves a logit by about 0.001.
            self.forward = kernels.pack_linear(weight, module.bias, exact=False)
        else:
            self.forward = lambda x: kernels.add_norm(x, None, weight, module.eps or 0.0)[0]


class HeadDrafter(ModelDrafter):
    """Keeps, for each seat, the head's input at the token before the root."""

    def __init__(self, head: Head, target: Decoder, page_size: int, lookup: bool) -> None:
        self.head = copy.deepcopy(head).to(target.device, target.dtype).requires_grad_(False)
        ids = self.head.token_ids
        ids = torch.arange(target.vocab_size, device=target.device) if ids is None else ids
        super().__init__(target.kernels, ids.clamp(max=target.vocab_size - 1), page_size, lookup)
        self.taps = head.config.taps_for(len(target.layers))
        self.embedding, self.target_logits = target.embedding, target.logits
        for module in list(self.head.modules()):
            for name, child in module.named_children():
                if isinstance(child, nn.Linear | nn.RMSNorm):
                    setattr(module, name, OnKernels(child, self.kernels))

    def allocate(self, num_slots: int, seats: int) -> list[Tensor]:
        self.states = self.embedding.new_zeros(seats, self.head.config.hidden_size)
        return []

    def _logits(self, readout: Tensor, depth: int) -> Tensor:
        return (self.head.output_layer(depth) or self.target_logits)(readout)


class MedusaDrafter(HeadDrafter):
    head: MedusaHead

    def __init__(self, head: Head, target: Decoder, page_size: int, lookup: bool) -> None:
        super().__init__(head, target, page_size, lookup)
        self.max_depth = head.config.medusa_depth

    def observe(self, observed: Observed) -> None:
        assert observed.features is not None
        self.states.index_copy_(0, observed.seats, observed.features[observed.last])

    def step(self, batch: Batch, frontier: Frontier) -> tuple[Tensor, None]:
        logits = self._logits(self.head(self.states[batch.seats], frontier.depth), frontier.depth)
        return logits[:, None].expand(-1, frontier.tokens.shape[1], -1), None


class EagleDrafter(HeadDrafter):
    """Observing writes keys and values only, which keeps the head current at little cost in rounds without drafts."""

    head: EagleHead

    def __init__(self, head: Head, target: Decoder, page_size: int, lookup: bool) -> None:
        super().__init__(head, target, page_size, lookup)
        config = head.config
        # As long as the target's table, whatever length the head's config claims.
        angles = rotary_table(
            config.rope_parameters, config.head_dim, config.max_position_embeddings, len(target.angles)
        )
        self.angles = angles.to(target.device, target.dtype)
        if self.head.embed_tokens is not None:
            self.embedding = self.head.embed_tokens.weight.data

    def allocate(self, num_slots: int, seats: int) -> list[Tensor]:
        super().allocate(num_slots, seats)
        self.cache = self.embedding.new_empty(num_slots, 2, self.head.config.num_kv_heads, self.head.config.head_dim)
        return [self.cache[None]]

    def _embed(self, tokens: Tensor) -> Tensor:
        return self.embedding[tokens.clamp(max=len(self.embedding) - 1)]

    def observe(self, observed: Observed) -> None:
        assert observed.features is not None
        states, rows = self.head.first_state(observed.features), observed.rows
        keys_and_values = self.head.keys_and_values(self._embed(observed.next_tokens), states)
        self.kernels.rotate_and_store(keys_and_values, self.angles[rows.positions], self.cache, rows)
        self.states.index_copy_(0, observed.seats, states[observed.last])

    def step(self, batch: Batch, frontier: Frontier) -> tuple[Tensor, Tensor]:
        # The row that embeds the root sits one position before it.
        rows = TreeRows.build(batch.tables, (batch.prefix - 1).clamp(min=0), frontier.ancestors, self.page_size)

        def attention(*qkv: Tensor) -> Tensor:
            queries = self.kernels.rotate_and_store(torch.cat(qkv, -1), self.angles[rows.positions], self.cache, rows)
            return self.kernels.plan_attention(rows)(queries, self.cache)

        states = self.states[batch.seats] if frontier.states is None else frontier.states.flatten(0, 1)
        readout, states = self.head(self._embed(frontier.tokens.flatten()), states, attention)
        shape = frontier.tokens.shape
        return self._logits(readout, frontier.depth).unflatten(0, shape), states.unflatten(0, shape)
