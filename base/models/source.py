"""A model on disk or on the Hub: its config, tokenizer, generation defaults and weights."""

from __future__ import annotations

import copy
import hashlib
import os
import shlex
import shutil
import tempfile
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..data.chat import tokenizer_fingerprint
from ..errors import UnavailableError, UserError, first_line
from ..files import TensorOnDisk, find_folder, open_safetensors, read_json, read_tensors
from .adapter import Adapter, is_adapter
from .architecture import Matrix, all_matrices, auto_class, is_vocabulary_layer, vocabulary_matrices
from .deferred import defer_matrices
from .mtp import refuse_assistant
from .overrides import GENERATION_FILE, Overrides
from .state_dicts import check_all_used, read_shards, without_mtp_layer, without_values
from .stored_weights import (
    ACTIVATION_SCALES,
    MatrixFinder,
    StoredWeights,
    can_dequantize,
    format_name,
    is_fp8,
    open_stored_weights,
    quantization_settings,
)
from .tokenizer import is_tekken, processor_template
from .weights import ROUNDINGS, Weight, dequantized, round_weight

_CPU = torch.device("cpu")
_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]


class ModelSource:
    """A model that is open but not loaded.

    Opening reads only the small files, so that a wrong model is refused before its weights are downloaded.
    """

    def __init__(
        self,
        name: str | Path,
        trust_remote_code: bool = False,
        quantization: str | None = None,
        overrides: Overrides | None = None,
    ) -> None:
        """Open the model. With `quantization`, such as "int8" or "q8_0", its matrices are rounded as they load."""
        self.name = str(name)
        self.trust_remote_code, self.overrides = trust_remote_code, overrides or Overrides()
        self.adapter: Adapter | None = None
        self.base: ModelSource | None = None  # the adapter's base model
        self.config: Any
        self.stored_quantization: dict[str, Any] = {}
        self._open()
        self.text_config = self.config.get_text_config()
        self.rounding = self._rounding_for(quantization)

    def _open(self) -> None:
        """Find the model, and read its config."""
        self.folder = find_folder(self.name, _SMALL_FILES + ["*.py"] * self.trust_remote_code)
        self.is_local = Path(self.name).expanduser().is_dir()
        if is_adapter(self.name, self.folder):
            self.adapter = Adapter(self.name, self.folder)
            self.base = ModelSource(
                self.adapter.base_name, self.trust_remote_code, None, Overrides(self.overrides.config)
            )
            self.config = self.adapter.adapt_config(self.base.config)
            self.stored_quantization = self.base.stored_quantization
        else:
            self.config = self.overrides.apply_to_config(self._load_config())
            self.stored_quantization = quantization_settings(self.config, self.folder)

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
    def is_quantized(self) -> bool:
        """Return whether the matrices are stored quantized, or are rounded as they load."""
        return bool(self.rounding or self.stored_quantization or self.uses_schemes)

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
        if not (self.folder / "config.json").exists() and (self.folder / "params.json").exists():
            raise UserError(
                f"{self.name} is in Mistral's or Meta's own format (params.json), which transformers does not load. "
                "Use the model's release for transformers, which has a config.json, or a GGUF file."
            )
        saved = read_json(self.folder / "config.json")
        if saved.get("format") == "drafthead":
            raise UserError(f"{self.name} is a head, not a model. Pass it as the head.")
        refuse_assistant(self.name, saved)
        if saved.get("model_type") == "mimo" and not self.trust_remote_code:  # its code only adds an MTP layer to Qwen2
            return AutoConfig.for_model(
                "qwen2", **{key: saved[key] for key in saved.keys() - {"model_type", "auto_map"}}
            )
        return self._load("config", AutoConfig, self.folder)

    def _load(self, what: str, loader: Any, path: str | Path | None, **options: Any) -> Any:
        try:
            return loader.from_pretrained(path, trust_remote_code=self.trust_remote_code, **options)
        except (torch.OutOfMemoryError, UserError):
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
        # transformers corrects some published tokenizers, but recognises them only by name and not by cached folder.
        # For Mistral's, it is the other way round: given a name, it asks the Hub, and so decides differently offline.
        path, options = self._name_for_transformers, {}
        if is_tekken(self.folder, self.config):
            path, options = self.folder, {"fix_mistral_regex": True}
        # If mistral-common is installed, transformers would prefer that backend, which has no chat template.
        tokenizer = self._load("tokenizer", AutoTokenizer, path, mistral_format=False, **options)
        if not tokenizer.chat_template:
            base_template = self.base and processor_template(self.base.folder)
            tokenizer.chat_template = processor_template(self.folder) or base_template
        return tokenizer

    @cached_property
    def tokenizer_fingerprint(self) -> str:
        return tokenizer_fingerprint(self.tokenizer)

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        """Return the generation settings in force, with the keys of generation_config.json."""
        return self.overrides.apply_to_generation(self._own_generation_config())

    def _own_generation_config(self) -> dict[str, Any]:
        from transformers import GenerationConfig

        if (path := self.folder / GENERATION_FILE).exists():
            return read_json(path)
        if self.base:
            return self.base.generation_config
        # Older models keep these settings in config.json, often beside all the defaults, which say nothing.
        saved, defaults = read_json(self.folder / "config.json"), GenerationConfig._get_default_generation_params()
        return {key: saved[key] for key in defaults if saved.get(key, defaults[key]) != defaults[key]}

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
        if not all(token is None or type(token) is int for token in ids):
            raise UserError(f"the eos_token_id of {self.name} must be one or more token ids, not {configured!r}.")
        return frozenset(token for token in [*ids, self.tokenizer.eos_token_id] if token is not None and token >= 0)

    @cached_property
    def _tensors(self) -> dict[str, TensorOnDisk]:
        """List the tensors by name. There are none unless the files are safetensors with usual names."""
        if self.adapter is not None:
            path = self.adapter.weights_folder / "adapter_model.safetensors"
            return open_safetensors(path) if path.exists() else {}
        if getattr(self.config, "transformers_weights", None):
            return {}
        return read_shards(self.name, "model.safetensors", open_safetensors)

    @cached_property
    def fingerprint(self) -> str | None:
        """Hash three rows of every tensor, which is enough to tell fine-tunes apart and is quick at any size.

        Any rounding is appended, as in "0123456789abcdef+int8". The result is None for weights in other kinds of file.
        """
        if (weights_hash := self._weights_hash()) is None:
            return None
        return weights_hash[:16] + (f"+{self.rounding}" if self.rounding else "")

    def forgo_fingerprint(self) -> None:
        """Treat the fingerprint as unknown, so that asking for it neither downloads nor reads the weights."""
        vars(self)["fingerprint"] = None

    def _weights_hash(self) -> str | None:
        if not self._tensors:
            return None
        digest = hashlib.sha256(str(self.base and self.base.fingerprint).encode())
        for name, tensor in sorted(self._tensors.items()):
            digest.update(name.encode())
            for row in _sample_rows(tensor):
                digest.update(row.float().numpy().tobytes())
        return digest.hexdigest()

    @cached_property
    def _stored_weights(self) -> StoredWeights:
        if self.base is not None:
            return self.base._stored_weights
        return open_stored_weights(self.name, self._tensors, self.stored_quantization)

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

    def matrix_quantizer(self, model: Any) -> Callable[[Iterable[Matrix]], dict[int, Weight]]:
        """Return a function that takes some of the model's matrices, and finds those that the engine runs quantized.

        It returns their records by the ids of their parameters. A matrix that is rounded at load is also overwritten
        with its rounded values.
        """
        dtype = model.get_input_embeddings().weight.dtype
        finder = MatrixFinder(() if self.rounding else self._stored_weights.quantized_matrices(dtype))
        vocabulary = {matrix.parameter for matrix in vocabulary_matrices(model)}

        def record_of(matrix: Matrix) -> Weight:
            if matrix.parameter.is_meta:
                raise UserError(f"{self.name} does not fit on the GPUs, so it cannot be rounded. Drop quantization.")
            if not self.rounding:
                return finder.as_stored(matrix.weight)
            record = round_weight(matrix.weight, self.rounding, matrix.parameter in vocabulary)
            matrix.weight.copy_(dequantized(record))
            return record

        def quantize(given: Iterable[Matrix]) -> dict[int, Weight]:
            distinct = {id(matrix.parameter): matrix for matrix in given}
            records = {key: record_of(matrix) for key, matrix in distinct.items()}
            return {key: record for key, record in records.items() if not isinstance(record, Tensor)}

        return quantize

    def load_transformers(self, dtype: torch.dtype, **options: Any) -> Any:
        """Load the frozen transformers model, with the weights' values as the engine runs them."""
        model = self.load_unrounded(dtype, **options)
        if self.rounding:
            quantize = self.matrix_quantizer(model)
            for matrix in all_matrices(model):
                quantize([matrix])
        return model

    def load_deferred(self, dtype: torch.dtype) -> Any:
        """Load the model as `load_unrounded` does, but with `DeferredTensor`s for matrices if the format allows it."""
        if self.adapter is not None or not self._stored_weights.can_defer:
            return self.load_unrounded(dtype)
        self._cache_file_contents()
        state_dict = defer_matrices(self._state_dict(dtype))
        model = self._from_pretrained(type(self.skeleton), None, state_dict=state_dict, dtype=dtype)
        return model.eval().requires_grad_(False)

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
        from transformers.integrations import is_deepspeed_zero3_enabled

        options |= self._stored_weights.loading_options(dtype, self.skeleton)
        if self.stored_quantization.get("quant_method") == "torchao":  # it reads the files' metadata itself
            with tempfile.TemporaryDirectory(prefix="drafthead-") as copied:
                shutil.copytree(self.folder, copied, dirs_exist_ok=True)
                return self._from_pretrained(type(self.skeleton), Path(copied), dtype=dtype, **options)
        state_dict = self._state_dict(dtype)
        if is_deepspeed_zero3_enabled() and torch.distributed.is_initialized() and torch.distributed.get_rank():
            state_dict = without_values(state_dict)  # the first rank reads them for all
        model = self._from_pretrained(type(self.skeleton), None, state_dict=state_dict, dtype=dtype, **options)
        return self._stored_weights.finish_loading(model, dtype)

    def check_tensors(self, dtype: torch.dtype) -> None:
        """Refuse missing or unused tensors without reading any. Under ZeRO-3, transformers reports no unused ones."""
        options = {"state_dict": without_values(self._state_dict(dtype)), "device_map": {"": "meta"}}
        self._from_pretrained(type(self.skeleton), None, dtype=dtype, use_kernels=False, **options)

    def _state_dict(self, dtype: torch.dtype) -> dict[str, Tensor]:
        """Return the checkpoint's tensors. If transformers were given the folder, it would map the files."""
        state_dict = self._stored_weights.state_dict(dtype)
        if not state_dict:
            file_name = getattr(self.config, "transformers_weights", None) or "pytorch_model.bin"
            state_dict = read_shards(self.name, file_name.removesuffix(".index.json"), read_tensors)
        if not state_dict:
            raise UnavailableError(
                f"{self.name} has no weights that transformers loads: no model.safetensors, pytorch_model.bin or index "
                "of shards. Copy or download it again, in transformers' format."
            )
        prefix = self.skeleton.base_model_prefix  # transformers adds this to a name if that makes it fit
        if twice := [key for key in state_dict if f"{prefix}.{key}" in state_dict and not is_vocabulary_layer(key)]:
            raise UserError(f"{self.name} has both {twice[0]} and {prefix}.{twice[0]}. Remove the stale one.")
        return without_mtp_layer(state_dict, self.skeleton)

    def _from_pretrained(self, loader: Any, path: Path | None, **options: Any) -> Any:
        """Load the model with transformers, and refuse it unless that used exactly the checkpoint's tensors."""
        if getattr(self.text_config, "attn_logit_softcapping", None):
            options["attn_implementation"] = "eager"  # the default implementation ignores the cap
        if "config" not in options:
            options["config"] = copy.deepcopy(self.skeleton.config)
        model, report = self._load("weights", loader, path, output_loading_info=True, **options)
        model.name_or_path = model.config.name_or_path = self.name
        unused = [key for key in report["unexpected_keys"] if not key.endswith(ACTIVATION_SCALES)]
        check_all_used(self.name, self.config, report["missing_keys"], unused)
        return model

    def _cache_file_contents(self) -> None:
        """Cache what is otherwise read on demand, since the files may change or be deleted once the model is loaded."""
        _ = self.generation_config, self.fingerprint


def _sample_rows(tensor: TensorOnDisk) -> list[Tensor]:
    """Return a matrix's first, middle and last row, or the whole of a tensor with fewer dimensions."""
    shape = tensor.shape
    if len(shape) < 2 or 0 in shape:
        return [tensor.read()]
    return [tensor[row].read() for row in (0, shape[0] // 2, shape[0] - 1)]
