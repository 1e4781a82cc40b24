"""Tables for rotary position embeddings. transformers computes the scaled frequencies, so ours match its own."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from ..base.errors import UserError, first_line

# These types are supported. The others change their frequencies as the text grows, which invalidates cached keys.
ROPE_TYPES = ("default", "linear", "llama3", "yarn")
_REQUIRED = {
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
}


def check_rope(parameters: dict[str, Any]) -> None:
    """Refuse rotary settings that the engine cannot run."""
    if parameters.get("rope_type") not in ROPE_TYPES:
        raise UserError(
            f"rotary scaling {parameters.get('rope_type')!r} is not supported, only {', '.join(ROPE_TYPES)}."
        )
    if parameters.get("partial_rotary_factor", 1.0) != 1.0:
        raise UserError("partial_rotary_factor other than 1 is not supported.")
    check_rope_values(parameters)


def check_rope_values(parameters: dict[str, Any]) -> None:
    """Refuse rotary settings that are incomplete, whether or not their type is supported."""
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
    """Return the float32 cosines and sines [length, 1, 2, D] that `kernels.reference.layers.rotate` takes."""
    check_rope(parameters)
    try:
        frequencies, gain = rotary_frequencies(parameters, head_dim, trained_length)
    except Exception as error:  # each type of scaling reads keys of its own, and fails in its own way
        raise UserError(
            f"the rotary settings {parameters} are not valid ({first_line(error)}). Restore them in config.json."
        ) from error
    angles = torch.outer(torch.arange(length, dtype=torch.float32), frequencies).repeat(1, 2)
    cos, sin = angles.cos() * gain, angles.sin() * gain
    sin[:, : head_dim // 2] *= -1
    return torch.stack((cos, sin), 1)[:, None]


def rotary_frequencies(parameters: dict[str, Any], head_dim: int, trained_length: int) -> tuple[Tensor, float]:
    """Return the frequencies, and the factor that scales the sines and cosines.

    A model's own rotary module computes the same, but importing it takes 100 MB of memory.
    """
    from transformers import LlamaConfig
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    config = LlamaConfig(head_dim=head_dim, rope_parameters=dict(parameters), max_position_embeddings=trained_length)
    if parameters["rope_type"] != "default":
        return ROPE_INIT_FUNCTIONS[parameters["rope_type"]](config)
    exponents = torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim
    return 1.0 / parameters["rope_theta"] ** exponents, 1.0
