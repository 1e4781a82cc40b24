"""Sizes a head and its training for the target, the device and the time budget.

A run of full size takes the published shapes, which need thousands of steps. One that cannot afford those gets a
compact head, cheaper steps and higher learning rates. A key that the user or the recipe has set is kept.
"""

from __future__ import annotations

import math
from typing import Any

import torch

from ...base.models.architecture import first_layer_config
from ...base.models.source import ModelSource
from ...heads.config import layer_settings
from ...heads.kinds import KINDS, unused_recipe_keys
from ..fitting.new_head import new_config
from ..losses import LOSSES
from ..recipe import HeadRecipe, Recipe, Settings, TrainRecipe
from .operations import head_operations

SHORT_RUN_SECONDS = 30 * 60
VERY_SHORT_RUN_SECONDS = 5 * 60
TUNED_WIDTH = 576  # The compact settings were tuned on SmolLM2-135M, which has this hidden size.
NARROWEST_QUANTIZED_TARGET = 256  # A narrower one gains no time from 8 bits.
# A run has full size if this many of its steps, on examples of this length, fit in the budget.
USUAL_STEPS, USUAL_EXAMPLE_TOKENS = 2000, 512
# These rates are round figures. A measured one would make the defaults change from run to run.
CPU_OPERATIONS_PER_SECOND, GPU_OPERATIONS_PER_SECOND = 2e11, 1e14
UNTIMED_CPU_SECONDS = 8 * 3600  # Without --time, a run on a CPU is sized for this, and one on a GPU has no limit.
SIZE_KEYS = frozenset((  # These decide most of a step's time.
    "head.num_layers", "head.layer_types", "head.block_size", "head.draft_vocab_size", "head.intermediate_size",
    "head.medusa_depth", "train.batch_size", "train.unroll_steps", "train.num_anchors", "train.sampled_vocab_size",
))  # fmt: skip


def sized_defaults(recipe: Recipe, source: ModelSource, device: torch.device, dtype: torch.dtype) -> Settings:
    """Return the settings that replace the usual defaults in this run."""
    target, on_cpu = first_layer_config(source.text_config), device.type == "cpu"
    is_short = on_cpu and recipe.time is not None and recipe.time <= SHORT_RUN_SECONDS
    defaults = _cheap_text(recipe, source, dtype) if is_short else {}
    if recipe.size == "compact" or (recipe.size == "auto" and (is_short or not _affords_full(recipe, target, on_cpu))):
        defaults |= _cheap_training(recipe, target.hidden_size)
        if recipe.head.start is None:
            defaults |= _compact_head(recipe.head, target, source.text_config.num_hidden_layers)

    def is_set(key: str) -> bool:
        section, name = key.split(".")
        return name in getattr(recipe, section).model_fields_set

    return {key: value for key, value in defaults.items() if not is_set(key)}


def _affords_full(recipe: Recipe, target: Any, on_cpu: bool) -> bool:
    if KINDS[recipe.head.type].is_native or (recipe.time is None and not on_cpu):
        return True
    usual, train = new_config(HeadRecipe(type=recipe.head.type), target), TrainRecipe()
    per_step = train.batch_size * head_operations(usual, train, USUAL_EXAMPLE_TOKENS)
    rate = CPU_OPERATIONS_PER_SECOND if on_cpu else GPU_OPERATIONS_PER_SECOND
    return USUAL_STEPS * per_step <= rate * (recipe.time or UNTIMED_CPU_SECONDS)


def _compact_head(head: HeadRecipe, target: Any, target_layers: int) -> Settings:
    layer = layer_settings(target)
    shape: Settings = {
        "head.draft_vocab_size": 8192,
        "head.intermediate_size": min(layer["intermediate_size"], 64 * math.ceil(target.hidden_size / 48)),
        "head.num_kv_heads": layer["num_q_heads"],  # A copied token has to pass through the values.
        # With little text, the deepest layers are the easiest to learn from.
        "head.taps": [2, round(0.73 * target_layers), target_layers - 1] if target_layers > 6 else None,
        "head.num_layers": 1,
        "head.block_size": 4,
        "head.markov_rank": 64,
        "head.medusa_depth": 3,
    }
    unused = unused_recipe_keys(head.type)
    if "head.layer_types" not in unused and ("num_layers" in head.model_fields_set or head.layer_types):
        del shape["head.taps"]  # A block head has one tap per layer.
    return {key: value for key, value in shape.items() if key not in unused} | KINDS[head.type].compact_defaults


def _cheap_training(recipe: Recipe, width: int) -> Settings:
    width_ratio = min(1.0, TUNED_WIDTH / width)  # A wider head gets lower learning rates, down to the usual ones.
    settings: Settings = {
        "train.batch_size": 8,
        "train.unroll_steps": 2,
        "train.num_anchors": 64,
        "train.learning_rate": max(recipe.train.learning_rate, 0.003 * width_ratio),
        "train.muon_learning_rate": max(recipe.train.muon_learning_rate, 0.004 * math.sqrt(width_ratio)),
        "train.muon_rows": 192,
        "train.muon_momentum": 0.9,
        "train.weight_decay": 0.3,
    }
    if LOSSES[recipe.train.loss].renormalised and recipe.head.output_init == "target":
        settings["train.sampled_vocab_size"] = 768
    if recipe.data.path is None:  # The prompts are sampled, so they are more varied than the greedy replies.
        settings["train.prompt_weight"] = 0.8
    return settings


def _cheap_text(recipe: Recipe, source: ModelSource, dtype: torch.dtype) -> Settings:
    """These change the text, so only a short time budget brings them. Other runs keep finding their stored text."""
    assert recipe.time is not None
    settings: Settings = {"data.holdout": 24, "train.epochs": 2}
    if recipe.data.path is None:  # Many short texts teach more than a few long ones, whose replies repeat themselves.
        settings |= {"data.self_prompt_tokens": 40, "data.max_new_tokens": 112}
    elif recipe.time < VERY_SHORT_RUN_SECONDS:
        settings["data.max_new_tokens"] = 128
    is_wide = source.text_config.hidden_size >= NARROWEST_QUANTIZED_TARGET
    if is_wide and dtype == torch.float32 and not source.is_quantized:
        settings["data.quantization"] = "q8_0"
    return settings
