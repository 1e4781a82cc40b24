"""EAGLE-3: it reads several of the target's layers, has an output layer of its own, and is scored on logits alone."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from torch import Tensor

from ...heads.config import NORM_FLAGS, HeadConfig
from ...heads.modules import Eagle3Head
from ..recipe import HeadRecipe
from ..teacher.transformers_model import Teacher
from .autoregressive import AutoregressiveObjective
from .layered import checked_taps
from .objective import copy_target_output_rows


class Eagle3Objective(AutoregressiveObjective):
    @staticmethod
    def architecture(recipe: HeadRecipe, target: Any) -> dict[str, Any]:
        return {
            **AutoregressiveObjective.architecture(recipe, target),
            **recipe.model_dump(include={"taps", *NORM_FLAGS}),
            "draft_vocab_size": min(recipe.draft_vocab_size or target.vocab_size, target.vocab_size),
        }

    @staticmethod
    def for_target(config: HeadConfig, target: Any) -> HeadConfig:
        return replace(config, taps=checked_taps(config, target))

    @staticmethod
    def initialise(head: Eagle3Head, recipe: HeadRecipe, teacher: Teacher, final_rms: Tensor) -> None:
        if recipe.output_init == "target":
            copy_target_output_rows(head, teacher)
            # Those rows expect the target's scale, though not its few huge channels.
            head.norm.weight.copy_(final_rms.clamp(max=final_rms.median()))

    @staticmethod
    def activation_bytes(config: HeadConfig, depth: int, itemsize: int) -> int:
        tap_width = len(config.taps or range(3)) * config.feature_size
        normed_taps = tap_width * (2 * 4 + itemsize)  # two copies in float32, and fc's input
        norms = 3 * 2 * config.hidden_size * 4  # of the embedding, the state and the readout
        joined_input = 3 * 2 * config.hidden_size * itemsize  # autocast copies it for each of q, k and v
        return (
            normed_taps
            + depth * (norms + joined_input)
            + AutoregressiveObjective.activation_bytes(config, depth, itemsize)
        )
