"""Reads a published head's sizes from its tensors.

Trainers often start from a copy of the target's config, and leave in it values that their code never reads. So the
tensors decide wherever they can. The config supplies the rest, and whatever a missing tensor would have shown.
"""

from __future__ import annotations

import re
import statistics
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor


def size_of(tensors: Mapping[str, Tensor], ending: str, dim: int = 0) -> int | None:
    """Return one dimension of the first tensor whose name is `ending` or ends in it, or None if there is none."""
    names = sorted(name for name in tensors if f".{name}".endswith(f".{ending}") and tensors[name].ndim > dim)
    return tensors[names[0]].shape[dim] if names else None


def agreed_size(tensors: Mapping[str, Tensor], *places: tuple[str, int], stated: int | None = None) -> int | None:
    """Return the size that most of these tensors and dimensions show, so that the loader blames one that differs.

    The size that the config states only breaks a tie.
    """
    sizes = [size for ending, dim in places if (size := size_of(tensors, ending, dim))]
    return statistics.mode([*sizes, stated]) if sizes else None


def count_modules(names: Iterable[str], prefix: str) -> int:
    """Return the length of a list of modules. For example, `layers.0.a` and `layers.1.a` make 2 with `layers`."""
    pattern = re.compile(rf"{re.escape(prefix)}\.(\d+)\.")
    return len({match[1] for name in names if (match := pattern.match(name))})


def layer_sizes(layer: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """Return the sizes among the fields of `LayeredConfig`. `layer` is a Llama or Qwen3 config."""
    hidden_size = agreed_size(tensors, ("o_proj.weight", 0), ("down_proj.weight", 0), ("fc.weight", 0))
    hidden_size = hidden_size or layer["hidden_size"]
    vocab_size = agreed_size(tensors, ("embed_tokens.weight", 0), ("markov_w1.weight", 0), ("t2d", 0))
    mlp_size = agreed_size(tensors, ("gate_proj.weight", 0), ("up_proj.weight", 0), ("down_proj.weight", 1))
    num_q_heads, num_kv_heads, head_dim = _attention_sizes(layer, tensors, hidden_size)
    return {
        "hidden_size": hidden_size,
        "vocab_size": vocab_size or layer.get("target_vocab_size") or layer["vocab_size"],
        "intermediate_size": mlp_size or layer.get("intermediate_size_mlp") or layer["intermediate_size"],
        "num_q_heads": num_q_heads,
        "num_kv_heads": num_kv_heads,
        "head_dim": head_dim,
    }


def _attention_sizes(layer: Mapping[str, Any], tensors: Mapping[str, Tensor], hidden_size: int) -> tuple[int, int, int]:
    """Return the numbers of query heads and of KV heads, and their size.

    The projections show only the products of these. A key norm shows the size too. Without one, the config may be wrong
    about either the size or the number of KV heads, and is otherwise returned as it is, for the loader to refuse.
    """
    queries, keys = size_of(tensors, "o_proj.weight", 1), size_of(tensors, "k_proj.weight")
    if (queries, keys) != (size_of(tensors, "q_proj.weight"), size_of(tensors, "v_proj.weight")):
        queries = keys = None  # the tensors disagree with each other
    head_dim = agreed_size(tensors, ("q_norm.weight", 0), ("k_norm.weight", 0), stated=layer.get("head_dim"))
    if queries and keys and head_dim:
        return queries // head_dim, keys // head_dim, head_dim
    num_q_heads = layer["num_attention_heads"]
    num_kv_heads = layer.get("num_key_value_heads") or num_q_heads
    head_dim = layer.get("head_dim") or hidden_size // num_q_heads
    if queries and keys:
        if queries == num_q_heads * head_dim:
            num_kv_heads = keys // head_dim
        elif queries * num_kv_heads == keys * num_q_heads:
            head_dim = queries // num_q_heads
    return num_q_heads, num_kv_heads, head_dim
