"""Reading the metadata and the tensors of a GGUF file, which may be split into parts."""

from __future__ import annotations

import contextlib
import hashlib
import math
import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...errors import UserError, first_line
from ...files import FileVersion
from ..weights import SCHEMES, BlockQuantized, dequantized
from .blocks import read_blocks
from .header import MAGIC, Header, read_header, write_stand_in

FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
STAND_IN_NAME = "model.gguf"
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
    file: FileVersion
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
        return self.file.read(self.offset + rows.start * row_bytes, len(rows) * row_bytes).view(len(rows), row_bytes)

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
                    f"{self.file.path} holds tensors of type {self.type}, which the gguf package cannot dequantize. "
                    "Use a file of another type, such as Q4_K_M."
                ) from None
        if not (weight.scales if isinstance(weight, BlockQuantized) else weight).isfinite().all():
            raise _damaged(self.file.path, f"tensor {self.name} holds NaN or infinity")
        if len(self.shape) == 1:
            return dequantized(weight)[0]
        return weight


class GgufFile:
    """An open GGUF file. Opening reads no tensor, but checks that all parts are whole and hold a language model."""

    def __init__(self, path: Path) -> None:
        """Open the model. If it is split, `path` may be any of its parts."""
        self.parts = _find_parts(path)
        self.path, self._headers = self.parts[0], list[Header]()
        self.tensors: dict[str, StoredTensor] = {}
        for part in self.parts:
            self._add_part(FileVersion.of(part))
        self.metadata = self._read_metadata()
        self._check_kind()
        self._check_complete()

    def _add_part(self, version: FileVersion) -> None:
        with version.opened() as file:
            try:
                header = read_header(file)
            except ValueError as error:
                raise _damaged(version.path, first_line(error)) from error
        self._headers.append(header)
        for name, shape, kind, offset, nbytes in header.tensors:
            if name in self.tensors:
                raise _damaged(version.path, f"the model has tensor {name} twice")
            self.tensors[name] = StoredTensor(name, version, kind.name, shape, offset, nbytes)

    def _read_metadata(self) -> dict[str, Any]:
        from transformers.integrations.gguf import read_gguf_metadata

        with self.stand_in() as folder:
            try:
                return read_gguf_metadata(str(folder / STAND_IN_NAME), ["tokenizer.ggml.tokens"])[0]
            except ValueError as error:
                if "general.architecture" not in str(error):
                    raise _damaged(self.path, first_line(error)) from error
                raise UserError(
                    f"{self.path} is a GGUF file that names no architecture. If it is a later part of a model, give "
                    "the parts their own names back, NAME-00001-of-0000N.gguf and so on. Otherwise copy or download "
                    "it again."
                ) from error

    @property
    def architecture(self) -> str:
        return self.metadata["general.architecture"]

    @property
    def header_hash(self) -> bytes:
        tensors = [(tensor.name, tensor.shape) for tensor in self.tensors.values()]
        return hashlib.sha256(self._headers[0].metadata + repr(tensors).encode()).digest()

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
    def stand_in(self) -> Iterator[Path]:
        """Provide a temporary folder for transformers to read, whose only file has this model's header but no weights.

        The file is named `STAND_IN_NAME`. It lists the tensors of all parts, since transformers reads no split models.
        """
        with tempfile.TemporaryDirectory(prefix="drafthead-") as folder:
            write_stand_in(Path(folder, STAND_IN_NAME), self._headers)
            yield Path(folder)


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
