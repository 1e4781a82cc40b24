"""The base class for heads with attention layers, which need the layers' sizes, an embedding and a rotary table."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ...heads.block import BlockHead
from ...heads.eagle import EagleHead
from ...heads.rotary import ROPE_TYPES, rotary_table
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
        """Size the layers like the target's. If the target has no attention or MLP, as in Mamba, use common sizes."""
        hidden_size = target.hidden_size
        if num_q_heads := getattr(target, "num_attention_heads", None):
            head_dim = getattr(target, "head_dim", None) or hidden_size // num_q_heads
        else:
            num_q_heads, head_dim = max(1, hidden_size // 64), 64
        intermediate_size = recipe.intermediate_size or getattr(target, "intermediate_size", None)
        layer = {
            "intermediate_size": intermediate_size if isinstance(intermediate_size, int) else 3 * hidden_size,
            "num_q_heads": num_q_heads,
            "num_kv_heads": recipe.num_kv_heads or getattr(target, "num_key_value_heads", None) or num_q_heads,
            "head_dim": head_dim,
            "rms_norm_eps": getattr(target, "rms_norm_eps", 1e-6),
            "max_position_embeddings": getattr(target, "max_position_embeddings", 2048),
        }
        rope = getattr(target, "rope_parameters", None) or {}
        if rope.get("rope_type") in ROPE_TYPES:
            layer["rope_parameters"] = {key: rope[key] for key in rope if key not in ("partial_rotary_factor", "type")}
        return layer

    def _embed(self, tokens: Tensor) -> Tensor:
        return self.teacher.embedding[tokens] if self.head.embed_tokens is None else self.head.embed_tokens(tokens)

    def _angles_for(self, length: int) -> Tensor:
        """Return a rotary table of at least this length."""
        if len(self.angles) < length:
            config = self.head.config
            table = rotary_table(config.rope_parameters, config.head_dim, config.max_position_embeddings, 2 * length)
            self.angles = table.to(self.teacher.device)
        return self.angles
