"""The target of an export. This checks that the head fits it, and reads what the layouts need from it."""

from __future__ import annotations

import logging
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ...base.errors import UnavailableError, UserError
from ...base.files import SHARD_INDEX, find_folder, open_safetensors, read_json, read_tensor, shard_of_tensor
from ...base.models.gguf.source import GgufSource
from ...base.models.opening import open_model
from ...base.models.source import ModelSource
from ...base.models.weights import dequantized
from ..config import HeadConfig
from ..fit import check_fit
from .engines import ServedModel

logger = logging.getLogger(__name__)

EMBEDDING = "embed_tokens.weight"
OUTPUT_LAYER = "lm_head.weight"
# With any of these settings, an adapter holds more than the low-rank matrices that vLLM and SGLang apply.
_BEYOND_PLAIN_LORA = ("use_dora", "modules_to_save", "lora_bias", "layer_replication", "trainable_token_indices",
                      "alpha_pattern", "rank_pattern")  # fmt: skip


def open_checked_target(name: str, head_name: str, head: HeadConfig) -> ModelSource | None:
    """Open the target and check that the head fits it. If the target is unavailable, warn and return None."""
    try:
        source = open_model(name)
        check_fit(head_name, head, source)
    except UnavailableError as error:  # it is offline, gated or needs custom code; the head may still fit
        logger.warning("warning: the head was not checked against its target. %s", error)
        return None
    return source


class ExportTarget:
    def __init__(self, name: str, head_name: str, head: HeadConfig) -> None:
        """Open the target. Refuse it if the head does not fit it, or if the other engines could not serve it."""
        source = open_checked_target(name, head_name, head)
        self.name, self.served = name, ServedModel(name)
        self.family: str | None = None if source is None else source.config.model_type
        if source is not None and source.adapter is not None and source.base is not None:
            _check_plain_lora(source)
            self.served = ServedModel(source.base.name, name, source.adapter.settings.get("r", 8))
        self.model = self.served.whole
        self._gguf = source if isinstance(source, GgufSource) else None

    @cached_property
    def _config(self) -> dict[str, Any]:
        """Return the target's config as plain JSON, which can be read even for a model that needs custom code."""
        if self._gguf is not None:
            return self._gguf.config.to_dict() | {"architectures": [type(self._gguf.skeleton).__name__]}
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
        """Return the target's dtype, as SGLang will read it from the config."""
        return self._setting("dtype", "torch_dtype") or "float16"

    def read_embedding(self) -> Tensor:
        if (embedding := self._read(EMBEDDING)) is None:
            raise UserError(
                f"this layout needs {EMBEDDING} in safetensors, and {self.model} has none. Use --format vllm."
            )
        return embedding

    def read_output_layer(self) -> Tensor:
        """Read the output layer. A model with tied weights stores only its embedding, which is then returned."""
        weight = self._read(OUTPUT_LAYER)
        return self.read_embedding() if weight is None else weight

    def _read(self, ending: str) -> Tensor | None:
        """Read the tensor whose name has this ending, if there is one. Only the shard that holds it is downloaded."""
        if self._gguf is not None:
            readers = self._gguf.weights(torch.float32)
            return next((dequantized(read()) for name, read in readers.items() if name.endswith(ending)), None)
        shards = shard_of_tensor(find_folder(self.model, ["config.json", SHARD_INDEX]))
        shard = next((file for name, file in shards.items() if name.endswith(ending)), "model.safetensors")
        path = find_folder(self.model, [shard]) / shard
        names = open_safetensors(path).keys() if path.exists() else ()
        return next((read_tensor(path, name) for name in names if name.endswith(ending)), None)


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
