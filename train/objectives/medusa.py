"""The objective of Medusa. Each depth has its own residual blocks, which read only the target's final hidden state."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from ...heads.medusa import MedusaConfig, MedusaHead
from ..recipe import HeadRecipe
from ..teacher.transformers_model import TeacherModel
from .objective import Objective, copy_target_output_rows, draft_vocab_size


class MedusaObjective(Objective):
    @staticmethod
    def architecture(recipe: HeadRecipe, target: Any) -> dict[str, Any]:
        return {
            "draft_vocab_size": draft_vocab_size(recipe, target),
            "medusa_depth": recipe.medusa_depth,
            "fc_bias": True,
        }

    @staticmethod
    def initialise(head: MedusaHead, recipe: HeadRecipe, teacher: TeacherModel, final_rms: Tensor) -> None:
        """Set the blocks to zero, so that every depth starts as the identity."""
        if recipe.output_init == "target":
            copy_target_output_rows(head, teacher)
        for parameter in head.blocks.parameters():
            nn.init.zeros_(parameter)

    def unroll(self, tokens: Tensor, features: Tensor, depth: int) -> list[Tensor]:
        features = features.to(next(self.head.parameters()).dtype)
        return [self.head(features, at_depth) for at_depth in range(depth)]

    @staticmethod
    def activation_bytes(config: MedusaConfig, depth: int, itemsize: int) -> int:
        block = config.hidden_size * (4 + 2 * itemsize)  # its sum in float32, and its matmul's input and output
        return depth * config.medusa_layers * block
