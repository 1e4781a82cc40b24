"""EAGLE-1, EAGLE-2 and EAGLE-3: one Llama layer, or in EAGLE-3 several, that draft a token at a time.

The row at position t takes the target's features at t and the embedding of token t + 1, and predicts token t + 2.
Each further draft step takes the state that the step before it returned, in place of the target's features.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..base.errors import UserError
from .config import LayeredConfig
from .modules import Attention, Head, RMSNorm, norm_each_head

NORM_FLAGS = ("fc_norm", "norm_output", "norm_before_fc", "norm_before_residual")


@dataclass(frozen=True, kw_only=True)
class EagleConfig(LayeredConfig):
    head_type = "eagle"

    qkv_bias: bool = False
    fc_bias: bool = False
    sliding_window: int | None = None  # a row attends to this many positions, including its own; None means all

    # Eagle3Config makes these two into fields.
    qk_norm = False
    num_layers = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_positive("sliding_window", "num_layers")

    @property
    def context_tokens(self) -> int | None:
        """Each layer looks one window further back than the layer before it."""
        return self.sliding_window and self.num_layers * self.sliding_window

    @property
    def format_version(self) -> int:
        """Earlier releases would accept a window and then ignore it."""
        return 3 if self.sliding_window or self.num_layers > 1 else 2

    def to_json(self) -> dict[str, Any]:
        """Leave out the settings that earlier releases lack, unless they are in use."""
        unused = {"qk_norm": False, "sliding_window": None, "num_layers": 1}
        return {key: value for key, value in super().to_json().items() if (key, value) not in unused.items()}


@dataclass(frozen=True, kw_only=True)
class Eagle3Config(EagleConfig):
    head_type = "eagle3"
    has_taps = True
    predicts_final_state = False

    fc_norm: bool = False  # normalise each tap on its own before `fc`
    norm_output: bool = False  # pass the normalised output on to the next draft step
    norm_before_fc: bool = False  # normalise all taps together before `fc`
    norm_before_residual: bool = False  # start the residual stream from the normalised state
    qk_norm: bool = False  # normalise each attention head's query and key, as Qwen3 does
    num_layers: int = 1  # only the first layer takes the embedding

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.fc_norm and self.norm_before_fc:
            raise UserError("fc_norm and norm_before_fc exclude each other. Turn one off.")

    @property
    def num_taps(self) -> int:
        return len(self.taps) if self.taps else 3

    def taps_for(self, num_layers: int) -> list[int]:
        return self.taps or default_taps(num_layers)


def default_taps(num_layers: int) -> list[int]:
    """Return EAGLE-3's usual taps. A model that is too shallow for them gets its first, middle and last layer."""
    return [2, num_layers // 2, num_layers - 3] if num_layers > 6 else [0, num_layers // 2, num_layers - 1]


class DraftLayer(nn.Module):
    """A Llama layer without its input norm. The attention's input has `width` channels."""

    def __init__(self, config: EagleConfig, width: int) -> None:
        super().__init__()
        hidden, inner = config.hidden_size, config.intermediate_size
        queries, keys = config.num_q_heads * config.head_dim, config.num_kv_heads * config.head_dim
        self.q_proj = nn.Linear(width, queries, bias=config.qkv_bias)
        self.k_proj = nn.Linear(width, keys, bias=config.qkv_bias)
        self.v_proj = nn.Linear(width, keys, bias=config.qkv_bias)
        self.o_proj = nn.Linear(queries, hidden, bias=False)
        self.q_norm = RMSNorm(config.head_dim, config.rms_norm_eps) if config.qk_norm else None
        self.k_norm = RMSNorm(config.head_dim, config.rms_norm_eps) if config.qk_norm else None
        self.post_attention_layernorm = RMSNorm(hidden, config.rms_norm_eps)
        self.gate_proj = nn.Linear(hidden, inner, bias=False)
        self.up_proj = nn.Linear(hidden, inner, bias=False)
        self.down_proj = nn.Linear(inner, hidden, bias=False)

    def forward(self, x: Tensor, residual: Tensor, attention: Attention) -> Tensor:
        queries, keys = self.q_proj(x), self.k_proj(x)
        if self.q_norm is not None and self.k_norm is not None:
            queries, keys = norm_each_head(self.q_norm, queries), norm_each_head(self.k_norm, keys)
        residual = residual + self.o_proj(attention(queries, keys, self.v_proj(x)))
        x = self.post_attention_layernorm(residual)
        return residual + self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class LaterLayer(DraftLayer):
    """A whole Llama layer, as all of a head's layers after the first are."""

    def __init__(self, config: EagleConfig) -> None:
        super().__init__(config, config.hidden_size)
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)


class EagleHead(Head):
    """The head of EAGLE-1 and EAGLE-2, which predicts the target's next final hidden state."""

    config: EagleConfig

    def __init__(self, config: EagleConfig) -> None:
        super().__init__(config)
        self.embed_tokens = nn.Embedding(config.vocab_size or 0, config.hidden_size) if config.own_embedding else None
        self._build_layers()
        self.later_layers: Any = nn.ModuleList(LaterLayer(config) for _ in range(config.num_layers - 1))

    def _build_layers(self) -> None:
        hidden = self.config.hidden_size
        self.fc = nn.Linear(2 * hidden, hidden, bias=self.config.fc_bias)
        self.layer = DraftLayer(self.config, hidden)

    def first_state(self, features: Tensor) -> Tensor:
        """Turn the target's features into the state that the first draft step takes."""
        return features

    def enter(self, embedding: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """Return the two inputs of the first layer: the attention's input and the residual stream."""
        x = self.fc(torch.cat((embedding, state), -1))
        return x, x

    def leave(self, layer_output: Tensor) -> tuple[Tensor, Tensor]:
        """Return the hidden state that the output layer reads, and the state for the next draft step."""
        return layer_output, layer_output

    def forward(self, embedding: Tensor, state: Tensor, *attentions: Attention) -> tuple[Tensor, Tensor]:
        """Run one draft step, with one attention function per layer. Return the same two tensors as `leave`."""
        stream = self.layer(*self.enter(embedding, state), attentions[0])
        for layer, attention in zip(self.later_layers, attentions[1:], strict=True):
            stream = layer(layer.input_layernorm(stream), stream, attention)
        return self.leave(stream)


class Eagle3Head(EagleHead):
    """The head of EAGLE-3, which reads several of the target's layers and can have an output layer of its own."""

    config: Eagle3Config

    def _build_layers(self) -> None:
        config = self.config
        hidden, taps, width, eps = config.hidden_size, config.num_taps, config.feature_size, config.rms_norm_eps
        self.fc_norm = nn.ModuleList(RMSNorm(width, eps) for _ in range(taps)) if config.fc_norm else None
        self.input_norm = RMSNorm(taps * width, eps) if config.norm_before_fc else None
        self.fc = nn.Linear(taps * width, hidden, bias=config.fc_bias)
        self.input_layernorm = RMSNorm(hidden, eps)
        self.hidden_norm = RMSNorm(hidden, eps)
        self.layer = DraftLayer(config, 2 * hidden)
        self.norm = RMSNorm(hidden, eps)
        self.lm_head = self._new_output_layer() if config.draft_vocab_size else None

    def first_state(self, features: Tensor) -> Tensor:
        return self.fc(self.normed_features(features))

    def normed_features(self, features: Tensor) -> Tensor:
        if self.fc_norm is not None:
            taps = features.chunk(len(self.fc_norm), -1)
            features = torch.cat([norm(tap) for norm, tap in zip(self.fc_norm, taps)], -1)
        return features if self.input_norm is None else self.input_norm(features)

    def enter(self, embedding: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        normed = self.hidden_norm(state)
        x = torch.cat((self.input_layernorm(embedding), normed), -1)
        return x, normed if self.config.norm_before_residual else state

    def leave(self, layer_output: Tensor) -> tuple[Tensor, Tensor]:
        normed = self.norm(layer_output)
        return normed, normed if self.config.norm_output else layer_output
