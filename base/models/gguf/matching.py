"""Finding a transformers model's matrices in the GGUF file that it was loaded from, so that they can stay quantized."""

from __future__ import annotations

from collections import defaultdict

import torch
from torch import Tensor

from ..schemes import SCHEMES, Quantized
from ..weights import Segments, join_rows
from .file import GgufFile, StoredTensor


class MatrixFinder:
    """Each family renames, joins and reorders tensors by rules of its own, so they are recognised by their content.

    A matrix's first row names the stored matrices that may start there, and a comparison of all rows settles it.
    """

    def __init__(self, file: GgufFile, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._by_first_row: dict[bytes, list[tuple[StoredTensor, range]]] = defaultdict(list)
        for tensor in file.tensors.values():
            if tensor.type in SCHEMES and len(tensor.shape) > 1:
                height = tensor.shape[-2]
                for first in range(0, tensor.rows, height):  # each expert of a stack
                    first_row = self._read(tensor, range(first, first + 1)).widen()[0]
                    self._by_first_row[_key(first_row)].append((tensor, range(first, first + height)))

    def _read(self, tensor: StoredTensor, rows: range) -> Quantized:
        matrix = tensor.read(self._dtype, rows)
        assert isinstance(matrix, Quantized)
        return matrix

    def find(self, weight: Tensor) -> Quantized | Segments | None:
        """`weight` as the file stores it; None unless it consists of whole quantized matrices."""
        rows, parts, done = weight.flatten(0, -2), [], 0
        while done < len(rows):
            candidates = (self._read(*place) for place in self._by_first_row.get(_key(rows[done]), ()))
            matches = (_in_order_of(rows[done : done + each.shape[0]], each) for each in candidates)
            if (part := next((match for match in matches if match is not None), None)) is None:
                return None
            parts.append(part)
            done += part.shape[0]
        joined = join_rows(parts)
        assert not isinstance(joined, Tensor)
        if weight.ndim == 2:
            return joined
        return joined.as_stack(len(weight)) if isinstance(joined, Quantized) else None


def _in_order_of(wanted: Tensor, stored: Quantized) -> Quantized | None:
    """`stored` with its rows in the order of `wanted`; None if they are not the same rows."""
    values = stored.widen()
    if values.equal(wanted):
        return stored
    place_of = {_key(row): at for at, row in enumerate(values)}
    order = [place_of.get(_key(row)) for row in wanted]
    return None if None in order else stored[torch.tensor(order)]


def _key(row: Tensor) -> bytes:
    return (row.float() + 0.0).numpy().tobytes()  # adding zero turns -0 into 0
