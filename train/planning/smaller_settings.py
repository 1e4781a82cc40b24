"""Finds settings with which a run that is too large for the memory would fit."""

from __future__ import annotations

import math
from dataclasses import replace

from ...base.models.architecture import first_layer_config
from ...heads.kinds import unused_recipe_keys
from ..fitting.new_head import new_config
from ..recipe import Settings
from .hardware import Hardware
from .memory import GIB
from .plan import Plan, choose_sharding

FEWEST_ANCHORS, SHORTEST_LENGTH, SMALLEST_VOCABULARY = 32, 512, 8192


def ways_to_save_memory(plan: Plan, ranks: int, free_bytes: int, has_weights: bool) -> str:
    """Name only what this run can change. One that has begun to train keeps its recipe."""
    if has_weights:
        return "Free some memory or use a larger device, and add --resume."
    starts: list[Settings] = [{}]
    if plan.can_be_narrowed:
        starts.append({"quantization": "int8"})
    if ranks > 1 and (split := split_over_ranks(plan)):
        starts.append(split)
    ways = []
    for start in starts:
        if settings := settings_that_fit(plan, ranks, free_bytes, start):
            needed = _needed_bytes(plan, ranks, settings) / GIB
            serving = " (serve that head with --quantization int8)" if "quantization" in start else ""
            ways.append(f"It fits in {needed:.1f} GiB{serving} if you add: {in_words(settings)}")
    remedy = "" if plan.hardware.is_described else " Free some memory, or use a larger device."
    ways = ways or [f"No smaller head or data.max_length would fit.{remedy}"]
    if plan.sharding is None and ranks == 1 and plan.hardware.count > 1:
        ways.append("To split the target over the GPUs, set train.shard_target=true.")
    return "\n".join(ways)


def split_over_ranks(plan: Plan) -> Settings:
    """Return the settings that the recipe lacks to split both the target and the head over the ranks."""
    recipe = plan.recipe
    settings: Settings = {"deepspeed.stage": 3, "train.shard_target": True}
    if recipe.train.optimizer == "muon":  # It needs whole matrices.
        settings["train.optimizer"] = "adamw"
    return {key: value for key, value in settings.items() if recipe.flat()[key] != value}


def in_words(settings: Settings) -> str:
    """Spell the settings as train-head takes them."""
    return " ".join(f"{key}={str(value).lower()}" for key, value in settings.items())


def settings_that_fit(plan: Plan, ranks: int, free_bytes: int, start: Settings) -> Settings | None:
    """Return `start` and the mildest further changes that make the run fit, or None if none do.

    Every key starts at its smallest value. Each in turn is then raised as far as the memory allows.
    """
    choices = _smaller_values(plan)
    settings = start | {key: values[-1] for key, values in choices.items()}
    if _needed_bytes(plan, ranks, settings) > free_bytes:
        return None
    for key, values in choices.items():
        others = {name: value for name, value in settings.items() if name != key}
        candidates = [others, *(others | {key: value} for value in values)]
        settings = next(each for each in candidates if _needed_bytes(plan, ranks, each) <= free_bytes)
    return settings


def _smaller_values(plan: Plan) -> dict[str, list[int]]:
    """Return the values to try for each key, in falling order. The keys that matter most to a head come first."""
    recipe, config = plan.recipe, plan.head_config
    choices = {"data.max_length": _halves(plan.max_length, SHORTEST_LENGTH)}
    if plan.warm_start is None:  # Otherwise that head's architecture applies.
        choices |= {
            "head.draft_vocab_size": _halves(config.draft_vocab_size or 0, SMALLEST_VOCABULARY),
            "head.intermediate_size": _halves(getattr(config, "intermediate_size", 0), config.hidden_size),
            "head.num_layers": [] if recipe.head.layer_types else list(range(recipe.head.num_layers - 1, 0, -1)),
        }
    choices["train.num_anchors"] = _halves(recipe.train.num_anchors, FEWEST_ANCHORS)
    unused = unused_recipe_keys(config.head_type)
    return {key: values for key, values in choices.items() if values and key not in unused}


def _halves(value: int, smallest: int) -> list[int]:
    return [max(value // 2, smallest), *_halves(value // 2, smallest)] if value > smallest else []


def _needed_bytes(plan: Plan, ranks: int, settings: Settings) -> float:
    return least_bytes(changed_plan(plan, settings, plan.hardware), ranks)


def least_bytes(plan: Plan, ranks: int) -> float:
    """Return the least memory per device that the run needs. Without ZeRO, ranks cannot share too large a target."""
    if plan.too_large and plan.sharding == "devices" and ranks > 1:
        return math.inf
    return plan.footprint(ranks, low_memory=True).total(plan.longest_example)


def changed_plan(plan: Plan, settings: Settings, hardware: Hardware) -> Plan:
    """Return a plan with the memory that these settings need on this hardware, without reading the data again."""
    recipe = plan.recipe.with_settings({key: value for key, value in settings.items() if "." in key})
    recipe = recipe.model_copy(update={key: value for key, value in settings.items() if "." not in key})
    too_large, sharding = choose_sharding(recipe, plan.source, plan.dtype, hardware)
    plan = replace(plan, hardware=hardware, too_large=too_large, sharding=sharding)
    plan = replace(plan, recipe=recipe, max_length=min(plan.max_length, recipe.data.max_length))
    if plan.warm_start is None and any(key.startswith("head.") for key in settings):
        plan = replace(plan, head_config=new_config(recipe.head, first_layer_config(plan.source.text_config)))
    return plan
