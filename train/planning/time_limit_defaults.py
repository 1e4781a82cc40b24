"""Defaults for a short time budget on a CPU, where the usual ones would leave only a few dozen steps."""

from __future__ import annotations

import math
from typing import Any

import torch

from ..recipe import Recipe
from ..state.resuming import with_keys

SHORT = 30 * 60  # seconds
TUNED_WIDTH = 576  # SmolLM2-135M's. A wider head gets lower learning rates, down to the usual ones


def with_short_run_defaults(recipe: Recipe, device: torch.device, width: int) -> Recipe:
    """They replace only keys that neither the user nor the recipe set."""
    if recipe.time is None or recipe.time > SHORT or device.type != "cpu":
        return recipe
    narrowness, train = min(1.0, TUNED_WIDTH / width), recipe.train
    defaults: dict[str, Any] = {
        "data.holdout": 24,
        "train.epochs": 3 if recipe.head.init_from is None else 2,
        "train.batch_size": 8,
        "train.unroll_steps": 2,
        "train.num_anchors": 64,
        "train.learning_rate": max(train.learning_rate, 0.003 * narrowness),
        "train.muon_learning_rate": max(train.muon_learning_rate, 0.008 * math.sqrt(narrowness)),
        "train.weight_decay": 0.3,
        "head.draft_vocab_size": 8192,
    }
    return with_keys(recipe, {key: value for key, value in defaults.items() if not _is_set(recipe, key)})


def _is_set(recipe: Recipe, key: str) -> bool:
    section, name = key.split(".")
    return name in getattr(recipe, section).model_fields_set
