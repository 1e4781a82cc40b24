"""What we know about serving a head in vLLM and SGLang: the commands, and the targets that they support."""

from __future__ import annotations

import json
import shlex
from typing import Any, NamedTuple

from ..block import DFlashConfig
from ..config import HeadConfig
from ..eagle import Eagle3Config
from ..mtp import MtpConfig
from .card import TARGET_PLACEHOLDER, hub_name

DRAFTS = 3  # the drafts per round for a head that can draft to any depth
ADAPTER_NAME = "adapter"  # the model name that clients use for a LoRA adapter
_VLLM_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # the values that --max-lora-rank accepts

# The sets below hold the targets' `model_type`. A head with taps reads layers inside the target, which an engine
# implements for each model separately. A family that is not listed may still work, especially in a newer release.
_QWEN3 = {"qwen3", "qwen3_moe", "qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"}
# These models of vLLM 0.32 have its SupportsEagle3 interface, which block heads use too.
_VLLM_TAPS = _QWEN3 | {
    "afmoe", "apertus", "cohere2_moe", "deepseek_v2", "deepseek_v3", "deepseek_v32", "deepseek_v4", "ernie4_5",
    "gemma4", "gemma4_text", "glm_moe_dsa", "gpt_oss", "granite", "kimi_linear", "laguna", "llama", "llama4",
    "llama4_text", "llava", "mimo_v2_flash", "minicpm3", "minimax_m2", "ministral3", "mistral", "mistral3",
    "nemotron_h", "phi3", "qwen2", "qwen2_5_vl", "qwen3_next", "qwen3_vl", "qwen3_vl_moe",
}  # fmt: skip
# These models of SGLang have set_eagle3_layers_to_capture and set_dflash_layers_to_capture, respectively. We did not
# check all of its models.
_SGLANG_EAGLE = _QWEN3 | {"gemma4", "gemma4_text", "gpt_oss", "llama", "mistral", "qwen2", "qwen3_vl"}
_SGLANG_BLOCKS = _QWEN3 | {"llama", "mistral"}


class ServedModel(NamedTuple):
    """A target, in the parts that the commands of vLLM and SGLang name."""

    whole: str  # the model itself, or the base model if the target is an adapter
    adapter: str | None = None
    lora_rank: int = 0

    def without_paths(self) -> ServedModel:
        """Return a copy for a model card, with placeholders in place of local folders."""
        adapter = self.adapter and (hub_name(self.adapter) or TARGET_PLACEHOLDER)
        placeholder = f"BASE_OF_{TARGET_PLACEHOLDER}" if adapter else TARGET_PLACEHOLDER
        return ServedModel(hub_name(self.whole) or placeholder, adapter, self.lora_rank)


def drafts_per_round(head: HeadConfig) -> int:
    """Return the number of drafts that another engine should ask this head for.

    Other engines derive a block's size from this number. A block's rows attend to each other, so a shorter block
    would draft other tokens.
    """
    return head.max_depth or DRAFTS


def support_warning(format: str, head: HeadConfig, family: str) -> str | None:
    """Return a warning unless the engine that serves `format` is known to run this head for targets of `family`."""
    if isinstance(head, MtpConfig):  # both engines run the layers of all the families that we read
        return None
    if format == "sglang":  # even for EAGLE-1, the model's code must expose its embedding and its output layer
        engine, is_known = "SGLang", family in (_SGLANG_BLOCKS if isinstance(head, DFlashConfig) else _SGLANG_EAGLE)
    else:
        engine, is_known = "vLLM", family in _VLLM_TAPS or not head.has_taps
    if is_known:
        return None
    return f"{engine} is not known to run {head.head_type} heads for {family} targets. Check that your release does."


def serving_command(format: str, head: HeadConfig, location: str, model: ServedModel) -> str:
    """Return the command that serves the head at `location`, a folder or Hub name. vLLM serves speculators' layout."""
    return shlex.join((_sglang_words if format == "sglang" else _vllm_words)(head, location, model))


def _vllm_words(head: HeadConfig, location: str, model: ServedModel) -> list[str]:
    drafting: dict[str, Any] = {
        "method": head.head_type,
        "model": location,
        "num_speculative_tokens": drafts_per_round(head),
    }
    words = ["vllm", "serve", model.whole, "--speculative-config", json.dumps(drafting)]
    if model.adapter is not None:
        max_rank = next((rank for rank in _VLLM_LORA_RANKS if rank >= model.lora_rank), model.lora_rank)
        # The NAME=PATH form of this flag breaks on a path with a comma or an equals sign, so we use JSON.
        module = json.dumps({"name": ADAPTER_NAME, "path": model.adapter})
        words += ["--enable-lora", "--max-lora-rank", str(max_rank), "--lora-modules", module]
    return words


def _sglang_words(head: HeadConfig, location: str, model: ServedModel) -> list[str]:
    drafts = drafts_per_round(head)
    words = ["python", "-m", "sglang.launch_server", "--model-path", model.whole]
    algorithm = "NEXTN" if isinstance(head, MtpConfig) else head.head_type.upper()
    words += ["--speculative-algorithm", algorithm, "--speculative-draft-model-path", location]
    if not isinstance(head, DFlashConfig):
        words += ["--speculative-num-steps", str(drafts), "--speculative-eagle-topk", "1"]
    words += ["--speculative-num-draft-tokens", str(drafts + 1)]  # SGLang counts the root as a draft
    if isinstance(head, Eagle3Config) and head.sliding_window:  # SGLang reads only a block head's from its config
        words += ["--speculative-draft-window-size", str(head.sliding_window)]
    if model.adapter is not None:
        words += ["--enable-lora", "--lora-paths", f"{ADAPTER_NAME}={model.adapter}"]
    return words
