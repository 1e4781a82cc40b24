"""Builds the head that training starts from, either a new one or a copy of an earlier one."""

from __future__ import annotations

import logging
from dataclasses import replace
from typing import Any

import torch

from ...base.errors import UserError
from ...base.models.architecture import FINAL, first_layer_config
from ...base.models.source import ModelSource
from ...heads.config import HeadConfig, LayeredConfig
from ...heads.eagle import EagleConfig
from ...heads.fit import check_fit
from ...heads.formats.checkpoint import load_head
from ...heads.formats.mtp import stored_layer
from ...heads.kinds import KINDS
from ...heads.modules import Head, build_head
from ..objectives import OBJECTIVES
from ..recipe import HeadRecipe
from ..teacher.transformers_model import TeacherModel
from .vocabulary import TokenCounts, with_more_tokens

logger = logging.getLogger(__name__)


def plan_head(recipe: HeadRecipe, source: ModelSource) -> tuple[HeadConfig, Head | None]:
    """Return the head's config, and the head to warm-start from if there is one. This loads no target weights."""
    target = source.text_config
    if recipe.init_from is None:
        if KINDS[recipe.type].is_native:
            stored_layer(source).check_exists()
        config, warm_start = new_config(recipe, first_layer_config(target)), None
    else:
        warm_start = load_head(recipe.init_from, target=source)
        config = _warm_start_config(recipe, warm_start.config, source)
    if config.has_taps:
        layers = target.num_hidden_layers
        taps = config.taps_for(layers)
        if max(taps) >= layers:
            raise UserError(f"head.taps is {taps}, but the target's layers are 0 to {layers - 1}.")
        config = replace(config, taps=taps)
    return replace(config, target=source.recorded_name, tokenizer_fingerprint=source.tokenizer_fingerprint), warm_start


def new_config(recipe: HeadRecipe, target: Any) -> HeadConfig:
    """Build the config that the recipe describes, for a target with this transformers config."""
    architecture = OBJECTIVES[recipe.type].architecture(recipe, target)
    return KINDS[recipe.type].config_class(hidden_size=target.hidden_size, vocab_size=target.vocab_size, **architecture)


def _warm_start_config(recipe: HeadRecipe, config: HeadConfig, source: ModelSource) -> HeadConfig:
    if "type" in recipe.model_fields_set and recipe.type != config.head_type:
        raise UserError(f"head.type is {recipe.type}, but {recipe.init_from} is {config.head_type}. Drop one.")
    check_fit(str(recipe.init_from), config, source)
    target = source.text_config
    # A stored copy of the embedding is out of date after a fine-tune, so use the target's wherever the widths match.
    if isinstance(config, LayeredConfig) and config.hidden_size == target.hidden_size:
        config = replace(config, own_embedding=False)
    if isinstance(config, EagleConfig) and not (recipe.sliding_window == "auto" and config.sliding_window):
        config = replace(config, sliding_window=recipe.longest_window)  # No weight depends on the window.
    return replace(config, vocab_size=config.vocab_size or target.vocab_size)


@torch.no_grad()
def new_head(
    config: HeadConfig, warm_start: Head | None, recipe: HeadRecipe, teacher: TeacherModel, dataset: Any
) -> Head:
    """Build the head in float32 on the teacher's device, with a draft vocabulary that suits `dataset`."""
    head = build_head(config)
    if warm_start is not None:
        weights = warm_start.state_dict()
        head.load_state_dict({name: weights[name] for name in head.state_dict()})
        return _extend_vocabulary(head, dataset, recipe, teacher).to(teacher.device)
    if head.token_ids is not None:
        counts = TokenCounts.in_dataset(dataset, len(teacher.weight))
        head.token_ids.copy_(counts.commonest(len(head.token_ids)))
    head.to(teacher.device)
    text = max(dataset[:16]["tokens"], key=len)[:256]
    features, final = teacher.features(torch.tensor([text], device=teacher.device), config.taps or [FINAL])
    final_rms = final[0].float().square().mean(0).sqrt()
    OBJECTIVES[config.head_type].initialise(head, recipe, teacher, final_rms)
    OBJECTIVES[config.head_type].adapt_to_features(head, features[0])
    return head


def _extend_vocabulary(head: Head, dataset: Any, recipe: HeadRecipe, teacher: TeacherModel) -> Head:
    """Add the replies' tokens that a warm-started head's draft vocabulary lacks, if the recipe allows it."""
    if head.token_ids is None:
        return head
    counts = TokenCounts.in_dataset(dataset, len(teacher.weight))
    missing = counts.missing_from(head.token_ids)
    covered = (
        f"The {len(head.token_ids)} draft tokens of {recipe.init_from} cover "
        f"{counts.coverage(head.token_ids):.1%} of these replies."
    )
    if not len(missing):
        logger.info("%s", covered)
    elif not recipe.extend_vocab:
        logger.warning("note: %s It can never draft the rest, since head.extend_vocab is false.", covered)
    else:
        head = with_more_tokens(head, missing, teacher.weight)
        assert head.token_ids is not None
        logger.info("%s With %d more, they cover %.1f%%.", covered, len(missing), 100 * counts.coverage(head.token_ids))
    return head
