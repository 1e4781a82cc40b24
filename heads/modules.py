"""The base class of all heads, and the parts that they share.

A head's module holds only its weights and its arithmetic, so that training and serving can run the same code.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import MappingProxyType

import torch
from torch import Tensor, nn

from .config import HeadConfig
from .kinds import KINDS

# Maps unrotated queries, keys and values [..., heads * D] to the attention's output. Whoever runs the head supplies
# this function, and so decides the positions and keeps the keys and values.
Attention = Callable[[Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Probe:
    """A short text and the trainer's results on it. The engine must reproduce them before it serves the head."""

    tokens: Tensor  # [T + 1]
    features: Tensor  # [T, taps, 8] the first channels of each tap
    draft_ids: Tensor  # [T, 4] the likeliest first drafts, as rows of the output layer; [T, slots, 4] for a block head
    draft_logprobs: Tensor  # the logprob of each of `draft_ids`
    half_precision: Tensor  # [] whether the trainer ran the target in 16 bits


class Head(nn.Module):
    token_ids: Tensor | None  # [draft_vocab_size] the target's token id for each row of the output layer
    probe: Probe | None = None
    facts: Mapping[str, str] = MappingProxyType({})  # how the head was trained, for its model card

    def __init__(self, config: HeadConfig) -> None:
        super().__init__()
        self.config = config
        size = config.draft_vocab_size
        self.register_buffer("token_ids", None if size is None else torch.arange(size))

    def output_layer(self, depth: int) -> nn.Linear | None:
        """Return the layer that computes the draft logits at this depth, or None if the head uses the target's."""
        return getattr(self, "lm_head", None)

    def _new_output_layer(self) -> nn.Linear:
        return nn.Linear(self.config.hidden_size, self.config.draft_vocab_size or 0, bias=False)


class RMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.to(self.weight.dtype))  # under autocast, the input has fewer bits than the weight


def norm_each_head(norm: RMSNorm, x: Tensor) -> Tensor:
    """Normalise each attention head's part of the queries or keys [..., heads * D], as Qwen3 does."""
    return norm(x.unflatten(-1, (-1, *norm.normalized_shape))).flatten(-2).to(x.dtype)


def build_head(config: HeadConfig) -> Head:
    """Build a head of the config's kind, with random weights."""
    return KINDS[config.head_type].head_class(config)


def count_head_parameters(config: HeadConfig) -> int:
    with torch.device("meta"):
        return sum(parameter.numel() for parameter in build_head(config).parameters())
