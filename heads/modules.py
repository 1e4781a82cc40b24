"""EAGLE-3, EAGLE, Medusa, DFlash and DSpark: weights and maths only, shared by training and serving.

An EAGLE row t takes the target's features at position t and the embedding of token t + 1, and predicts token t + 2.
Medusa's depth k takes the features at t alone and predicts token t + 2 + k. A block head drafts all depths in
one pass: see `BlockHead`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .block import BlockLayer, ConfidenceHead, MarkovHead
from .config import HeadConfig
from .layers import Attention, RMSNorm


@dataclass(frozen=True)
class Probe:
    """A short text and what the trainer computed for it, which the engine must reproduce."""

    tokens: Tensor  # [T + 1]
    features: Tensor  # [T, taps, 8] the first channels of each tap
    draft_ids: Tensor  # [T, 4] the likeliest first drafts, as rows of the output layer; [T, slots, 4] for a block
    draft_logprobs: Tensor  # likewise
    half_precision: Tensor  # [] whether the trainer's target ran in 16 bits


class Head(nn.Module):
    token_ids: Tensor | None  # [draft_vocab_size] the target's id for each row of the output layer
    probe: Probe | None = None
    facts: Mapping[str, str] = MappingProxyType({})  # how it was trained, for its model card

    def __init__(self, config: HeadConfig) -> None:
        super().__init__()
        self.config = config
        size = config.draft_vocab_size
        self.register_buffer("token_ids", None if size is None else torch.arange(size))

    def output_layer(self, depth: int) -> nn.Linear | None:
        """The layer that turns a readout into draft logits; None stands for the target's."""
        return getattr(self, "lm_head", None)

    def _new_output_layer(self) -> nn.Linear:
        return nn.Linear(self.config.hidden_size, self.config.draft_vocab_size or 0, bias=False)


class DraftLayer(nn.Module):
    """A Llama layer from the attention's input on."""

    def __init__(self, config: HeadConfig, width: int) -> None:
        super().__init__()
        hidden, inner = config.hidden_size, config.intermediate_size
        queries, keys = config.num_q_heads * config.head_dim, config.num_kv_heads * config.head_dim
        self.q_proj = nn.Linear(width, queries, bias=config.qkv_bias)
        self.k_proj = nn.Linear(width, keys, bias=config.qkv_bias)
        self.v_proj = nn.Linear(width, keys, bias=config.qkv_bias)
        self.o_proj = nn.Linear(queries, hidden, bias=False)
        self.post_attention_layernorm = RMSNorm(hidden, config.rms_norm_eps)
        self.gate_proj = nn.Linear(hidden, inner, bias=False)
        self.up_proj = nn.Linear(hidden, inner, bias=False)
        self.down_proj = nn.Linear(inner, hidden, bias=False)

    def forward(self, x: Tensor, residual: Tensor, attention: Attention) -> Tensor:
        residual = residual + self.o_proj(attention(self.q_proj(x), self.k_proj(x), self.v_proj(x)))
        x = self.post_attention_layernorm(residual)
        return residual + self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class EagleHead(Head):
    """EAGLE-1 and EAGLE-2: predicts the target's next final hidden state."""

    def __init__(self, config: HeadConfig) -> None:
        super().__init__(config)
        self.embed_tokens = nn.Embedding(config.vocab_size or 0, config.hidden_size) if config.own_embedding else None
        self._build(config, config.hidden_size)

    def _build(self, config: HeadConfig, hidden: int) -> None:
        self.fc = nn.Linear(2 * hidden, hidden, bias=config.fc_bias)
        self.layer = DraftLayer(config, hidden)

    def first_state(self, features: Tensor) -> Tensor:
        return features

    def enter(self, embedding: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """The attention's input and the residual."""
        x = self.fc(torch.cat((embedding, state), -1))
        return x, x

    def leave(self, out: Tensor) -> tuple[Tensor, Tensor]:
        return out, out

    def forward(self, embedding: Tensor, state: Tensor, attention: Attention) -> tuple[Tensor, Tensor]:
        """One draft step: the readout for the output layer, and the next step's state."""
        return self.leave(self.layer(*self.enter(embedding, state), attention))


class Eagle3Head(EagleHead):
    def _build(self, config: HeadConfig, hidden: int) -> None:
        taps, width, eps = len(config.taps or range(3)), config.feature_size, config.rms_norm_eps
        self.fc_norm = nn.ModuleList(RMSNorm(width, eps) for _ in range(taps)) if config.fc_norm else None
        self.input_norm = RMSNorm(taps * width, eps) if config.norm_before_fc else None
        self.fc = nn.Linear(taps * width, hidden, bias=config.fc_bias)
        self.input_layernorm = RMSNorm(hidden, eps)
        self.hidden_norm = RMSNorm(hidden, eps)
        self.layer = DraftLayer(config, 2 * hidden)
        self.norm = RMSNorm(hidden, eps)
        self.lm_head = self._new_output_layer() if config.draft_vocab_size else None

    def first_state(self, features: Tensor) -> Tensor:
        if self.fc_norm is not None:
            taps = features.chunk(len(self.fc_norm), -1)
            features = torch.cat([norm(tap) for norm, tap in zip(self.fc_norm, taps)], -1)
        return self.fc(features if self.input_norm is None else self.input_norm(features))

    def enter(self, embedding: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        normed = self.hidden_norm(state)
        x = torch.cat((self.input_layernorm(embedding), normed), -1)
        return x, normed if self.config.norm_before_residual else state

    def leave(self, out: Tensor) -> tuple[Tensor, Tensor]:
        readout = self.norm(out)
        return readout, readout if self.config.norm_output else out


class MedusaHead(Head):
    def __init__(self, config: HeadConfig) -> None:
        super().__init__(config)
        hidden, depths = config.hidden_size, range(config.medusa_depth)
        self.blocks: Any = nn.ModuleList(
            nn.ModuleList(nn.Linear(hidden, hidden, bias=config.fc_bias) for _ in range(config.medusa_layers))
            for _ in depths
        )
        self.lm_head = self._new_output_layer() if config.draft_vocab_size and config.shared_lm_head else None
        self.lm_heads: Any = None if config.shared_lm_head else nn.ModuleList(self._new_output_layer() for _ in depths)

    def output_layer(self, depth: int) -> nn.Linear | None:
        return self.lm_head if self.lm_heads is None else self.lm_heads[depth]

    def forward(self, features: Tensor, depth: int) -> Tensor:
        for linear in self.blocks[depth]:
            features = features + F.silu(linear(features))
        return features


class BlockHead(Head):
    """DFlash and DSpark: Qwen3 layers over a block of rows, which attend to the target's features and to each other.

    The anchor is the newest token, at position a, which the target has not run yet. With a block of 3:

        position                    ... a - 1       a           a + 1       a + 2
        input                       context         anchor      mask        mask
        predicts                                    -           a + 1       a + 2
        with sample_from_anchor                     a + 1       a + 2       a + 3

    The context has no queries: each layer only makes keys and values of it.
    """

    def __init__(self, config: HeadConfig) -> None:
        super().__init__(config)
        hidden, eps = config.hidden_size, config.rms_norm_eps
        self.embed_tokens = nn.Embedding(config.vocab_size or 0, hidden) if config.own_embedding else None
        self.fc = nn.Linear(len(config.taps or ()) * config.feature_size, hidden, bias=False)
        self.hidden_norm = RMSNorm(hidden, eps)
        self.layers: Any = nn.ModuleList(BlockLayer(config) for _ in config.layer_types)
        self.norm = RMSNorm(hidden, eps)
        self.lm_head = self._new_output_layer() if config.draft_vocab_size else None
        self.markov_head = MarkovHead(config) if config.markov_rank else None
        self.confidence_head = ConfidenceHead(config) if config.confidence_head else None

    def context(self, features: Tensor) -> Tensor:
        """From the taps [..., taps * H] to what every layer makes its context's keys and values of, [..., H]."""
        return self.hidden_norm(self.fc(features))

    def forward(self, embeddings: Tensor, attentions: Sequence[Attention]) -> Tensor:
        """From the blocks' embeddings [..., H] to their readouts for the output layer, with one attention a layer."""
        stream = embeddings
        for layer, attention in zip(self.layers, attentions, strict=True):
            stream = layer(stream, attention)
        return self.norm(stream)


def build_head(config: HeadConfig) -> Head:
    if config.is_block:
        return BlockHead(config)
    kinds: dict[str, type[Head]] = {"eagle3": Eagle3Head, "eagle": EagleHead, "medusa": MedusaHead}
    return kinds[config.head_type](config)
