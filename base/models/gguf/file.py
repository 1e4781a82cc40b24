"""Reading the metadata and the tensors of a GGUF file, which may be split into parts."""

from __future__ import annotations

import contextlib
import functools
import math
import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...errors import UserError, first_line
from ..weights import SCHEMES, BlockQuantized, dequantized
from .blocks import read_blocks

MAGIC = b"GGUF"
FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
LINK_NAME = "model.gguf"
_PART_NAME = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5})(?P<suffix>\.gguf)?", re.IGNORECASE)


def is_gguf(name: str | Path) -> bool:
    """Return whether `name` is a file with GGUF's suffix or its magic bytes. Ollama's files have no suffix."""
    path = Path(name).expanduser()
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return path.suffix.lower() == ".gguf" or file.read(len(MAGIC)) == MAGIC


@dataclass(frozen=True)
class StoredTensor:
    """The place, type and shape of one tensor in a GGUF file."""

    name: str
    path: Path
    type: str  # such as "F16" or "Q4_K"
    shape: tuple[int, ...]  # in PyTorch's order
    offset: int
    nbytes: int

    @property
    def rows(self) -> int:
        """Count the rows, including those of all experts in a stack."""
        return math.prod(self.shape[:-1])

    def raw(self, rows: range | None = None) -> Tensor:
        """Read the bytes [rows, bytes per row]. They are copied, so later changes to the file cannot affect them."""
        rows, row_bytes = rows or range(self.rows), self.nbytes // self.rows
        data = np.fromfile(self.path, np.uint8, len(rows) * row_bytes, offset=self.offset + rows.start * row_bytes)
        if len(data) < len(rows) * row_bytes:
            raise _damaged(self.path, f"it ends within tensor {self.name}")
        return torch.from_numpy(data).view(len(rows), row_bytes)

    def read(self, dtype: torch.dtype, rows: range | None = None) -> Tensor | BlockQuantized:
        """Read a vector, or a matrix [rows, inputs], in `dtype`. Only matrices in `SCHEMES` stay quantized."""
        import gguf

        raw = self.raw(rows)
        weight: Tensor | BlockQuantized
        if self.type in SCHEMES:
            scheme = SCHEMES[self.type]
            weight = read_blocks(raw.unflatten(1, (self.shape[-1] // scheme.block, -1)), scheme, dtype)
        elif self.type in FLOAT_TYPES:
            weight = raw.view(FLOAT_TYPES[self.type]).to(dtype)
        else:
            try:
                weight = torch.from_numpy(gguf.dequantize(raw.numpy(), gguf.GGMLQuantizationType[self.type])).to(dtype)
            except NotImplementedError:
                raise UserError(
                    f"{self.path} holds tensors of type {self.type}, which the gguf package cannot dequantize. "
                    "Use a file of another type, such as Q4_K_M."
                ) from None
        if not (weight.scales if isinstance(weight, BlockQuantized) else weight).isfinite().all():
            raise _damaged(self.path, f"tensor {self.name} holds NaN or infinity")
        if len(self.shape) == 1:
            return dequantized(weight)[0]
        return weight


class GgufFile:
    """An open GGUF file. Opening reads no tensor, but checks that all parts are whole and hold a language model."""

    def __init__(self, path: Path) -> None:
        """Open the model. If it is split, `path` may be any of its parts."""
        self.parts = _find_parts(path)
        self.path, self.metadata = self.parts[0], _read_metadata(self.parts[0])
        self._check_kind()
        self.tensors = {tensor.name: tensor for part in self.parts for tensor in _list_tensors(part, version_of(part))}
        self._check_complete()

    @property
    def architecture(self) -> str:
        return self.metadata["general.architecture"]

    def setting(self, key: str) -> Any:
        """Return one of the architecture's own settings, such as "block_count", or None if the file lacks it."""
        return self.metadata.get(f"{self.architecture}.{key}")

    def _check_kind(self) -> None:
        kind = self.metadata.get("general.type", "model")
        if kind == "mmproj" or self.architecture == "clip":
            raise UserError(
                f"{self.path} is a multimodal projector (mmproj), not a language model. Give the model's own GGUF file."
            )
        if kind == "adapter":
            raise UserError(
                f"{self.path} is a LoRA adapter, not a whole model. Merge it into its base with llama.cpp's "
                "llama-export-lora, and give the result."
            )
        if kind != "model":
            raise UserError(f"{self.path} is a GGUF of type {kind!r}, not a model. Give the model's own GGUF file.")

    def _check_complete(self) -> None:
        count = self.metadata.get("split.count") or 1
        if count != len(self.parts):
            raise UserError(
                f"{self.path} is one of {count} parts, but its name does not lead to the others. "
                f"Name them NAME-00001-of-{count:05}.gguf and so on, in one folder."
            )
        expected = self.metadata.get("split.tensors.count", len(self.tensors))
        if expected != len(self.tensors):
            raise _damaged(self.path, f"its parts hold {len(self.tensors)} tensors instead of {expected}")
        if not self.tensors:
            raise UserError(f"{self.path} holds no tensors. Give the GGUF file of a whole model.")

    @contextlib.contextmanager
    def isolated_folder(self, with_all_tensors: bool = False) -> Iterator[Path]:
        """Provide a temporary folder that holds only this model, named `LINK_NAME`, for transformers to load.

        transformers would otherwise read other files beside it too. It cannot read split models, so the parts are
        copied into one file if `with_all_tensors` is set.
        """
        with tempfile.TemporaryDirectory(prefix="drafthead-") as folder:
            if with_all_tensors and len(self.parts) > 1:
                _merge(self.parts, self.architecture, Path(folder, LINK_NAME))
            else:
                Path(folder, LINK_NAME).symlink_to(self.path.resolve())
            yield Path(folder)


def version_of(path: Path) -> tuple[int, ...]:
    """Return a cache key that changes whenever the file does."""
    status = path.stat()
    return status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns


def _damaged(path: Path, cause: str) -> UserError:
    return UserError(f"{path} is a truncated or damaged GGUF file ({cause}). Copy or download it again.")


def _find_parts(path: Path) -> list[Path]:
    if not (match := _PART_NAME.fullmatch(path.name)):
        return [path]
    count, parts = int(match["count"]), []
    for number in range(1, count + 1):
        parts.append(path.with_name(f"{match['stem']}-{number:05}-of-{count:05}{match['suffix'] or ''}"))
        if not parts[-1].is_file():
            raise UserError(f"{parts[-1]} is missing: it is part {number} of this GGUF model. Copy or download it.")
    return parts or [path]


def _read_metadata(path: Path) -> dict[str, Any]:
    """Use transformers' reader, which is quick and stops at a damaged length. The gguf package would loop on one."""
    from transformers.integrations.gguf import read_gguf_metadata

    try:
        return read_gguf_metadata(str(path), ["tokenizer.ggml.tokens"])[0]
    except OSError:
        raise
    except Exception as error:  # damaged bytes can raise anything
        if "general.architecture" in str(error):
            raise UserError(
                f"{path} is a GGUF file that names no architecture. If it is a later part of a model, give the parts "
                "their own names back, NAME-00001-of-0000N.gguf and so on. Otherwise copy or download it again."
            ) from error
        raise _damaged(path, first_line(error).removeprefix(f"{path} ").rstrip(".")) from error


@functools.lru_cache(64)  # a run opens its target several times, and a large vocabulary takes seconds to read
def _list_tensors(path: Path, version: tuple[int, ...]) -> list[StoredTensor]:
    from gguf import GGUFReader

    try:
        listed = GGUFReader(path).tensors
    except Exception as error:
        is_short = "reshape" in str(error) or "array" in str(error)
        raise _damaged(path, "it is shorter than its header says" if is_short else first_line(error)) from error
    tensors = []
    for each in listed:
        shape = tuple(reversed(each.shape.tolist()))
        if not each.n_bytes or each.data.nbytes != each.n_bytes:
            raise _damaged(path, f"tensor {each.name} is incomplete")
        tensors.append(StoredTensor(each.name, path, each.tensor_type.name, shape, each.data_offset, each.n_bytes))
    return tensors


def _merge(parts: list[Path], architecture: str, whole: Path) -> None:
    from gguf import GGUFReader, GGUFWriter

    readers, writer = [GGUFReader(part) for part in parts], GGUFWriter(whole, architecture)
    for key, field in readers[0].fields.items():
        if not key.startswith(("GGUF.", "split.", "general.architecture", "general.alignment")) and field.data:
            writer.add_key_value(key, field.contents(), *field.types[:2])
    for tensor in (tensor for reader in readers for tensor in reader.tensors):
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
