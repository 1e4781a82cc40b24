"""The head that training starts from."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..base.errors import UserError
from ..base.source import ModelSource
from ..heads.config import HeadConfig, default_taps
from ..heads.formats.checkpoint import load_head
from ..heads.modules import Eagle3Head, EagleHead, Head, MedusaHead, build_head
from ..heads.rotary import ROPE_TYPES
from ..serve.drafting.selfcheck import check_fit
from ..serve.targets.families import head_dim
from .data.examples import REPLY
from .recipe import HeadRecipe
from .teacher import Teacher


def plan_head(recipe: HeadRecipe, source: ModelSource) -> tuple[HeadConfig, Head | None]:
    """The head's config, and the head to warm-start from. Needs none of the target's weights."""
    target = source.config.get_text_config()
    identity: dict[str, Any] = {"target": source.recorded_name, "tokenizer_fingerprint": source.tokenizer_fingerprint}
    start = None if recipe.init_from is None else load_head(recipe.init_from)
    if start is not None:
        if "type" in recipe.model_fields_set and recipe.type != start.config.head_type:
            raise UserError(
                f"head.type is {recipe.type}, but {recipe.init_from} is {start.config.head_type}. Drop one."
            )
        check_fit(str(recipe.init_from), start.config, source)
        config = replace(start.config, **identity, vocab_size=start.config.vocab_size or target.vocab_size)
        if config.hidden_size == target.hidden_size:  # a published copy of the embedding is stale after a fine-tune
            config = replace(config, own_embedding=False)
    else:
        config = HeadConfig(
            recipe.type, target.hidden_size, target.vocab_size, **identity, **_architecture(recipe, target)
        )
    if config.head_type == "eagle3":
        config = replace(config, taps=config.taps or default_taps(target.num_hidden_layers))
        if max(config.taps or ()) >= target.num_hidden_layers:
            raise UserError(
                f"head.taps is {config.taps}, but the target's layers are 0 to {target.num_hidden_layers - 1}."
            )
    return config, start


def _architecture(recipe: HeadRecipe, target: Any) -> dict[str, Any]:
    draft_vocab_size = min(recipe.draft_vocab_size, target.vocab_size)
    if recipe.type == "medusa":
        return {"draft_vocab_size": draft_vocab_size, "medusa_depth": recipe.medusa_depth, "fc_bias": True}
    attends = getattr(target, "num_attention_heads", None)
    num_q_heads = attends or max(1, target.hidden_size // 64)
    inner = getattr(target, "intermediate_size", None)
    values = {
        "intermediate_size": recipe.intermediate_size or (inner if isinstance(inner, int) else 3 * target.hidden_size),
        "num_q_heads": num_q_heads,
        "num_kv_heads": getattr(target, "num_key_value_heads", None) or num_q_heads,
        "head_dim": head_dim(target) if attends else 64,
        "rms_norm_eps": getattr(target, "rms_norm_eps", 1e-6),
        "max_position_embeddings": getattr(target, "max_position_embeddings", 2048),
    }
    rope = getattr(target, "rope_parameters", None) or {}
    if rope.get("rope_type") in ROPE_TYPES:
        values["rope_parameters"] = {
            key: value for key, value in rope.items() if key not in ("partial_rotary_factor", "type")
        }
    if recipe.type == "eagle3":
        values |= recipe.model_dump(
            include={"taps", "fc_norm", "norm_output", "norm_before_fc", "norm_before_residual"}
        )
        values["draft_vocab_size"] = draft_vocab_size
    return values


def frequent_tokens(dataset: Any, vocab_size: int, count: int) -> Tensor:
    """The commonest tokens of the replies, then of the prompts, then the lowest ids; in order of id."""
    scores = np.zeros(vocab_size)
    for chunk in dataset.with_format("arrow").iter(1024):
        tokens, marks = (chunk[name].combine_chunks().flatten().to_numpy() for name in ("tokens", "marks"))
        scores += np.bincount(tokens, np.where(marks == REPLY, 1.0, 0.01), vocab_size)
    return torch.from_numpy(np.sort(np.argsort(-scores, kind="stable")[:count]))


@torch.no_grad()
def new_head(config: HeadConfig, start: Head | None, recipe: HeadRecipe, teacher: Teacher, dataset: Any) -> Head:
    """In float32. A warm start keeps its draft vocabulary, to which its output rows belong."""
    head = build_head(config)
    if start is not None:
        weights = start.state_dict()
        head.load_state_dict({name: weights[name] for name in head.state_dict()})
    elif head.token_ids is not None:
        head.token_ids.copy_(frequent_tokens(dataset, len(teacher.weight), len(head.token_ids)))
    head.to(teacher.device)
    if isinstance(head, EagleHead) and head.embed_tokens is not None:
        head.embed_tokens.requires_grad_(False)
    if start is not None:
        return head
    _, final = teacher.features(torch.tensor([max(dataset[:16]["tokens"], key=len)[:256]], device=teacher.device), [-1])
    spread = final[0].float().square().mean(0).sqrt()  # of each channel that the target's output layer reads
    layer = head.output_layer(0)
    if layer is not None and recipe.output_init == "target":
        layer.weight.copy_(teacher.weight[head.token_ids])
        if isinstance(head, Eagle3Head):
            head.norm.weight.copy_(spread.clamp(max=spread.median()))
    if isinstance(head, MedusaHead):
        for parameter in head.blocks.parameters():
            nn.init.zeros_(parameter)
    elif config.head_type == "eagle":  # nothing normalises its inputs, so even out their scales here
        assert isinstance(head, EagleHead)
        head.fc.weight[:, : config.hidden_size] *= spread.median() / teacher.embedding[:4096].float().std()
    return head
