"""EAGLE-1 and 2: the readout is a guess of the target's next final state, and the target's output layer reads it."""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor

from ...heads.config import HeadConfig
from ...heads.modules import EagleHead
from ..recipe import HeadRecipe
from ..teacher.transformers_model import Teacher
from .autoregressive import AutoregressiveObjective


class EagleObjective(AutoregressiveObjective):
    @staticmethod
    def initialise(head: EagleHead, recipe: HeadRecipe, teacher: Teacher, final_rms: Tensor) -> None:
        """Nothing normalises the embedding and the state that `fc` joins, so even out their scales in its weights."""
        embedding_scale = teacher.embedding[:4096].float().std()
        head.fc.weight[:, : head.config.hidden_size] *= final_rms.median() / embedding_scale

    @staticmethod
    def activation_bytes(config: HeadConfig, depth: int, itemsize: int) -> int:
        regression = 2 * config.hidden_size * 4  # the readout and its distance, in float32
        return depth * regression + AutoregressiveObjective.activation_bytes(config, depth, itemsize)

    def auxiliary_loss(self, readouts: Tensor, final: Tensor, weights: Tensor) -> Tensor:
        wanted = final.float().expand_as(readouts)
        distance = F.smooth_l1_loss(readouts.float(), wanted, reduction="none").mean(-1)
        return self.recipe.feature_weight * (distance * weights).sum()
