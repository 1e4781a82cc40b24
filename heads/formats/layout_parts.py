"""What the exports of every kind of head share."""

from __future__ import annotations

import copy
from typing import Any, NamedTuple

import torch

from ...base.errors import UserError, first_line
from ..config import HeadConfig
from .commands import drafts_elsewhere
from .export_target import OUTPUT_LAYER, ExportTarget
from .foreign_parts import Tensors


class HeadLayout(NamedTuple):
    head: HeadConfig  # as the destination sees it
    saved: dict[str, Any]  # the contents of config.json
    tensors: Tensors


def layer_config(config: HeadConfig, format: str, target: ExportTarget, of_its_kind: dict[str, Any]) -> dict[str, Any]:
    """The layers' config, checked by the class that all three read it with. `of_its_kind` has the model_type."""
    from transformers import CONFIG_MAPPING

    scaling = {key: value for key, value in config.rope_parameters.items() if key != "rope_theta"}
    layer = {
        **of_its_kind,
        "hidden_size": config.hidden_size,
        "intermediate_size": config.intermediate_size,
        "num_attention_heads": config.num_q_heads,
        "num_key_value_heads": config.num_kv_heads,
        "head_dim": config.head_dim,
        "hidden_act": "silu",
        "rms_norm_eps": float(config.rms_norm_eps),
        "vocab_size": config.vocab_size,
        "max_position_embeddings": config.max_position_embeddings,
        "tie_word_embeddings": False,
        # Both spellings, for loaders on transformers 4 and 5.
        "rope_theta": config.rope_parameters["rope_theta"],
        "rope_scaling": None if scaling["rope_type"] == "default" else scaling,
        "rope_parameters": config.rope_parameters,
    }
    if format == "sglang":  # it takes a missing dtype for float16, and then fails on the target's bfloat16 features
        layer["dtype"] = layer["torch_dtype"] = target.dtype
    reader = CONFIG_MAPPING[layer["model_type"]]
    try:
        reader.from_dict(copy.deepcopy(layer))
    except Exception as error:  # its validators raise several kinds
        raise UserError(f"{format} would refuse this head, as {reader.__name__} does: {first_line(error)}") from error
    return layer


def with_vocabulary_maps(tensors: Tensors, vocab_size: int | None) -> Tensors:
    """With `d2t` and `t2d` in place of `token_ids`. t2d is only a mask, so the rows are put in order of id."""
    if "token_ids" not in tensors:
        return dict(tensors)
    ids, order = tensors["token_ids"].sort()
    by_row = (OUTPUT_LAYER, "markov_head.markov_w2.weight")
    tensors = {name: x[order] if name in by_row else x for name, x in tensors.items() if name != "token_ids"}
    is_drafted = torch.zeros(vocab_size or 0, dtype=torch.bool).index_fill_(0, ids, True)
    return tensors | {"d2t": ids - torch.arange(len(ids)), "t2d": is_drafted}


def speculators_config(
    architecture: str, config: HeadConfig, layer: dict[str, Any], target: ExportTarget
) -> dict[str, Any]:
    greedy = {
        "proposal_type": "greedy",
        "speculative_tokens": drafts_elsewhere(config),
        "verifier_accept_k": 1,
        "accept_tolerance": 0.0,
    }
    return {
        "architectures": [architecture],
        "speculators_model_type": config.head_type,
        "transformer_layer_config": layer,
        "tie_word_embeddings": False,
        "speculators_config": {
            "algorithm": config.head_type,
            "default_proposal_method": "greedy",
            "proposal_methods": [greedy],
            "verifier": {"name_or_path": target.model, "architectures": target.architectures},
        },
    }
