"""Which models the engine runs, and how far."""

from __future__ import annotations

from typing import Any

from ...base.errors import UserError
from ...heads.rotary import check_rope

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")


def check_supported(name: str, config: Any) -> None:
    try:
        if config.model_type not in FAMILIES:
            raise UserError(f"its architecture is {config.model_type}, and the engine runs {', '.join(FAMILIES)}.")
        if getattr(config, "quantization_config", None):
            raise UserError("it is quantized (quantization_config). Use the unquantized weights.")
        if config.hidden_act != "silu":
            raise UserError(f"its hidden_act is {config.hidden_act}, and only silu is supported.")
        check_rope(config.rope_parameters)
    except UserError as error:
        raise UserError(
            f"the engine cannot run {name}: {error}\n"
            "train-head can still train a head for it, and export-head hands that to vLLM or SGLang."
        ) from None


def head_dim(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def context_limit(config: Any) -> tuple[int, str]:
    """The longest sequence that the engine computes as transformers does, and the config key that says so."""
    limit, rope = config.max_position_embeddings, config.rope_parameters
    if rope["rope_type"] == "yarn" and rope.get("factor"):
        limit = max(limit, int(rope["factor"] * rope.get("original_max_position_embeddings", limit)))
    elif rope["rope_type"] == "linear":
        limit = max(limit, int(rope["factor"] * limit))
    window = getattr(config, "sliding_window", None)
    slides = config.model_type == "mistral" or "sliding_attention" in (getattr(config, "layer_types", None) or ())
    # Within its window, sliding attention is full attention.
    return (window, "sliding_window") if window and slides and window < limit else (limit, "max_position_embeddings")
