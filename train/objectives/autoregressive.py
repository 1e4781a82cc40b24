"""What the EAGLE kinds share: one Llama layer, which is fed its own state and the next token at each depth."""

from __future__ import annotations

from torch import Tensor

from ...heads.config import HeadConfig
from ...heads.modules import EagleHead
from ..recipe import TrainRecipe
from .attention import UnrolledAttention
from .layered import LayeredObjective


class AutoregressiveObjective(LayeredObjective):
    head: EagleHead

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

    @staticmethod
    def activation_bytes(config: HeadConfig, depth: int, itemsize: int) -> int:
        attention_width = config.num_q_heads * config.head_dim
        stream = 2 * config.hidden_size * 4  # around the layer's own norm, in float32
        projections = (2 * config.hidden_size + 4 * config.intermediate_size) * itemsize
        attention = 8 * attention_width * itemsize
        return depth * (stream + projections + attention)
