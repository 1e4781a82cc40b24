"""The training-time unroll: every row of a batch drafts several steps ahead, as it would in the engine."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from ..heads.modules import EagleHead, Head, MedusaHead
from ..heads.rotary import rotary_table
from ..kernels.reference.layers import rotate


class UnrolledAttention:
    """At step k, row t sees step 0's rows up to t, and its own row of steps 1 to k, under one softmax.

    No mask is built. The row's own keys are summed up as a single extra key, placed first, whose score is their
    log-sum-exp: the query carries that number in spare channels. The extra key's value marks how much weight it
    took, which is then shared out among them. So each step is one call of plain causal attention.
    """

    SPARE = 8  # fused attention wants head sizes in multiples of 8

    def __init__(self, angles: Tensor, head_dim: int) -> None:
        self.angles, self.size = angles, head_dim
        self.keys: list[Tensor] = []
        self.values: list[Tensor] = []

    def __call__(self, *qkv: Tensor) -> Tensor:
        q, k, v = (x.unflatten(-1, (-1, self.size)) for x in qkv)  # [B, T, heads, D]
        step, group = len(self.keys), q.shape[2] // k.shape[2]
        q, k = (rotate(x, self.angles[step : step + q.shape[1]]).to(v.dtype) for x in (q, k))
        self.keys.append(k.repeat_interleave(group, 2))
        self.values.append(v.repeat_interleave(group, 2))
        if not step:
            return self._causal(q, self.keys[0], self.values[0]).flatten(2)
        wide = torch.promote_types(q.dtype, torch.float32)
        scores = torch.stack([(q * key).sum(-1, dtype=wide) for key in self.keys[1:]], -1) * self.size**-0.5
        shares = scores.softmax(-1).to(v.dtype)
        own = sum(shares[..., index, None] * value for index, value in enumerate(self.values[1:]))
        total = scores.logsumexp(-1, keepdim=True) * self.size**0.5
        coarse = total.detach().to(q.dtype)  # two channels, because one holds too few bits in bfloat16
        q = F.pad(torch.cat((q, coarse, (total - coarse).to(q.dtype)), -1), (0, self.SPARE - 2, 0, 0, 1, 0))
        k, v = (F.pad(x, (0, self.SPARE, 0, 0, 1, 0)) for x in (self.keys[0], self.values[0]))
        k[:, 0, :, self.size : self.size + 2] = 1
        v[:, 0, :, self.size] = 1
        out = self._causal(q, k, v)[:, 1:]
        return (out[..., : self.size] + out[..., self.size, None] * own).flatten(2)

    def _causal(self, *qkv: Tensor) -> Tensor:
        q, k, v = (x.transpose(1, 2) for x in qkv)
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=self.size**-0.5).transpose(1, 2)


class Unroll:
    def __init__(self, head: Head, embedding: Tensor) -> None:
        self.head, self.embedding = head, embedding
        self.angles = embedding.new_empty(0)

    def __call__(self, tokens: Tensor, features: Tensor, depth: int) -> list[Tensor]:
        """A readout [B, T, H] for each depth k. Row t predicts token t + k + 2, given the true tokens before it."""
        head, config = self.head, self.head.config
        dtype = next(head.parameters()).dtype
        if isinstance(head, MedusaHead):
            return [head(features.to(dtype), step) for step in range(depth)]
        assert isinstance(head, EagleHead)
        if len(self.angles) < tokens.shape[1] + depth:
            length = 2 * (tokens.shape[1] + depth)
            self.angles = rotary_table(
                config.rope_parameters, config.head_dim, config.max_position_embeddings, length
            ).to(tokens.device)
        attention, state, readouts = (
            UnrolledAttention(self.angles, config.head_dim),
            head.first_state(features.to(dtype)),
            [],
        )
        for step in range(depth):
            ahead = tokens.roll(-step - 1, 1)  # what wraps around is never supervised
            embedded = self.embedding[ahead] if head.embed_tokens is None else head.embed_tokens(ahead)
            readout, state = head(embedded.to(dtype), state, attention)
            readouts.append(readout)
        return readouts
