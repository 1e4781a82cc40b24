"""Finds settings with which a run that is too large for the memory would fit."""

from __future__ import annotations

from dataclasses import replace

from ...base.models.architecture import first_layer_config
from ...heads.kinds import unused_recipe_keys
from ..fitting.new_head import new_config
from ..recipe import Settings
from .memory import GIB
from .plan import Plan

FEWEST_ANCHORS, SHORTEST_LENGTH, SMALLEST_VOCABULARY = 32, 512, 8192


def ways_to_save_memory(plan: Plan, ranks: int, free_bytes: int, has_weights: bool) -> str:
    """Name only what this run can change. One that has begun to train keeps its recipe."""
    if has_weights:
        return "Free some memory or use a larger device, and add --resume."
    starts: list[Settings] = [{}]
    if plan.can_be_narrowed:
        starts.append({"quantization": "int8"})
    ways = []
    for start in starts:
        if settings := settings_that_fit(plan, ranks, free_bytes, start):
            needed = _needed_bytes(plan, ranks, settings) / GIB
            serving = " (serve that head with --quantization int8)" if start else ""
            words = " ".join(f"{key}={value}" for key, value in settings.items())
            ways.append(f"It fits in {needed:.1f} GiB{serving} if you add: {words}")
    ways = ways or ["No smaller head or data.max_length would fit. Free some memory, or use a larger device."]
    if plan.sharding is None and ranks > 1:
        ways.append("To split the target over the ranks, set deepspeed.stage=3 and train.shard_target=true.")
    elif plan.sharding is None and plan.hardware.count > 1:
        ways.append("To split the target over the GPUs, set train.shard_target=true.")
    return "\n".join(ways)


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


def _needed_bytes(plan: Plan, ranks: int, settings: Settings) -> int:
    recipe = plan.recipe.with_settings({key: value for key, value in settings.items() if "." in key})
    recipe = recipe.model_copy(update={key: value for key, value in settings.items() if "." not in key})
    plan = replace(plan, recipe=recipe, max_length=min(plan.max_length, recipe.data.max_length))
    if plan.warm_start is None:
        plan = replace(plan, head_config=new_config(recipe.head, first_layer_config(plan.source.text_config)))
    return plan.footprint(ranks, low_memory=True).total(plan.longest_example)
