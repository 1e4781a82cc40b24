"""A model on disk or on the Hub: its config, tokenizer, generation defaults and weights."""

from __future__ import annotations

import copy
import hashlib
import itertools
import logging
import os
import shlex
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..data.chat import tokenizer_fingerprint
from ..errors import UnavailableError, UserError, first_line
from ..files import SHARD_INDEX, find_folder, open_safetensors, read_json, read_tensor, shard_of_tensor
from .adapter import Adapter, is_adapter
from .architecture import Matrix, auto_class, matrices, text_decoder
from .eight_bit import round_rows
from .fp8_checkpoint import Fp8Checkpoint, is_fp8
from .quantized import can_dequantize, dequantizing_options, finish_dequantizing, format_name, quantization_settings
from .schemes import ROUNDINGS, Quantized, round_blocks
from .weights import Weight, widened

logger = logging.getLogger(__name__)
_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]


class ModelSource:
    """Construction reads the small files only, so that a wrong model is refused before its weights download."""

    def __init__(self, name: str | Path, trust_remote_code: bool = False, quantization: str | None = None) -> None:
        """With `quantization`, such as "int8" or "q8_0", this is the model with its matrices rounded to that."""
        self.name = str(name)
        self.trust_remote_code = trust_remote_code
        self.adapter: Adapter | None = None
        self.base: ModelSource | None = None  # the model under the adapter
        self.config: Any
        self._open()
        self.text_config = self.config.get_text_config()
        self.stored_quantization = quantization_settings(self.config)
        self.rounding = self._rounding_for(quantization)

    def _open(self) -> None:
        """Find the model, and read its config."""
        self.folder = find_folder(self.name, _SMALL_FILES + ["*.py"] * self.trust_remote_code)
        self.is_local = Path(self.name).expanduser().is_dir()
        if is_adapter(self.folder):
            self.adapter = Adapter(self.name, self.folder)
            self.base = ModelSource(self.adapter.base_name, self.trust_remote_code)
            self.config = self.adapter.adapt_config(self.base.config)
        else:
            self.config = self._load_config()

    def _rounding_for(self, asked: str | None) -> str | None:
        stored = self.stored_quantization
        if asked is None or (asked == "fp8" and is_fp8(stored)):
            return None
        if stored and (is_fp8(stored) or not can_dequantize(stored)):
            raise UserError(f"{self.name} is quantized already ({format_name(stored)}). Drop quantization={asked}.")
        return asked

    @property
    def uses_schemes(self) -> bool:
        """Whether some of its matrices are `Quantized`, which a CPU runs on integer arithmetic."""
        return self.rounding in ROUNDINGS

    @property
    def as_flags(self) -> str:
        """The flags that name this model in a command, with its rounding."""
        return shlex.join(["--target", self.name, *(["--quantization", self.rounding] if self.rounding else [])])

    @property
    def can_shard_while_loading(self) -> bool:
        """Merging an adapter, rounding and dequantizing all need whole tensors."""
        return not (self.base or self.rounding or self.stored_quantization)

    @property
    def config_bytes(self) -> bytes:
        """The config as it is stored, which is JSON. An adapter has its base's."""
        return ((self.base or self).folder / "config.json").read_bytes()

    @cached_property
    def skeleton(self) -> Any:
        """The transformers model on the meta device, unquantized: its structure, with no weights read."""
        config = copy.deepcopy(self.config)
        for each in (config, config.get_text_config()):
            vars(each).pop("quantization_config", None)
        try:
            with torch.device("meta"):
                return auto_class(config).from_config(config, trust_remote_code=self.trust_remote_code)
        except ValueError as error:
            if "Unrecognized configuration class" in str(error):
                raise UserError(f"{self.name} is a {config.model_type} model, not a causal language model.") from None
            raise UnavailableError(f"transformers cannot build {self.name}: {first_line(error)}") from error

    def _load_config(self) -> Any:
        from transformers import AutoConfig

        if not (self.folder / "config.json").exists() and (files := sorted(self.folder.glob("*.gguf"))):
            raise UserError(f"{self.name} is a folder of GGUF files. Name one of them, such as {files[0]}.")
        if read_json(self.folder / "config.json").get("format") == "drafthead":
            raise UserError(f"{self.name} is a head, not a model. Pass it as the head.")
        return self._load("config", AutoConfig, self.folder)

    def _load(self, what: str, loader: Any, path: str | Path | None, **options: Any) -> Any:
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
        return tokenizer_fingerprint(self.tokenizer)

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        if (path := self.folder / "generation_config.json").exists():
            return read_json(path)
        return self.base.generation_config if self.base else {}

    @cached_property
    def eos_token_ids(self) -> frozenset[int]:
        """The model's and the tokenizer's, as in vLLM: a chat fine-tune often updates only its tokenizer."""
        configured = self.generation_config.get("eos_token_id")
        for config in (self.config, self.text_config):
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
        """A hash of three rows of every tensor: enough to tell fine-tunes apart, and quick at any size.

        Any rounding follows it, as in "0123456789abcdef+int8".
        """
        if (weights_hash := self._weights_hash()) is None:
            return None
        return weights_hash[:16] + (f"+{self.rounding}" if self.rounding else "")

    def _weights_hash(self) -> str | None:
        if not self._file_of_tensor:
            return None
        files = {path: open_safetensors(path) for path in set(self._file_of_tensor.values())}
        digest = hashlib.sha256(str(self.base and self.base.fingerprint).encode())
        for name, path in sorted(self._file_of_tensor.items()):
            digest.update(name.encode())
            for row in _sample_rows(files[path], name):
                digest.update(row.float().numpy().tobytes())
        return digest.hexdigest()

    def weights(self, dtype: torch.dtype) -> Mapping[str, Callable[[], Tensor | Quantized]]:
        """A loader for each tensor before any rounding, so that only one need be in host memory at a time."""
        # transformers renames tensors, as in a checkpoint of the layers alone, and finds a tied embedding.
        has_usual_names = self.adapter is None and "model.embed_tokens.weight" in self._file_of_tensor
        if not has_usual_names or (self.stored_quantization and self._fp8 is None):
            return {name: tensor.detach for name, tensor in self.load_unrounded(dtype).state_dict().items()}
        self._read_what_is_needed_later()
        if self._fp8 is not None:
            return self._fp8.weights(dtype)
        return {name: partial(read_tensor, path, name) for name, path in self._file_of_tensor.items()}

    @cached_property
    def _fp8(self) -> Fp8Checkpoint | None:
        if self.base is not None:
            return self.base._fp8
        if not is_fp8(self.stored_quantization):
            return None
        if not self._file_of_tensor:
            raise UserError(f"{self.name} is an FP8 checkpoint without model.safetensors. Copy or download it again.")
        return Fp8Checkpoint(self.name, self._file_of_tensor, self.stored_quantization)

    def describe_dequantizing(self, dtype: torch.dtype, keeps_schemes: bool) -> str | None:
        """Say what the engine has to hold in `dtype` although it is quantized, if anything."""
        if self.rounding not in ROUNDINGS or keeps_schemes:
            return None
        return f"{self.name} is rounded to {self.rounding}, but only a CPU's C kernels run it faster or in less memory."

    def rounded(self, weight: Tensor, by_token: bool = False) -> Weight | None:
        """A matrix as `rounding` leaves it; None if it stays as it is.

        `by_token` marks the embedding and the output layer. They are more sensitive, and keep at least 8 bits.
        """
        if self.rounding in ROUNDINGS:
            return round_blocks(weight, "q8_0" if by_token else self.rounding)
        return round_rows(weight, self.rounding) if self.rounding and not by_token else None

    def narrowed(self, weight: Tensor, by_token: bool = False) -> Weight | None:
        """A matrix that `weights` gave, rounded or in the checkpoint's FP8; None if it stays as it is."""
        if self.rounding or by_token or self._fp8 is None:
            return self.rounded(weight, by_token)
        return self._fp8.recognise(weight)

    def _as_stored(self, weight: Tensor) -> Weight | None:
        """A matrix of transformers' model in the scheme that the checkpoint has it in, if any."""
        return None

    def round_in_place(self, model: Any) -> Iterator[tuple[Matrix, Weight]]:
        """Give the matrices of a model from `load_unrounded` the values of their narrow forms, and yield both."""
        if not (self.rounding or self._fp8 or self.uses_schemes):
            return
        of_tokens = {module.weight for module in (model.get_input_embeddings(), model.get_output_embeddings())}
        of_layers = [matrix for matrix in matrices(text_decoder(model)) if matrix.parameter not in of_tokens]
        for matrix in [*of_layers, *(Matrix(parameter, False) for parameter in of_tokens)]:
            if matrix.parameter.is_meta:
                raise UserError(f"{self.name} does not fit on the GPUs, so it cannot be rounded. Drop quantization.")
            narrow = self.narrowed(matrix.weight, by_token=matrix.parameter in of_tokens)
            if narrow is not None:
                matrix.weight.copy_(widened(narrow))
            elif not self.rounding:
                narrow = self._as_stored(matrix.weight)
            if narrow is not None:
                yield matrix, narrow

    def load_transformers(self, dtype: torch.dtype, **options: Any) -> Any:
        """The frozen transformers model, with an adapter merged in, and with the values that the engine runs."""
        model = self.load_unrounded(dtype, **options)
        for _ in self.round_in_place(model) if self.rounding else ():
            pass
        return model

    def load_unrounded(self, dtype: torch.dtype, **options: Any) -> Any:
        self._read_what_is_needed_later()
        if self.adapter is not None and self.base is not None:
            base_model = self.base.load_unrounded(dtype, **options)
            model = self.adapter.merge_into(base_model, self.text_config.vocab_size)
        else:
            model = self._load_whole_model(dtype, **options)
        return model.eval().requires_grad_(False)

    def _load_whole_model(self, dtype: torch.dtype, **options: Any) -> Any:
        loader, stored = auto_class(self.config), self.stored_quantization
        path: str | Path | None = self.folder if self._file_of_tensor else self._name_for_transformers
        dequantizes = self._fp8 is None and can_dequantize(stored)
        if getattr(self.text_config, "attn_logit_softcapping", None):
            options["attn_implementation"] = "eager"  # the default one leaves the cap out
        if self._fp8 is not None:  # transformers' own FP8 layers need a GPU, and round their inputs too
            loader, path = type(self.skeleton), None
            widened = {name: read() for name, read in self._fp8.weights(dtype).items()}
            options |= {"config": copy.deepcopy(self.skeleton.config), "state_dict": widened}
        elif dequantizes:
            logger.warning(
                "note: %s is quantized with %s, and loads dequantized: that takes %.1f GiB.",
                self.name, format_name(stored), self.skeleton.num_parameters() * dtype.itemsize / 2**30,
            )  # fmt: skip
            options |= dequantizing_options(stored)
        model, report = self._load("weights", loader, path, dtype=dtype, output_loading_info=True, **options)
        if report["missing_keys"]:  # transformers would leave them random
            raise UserError(f"{self.name} lacks tensor {min(report['missing_keys'])}. Copy or download it again.")
        if dequantizes:
            model = finish_dequantizing(model, stored, dtype)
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
