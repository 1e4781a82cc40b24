"""A model on disk or on the Hub: its config, tokenizer, generation defaults and weights."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .errors import UserError, first_line
from .files import adapter_base, find_folder, open_safetensors, read_json, shard_of_tensor

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]
_WEIGHT_FILES = ["model*.safetensors"]


class ModelSource:
    """Construction reads the small files only, so that a wrong model is refused before its weights download."""

    def __init__(self, name: str | Path, trust_remote_code: bool = False) -> None:
        self.name = str(name)
        self.trust_remote_code = trust_remote_code
        patterns = _SMALL_FILES + ["*.py"] * trust_remote_code
        self.folder = find_folder(name, patterns)
        self.base: ModelSource | None = None  # set when `name` is a LoRA adapter
        if (self.folder / "adapter_config.json").exists() and not any(self.folder.glob("model*.safetensors*")):
            self.base = ModelSource(adapter_base(self.folder, name), trust_remote_code)
        self.config: Any = self.base.config if self.base else self._load_config()

    def _load_config(self) -> Any:
        from transformers import AutoConfig

        if read_json(self.folder / "config.json").get("format") == "drafthead":
            raise UserError(f"{self.name} is a head, not a model. Pass it as the head.")
        return self._load("config", AutoConfig)

    def _load(self, what: str, loader: Any, **options: Any) -> Any:
        try:
            path = options.pop("path", self.folder)
            return loader.from_pretrained(path, trust_remote_code=self.trust_remote_code, **options)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # transformers raises many kinds for a bad folder
            raise UserError(f"transformers cannot load the {what} of {self.name}: {first_line(error)}") from error

    @property
    def recorded_name(self) -> str:
        """A name that still finds this model from another working directory."""
        return os.path.abspath(self.folder) if Path(self.name).expanduser().is_dir() else self.name

    @property
    def has_tokenizer(self) -> bool:
        own = any(path.name.startswith(("tokenizer", "vocab", "tekken")) for path in self.folder.iterdir())
        return own or (self.base is not None and self.base.has_tokenizer)

    @cached_property
    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        if self.base and not (self.folder / "tokenizer_config.json").exists():
            return self.base.tokenizer
        if not any(path.name.startswith(("tokenizer", "vocab", "tekken")) for path in self.folder.iterdir()):
            raise UserError(f"{self.name} has no tokenizer. Save one there with tokenizer.save_pretrained().")
        return self._load("tokenizer", AutoTokenizer)

    @cached_property
    def tokenizer_fingerprint(self) -> str:
        return hashlib.sha256(json.dumps(sorted(self.tokenizer.get_vocab().items())).encode()).hexdigest()[:16]

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        path = self.folder / "generation_config.json"
        return read_json(path) if path.exists() else self.base.generation_config if self.base else {}

    @cached_property
    def eos_token_ids(self) -> frozenset[int]:
        ids = self.generation_config.get("eos_token_id")
        if ids is None:
            ids = getattr(self.config, "eos_token_id", None)
        if ids is None:
            ids = self.tokenizer.eos_token_id
        return frozenset([ids] if isinstance(ids, int) else ids or ())

    @cached_property
    def _files(self) -> dict[str, Any]:
        """The open safetensors file for each tensor name; empty if the weights have another format."""
        folder = find_folder(self.name, ["adapter_model.*"] if self.base else _WEIGHT_FILES)
        names = ["adapter_model.safetensors" if self.base else "model.safetensors"]
        if not (folder / names[0]).exists():
            names = sorted(set(shard_of_tensor(folder).values()))
        files = [open_safetensors(folder / name) for name in names]
        return {name: file for file in files for name in file.keys()}  # noqa: SIM118

    @cached_property
    def fingerprint(self) -> str | None:
        """A hash of three rows of every tensor: enough to tell fine-tunes apart, and quick at any size."""
        if not self._files:
            return None
        digest = hashlib.sha256(str(self.base and self.base.fingerprint).encode())
        for name, file in sorted(self._files.items()):
            tensor = file.get_slice(name)
            shape = tensor.get_shape()
            rows = [tensor[row] for row in (0, shape[0] // 2, shape[0] - 1)] if shape[1:] else [file.get_tensor(name)]
            digest.update(b"".join([name.encode(), *(row.float().numpy().tobytes() for row in rows)]))
        return digest.hexdigest()[:16]

    def weights(self, dtype: torch.dtype) -> dict[str, Callable[[], Tensor]]:
        """A loader for each tensor, so that only one need be in host memory at a time."""
        if self.base or not self._files:
            return {name: tensor.detach for name, tensor in self.load_transformers(dtype).state_dict().items()}
        return {name: partial(file.get_tensor, name) for name, file in self._files.items()}

    def load_transformers(self, dtype: torch.dtype, **options: Any) -> Any:
        """The frozen transformers model, with an adapter merged in."""
        from transformers import AutoModelForCausalLM

        if self.base is None:
            path = self.folder if self._files else self.name
            model, loaded = self._load(
                "weights", AutoModelForCausalLM, path=path, dtype=dtype, output_loading_info=True, **options
            )
            if loaded["missing_keys"]:  # transformers would leave them random
                raise UserError(f"{self.name} lacks tensor {min(loaded['missing_keys'])}. Copy or download it again.")
            return model.eval().requires_grad_(False)
        try:
            from peft import PeftModel
        except ImportError:
            raise UserError(f"{self.name} is a LoRA adapter, which needs peft: pip install peft") from None
        model = PeftModel.from_pretrained(self.base.load_transformers(dtype, **options), self.name, torch_device="cpu")
        return model.merge_and_unload().eval().requires_grad_(False)
