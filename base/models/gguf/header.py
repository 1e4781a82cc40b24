"""Finding the parts of a GGUF file's header, and writing a stand-in file that has a header but no weights.

The readers in transformers and in the gguf package map the file, so they die of SIGBUS if it is cut short. They are
only ever given the stand-in, which nobody else can change.
"""

from __future__ import annotations

import math
import os
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

MAGIC = b"GGUF"
_STRING, _ARRAY = 8, 9
_VALUE_BYTES = {0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}  # by the number of the type


class TensorEntry(NamedTuple):
    name: str
    shape: tuple[int, ...]  # in PyTorch's order
    type: Any  # a GGMLQuantizationType
    offset: int  # from the start of the file
    nbytes: int


class Header(NamedTuple):
    metadata_count: int
    metadata: bytes  # as in the file
    alignment: int
    tensors: list[TensorEntry]


class _Cursor:
    def __init__(self, file: BinaryIO) -> None:
        self.file, self.size = file, os.fstat(file.fileno()).st_size

    def take(self, count: int) -> bytes:
        if count > self.size or len(data := self.file.read(count)) < count:
            raise ValueError("it is shorter than its header says")
        return data

    def number(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def string(self) -> bytes:
        return self.take(self.number(8))

    def value(self, kind: int) -> bytes:
        """Move past a value. Return its bytes, unless it is an array of strings."""
        if kind == _STRING:
            return self.string()
        kind, count = (self.number(4), self.number(8)) if kind == _ARRAY else (kind, 1)
        if kind in _VALUE_BYTES:
            return self.take(count * _VALUE_BYTES[kind])
        if kind != _STRING or count > self.size // 8:
            raise ValueError(f"its metadata holds {count} values of type {kind}")
        for _ in range(count):
            self.string()
        return b""


def read_header(file: BinaryIO) -> Header:
    """Read the header, or raise `ValueError` with the reason why the file is damaged."""
    from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

    cursor = _Cursor(file)
    if cursor.take(4) != MAGIC:
        raise ValueError("it does not start with GGUF's magic bytes")
    if (version := cursor.number(4)) not in (2, 3):
        raise ValueError(f"it has version {version}, and only 2 and 3 are read")
    tensor_count, metadata_count = cursor.number(8), cursor.number(8)
    start, alignment = file.tell(), 32
    for _ in range(metadata_count):
        if not (key := cursor.string()):  # as in a download that was allocated but not filled
            raise ValueError("its metadata has a key without a name")
        value = cursor.value(cursor.number(4))
        if key == b"general.alignment":
            alignment = int.from_bytes(value, "little") or alignment
    length = file.tell() - start
    file.seek(start)
    metadata, listed = cursor.take(length), []
    for _ in range(tensor_count):
        name, dimensions = cursor.string().decode(), cursor.number(4)
        if not 1 <= dimensions <= 4:
            raise ValueError(f"tensor {name} has {dimensions} dimensions")
        shape = tuple(reversed([cursor.number(8) for _ in range(dimensions)]))
        listed.append((name, shape, GGMLQuantizationType(cursor.number(4)), cursor.number(8)))
    data_start, tensors = file.tell() + -file.tell() % alignment, []
    for name, shape, kind, offset in listed:
        block, block_bytes = GGML_QUANT_SIZES[kind]
        nbytes = math.prod(shape) // block * block_bytes
        if not nbytes or shape[-1] % block:
            raise ValueError(f"tensor {name} is incomplete")
        if data_start + offset + nbytes > cursor.size:
            raise ValueError("it is shorter than its header says")
        tensors.append(TensorEntry(name, shape, kind, data_start + offset, nbytes))
    return Header(metadata_count, metadata, alignment, tensors)


def write_stand_in(path: Path, parts: Sequence[Header]) -> None:
    """Write the first part's metadata and a list of all parts' tensors, which share one hole in place of their data."""
    first, tensors = parts[0], [tensor for part in parts for tensor in part.tensors]
    with path.open("wb") as file:
        file.write(MAGIC + struct.pack("<IQQ", 3, len(tensors), first.metadata_count) + first.metadata)
        for tensor in tensors:
            name, shape = tensor.name.encode(), tensor.shape[::-1]
            layout = f"<Q{len(name)}sI{len(shape)}QIQ"
            file.write(struct.pack(layout, len(name), name, len(shape), *shape, tensor.type, 0))
        file.truncate(file.tell() + first.alignment + max((tensor.nbytes for tensor in tensors), default=0))
