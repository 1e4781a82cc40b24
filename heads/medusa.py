"""Medusa: a stack of residual blocks per draft depth.

Depth k takes only the target's final hidden state at position t, and predicts token t + 2 + k.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from .config import HeadConfig
from .modules import Head


@dataclass(frozen=True, kw_only=True)
class MedusaConfig(HeadConfig):
    head_type = "medusa"

    medusa_depth: int
    medusa_layers: int = 1  # the number of residual blocks per depth
    fc_bias: bool = False  # whether the blocks have a bias
    shared_lm_head: bool = True  # whether all depths use one output layer

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_positive("medusa_depth", "medusa_layers")

    @property
    def max_depth(self) -> int:
        return self.medusa_depth


class MedusaHead(Head):
    config: MedusaConfig

    def __init__(self, config: MedusaConfig) -> None:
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
