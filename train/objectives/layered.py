"""The base class for heads with attention layers, which need the layers' sizes, an embedding and a rotary table."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ...heads.block import BlockHead
from ...heads.config import layer_settings
from ...heads.eagle import EagleHead
from ...heads.rotary import rotary_table
from ..recipe import HeadRecipe, TrainRecipe
from ..teacher.transformers_model import TeacherModel
from .objective import Objective


class LayeredObjective(Objective):
    head: EagleHead | BlockHead

    def __init__(self, head: EagleHead | BlockHead, teacher: TeacherModel, recipe: TrainRecipe) -> None:
        super().__init__(head, teacher, recipe)
        self.angles = teacher.embedding.new_empty(0)
        if head.embed_tokens is not None:
            head.embed_tokens.requires_grad_(False)

    @staticmethod
    def architecture(recipe: HeadRecipe, target: Any) -> dict[str, Any]:
        given = {"intermediate_size": recipe.intermediate_size, "num_kv_heads": recipe.num_kv_heads}
        given["sliding_window"] = recipe.longest_window
        return layer_settings(target) | {name: size for name, size in given.items() if size}

    def _embed(self, tokens: Tensor) -> Tensor:
        return self.teacher.embedding[tokens] if self.head.embed_tokens is None else self.head.embed_tokens(tokens)

    def _angles_for(self, length: int) -> Tensor:
        """Return a rotary table of at least this length."""
        if len(self.angles) < length:
            config = self.head.config
            table = rotary_table(config.rope_parameters, config.head_dim, config.max_position_embeddings, 2 * length)
            self.angles = table.to(self.teacher.device)
        return self.angles
