"""What the EAGLE kinds share: one Llama layer, which is fed its own state and the next token at each depth."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ...heads.config import HeadConfig
from ...heads.modules import EagleHead
from ...heads.rotary import ROPE_TYPES, rotary_table
from ..recipe import HeadRecipe, TrainRecipe
from ..teacher import Teacher
from .attention import UnrolledAttention
from .objective import Objective


class AutoregressiveObjective(Objective):
    head: EagleHead

    def __init__(self, head: EagleHead, teacher: Teacher, recipe: TrainRecipe) -> None:
        super().__init__(head, teacher, recipe)
        self.angles = teacher.embedding.new_empty(0)
        if head.embed_tokens is not None:
            head.embed_tokens.requires_grad_(False)

    @staticmethod
    def architecture(recipe: HeadRecipe, target: Any) -> dict[str, Any]:
        """A layer of the target's shape. Where the target has no such thing, as in Mamba, usual sizes stand in."""
        hidden_size = target.hidden_size
        if num_q_heads := getattr(target, "num_attention_heads", None):
            head_dim = getattr(target, "head_dim", None) or hidden_size // num_q_heads
        else:
            num_q_heads, head_dim = max(1, hidden_size // 64), 64
        intermediate_size = recipe.intermediate_size or getattr(target, "intermediate_size", None)
        layer = {
            "intermediate_size": intermediate_size if isinstance(intermediate_size, int) else 3 * hidden_size,
            "num_q_heads": num_q_heads,
            "num_kv_heads": getattr(target, "num_key_value_heads", None) or num_q_heads,
            "head_dim": head_dim,
            "rms_norm_eps": getattr(target, "rms_norm_eps", 1e-6),
            "max_position_embeddings": getattr(target, "max_position_embeddings", 2048),
        }
        rope = getattr(target, "rope_parameters", None) or {}
        if rope.get("rope_type") in ROPE_TYPES:
            layer["rope_parameters"] = {key: rope[key] for key in rope if key not in ("partial_rotary_factor", "type")}
        return layer

    @staticmethod
    def trained_depth(config: HeadConfig, recipe: TrainRecipe) -> int:
        return recipe.unroll_steps

    def unroll(self, tokens: Tensor, features: Tensor, depth: int) -> list[Tensor]:
        head = self.head
        dtype = next(head.parameters()).dtype
        attention = UnrolledAttention(self._angles_for(tokens.shape[1] + depth), head.config.head_dim)
        state = head.first_state(features.to(dtype))
        readouts = []
        for ahead in range(1, depth + 1):
            next_tokens = tokens.roll(-ahead, 1)  # what wraps around is never supervised
            readout, state = head(self._embed(next_tokens).to(dtype), state, attention)
            readouts.append(readout)
        return readouts

    def _embed(self, tokens: Tensor) -> Tensor:
        return self.teacher.embedding[tokens] if self.head.embed_tokens is None else self.head.embed_tokens(tokens)

    def _angles_for(self, length: int) -> Tensor:
        if len(self.angles) < length:
            config = self.head.config
            table = rotary_table(config.rope_parameters, config.head_dim, config.max_position_embeddings, 2 * length)
            self.angles = table.to(self.teacher.device)
        return self.angles

    @staticmethod
    def activation_bytes(config: HeadConfig, depth: int, itemsize: int) -> int:
        attention_width = config.num_q_heads * config.head_dim
        stream = 2 * config.hidden_size * 4  # around the layer's own norm, in float32
        projections = (2 * config.hidden_size + 4 * config.intermediate_size) * itemsize
        attention = 8 * attention_width * itemsize
        return depth * (stream + projections + attention)
