"""Medusa: each depth has residual blocks of its own, which read the target's final state and no token."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from ...heads.config import HeadConfig
from ...heads.modules import MedusaHead
from ..recipe import HeadRecipe, TrainRecipe
from ..teacher.transformers_model import Teacher
from .objective import Objective, copy_target_output_rows


class MedusaObjective(Objective):
    @staticmethod
    def architecture(recipe: HeadRecipe, target: Any) -> dict[str, Any]:
        return {
            "draft_vocab_size": min(recipe.draft_vocab_size or target.vocab_size, target.vocab_size),
            "medusa_depth": recipe.medusa_depth,
            "fc_bias": True,
        }

    @staticmethod
    def initialise(head: MedusaHead, recipe: HeadRecipe, teacher: Teacher, final_rms: Tensor) -> None:
        """With blocks of zeros, every depth starts as the identity."""
        if recipe.output_init == "target":
            copy_target_output_rows(head, teacher)
        for parameter in head.blocks.parameters():
            nn.init.zeros_(parameter)

    @staticmethod
    def trained_depth(config: HeadConfig, recipe: TrainRecipe) -> int:
        return config.medusa_depth

    @property
    def max_depth(self) -> int:
        return self.head.config.medusa_depth

    def unroll(self, tokens: Tensor, features: Tensor, depth: int) -> list[Tensor]:
        features = features.to(next(self.head.parameters()).dtype)
        return [self.head(features, at_depth) for at_depth in range(depth)]

    @staticmethod
    def activation_bytes(config: HeadConfig, depth: int, itemsize: int) -> int:
        block = config.hidden_size * (4 + 2 * itemsize)  # its sum in float32, and its matmul's input and output
        return depth * config.medusa_layers * block
