"""A model on disk or on the Hub: its config, tokenizer, generation defaults and weights."""

from __future__ import annotations

import copy
import hashlib
import itertools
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
from ..files import SHARD_INDEX, find_folder, open_safetensors, read_json, shard_of_tensor
from .adapter import Adapter, is_adapter
from .architecture import Matrix, auto_class, is_vocabulary_layer, matrices, text_decoder
from .stored_weights import (
    MatrixFinder,
    StoredWeights,
    can_dequantize,
    format_name,
    is_fp8,
    open_stored_weights,
    quantization_settings,
)
from .weights import ROUNDINGS, Weight, dequantized, round_weight

_CPU = torch.device("cpu")
_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]


class ModelSource:
    """A model that is open but not loaded.

    Opening reads only the small files, so that a wrong model is refused before its weights are downloaded.
    """

    def __init__(self, name: str | Path, trust_remote_code: bool = False, quantization: str | None = None) -> None:
        """Open the model. With `quantization`, such as "int8" or "q8_0", its matrices are rounded as they load."""
        self.name = str(name)
        self.trust_remote_code = trust_remote_code
        self.adapter: Adapter | None = None
        self.base: ModelSource | None = None  # the adapter's base model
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
        """Return the rounding to apply at load, or None if the checkpoint is to be run as it is stored."""
        stored = self.stored_quantization
        if asked is None or (asked == "fp8" and is_fp8(stored)):
            return None
        if stored and (is_fp8(stored) or not can_dequantize(stored)):
            raise UserError(f"{self.name} is quantized already ({format_name(stored)}). Drop quantization={asked}.")
        return asked

    @property
    def uses_schemes(self) -> bool:
        """Return whether some of the matrices are `BlockQuantized`, which a CPU runs on integer arithmetic."""
        return self.rounding in ROUNDINGS

    @property
    def as_flags(self) -> str:
        """Return the command-line flags that select this model and its rounding."""
        return shlex.join(["--target", self.name, *(["--quantization", self.rounding] if self.rounding else [])])

    @property
    def can_shard_while_loading(self) -> bool:
        """Return whether tensors can load in shards. Merging an adapter, rounding and dequantizing need them whole."""
        return not (self.base or self.rounding or self.stored_quantization)

    @property
    def config_bytes(self) -> bytes:
        """Return the JSON of the config as it is stored. For an adapter, return that of its base."""
        return ((self.base or self).folder / "config.json").read_bytes()

    @cached_property
    def skeleton(self) -> Any:
        """Build the unquantized transformers model on the meta device, which gives its structure without weights."""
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
        except Exception as error:  # transformers raises many kinds of error for a bad folder
            message = f"transformers cannot load the {what} of {self.name}: {first_line(error)}"
            raise UnavailableError(message) from error

    @property
    def recorded_name(self) -> str:
        """Return a name that still finds this model from another working directory."""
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
        # transformers corrects some published tokenizers, but recognises them only by name and not by cached folder. If
        # mistral-common is installed, it would also prefer that backend, which has no chat template.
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
        """Return the EOS tokens of both the model and the tokenizer, as vLLM does.

        A chat fine-tune often updates only its tokenizer.
        """
        configured = self.generation_config.get("eos_token_id")
        for config in (self.config, self.text_config):
            if configured is None:
                configured = getattr(config, "eos_token_id", None)
        ids = list(configured) if isinstance(configured, list | tuple) else [configured]
        return frozenset(token for token in [*ids, self.tokenizer.eos_token_id] if token is not None)

    @cached_property
    def _file_of_tensor(self) -> dict[str, Path]:
        """Map each tensor's name to its file. The map is empty unless the files are safetensors with usual names."""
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
        """Hash three rows of every tensor, which is enough to tell fine-tunes apart and is quick at any size.

        Any rounding is appended, as in "0123456789abcdef+int8". The result is None for weights in other kinds of file.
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

    @cached_property
    def _stored_weights(self) -> StoredWeights:
        if self.base is not None:
            return self.base._stored_weights
        return open_stored_weights(self.name, self._file_of_tensor, self.stored_quantization)

    def weights(self, dtype: torch.dtype, device: torch.device = _CPU) -> dict[str, Callable[[], Weight]]:
        """Return a reader for each weight, so that only one of them need be in host memory at a time.

        A reader gives the weight on `device` as the engine runs it: in its stored scheme, rounded, or in `dtype`.
        """
        self._cache_file_contents()
        readers: Mapping[str, Callable[[], Weight]] | None
        readers = None if self.adapter else self._stored_weights.readers(dtype)
        if readers is None:
            tensors = self.load_unrounded(dtype).state_dict()
            finder = MatrixFinder(self._stored_weights.quantized_matrices(dtype))
            readers = {name: partial(finder.as_stored, tensor) for name, tensor in tensors.items()}

        def read(name: str) -> Weight:
            weight = readers[name]()
            if not isinstance(weight, Tensor):
                return weight.to(device)
            weight = weight.to(device, dtype)
            if self.rounding and weight.ndim == 2:
                return round_weight(weight, self.rounding, is_vocabulary_layer(name))
            return weight

        return {name: partial(read, name) for name in readers}

    def describe_dequantizing(self, dtype: torch.dtype, keeps_schemes: bool) -> str | None:
        """Return a note for the user if the engine has to hold quantized weights in `dtype`, or else None."""
        if self.rounding not in ROUNDINGS or keeps_schemes:
            return None
        return f"{self.name} is rounded to {self.rounding}, but only a CPU's C kernels run it faster or in less memory."

    def quantize_matrices(self, model: Any) -> Iterator[tuple[Matrix, Weight]]:
        """Yield each matrix of a model from `load_unrounded` that the engine runs quantized, with its record.

        A matrix that is rounded at load is also overwritten with its rounded values.
        """
        dtype = model.get_input_embeddings().weight.dtype
        finder = MatrixFinder(() if self.rounding else self._stored_weights.quantized_matrices(dtype))
        if not (self.rounding or finder.by_first_row):
            return
        vocabulary = {module.weight for module in (model.get_input_embeddings(), model.get_output_embeddings())}
        in_layers = [matrix for matrix in matrices(text_decoder(model)) if matrix.parameter not in vocabulary]
        for matrix in [*in_layers, *(Matrix(parameter, False) for parameter in vocabulary)]:
            if matrix.parameter.is_meta:
                raise UserError(f"{self.name} does not fit on the GPUs, so it cannot be rounded. Drop quantization.")
            record: Weight
            if self.rounding:
                record = round_weight(matrix.weight, self.rounding, matrix.parameter in vocabulary)
            else:
                record = finder.as_stored(matrix.weight)
            if not isinstance(record, Tensor):
                if self.rounding:
                    matrix.weight.copy_(dequantized(record))
                yield matrix, record

    def load_transformers(self, dtype: torch.dtype, **options: Any) -> Any:
        """Load the frozen transformers model, with the weights' values as the engine runs them."""
        model = self.load_unrounded(dtype, **options)
        for _ in self.quantize_matrices(model) if self.rounding else ():
            pass
        return model

    def load_unrounded(self, dtype: torch.dtype, **options: Any) -> Any:
        """Load the frozen transformers model, dequantized and with any adapter merged in, but not yet rounded."""
        self._cache_file_contents()
        if self.adapter is not None and self.base is not None:
            base_model = self.base.load_unrounded(dtype, **options)
            model = self.adapter.merge_into(base_model, self.text_config.vocab_size)
        else:
            model = self._load_whole_model(dtype, **options)
        return model.eval().requires_grad_(False)

    def _load_whole_model(self, dtype: torch.dtype, **options: Any) -> Any:
        loader = auto_class(self.config)
        path: str | Path | None = self.folder if self._file_of_tensor else self._name_for_transformers
        if getattr(self.text_config, "attn_logit_softcapping", None):
            options["attn_implementation"] = "eager"  # the default implementation ignores the cap
        options |= self._stored_weights.loading_options(dtype, lambda: self.skeleton)
        if "state_dict" in options:  # only the model's own class takes tensors in place of a path
            loader, path = type(self.skeleton), None
        model, report = self._load("weights", loader, path, dtype=dtype, output_loading_info=True, **options)
        if report["missing_keys"]:  # transformers would leave them random
            raise UserError(f"{self.name} lacks tensor {min(report['missing_keys'])}. Copy or download it again.")
        model = self._stored_weights.finish_loading(model, dtype)
        for tensor in itertools.chain(model.parameters(), model.buffers()):
            if tensor.is_cpu:  # a tensor that needed no conversion is still mapped to its file
                tensor.data = tensor.data.clone()
        return model

    def _cache_file_contents(self) -> None:
        """Cache what is otherwise read on demand, since the files may change or be deleted once the model is loaded."""
        _ = self.generation_config, self.fingerprint


def _sample_rows(file: Any, name: str) -> list[Tensor]:
    """Return a matrix's first, middle and last row, or the whole of a tensor with fewer dimensions."""
    tensor = file.get_slice(name)
    shape = tensor.get_shape()
    if len(shape) < 2 or 0 in shape:
        return [file.get_tensor(name)]
    return [tensor[row] for row in (0, shape[0] // 2, shape[0] - 1)]
