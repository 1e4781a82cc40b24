"""Finds the recipe keys that the user has set and that would do nothing in this run.

A key of another kind of head is refused. A key that other settings only leave idle, such as a W&B project while W&B is
disabled, gets a warning, because one recipe file often serves several runs.
"""

from __future__ import annotations

import logging
from collections.abc import Iterator

from ...base.errors import UserError
from ...heads.kinds import kinds_that_use, unused_recipe_keys
from ..objectives import OBJECTIVES
from ..recipe import TEMPLATE_KWARGS, HeadRecipe, Recipe
from .plan import Plan

logger = logging.getLogger(__name__)
Unused = Iterator[tuple[list[str], str]]  # It yields keys, with the reason why they do nothing.
MUON_SETTINGS = ("muon_learning_rate", "muon_momentum", "muon_rows", "weight_decay")


def check_unused_keys(plan: Plan) -> None:
    """Look only at the user's own keys. A shipped recipe or a stored run may hold others, as it serves many uses."""
    values, defaults, kind = plan.recipe.flat(), Recipe(target="").flat(), plan.head_config.head_type
    own_defaults = Recipe(target="", head=HeadRecipe(type=kind)).flat()
    typed = {key for key in plan.recipe.typed_keys if key not in values or values[key] is not None}
    other_kinds = sorted(unused_recipe_keys(kind))
    for key in other_kinds:
        if key in typed and values[key] not in (defaults[key], own_defaults[key]):  # A recipe may list the defaults.
            raise UserError(
                f"{key} does nothing for a head of type {kind}. It is for {', '.join(kinds_that_use(key))}. Remove it."
            )
    reasons = [
        (other_kinds, f"the head's type is {kind}"),
        *_unused_head_keys(plan),
        *_unused_data_keys(plan),
        *_unused_run_keys(plan),
    ]
    for keys, reason in reasons:
        if idle := [key for key in keys if key in typed]:
            typed -= set(idle)
            verb = "does" if len(idle) == 1 else "do"
            logger.warning("warning: %s %s nothing, because %s.", ", ".join(idle), verb, reason)


def _unused_head_keys(plan: Plan) -> Unused:
    head, config = plan.recipe.head, plan.head_config
    if plan.warm_start is None:
        yield ["head.extend_vocab"], "head.init_from is not set"
    else:
        architecture = [name for name in type(head).model_fields if name not in ("type", "init_from", "extend_vocab")]
        replaced = [name for name in architecture if getattr(head, name) != getattr(config, name, None)]
        yield [f"head.{name}" for name in replaced], f"the architecture is that of {head.init_from}"
    if config.draft_vocab_size is None:
        yield ["head.output_init", "head.extend_vocab"], "the head has no draft vocabulary"
    if head.layer_types and len(head.layer_types) != head.num_layers:
        yield ["head.num_layers"], "head.layer_types sets the number of layers"
    if not getattr(config, "sliding_window", None):
        yield ["head.sliding_window", "head.window_from_anchor"], "no layer has a sliding window"
    if config.context_tokens is None:
        yield ["train.excerpts"], "the head attends to the whole text"
    if not getattr(config, "confidence_head", False):
        yield ["head.confidence_head_with_markov", "train.confidence_weight"], "there is no confidence head"
    if not getattr(config, "markov_rank", 0):
        yield ["head.confidence_head_with_markov"], "there is no Markov head"
    if OBJECTIVES[config.head_type].trained_depth(config, plan.recipe.train) == 1:
        yield ["train.depth_decay"], "only one draft position is trained"


def _unused_data_keys(plan: Plan) -> Unused:
    data = plan.recipe.data
    if data.path is None:
        yield ["data.split", "data.subset", "data.column"], "no --data is given"
    else:
        yield ["data.self_prompt_tokens", "data.self_prompt_openers"], "the prompts come from --data"
    if not plan.corpus.generates:
        generation = ["data.temperature", "data.max_new_tokens", "data.endpoint", "data.endpoint_model"]
        yield generation, "the replies come from --data"
        if data.regenerate:
            yield ["data.regenerate"], "records and stored text are always trained on with their own replies"
    if plan.recipe.quantization:
        yield ["data.quantization"], "quantization rounds the target for the whole run"
    if data.endpoint is None:
        yield ["data.endpoint_model"], "data.endpoint is not set"
    template = str(plan.source.tokenizer.chat_template)
    for name in data.chat_template_kwargs:
        if name not in template:
            yield [f"{TEMPLATE_KWARGS}.{name}"], "the chat template never reads it"


def _unused_run_keys(plan: Plan) -> Unused:
    recipe = plan.recipe
    if recipe.train.max_steps is not None:
        yield ["train.epochs"], "train.max_steps sets the length of training"
    if recipe.time is not None and not plan.time_chooses_samples:
        yield ["train.epochs"], "the samples are fixed, and the steps fill the time"
    if not recipe.uses_muon:
        yield [f"train.{name}" for name in MUON_SETTINGS], "Muon is not used"
    if recipe.deepspeed.stage and plan.device.type == "cpu" and recipe.train.precision == "bfloat16":
        yield ["train.precision"], "ZeRO runs in float32 on a CPU"
    if recipe.wandb.mode == "disabled":
        yield [f"wandb.{name}" for name in type(recipe.wandb).model_fields if name != "mode"], "W&B is disabled"
    if plan.why_not_servable:
        yield ["eval.prompts", "eval.num_prompts", "eval.max_tokens"], "the engine cannot evaluate this target"
