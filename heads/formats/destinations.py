"""The families of target, by `model_type`, for which other engines are known to run each kind of head.

EAGLE-3 and block heads read layers inside the target, which each model's code must hand out. EAGLE-1 and Medusa read
only its last hidden state. A family that is not listed may still work, above all in a newer release.
"""

from __future__ import annotations

from ..config import HeadConfig

_QWEN3 = {"qwen3", "qwen3_moe", "qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"}

# The models of vLLM 0.32 that have its SupportsEagle3 interface, which block heads use too.
_VLLM_TAPS = _QWEN3 | {
    "afmoe", "apertus", "cohere2_moe", "deepseek_v2", "deepseek_v3", "deepseek_v32", "deepseek_v4", "ernie4_5",
    "gemma4", "gemma4_text", "glm_moe_dsa", "gpt_oss", "granite", "kimi_linear", "laguna", "llama", "llama4",
    "llama4_text", "llava", "mimo_v2_flash", "minicpm3", "minimax_m2", "ministral3", "mistral", "mistral3",
    "nemotron_h", "phi3", "qwen2", "qwen2_5_vl", "qwen3_next", "qwen3_vl", "qwen3_vl_moe",
}  # fmt: skip
# Models of SGLang that have set_eagle3_layers_to_capture, and set_dflash_layers_to_capture. Not all were read.
_SGLANG_EAGLE = _QWEN3 | {"gemma4", "gemma4_text", "gpt_oss", "llama", "mistral", "qwen2", "qwen3_vl"}
_SGLANG_BLOCKS = _QWEN3 | {"llama", "mistral"}


def doubt_about(format: str, head: HeadConfig, family: str) -> str | None:
    """A sentence for the user, unless the engine that serves `format` is known to run `head` for `family`."""
    if format == "sglang":  # even for EAGLE-1, a model must hand out its embedding and output layer
        engine, is_known = "SGLang", family in (_SGLANG_BLOCKS if head.is_block else _SGLANG_EAGLE)
    else:
        engine, is_known = "vLLM", family in _VLLM_TAPS or head.head_type in ("eagle", "medusa")
    if is_known:
        return None
    return f"{engine} is not known to run {head.head_type} heads for {family} targets. Check that your release does."
