"""Which models the engine runs, by which route, and up to what length. All of it is known before any weights load."""

from __future__ import annotations

from typing import Any

from torch import nn

from ...base.errors import UnservableError
from ...base.models.architecture import decoder_layers, text_decoder
from ...base.models.source import ModelSource
from ...base.models.stored_weights import can_dequantize, format_name, is_fp8
from ...heads.rotary import ROPE_TYPES, check_rope
from .general.layers import is_delta_net

FUSED_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
DEFAULT_CONTEXT = 2048  # for a model whose config states no limit


def is_fused(config: Any) -> bool:
    """Return whether the fused decoder runs this model. Any other goes through transformers' own modules."""
    if config.model_type not in FUSED_FAMILIES or config.hidden_act != "silu":
        return False
    rope = config.rope_parameters
    return rope.get("rope_type") in ROPE_TYPES and rope.get("partial_rotary_factor", 1.0) == 1.0


def check_supported(source: ModelSource) -> None:
    """Refuse a model that the engine cannot run. One that passes is checked against transformers once it has loaded."""
    stored = source.stored_quantization
    if stored and not is_fp8(stored) and not can_dequantize(stored):
        cause = f"it is quantized with {format_name(stored)}, which transformers cannot dequantize."
        raise UnservableError(f"the engine cannot run {source.name}: {cause} Use its 16-bit or FP8 weights.")
    if is_fused(source.config):
        check_rope(source.config.rope_parameters)
    elif obstacle := _obstacle(text_decoder(source.skeleton)):
        raise UnservableError.because(source.name, obstacle)


def _obstacle(decoder: Any) -> str | None:
    """Return the reason why the general route cannot run this decoder, or None if there is none."""
    layers = decoder_layers(decoder)
    if layers is None:
        return f"{type(decoder).__name__} is not one stack of layers."
    for index, layer in enumerate(layers):
        for module in layer.modules():
            if any(isinstance(child, nn.Conv1d) for child in module.children()) and not is_delta_net(module):
                return f"layer {index} mixes tokens with {type(module).__name__}, not attention or a gated delta net."
    if not decoder._can_set_attn_implementation():
        return f"its layers ({type(layers[0]).__name__}) do not use transformers' attention interface."
    return None


def head_dim(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def window_of(config: Any, layer: int) -> int:
    """Return the sliding window of a layer of the Llama family, or 0 if it has none."""
    if config.model_type in ("qwen2", "qwen3"):
        slides = config.layer_types[layer] == "sliding_attention"
    else:
        slides = config.model_type == "mistral"
    return (config.sliding_window or 0) if slides else 0


def context_limit(config: Any) -> tuple[int, str]:
    """Return the longest sequence that the engine computes as transformers does, and the config key that sets it."""
    limit = getattr(config, "max_position_embeddings", None) or DEFAULT_CONTEXT
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "yarn" and rope.get("factor"):
        limit = max(limit, int(rope["factor"] * rope.get("original_max_position_embeddings", limit)))
    elif rope.get("rope_type") == "linear":
        limit = max(limit, int(rope["factor"] * limit))
    limits = [(limit, "max_position_embeddings")]
    for each in (rope, *(value for value in rope.values() if isinstance(value, dict))):  # they may differ by layer type
        if each.get("rope_type") == "longrope":  # past this length, every key would have to be rotated again
            limits.append((each["original_max_position_embeddings"], "original_max_position_embeddings"))
    if chunk := getattr(config, "attention_chunk_size", None):  # within the first chunk, attention is as usual
        limits.append((chunk - 1, "attention_chunk_size"))
    return min(limits)
