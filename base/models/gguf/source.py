"""The `ModelSource` and the `StoredWeights` of a GGUF file."""

from __future__ import annotations

import copy
import hashlib
import json
import math
import os
from collections.abc import Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

from ...errors import UnavailableError, UserError
from ..architecture import auto_class
from ..source import ModelSource
from ..state_dicts import check_all_used
from ..stored_weights import Readers, StoredMatrix, StoredWeights
from ..weights import SCHEMES, Part, dequantized
from .config import ROPE_FACTORS, read_config, read_generation_config
from .file import FLOAT_TYPES, STAND_IN_NAME, GgufFile, StoredTensor
from .tokenizer import read_tokenizer

# These map the fused decoder's tensors from their names in the file to their names in transformers.
_OUTER_NAMES = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_LAYER_NAMES = {
    "attn_norm": "input_layernorm", "attn_q": "self_attn.q_proj", "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj", "attn_output": "self_attn.o_proj", "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm", "ffn_norm": "post_attention_layernorm", "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj", "ffn_down": "mlp.down_proj",
}  # fmt: skip


class GgufWeights(StoredWeights):
    """The tensors of a GGUF file. Matrices in one of `SCHEMES` stay quantized."""

    can_defer = False

    def __init__(self, file: GgufFile, head_dim: int) -> None:
        self.file, self.head_dim = file, head_dim

    def readers(self, dtype: torch.dtype) -> Readers:
        tensors = (tensor for tensor in self.file.tensors.values() if tensor.name != ROPE_FACTORS)
        return {_name_in_transformers(tensor.name): partial(self._read, tensor, dtype) for tensor in tensors}

    def _read(self, tensor: StoredTensor, dtype: torch.dtype) -> Part:
        """Read a tensor, and restore transformers' order of the rows of a Llama's queries and keys.

        llama.cpp rotates neighbouring channels, so its converter interleaves the two halves of each head.
        """
        weight, size = tensor.read(dtype), self.head_dim
        is_interleaved = self.file.architecture == "llama" and tensor.name.split(".")[-2:-1] in (["attn_q"], ["attn_k"])
        if not is_interleaved or weight.shape[0] % size:  # the loader reports a wrong shape
            return weight
        return weight[torch.arange(weight.shape[0]).view(-1, size // 2, 2).mT.flatten()]

    def quantized_matrices(self, dtype: torch.dtype) -> Iterator[StoredMatrix]:
        for tensor in self.file.tensors.values():
            if tensor.type in SCHEMES and len(tensor.shape) > 1:
                height = tensor.shape[-2]
                for first in range(0, tensor.rows, height):  # each expert of a stack is a matrix of its own
                    first_row = dequantized(tensor.read(dtype, range(first, first + 1)))[0]
                    yield StoredMatrix(first_row, partial(tensor.read, dtype, range(first, first + height)))


class GgufSource(ModelSource):
    def _open(self) -> None:
        self.file = GgufFile(Path(self.name).expanduser())
        self.folder, self.is_local = self.file.path.parent, True
        self.config = self.overrides.apply_to_config(read_config(self.file))
        self._quantized_types = sorted({tensor.type for tensor in self.file.tensors.values()} - FLOAT_TYPES.keys())

    def _rounding_for(self, asked: str | None) -> str | None:
        if asked is None or not self._quantized_types:
            return asked
        if self._quantized_types != [asked.upper()]:
            types = ", ".join(self._quantized_types)
            raise UserError(f"{self.name} is quantized already ({types}). Drop quantization={asked}.")
        return None

    @property
    def uses_schemes(self) -> bool:
        return super().uses_schemes or any(name in SCHEMES for name in self._quantized_types)

    @property
    def can_shard_while_loading(self) -> bool:
        return False

    @property
    def recorded_name(self) -> str:
        return os.path.abspath(self.file.path)

    @property
    def config_bytes(self) -> bytes:
        """Return the architecture's settings as the file states them, which no release of transformers can change."""
        prefix = f"{self.file.architecture}."
        settings = {key: value for key, value in self.file.metadata.items() if key.startswith(prefix)}
        return json.dumps(settings, sort_keys=True).encode()

    @property
    def has_tokenizer(self) -> bool:
        return "tokenizer.ggml.tokens" in self.file.metadata

    @cached_property
    def tokenizer(self) -> Any:
        return read_tokenizer(self.file)

    def _own_generation_config(self) -> dict[str, Any]:
        return read_generation_config(self.file)

    def _weights_hash(self) -> str:
        digest = hashlib.sha256()
        for name, tensor in sorted(self.file.tensors.items()):
            digest.update(f"{name} {tensor.type}".encode())
            for row in (0, tensor.rows // 2, tensor.rows - 1):
                digest.update(tensor.raw(range(row, row + 1)).numpy().tobytes())
        return digest.hexdigest()

    @cached_property
    def _stored_weights(self) -> StoredWeights:
        return GgufWeights(self.file, getattr(self.config, "head_dim", 0))

    def describe_dequantizing(self, dtype: torch.dtype, keeps_schemes: bool) -> str | None:
        kept = FLOAT_TYPES.keys() | (SCHEMES.keys() if keeps_schemes else set())
        tensors = [tensor for tensor in self.file.tensors.values() if tensor.type not in kept]
        if not tensors:
            return super().describe_dequantizing(dtype, keeps_schemes)
        types = ", ".join(sorted({tensor.type for tensor in tensors}))
        stored = sum(tensor.nbytes for tensor in tensors) / 2**20
        in_dtype = sum(math.prod(tensor.shape) for tensor in tensors) * dtype.itemsize / 2**20
        return (
            f"the {types} tensors of {self.name} are dequantized, so every step reads {in_dtype:,.0f} MiB of them "
            f"instead of {stored:,.0f} MiB. Only {', '.join(SCHEMES)} stay quantized, on a CPU's C kernels."
        )

    def _load_whole_model(self, dtype: torch.dtype, **options: Any) -> Any:
        from .quantizer import Reading

        reading = Reading(self.file)
        options |= {"config": copy.deepcopy(self.config), "quantization_config": reading.quantization_config()}
        with self.file.stand_in() as folder:
            model = self._from_pretrained(
                auto_class(self.config), folder, gguf_file=STAND_IN_NAME, dtype=dtype, **options
            )
        if reading.unused is None:  # the model would hold the stand-in's zeros
            raise UnavailableError("this release of transformers loads GGUF files in another way. Upgrade drafthead.")
        check_all_used(self.name, self.config, (), set(reading.unused) - {ROPE_FACTORS})
        return model


def _name_in_transformers(name: str) -> str:
    """Translate a tensor's name. An unknown name stays as it is, so that the loader refuses it."""
    match name.split("."):
        case ["blk", layer, part, kind] if part in _LAYER_NAMES:
            return f"model.layers.{layer}.{_LAYER_NAMES[part]}.{kind}"
        case [part, kind] if part in _OUTER_NAMES:
            return f"{_OUTER_NAMES[part]}.{kind}"
    return name
