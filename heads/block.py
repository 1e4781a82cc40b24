"""DFlash and DSpark: block heads, which draft all depths in one pass.

Qwen3 layers run over a block of rows, which attend to the target's features and to each other. The block starts at
the anchor: the newest token, at position a, which the target has not run yet. This is a block of 3 rows:

    position                    ... a - 1       a           a + 1       a + 2
    input                       context         anchor      mask        mask
    predicts                                    -           a + 1       a + 2
    with sample_from_anchor                     a + 1       a + 2       a + 3

The rows that predict a token are called slots. The context has no queries: each layer only computes keys and values
from it. The modules are named as in the published checkpoints.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..base.errors import UserError
from .config import LayeredConfig
from .kinds import MAX_BLOCK_SIZE, LayerType
from .modules import Attention, Head, RMSNorm, norm_each_head


class BlockMask(NamedTuple):
    """Describes what row k of a block at position a attends to in one layer."""

    causal: bool  # if true, it sees rows 0 to k of its own block; otherwise it sees all of them
    window: int  # it sees the context from position a + k - window + 1 on; 0 means the whole context
    window_from_anchor: bool  # if true, every row sees the context from position a - window on instead


@dataclass(frozen=True, kw_only=True)
class DFlashConfig(LayeredConfig):
    head_type = "dflash"
    has_taps = True
    predicts_final_state = False

    layer_types: list[LayerType]  # one per layer
    sliding_window: int | None = None
    window_from_anchor: bool = False  # see BlockMask; speculators trains with it, and SpecForge without it
    causal: bool | None = None  # applies within the block; with None, only the sliding layers are causal
    block_size: int  # the number of rows, including the anchor's
    mask_token_id: int
    sample_from_anchor: bool = False  # whether a row predicts the token after its position, and not the one at it

    # DFlash has neither of DSpark's two extra heads. DSparkConfig makes these three into fields.
    markov_rank = 0
    confidence_head = False
    confidence_head_with_markov = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.layer_types or self.taps is None or self.vocab_size is None:
            raise UserError(f"a head of type {self.head_type} needs layer_types, taps and vocab_size.")
        if self.num_slots < 1 or self.block_size > MAX_BLOCK_SIZE:
            raise UserError(
                f"block_size must leave room for a draft and be at most {MAX_BLOCK_SIZE}, not {self.block_size}."
            )
        if not 0 <= self.mask_token_id < self.vocab_size:
            raise UserError(f"mask_token_id must be one of the {self.vocab_size} tokens, not {self.mask_token_id}.")
        if self.has_sliding_layers and (self.sliding_window or 0) < self.block_size:
            raise UserError(f"sliding layers need a sliding_window of at least block_size, {self.block_size}.")

    @property
    def num_slots(self) -> int:
        """Return the number of tokens that a block predicts. The slots are the block's last rows."""
        return self.block_size if self.sample_from_anchor else self.block_size - 1

    @property
    def max_depth(self) -> int:
        return self.num_slots

    @property
    def lookahead(self) -> int:
        return self.block_size

    @property
    def has_sliding_layers(self) -> bool:
        return "sliding_attention" in self.layer_types

    @property
    def context_tokens(self) -> int | None:
        return None if "full_attention" in self.layer_types else self.sliding_window

    @property
    def layer_masks(self) -> list[BlockMask]:
        sliding = BlockMask(self.causal is not False, self.sliding_window or 0, self.window_from_anchor)
        full = BlockMask(self.causal is True, window=0, window_from_anchor=False)
        return [sliding if layer_type == "sliding_attention" else full for layer_type in self.layer_types]

    def misfit(self, target: Any) -> str | None:
        if not self.own_embedding and self.mask_token_id >= target.vocab_size:
            return f"masks with token {self.mask_token_id}, but the target has {target.vocab_size} tokens"
        return None


@dataclass(frozen=True, kw_only=True)
class DSparkConfig(DFlashConfig):
    head_type = "dspark"

    markov_rank: int = 0  # 0 leaves the Markov head out
    confidence_head: bool = False
    confidence_head_with_markov: bool = False  # whether the confidence head also reads the Markov head's embedding

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.markov_rank < 0:
            raise UserError("markov_rank cannot be negative. Set it to 0 to leave the Markov head out.")
        if self.confidence_head_with_markov and not (self.confidence_head and self.markov_rank):
            raise UserError("confidence_head_with_markov needs both a confidence head and a markov_rank.")


def default_block_taps(num_layers: int, count: int) -> list[int]:
    """Spread `count` taps evenly over the layers, as DFlash does. A shallow model may get fewer.

    For example, five taps of 36 layers are 2, 10, 18, 26 and 34.
    """
    if count == 1:
        return [min(num_layers // 2 + 1, num_layers - 1)]
    first, last = (1, num_layers - 3) if num_layers > 6 else (-1, num_layers - 2)  # the layers whose output is read
    return sorted({round(first + index * (last - first) / (count - 1)) + 1 for index in range(count)})


class BlockAttention(nn.Module):
    """Qwen3's attention, which normalises each attention head's query and key before they are rotated."""

    def __init__(self, config: DFlashConfig) -> None:
        super().__init__()
        hidden = config.hidden_size
        queries, keys = config.num_q_heads * config.head_dim, config.num_kv_heads * config.head_dim
        self.q_proj = nn.Linear(hidden, queries, bias=False)
        self.k_proj = nn.Linear(hidden, keys, bias=False)
        self.v_proj = nn.Linear(hidden, keys, bias=False)
        self.o_proj = nn.Linear(queries, hidden, bias=False)
        self.q_norm = RMSNorm(config.head_dim, config.rms_norm_eps)
        self.k_norm = RMSNorm(config.head_dim, config.rms_norm_eps)

    def keys_and_values(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the unrotated keys and the values [..., num_kv_heads * D] of the context or of the block."""
        return norm_each_head(self.k_norm, self.k_proj(x)), self.v_proj(x)

    def forward(self, x: Tensor, attention: Attention) -> Tensor:
        queries = norm_each_head(self.q_norm, self.q_proj(x))
        return self.o_proj(attention(queries, *self.keys_and_values(x)))


class BlockMLP(nn.Module):
    def __init__(self, config: DFlashConfig) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.up_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.down_proj = nn.Linear(config.intermediate_size, config.hidden_size, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class BlockLayer(nn.Module):
    def __init__(self, config: DFlashConfig) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = BlockAttention(config)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = BlockMLP(config)

    def forward(self, stream: Tensor, attention: Attention) -> Tensor:
        stream = stream + self.self_attn(self.input_layernorm(stream), attention)
        return stream + self.mlp(self.post_attention_layernorm(stream))


class MarkovHead(nn.Module):
    """A low-rank bigram table. It adds markov_w2(markov_w1[token]) to the logits of the next token."""

    def __init__(self, config: DFlashConfig) -> None:
        super().__init__()
        vocab_size = config.vocab_size or 0
        self.markov_w1 = nn.Embedding(vocab_size, config.markov_rank)
        self.markov_w2 = nn.Linear(config.markov_rank, config.draft_vocab_size or vocab_size, bias=False)


class ConfidenceHead(nn.Module):
    """Predicts, as a logit, the chance that a slot's draft is accepted if all the drafts before it are."""

    def __init__(self, config: DFlashConfig) -> None:
        super().__init__()
        self.with_markov = config.confidence_head_with_markov
        self.proj = nn.Linear(config.hidden_size + (config.markov_rank if self.with_markov else 0), 1)

    def forward(self, hidden: Tensor, previous: Tensor | None) -> Tensor:
        """Compute the logits. `previous` [..., markov_rank] is the Markov embedding of the token before each slot."""
        if self.with_markov:
            assert previous is not None
            hidden = torch.cat((hidden, previous.to(hidden.dtype)), -1)
        return self.proj(hidden).squeeze(-1)


class BlockHead(Head):
    config: DFlashConfig

    def __init__(self, config: DFlashConfig) -> None:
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
        """Project the taps [..., taps * H] to the context [..., H], from which each layer computes keys and values."""
        return self.hidden_norm(self.fc(features))

    def forward(self, embeddings: Tensor, attentions: Sequence[Attention]) -> Tensor:
        """Map the blocks' embeddings [..., H] to output hidden states. `attentions` has one function per layer."""
        stream = embeddings
        for layer, attention in zip(self.layers, attentions, strict=True):
            stream = layer(stream, attention)
        return self.norm(stream)
