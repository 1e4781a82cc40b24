"""The head that training starts from."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..base.architecture import FINAL, first_layer_config
from ..base.errors import UserError
from ..base.source import ModelSource
from ..heads.config import HeadConfig
from ..heads.fit import check_fit
from ..heads.formats.checkpoint import load_head
from ..heads.modules import Head, build_head
from .data.examples import REPLY
from .objectives import OBJECTIVES
from .recipe import HeadRecipe
from .teacher import Teacher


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


def frequent_tokens(dataset: Any, vocab_size: int, count: int) -> Tensor:
    """The commonest tokens of the replies, then of the prompts, then the lowest ids; in order of id."""
    scores = np.zeros(vocab_size)
    for chunk in dataset.with_format("arrow").iter(1024):
        tokens, marks = (chunk[name].combine_chunks().flatten().to_numpy() for name in ("tokens", "marks"))
        scores += np.bincount(tokens, weights=np.where(marks == REPLY, 1.0, 0.01), minlength=vocab_size)
    commonest = np.argsort(-scores, kind="stable")[:count]
    return torch.from_numpy(np.sort(commonest))


@torch.no_grad()
def new_head(config: HeadConfig, warm_start: Head | None, recipe: HeadRecipe, teacher: Teacher, dataset: Any) -> Head:
    """In float32. A warm start keeps its draft vocabulary, to which its output rows belong."""
    head = build_head(config)
    if warm_start is not None:
        weights = warm_start.state_dict()
        head.load_state_dict({name: weights[name] for name in head.state_dict()})
        return head.to(teacher.device)
    if head.token_ids is not None:
        head.token_ids.copy_(frequent_tokens(dataset, len(teacher.weight), len(head.token_ids)))
    head.to(teacher.device)
    OBJECTIVES[config.head_type].initialise(head, recipe, teacher, _final_rms(teacher, dataset))
    return head


def _final_rms(teacher: Teacher, dataset: Any) -> Tensor:
    """[H]: the root mean square of each channel that the target's output layer reads, over one text."""
    text = max(dataset[:16]["tokens"], key=len)[:256]
    _, final = teacher.features(torch.tensor([text], device=teacher.device), [FINAL])
    return final[0].float().square().mean(0).sqrt()
