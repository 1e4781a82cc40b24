"""A model on disk or on the Hub: its config, tokenizer, generation defaults and weights."""

from __future__ import annotations

import hashlib
import itertools
import json
import os
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .adapter import Adapter, is_adapter
from .errors import UnavailableError, UserError, first_line
from .files import SHARD_INDEX, find_folder, open_safetensors, read_json, read_tensor, shard_of_tensor

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]


class ModelSource:
    """Construction reads the small files only, so that a wrong model is refused before its weights download."""

    def __init__(self, name: str | Path, trust_remote_code: bool = False) -> None:
        self.name = str(name)
        self.trust_remote_code = trust_remote_code
        patterns = _SMALL_FILES + ["*.py"] * trust_remote_code
        self.folder = find_folder(name, patterns)
        self.is_local = Path(name).expanduser().is_dir()
        self.adapter = Adapter(self.name, self.folder) if is_adapter(self.folder) else None
        self.base: ModelSource | None = None  # the model under the adapter
        self.config: Any
        if self.adapter is None:
            self.config = self._load_config()
        else:
            self.base = ModelSource(self.adapter.base_name, trust_remote_code)
            self.config = self.adapter.adapt_config(self.base.config)

    def _load_config(self) -> Any:
        from transformers import AutoConfig

        if read_json(self.folder / "config.json").get("format") == "drafthead":
            raise UserError(f"{self.name} is a head, not a model. Pass it as the head.")
        return self._load("config", AutoConfig, self.folder)

    def _load(self, what: str, loader: Any, path: str | Path, **options: Any) -> Any:
        try:
            return loader.from_pretrained(path, trust_remote_code=self.trust_remote_code, **options)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # transformers raises many kinds for a bad folder
            message = f"transformers cannot load the {what} of {self.name}: {first_line(error)}"
            raise UnavailableError(message) from error

    @property
    def recorded_name(self) -> str:
        """A name that still finds this model from another working directory."""
        return os.path.abspath(self.folder) if self.is_local else self.name

    @property
    def _name_for_transformers(self) -> str | Path:
        return self.folder if self.is_local else self.name

    @property
    def has_tokenizer(self) -> bool:
        if self.base and not (self.folder / "tokenizer_config.json").exists():
            return self.base.has_tokenizer
        return any(path.name.startswith(("tokenizer", "vocab", "tekken")) for path in self.folder.iterdir())

    @cached_property
    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        if self.base and not (self.folder / "tokenizer_config.json").exists():
            return self.base.tokenizer
        if not self.has_tokenizer:
            raise UserError(f"{self.name} has no tokenizer. Save one there with tokenizer.save_pretrained().")
        # transformers mends some published tokenizers, which it knows by their names and not by their cached folders.
        # And where mistral-common is installed it would prefer that backend, which has no chat template.
        return self._load("tokenizer", AutoTokenizer, self._name_for_transformers, mistral_format=False)

    @cached_property
    def tokenizer_fingerprint(self) -> str:
        return hashlib.sha256(json.dumps(sorted(self.tokenizer.get_vocab().items())).encode()).hexdigest()[:16]

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        if (path := self.folder / "generation_config.json").exists():
            return read_json(path)
        return self.base.generation_config if self.base else {}

    @cached_property
    def eos_token_ids(self) -> frozenset[int]:
        """The model's and the tokenizer's, as in vLLM: a chat fine-tune often updates only its tokenizer."""
        configured = self.generation_config.get("eos_token_id")
        for config in (self.config, self.config.get_text_config()):
            if configured is None:
                configured = getattr(config, "eos_token_id", None)
        ids = list(configured) if isinstance(configured, list | tuple) else [configured]
        return frozenset(token for token in [*ids, self.tokenizer.eos_token_id] if token is not None)

    @cached_property
    def _file_of_tensor(self) -> dict[str, Path]:
        """Empty unless the weights are safetensors under the usual file names."""
        if self.adapter is not None:
            paths = list(self.adapter.weights_folder.glob("adapter_model.safetensors"))
        elif getattr(self.config, "transformers_weights", None):
            paths = []
        elif (whole := find_folder(self.name, ["model.safetensors", SHARD_INDEX]) / "model.safetensors").exists():
            paths = [whole]
        else:
            shards = sorted(set(shard_of_tensor(whole.parent).values()))
            folder = find_folder(self.name, shards) if shards else whole.parent
            paths = [folder / shard for shard in shards]
        return {name: path for path in paths for name in open_safetensors(path).keys()}  # noqa: SIM118

    @cached_property
    def fingerprint(self) -> str | None:
        """A hash of three rows of every tensor: enough to tell fine-tunes apart, and quick at any size."""
        if not self._file_of_tensor:
            return None
        files = {path: open_safetensors(path) for path in set(self._file_of_tensor.values())}
        digest = hashlib.sha256(str(self.base and self.base.fingerprint).encode())
        for name, path in sorted(self._file_of_tensor.items()):
            digest.update(name.encode())
            for row in _sample_rows(files[path], name):
                digest.update(row.float().numpy().tobytes())
        return digest.hexdigest()[:16]

    def weights(self, dtype: torch.dtype) -> dict[str, Callable[[], Tensor]]:
        """A loader for each tensor, so that only one need be in host memory at a time. Each reads into memory."""
        # transformers renames tensors, as in a checkpoint of the layers alone, and finds a tied embedding.
        if self.adapter is not None or "model.embed_tokens.weight" not in self._file_of_tensor:
            return {name: tensor.detach for name, tensor in self.load_transformers(dtype).state_dict().items()}
        self._read_what_is_needed_later()
        return {name: partial(read_tensor, path, name) for name, path in self._file_of_tensor.items()}

    def load_transformers(self, dtype: torch.dtype, **options: Any) -> Any:
        """The frozen transformers model, with an adapter merged in."""
        self._read_what_is_needed_later()
        if self.adapter is not None and self.base is not None:
            base_model = self.base.load_transformers(dtype, **options)
            model = self.adapter.merge_into(base_model, self.config.get_text_config().vocab_size)
        else:
            model = self._load_whole_model(dtype, **options)
        return model.eval().requires_grad_(False)

    def _load_whole_model(self, dtype: torch.dtype, **options: Any) -> Any:
        from transformers import AutoModelForCausalLM

        path = self.folder if self._file_of_tensor else self._name_for_transformers
        model, report = self._load(
            "weights", AutoModelForCausalLM, path, dtype=dtype, output_loading_info=True, **options
        )
        if report["missing_keys"]:  # transformers would leave them random
            raise UserError(f"{self.name} lacks tensor {min(report['missing_keys'])}. Copy or download it again.")
        for tensor in itertools.chain(model.parameters(), model.buffers()):
            if tensor.is_cpu:  # those that needed no conversion are still mapped to their file
                tensor.data = tensor.data.clone()
        return model

    def _read_what_is_needed_later(self) -> None:
        """Once a model has loaded, its files may change or go."""
        _ = self.generation_config, self.fingerprint


def _sample_rows(file: Any, name: str) -> list[Tensor]:
    """A matrix's first, middle and last row, or all of a smaller tensor."""
    tensor = file.get_slice(name)
    shape = tensor.get_shape()
    if len(shape) < 2 or 0 in shape:
        return [file.get_tensor(name)]
    return [tensor[row] for row in (0, shape[0] // 2, shape[0] - 1)]
