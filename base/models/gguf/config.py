"""Reading a GGUF file's config. transformers reads most of it, and the rest is filled in the way llama.cpp reads it."""

from __future__ import annotations

import copy
import math
from typing import Any

import torch

from ...errors import UnavailableError, UserError, first_line
from ..weights import dequantized
from .file import STAND_IN_NAME, GgufFile

ROPE_FACTORS = "rope_freqs.weight"
# The file stores only the result of Llama 3's rotary scaling. Every model with that scaling has these settings.
_LLAMA3_ROPE = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
_YARN_KEYS = {
    "original_context_length": "original_max_position_embeddings",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
}
_SIZE_KEYS = {
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
}
_GEMMA_27B_LAYERS = {"gemma2": 46, "gemma3": 62}
_SAMPLING_KEYS = {
    "temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p", "penalty_repeat": "repetition_penalty",
}  # fmt: skip
# A file names one EOS token at most, so llama.cpp also ends a reply at any of these.
_END_TOKENS = {
    "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>", "<end_of_turn>", "<turn|>",
    "<|return|>", "<|call|>",
}  # fmt: skip
_read_by_transformers: dict[bytes, Any] = {}  # cached per header, since reading takes seconds


def read_config(file: GgufFile) -> Any:
    config = copy.deepcopy(_transformers_config(file))
    config.name_or_path = str(file.path)
    config.tie_word_embeddings = config.tie_word_embeddings and "output.weight" not in file.tensors
    if file.architecture == "llama" and file.setting("expert_count"):
        raise _refusal(file, "it is a mixture of experts, which transformers reads as a plain Llama")
    if file.architecture in ("llama", "qwen2", "qwen3"):
        config.head_dim = file.setting("attention.key_length") or config.hidden_size // config.num_attention_heads
        if file.setting("rope.dimension_count") not in (None, config.head_dim):
            raise _refusal(file, "it rotates only a part of each attention head")
        config.attention_bias = "blk.0.attn_output.bias" in file.tensors
        config.mlp_bias = "blk.0.ffn_down.bias" in file.tensors
    if config.model_type == "mistral":  # transformers would assume Mistral 7B v0.1's window
        config.sliding_window = file.setting("attention.sliding_window")
    if file.architecture in _GEMMA_27B_LAYERS:
        is_27b = config.num_hidden_layers == _GEMMA_27B_LAYERS[file.architecture]
        config.query_pre_attn_scalar = config.hidden_size // config.num_attention_heads if is_27b else config.head_dim
    for key, name in _SIZE_KEYS.items():
        if hasattr(config, name) and isinstance(file.setting(key), int | float) and file.setting(key):
            setattr(config, name, file.setting(key))
    if rope := getattr(config, "rope_parameters", None):
        rope = rope.get("full_attention", rope)  # sliding layers are never scaled
        rope.update(_rope_scaling(file, config, rope))
    return config


def _transformers_config(file: GgufFile) -> Any:
    from transformers import AutoConfig

    if (key := file.header_hash) not in _read_by_transformers:
        try:
            with file.stand_in() as folder:
                _read_by_transformers[key] = AutoConfig.from_pretrained(folder, gguf_file=STAND_IN_NAME)
        except Exception as error:  # transformers raises many kinds of error for a file that it cannot read
            raise UnavailableError(
                f"transformers cannot read {file.path}, a GGUF of the architecture {file.architecture} "
                f"({first_line(error)}). Use the model's safetensors with --quantization q8_0."
            ) from error
    return _read_by_transformers[key]


def _refusal(file: GgufFile, cause: str) -> UserError:
    return UserError(f"this GGUF file, {file.path}, cannot be run: {cause}. Use the model's safetensors.")


def _rope_scaling(file: GgufFile, config: Any, rope: dict[str, Any]) -> dict[str, Any]:
    if "rope_factors_long.weight" in file.tensors:
        raise _refusal(file, "transformers does not read its LongRoPE factors")
    if ROPE_FACTORS in file.tensors and file.architecture == "llama":
        return _llama3_scaling(file, config.head_dim, rope["rope_theta"])
    kind, factor = file.setting("rope.scaling.type") or "linear", file.setting("rope.scaling.factor")
    if kind == "none" or not factor or factor == 1:
        return {}
    if kind not in ("linear", "yarn"):
        raise _refusal(file, f"its rotary scaling is {kind!r}, and only linear and YaRN are read")
    stated = {name: file.setting(f"rope.scaling.{key}") for key, name in _YARN_KEYS.items() if kind == "yarn"}
    defaults = {"original_max_position_embeddings": config.max_position_embeddings} if kind == "yarn" else {}
    return {"rope_type": kind, "factor": factor} | defaults | {name: value for name, value in stated.items() if value}


def _llama3_scaling(file: GgufFile, head_dim: int, theta: float) -> dict[str, Any]:
    """Recover Llama 3's rotary settings from the divisor that the file holds for each frequency.

    The divisor is 1 for high frequencies, `factor` for low ones, and a blend of the two in between.
    """
    divisors = dequantized(file.tensors[ROPE_FACTORS].read(torch.float32))
    low, high, length = _LLAMA3_ROPE.values()
    turns = length / (2 * math.pi * theta ** (torch.arange(0, head_dim, 2) / head_dim))  # in the original context
    unscaled_share, factor = ((turns - low) / (high - low)).clamp(0, 1), float(divisors.max())
    expected = 1 / ((1 - unscaled_share) / factor + unscaled_share)
    if divisors.shape != expected.shape or not torch.allclose(divisors, expected, rtol=1e-3):
        raise _refusal(file, f"its rotary scaling ({ROPE_FACTORS}) is not Llama 3's")
    return {"rope_type": "llama3", "factor": factor, **_LLAMA3_ROPE}


def read_generation_config(file: GgufFile) -> dict[str, Any]:
    """Return the file's sampling defaults and the tokens that end a reply, with the keys of generation_config.json."""
    metadata = file.metadata
    end_ids = {token: at for at, token in enumerate(metadata.get("tokenizer.ggml.tokens", ())) if token in _END_TOKENS}
    if "<|return|>" in end_ids:  # in gpt-oss's format, <|end|> closes only one message of a reply
        end_ids.pop("<|end|>", None)
    named_ids = [metadata.get(f"tokenizer.ggml.{name}_token_id") for name in ("eos", "eot", "eom")]
    stated = {name: metadata.get(f"general.sampling.{key}") for key, name in _SAMPLING_KEYS.items()}
    sampling = {name: round(value, 6) for name, value in stated.items() if value is not None}  # stored as float32
    return sampling | {"eos_token_id": sorted({*end_ids.values(), *(at for at in named_ids if at is not None)})}
