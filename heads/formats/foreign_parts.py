"""What the readers of every published layout share."""

from __future__ import annotations

import re
from typing import Any

import torch
from torch import Tensor

from ...base.errors import UserError

Tensors = dict[str, Tensor]


def rename_tensors(tensors: Tensors, replacements: dict[str, str]) -> Tensors:
    renamed: Tensors = {}
    for old_name, tensor in tensors.items():
        name = old_name
        for pattern, replacement in replacements.items():
            name = re.sub(pattern, replacement, name)
        if name in renamed:
            raise UserError(f"tensor {old_name} is also there under another name.")
        renamed[name] = tensor
    return renamed


def foreign_target(saved: dict[str, Any]) -> str | None:
    verifier = (saved.get("speculators_config") or {}).get("verifier") or {}
    return verifier.get("name_or_path") or saved.get("base_model_name_or_path")


def layer_settings(layer: dict[str, Any]) -> dict[str, Any]:
    """HeadConfig's fields, from a Llama or Qwen3 config."""
    return {
        "hidden_size": layer["hidden_size"],
        "vocab_size": layer["vocab_size"],
        "intermediate_size": layer.get("intermediate_size_mlp") or layer["intermediate_size"],
        "num_q_heads": layer["num_attention_heads"],
        "num_kv_heads": layer.get("num_key_value_heads") or layer["num_attention_heads"],
        "head_dim": layer.get("head_dim") or layer["hidden_size"] // layer["num_attention_heads"],
        "rms_norm_eps": layer.get("rms_norm_eps") or 1e-6,
        "rope_parameters": _rope(layer),
        "max_position_embeddings": layer.get("max_position_embeddings") or 2048,
        "qkv_bias": bool(layer.get("qkv_bias") or layer.get("attention_bias")),
    }


def convert_draft_vocabulary(tensors: Tensors, size: int | None, vocab_size: int) -> int | None:
    """Turns `d2t` in `tensors` into `token_ids`. Returns their count, or None if the target's output layer serves.

    d2t holds offsets: [0, 3, 3] stands for the ids [0, 4, 5].
    """
    tensors.pop("t2d", None)  # d2t says the same
    size = size or vocab_size
    if size == vocab_size:
        if "lm_head.weight" not in tensors:
            return None
        tensors.setdefault("d2t", torch.zeros(size))
    offsets = tensors.pop("d2t")
    if offsets.shape != (size,):
        raise UserError(f"tensor d2t has shape {list(offsets.shape)} instead of [{size}].")
    tensors["token_ids"] = torch.arange(size) + offsets.long()
    return size


def _rope(layer: dict[str, Any]) -> dict[str, Any]:
    """In transformers 5's spelling. On text, multimodal rotary sections are plain rotary."""
    given = layer.get("rope_parameters") or layer.get("rope_scaling") or {}
    rope = {"rope_type": given.get("type", "default"), "rope_theta": float(layer.get("rope_theta") or 10000.0)}
    rope |= {key: value for key, value in given.items() if key != "type" and not key.startswith("mrope_")}
    return rope | {"rope_type": "default"} if rope["rope_type"] == "mrope" else rope
