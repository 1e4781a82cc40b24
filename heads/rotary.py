"""Rotary tables, computed by transformers so that every scaling agrees with it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..base.errors import UserError

# The other types change their frequencies with the sequence's length, so cached keys would go stale.
ROPE_TYPES = ("default", "linear", "llama3", "yarn")


def check_rope(parameters: dict[str, Any]) -> None:
    if parameters.get("rope_type") not in ROPE_TYPES:
        raise UserError(
            f"rotary scaling {parameters.get('rope_type')!r} is not supported, only {', '.join(ROPE_TYPES)}."
        )
    if parameters.get("partial_rotary_factor", 1.0) != 1.0:
        raise UserError("partial_rotary_factor other than 1 is not supported.")


def rotary_table(parameters: dict[str, Any], head_dim: int, trained_length: int, length: int) -> Tensor:
    """The angles [length, 1, 2, D] that `kernels.layers.rotate` takes, in float32."""
    from transformers import LlamaConfig
    from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

    check_rope(parameters)
    config = LlamaConfig(head_dim=head_dim, rope_parameters=dict(parameters), max_position_embeddings=trained_length)
    cos, sin = LlamaRotaryEmbedding(config)(torch.empty(0), torch.arange(length)[None])
    sin[..., : head_dim // 2] *= -1
    return torch.stack((cos[0], sin[0]), 1)[:, None]
