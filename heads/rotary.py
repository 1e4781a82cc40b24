"""Rotary tables, computed by transformers so that every scaling agrees with it."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from ..base.errors import UserError, first_line

# The other types change their frequencies with the sequence's length, so cached keys would go stale.
ROPE_TYPES = ("default", "linear", "llama3", "yarn")
_REQUIRED = {
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
}


def check_rope(parameters: dict[str, Any]) -> None:
    if parameters.get("rope_type") not in ROPE_TYPES:
        raise UserError(
            f"rotary scaling {parameters.get('rope_type')!r} is not supported, only {', '.join(ROPE_TYPES)}."
        )
    if parameters.get("partial_rotary_factor", 1.0) != 1.0:
        raise UserError("partial_rotary_factor other than 1 is not supported.")
    check_rope_values(parameters)


def check_rope_values(parameters: dict[str, Any]) -> None:
    """Whether the settings are complete, be their type supported or not."""
    if not isinstance(parameters.get("rope_type"), str):
        raise UserError("the rotary settings lack rope_type. Restore rope_parameters in config.json.")
    for key in ("rope_theta", *_REQUIRED.get(parameters["rope_type"], ())):
        value = parameters.get(key)
        if not isinstance(value, int | float) or not 0 < value < math.inf:
            raise UserError(
                f"{parameters['rope_type']} rotary settings need a positive {key}, not {value!r}. "
                "Restore rope_parameters in config.json."
            )


def rotary_table(parameters: dict[str, Any], head_dim: int, trained_length: int, length: int) -> Tensor:
    """The angles [length, 1, 2, D] that `kernels.reference.layers.rotate` takes, in float32."""
    from transformers import LlamaConfig
    from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

    check_rope(parameters)
    try:
        config = LlamaConfig(
            head_dim=head_dim, rope_parameters=dict(parameters), max_position_embeddings=trained_length
        )
        rotary = LlamaRotaryEmbedding(config)
    except Exception as error:  # each type of scaling reads keys of its own, and fails in its own way
        raise UserError(
            f"the rotary settings {parameters} are not valid ({first_line(error)}). Restore them in config.json."
        ) from error
    cos, sin = rotary(torch.empty(0), torch.arange(length)[None])
    sin[..., : head_dim // 2] *= -1
    return torch.stack((cos[0], sin[0]), 1)[:, None]
