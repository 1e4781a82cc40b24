"""The target of an export: what the layouts need to know of it, and the commands that serve it elsewhere."""

from __future__ import annotations

import json
import logging
import shlex
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor

from ...base.errors import UnavailableError, UserError
from ...base.files import SHARD_INDEX, find_folder, open_safetensors, read_json, read_tensor, shard_of_tensor
from ...base.source import ModelSource
from ..config import HeadConfig
from ..fit import check_fit

logger = logging.getLogger(__name__)

DRAFTS = 3  # a round, in the printed commands
EMBEDDING = "embed_tokens.weight"
_USUAL_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
ADAPTER_NAME = "adapter"  # the model that clients ask for
_VLLM_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # the values that --max-lora-rank takes
# Settings with which an adapter is more than the low-rank matrices that vLLM and SGLang apply.
_BEYOND_PLAIN_LORA = ("use_dora", "modules_to_save", "lora_bias", "layer_replication", "trainable_token_indices",
                      "alpha_pattern", "rank_pattern")  # fmt: skip


class ExportTarget:
    def __init__(self, name: str, head_name: str, head: HeadConfig) -> None:
        """Refuses a target that the head does not fit, or that the other engines could not serve."""
        self.name = name
        self.model = name  # the whole model: for an adapter, its base
        self.lora_rank: int | None = None
        try:
            source = ModelSource(name)
            if source.adapter is not None and source.base is not None:
                _check_plain_lora(source)
                self.model, self.lora_rank = source.base.name, source.adapter.settings.get("r", 8)
            check_fit(head_name, head, source)
            if (family := source.config.model_type) not in _USUAL_FAMILIES:
                logger.warning("note: other engines run heads for some families only. Check that %s is one.", family)
        except UnavailableError as error:  # offline, gated, or with code of its own: the head may still be right
            logger.warning("warning: the head was not checked against its target. %s", error)

    @cached_property
    def _config(self) -> dict[str, Any]:
        """Read as plain JSON, which works for models with code of their own too."""
        return read_json(find_folder(self.model, ["config.json"]) / "config.json")

    def _setting(self, *names: str) -> Any:
        sections = (self._config.get("text_config") or {}, self._config)
        return next((section[name] for section in sections for name in names if section.get(name)), None)

    @property
    def architectures(self) -> list[str]:
        return self._config.get("architectures") or []

    @property
    def num_layers(self) -> int:
        return self._setting("num_hidden_layers", "n_layer") or 0

    @property
    def dtype(self) -> str:
        """As SGLang will read it."""
        return self._setting("dtype", "torch_dtype") or "float16"

    def read_embedding(self) -> Tensor:
        """Downloads only the shard that holds it."""
        shards = shard_of_tensor(find_folder(self.model, ["config.json", SHARD_INDEX]))
        shard = next((file for name, file in shards.items() if name.endswith(EMBEDDING)), "model.safetensors")
        path = find_folder(self.model, [shard]) / shard
        for name in open_safetensors(path).keys() if path.exists() else ():
            if name.endswith(EMBEDDING):
                return read_tensor(path, name)
        raise UserError(f"speculators needs {EMBEDDING} in safetensors, and {self.model} has none. Use --format vllm.")

    def vllm_command(self, head: HeadConfig, folder: Path) -> str:
        drafting = {
            "method": head.head_type,
            "model": str(folder),
            "num_speculative_tokens": head.medusa_depth or DRAFTS,
        }
        words = ["vllm", "serve", self.model, "--speculative-config", json.dumps(drafting)]
        if self.lora_rank is not None:
            max_rank = next((rank for rank in _VLLM_LORA_RANKS if rank >= self.lora_rank), self.lora_rank)
            # Its NAME=PATH form breaks on a path with a comma or an equals sign.
            module = json.dumps({"name": ADAPTER_NAME, "path": self.name})
            words += ["--enable-lora", "--max-lora-rank", str(max_rank), "--lora-modules", module]
        return shlex.join(words)

    def sglang_command(self, head: HeadConfig, folder: Path) -> str:
        words = ["python", "-m", "sglang.launch_server", "--model-path", self.model]
        words += ["--speculative-algorithm", head.head_type.upper(), "--speculative-draft-model-path", str(folder)]
        words += ["--speculative-num-steps", str(DRAFTS), "--speculative-eagle-topk", "1"]
        words += ["--speculative-num-draft-tokens", str(DRAFTS + 1)]
        if self.lora_rank is not None:
            words += ["--enable-lora", "--lora-paths", f"{ADAPTER_NAME}={self.name}"]
        return shlex.join(words)


def _check_plain_lora(source: ModelSource) -> None:
    assert source.adapter is not None and source.base is not None
    settings = source.adapter.settings
    extras = [name for name in _BEYOND_PLAIN_LORA if settings.get(name)]
    if settings.get("peft_type", "LORA") != "LORA":
        extras.append(settings["peft_type"])
    if settings.get("bias", "none") != "none":
        extras.append("trained biases")
    if source.text_config.vocab_size != source.base.text_config.vocab_size:
        extras.append("a resized vocabulary")
    if source.base.adapter is not None:
        extras.append("another adapter as its base")
    if extras:
        raise UserError(
            f"{source.name} uses {extras[0]}, and other engines serve plain LoRA adapters only. Merge it with peft's "
            "merge_and_unload(), save it with its tokenizer, and name that folder with --target."
        )
