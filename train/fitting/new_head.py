"""The head that training starts from."""

from __future__ import annotations

import logging
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...base.errors import UserError
from ...base.models.architecture import FINAL, first_layer_config
from ...base.models.source import ModelSource
from ...heads.config import HeadConfig
from ...heads.fit import check_fit
from ...heads.formats.checkpoint import load_head
from ...heads.modules import Head, build_head
from ..objectives import OBJECTIVES
from ..recipe import HeadRecipe
from ..teacher.transformers_model import Teacher
from .vocabulary import TokenCounts, with_more_tokens

logger = logging.getLogger(__name__)


def plan_head(recipe: HeadRecipe, source: ModelSource) -> tuple[HeadConfig, Head | None]:
    """The head's config, and the head to warm-start from. Needs none of the target's weights."""
    target = source.text_config
    if recipe.init_from is None:
        warm_start = None
        architecture = OBJECTIVES[recipe.type].architecture(recipe, first_layer_config(target))
        config = HeadConfig(recipe.type, target.hidden_size, target.vocab_size, **architecture)
    else:
        warm_start = load_head(recipe.init_from)
        config = _warm_start_config(recipe, warm_start.config, source)
    config = replace(config, target=source.recorded_name, tokenizer_fingerprint=source.tokenizer_fingerprint)
    return OBJECTIVES[config.head_type].for_target(config, target), warm_start


def _warm_start_config(recipe: HeadRecipe, config: HeadConfig, source: ModelSource) -> HeadConfig:
    if "type" in recipe.model_fields_set and recipe.type != config.head_type:
        raise UserError(f"head.type is {recipe.type}, but {recipe.init_from} is {config.head_type}. Drop one.")
    check_fit(str(recipe.init_from), config, source)
    target = source.text_config
    # A published copy of the embedding is stale after a fine-tune, so the target's serves wherever it fits.
    own_embedding = config.own_embedding and config.hidden_size != target.hidden_size
    return replace(config, vocab_size=config.vocab_size or target.vocab_size, own_embedding=own_embedding)


@torch.no_grad()
def new_head(config: HeadConfig, warm_start: Head | None, recipe: HeadRecipe, teacher: Teacher, dataset: Any) -> Head:
    """In float32."""
    head, counts = build_head(config), TokenCounts.in_dataset(dataset, len(teacher.weight))
    if warm_start is not None:
        weights = warm_start.state_dict()
        head.load_state_dict({name: weights[name] for name in head.state_dict()})
        return _fit_vocabulary(head, counts, recipe, teacher).to(teacher.device)
    if head.token_ids is not None:
        head.token_ids.copy_(counts.commonest(len(head.token_ids)))
    head.to(teacher.device)
    OBJECTIVES[config.head_type].initialise(head, recipe, teacher, _final_rms(teacher, dataset))
    return head


def _fit_vocabulary(head: Head, counts: TokenCounts, recipe: HeadRecipe, teacher: Teacher) -> Head:
    if head.token_ids is None:
        return head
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


def _final_rms(teacher: Teacher, dataset: Any) -> Tensor:
    """[H]: the root mean square of each channel that the target's output layer reads, over one text."""
    text = max(dataset[:16]["tokens"], key=len)[:256]
    _, final = teacher.features(torch.tensor([text], device=teacher.device), [FINAL])
    return final[0].float().square().mean(0).sqrt()
