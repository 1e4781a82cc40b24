"""The parts of DFlash and DSpark, named as in their published checkpoints. `modules.BlockHead` puts them together."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .config import HeadConfig
from .layers import Attention, RMSNorm


class BlockAttention(nn.Module):
    """Qwen3's: each attention head's query and key are normalised before they are rotated."""

    def __init__(self, config: HeadConfig) -> None:
        super().__init__()
        hidden, self.head_dim = config.hidden_size, config.head_dim
        queries, keys = config.num_q_heads * config.head_dim, config.num_kv_heads * config.head_dim
        self.q_proj = nn.Linear(hidden, queries, bias=False)
        self.k_proj = nn.Linear(hidden, keys, bias=False)
        self.v_proj = nn.Linear(hidden, keys, bias=False)
        self.o_proj = nn.Linear(queries, hidden, bias=False)
        self.q_norm = RMSNorm(config.head_dim, config.rms_norm_eps)
        self.k_norm = RMSNorm(config.head_dim, config.rms_norm_eps)

    def keys_and_values(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Unrotated, [..., num_kv_heads * D]. The same weights serve the context and the block."""
        return self._by_head(self.k_norm, self.k_proj(x)), self.v_proj(x)

    def forward(self, x: Tensor, attention: Attention) -> Tensor:
        queries = self._by_head(self.q_norm, self.q_proj(x))
        return self.o_proj(attention(queries, *self.keys_and_values(x)))

    def _by_head(self, norm: RMSNorm, x: Tensor) -> Tensor:
        return norm(x.unflatten(-1, (-1, self.head_dim))).flatten(-2).to(x.dtype)


class BlockMLP(nn.Module):
    def __init__(self, config: HeadConfig) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.up_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.down_proj = nn.Linear(config.intermediate_size, config.hidden_size, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class BlockLayer(nn.Module):
    def __init__(self, config: HeadConfig) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = BlockAttention(config)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = BlockMLP(config)

    def forward(self, stream: Tensor, attention: Attention) -> Tensor:
        stream = stream + self.self_attn(self.input_layernorm(stream), attention)
        return stream + self.mlp(self.post_attention_layernorm(stream))


class MarkovHead(nn.Module):
    """A low-rank table of bigrams: markov_w2(markov_w1[token]) is added to the logits of the token after it."""

    def __init__(self, config: HeadConfig) -> None:
        super().__init__()
        vocab_size = config.vocab_size or 0
        self.markov_w1 = nn.Embedding(vocab_size, config.markov_rank)
        self.markov_w2 = nn.Linear(config.markov_rank, config.draft_vocab_size or vocab_size, bias=False)


class ConfidenceHead(nn.Module):
    """The logit of the chance that a slot's draft is accepted, if those before it are."""

    def __init__(self, config: HeadConfig) -> None:
        super().__init__()
        self.with_markov = config.confidence_head_with_markov
        self.proj = nn.Linear(config.hidden_size + (config.markov_rank if self.with_markov else 0), 1)

    def forward(self, readouts: Tensor, previous: Tensor | None) -> Tensor:
        """`previous` [..., markov_rank] is markov_w1 of the token before each slot."""
        if self.with_markov:
            assert previous is not None
            readouts = torch.cat((readouts, previous.to(readouts.dtype)), -1)
        return self.proj(readouts).squeeze(-1)
