"""The commands that serve a head, here and in other engines. `location` is the head's folder or Hub name."""

from __future__ import annotations

import json
import shlex
from typing import Any, NamedTuple

from ..config import HeadConfig
from .card import TARGET_STAND_IN, hub_name

DRAFTS = 3  # a round, for a head that drafts token by token
ADAPTER_NAME = "adapter"  # the model that clients ask for
_VLLM_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # the values that --max-lora-rank takes


class ServedModel(NamedTuple):
    """A target as vLLM and SGLang take it."""

    whole: str  # for an adapter, its base
    adapter: str | None = None
    lora_rank: int = 0

    def without_paths(self) -> ServedModel:
        adapter = self.adapter and (hub_name(self.adapter) or TARGET_STAND_IN)
        stand_in = f"BASE_OF_{TARGET_STAND_IN}" if adapter else TARGET_STAND_IN
        return ServedModel(hub_name(self.whole) or stand_in, adapter, self.lora_rank)


def drafts_elsewhere(head: HeadConfig) -> int:
    """Other engines size a block by its drafts. Its rows see each other, so a shorter one would draft other tokens."""
    return head.block_drafts if head.is_block else head.medusa_depth or DRAFTS


def own_commands(location: str, recorded_target: str | None) -> list[str]:
    """For a model card. The first serves the head."""
    head = shlex.quote(location) + ("" if hub_name(recorded_target) else f" --target {TARGET_STAND_IN}")
    return [f"serve-head {head}", f"eval-head {head}", f"export-head {head} --format vllm --output ../head-vllm"]


def serving_command(format: str, head: HeadConfig, location: str, model: ServedModel) -> str:
    """vLLM serves the speculators layout too."""
    return shlex.join((_sglang_words if format == "sglang" else _vllm_words)(head, location, model))


def _vllm_words(head: HeadConfig, location: str, model: ServedModel) -> list[str]:
    drafting: dict[str, Any] = {
        "method": head.head_type,
        "model": location,
        "num_speculative_tokens": drafts_elsewhere(head),
    }
    words = ["vllm", "serve", model.whole, "--speculative-config", json.dumps(drafting)]
    if model.adapter is not None:
        max_rank = next((rank for rank in _VLLM_LORA_RANKS if rank >= model.lora_rank), model.lora_rank)
        # Its NAME=PATH form breaks on a path with a comma or an equals sign.
        module = json.dumps({"name": ADAPTER_NAME, "path": model.adapter})
        words += ["--enable-lora", "--max-lora-rank", str(max_rank), "--lora-modules", module]
    return words


def _sglang_words(head: HeadConfig, location: str, model: ServedModel) -> list[str]:
    drafts = drafts_elsewhere(head)
    words = ["python", "-m", "sglang.launch_server", "--model-path", model.whole]
    words += ["--speculative-algorithm", head.head_type.upper(), "--speculative-draft-model-path", location]
    if not head.is_block:
        words += ["--speculative-num-steps", str(drafts), "--speculative-eagle-topk", "1"]
    words += ["--speculative-num-draft-tokens", str(drafts + 1)]  # it counts the root
    if model.adapter is not None:
        words += ["--enable-lora", "--lora-paths", f"{ADAPTER_NAME}={model.adapter}"]
    return words
