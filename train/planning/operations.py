"""Counts the arithmetic of a training step from the head's shapes alone."""

from __future__ import annotations

import torch

from ...heads.config import HeadConfig
from ...heads.modules import build_head
from ..fitting.optimizers import OUTPUT_LAYERS
from ..objectives import OBJECTIVES
from ..recipe import TrainRecipe


def head_parameters(config: HeadConfig) -> dict[str, torch.nn.Parameter]:
    """Return the head's parameters, without any data."""
    with torch.device("meta"):
        return dict(build_head(config).named_parameters())


def head_operations(config: HeadConfig, train: TrainRecipe, tokens: float, low_memory: bool = False) -> float:
    """Count those for one example: 2 per weight and row in a forward pass, and 4 in a backward pass."""
    depth = OBJECTIVES[config.head_type].trained_depth(config, train)
    if block_size := getattr(config, "block_size", None):
        layer_rows = scored_rows = teacher_rows = min(tokens, train.num_anchors) * block_size
    else:  # A head with a fixed depth drafts it in one pass.
        layer_rows = tokens * (1 if config.max_depth else depth)
        scored_rows, teacher_rows = tokens * depth, tokens
    layers = sum(each.numel() for name, each in head_parameters(config).items() if not name.startswith(OUTPUT_LAYERS))
    output_rows = config.draft_vocab_size or config.vocab_size or 0
    output = min(output_rows, train.sampled_vocab_size or output_rows) * config.hidden_size
    per_weight = 8 if low_memory else 6  # Low-memory mode repeats the forward pass.
    return per_weight * layers * layer_rows + output * (6 * scored_rows + 2 * teacher_rows)
