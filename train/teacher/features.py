"""The cache of the target's features, which sits in front of whichever backend computes them.

The features of a text are one row per token: the tapped hidden states side by side, followed by the final hidden
state. A backend may leave out the row of the last token, from which nothing is learned. Shapes: B texts of up to T
tokens, and hidden size H.
"""

from __future__ import annotations

import hashlib
import os
import shutil
import tempfile
from array import array
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from ...base.models.architecture import FINAL
from ..progress import stage

Text = Sequence[int]
DISK_SHARE = 0.5  # The cache takes at most this share of the free disk space, to leave room for checkpoints.
INFERENCE_TOKENS = 2048  # A pass that needs no gradient takes about this many tokens.


class Features(NamedTuple):
    """The features of a batch of texts, padded on the right with zeros."""

    taps: Tensor  # [B, T, taps * H]
    final: Tensor  # [B, T, H]


class FeatureSource(Protocol):
    """Where training gets its features from."""

    device: torch.device

    def features_of(self, texts: Sequence[Text]) -> Features: ...


class FeatureBackend(Protocol):
    """A loaded copy of the target that computes features: the engine's or transformers'."""

    device: torch.device

    def compute_features(self, texts: Sequence[Text], taps: Sequence[int]) -> list[Tensor]:
        """Return the rows of each text. The last of `taps` is always FINAL."""

    def fill_cache(self, cache: FeatureCache, dataset: Any, advance: Callable[[int], Any]) -> None:
        """Put the dataset's features in the cache, and call `advance` with the number of texts after each pass."""


class MemoryStore:
    """Holds up to `room` bytes of features on the device that computed them."""

    def __init__(self, room: int = 0) -> None:
        self.room = room
        self.entries: dict[bytes, Tensor] = {}

    def put(self, key: bytes, rows: Tensor) -> None:
        self.entries[key] = rows.clone()  # A view would keep its whole batch alive.
        self.room -= rows.nbytes

    def get(self, key: bytes) -> Tensor:
        return self.entries[key]

    def close(self) -> None:
        self.entries.clear()


class DiskStore:
    """Holds float32 features in a temporary file, which takes no memory and disappears when the process ends."""

    def __init__(self, folder: Path, budget: int, ranks: int = 1) -> None:
        self.room = int(min(budget, DISK_SHARE * shutil.disk_usage(folder).free) / ranks)  # in bytes
        self.entries: dict[bytes, tuple[int, torch.Size]] = {}  # the offset and shape of each text's rows
        self._file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        self._end = 0

    def put(self, key: bytes, rows: Tensor) -> None:
        try:
            written = os.pwrite(self._file.fileno(), rows.contiguous().numpy().data, self._end)
        except OSError:
            written = 0
        if written < rows.nbytes:  # The disk is full, so the remaining features are recomputed when needed.
            self.room = 0
            return
        self.entries[key] = self._end, rows.shape
        self._end += written
        self.room -= written

    def get(self, key: bytes) -> Tensor:
        offset, shape = self.entries[key]
        rows = torch.empty(shape)
        self._file.seek(offset)
        self._file.readinto(rows.numpy().data)
        return rows

    def close(self) -> None:
        self._file.close()


class FeatureCache:
    """Returns features from its store, and has the backend compute the missing ones. By default it stores nothing."""

    def __init__(
        self, backend: FeatureBackend, head_taps: Sequence[int], store: MemoryStore | DiskStore | None = None
    ) -> None:
        self.backend, self.device, self.head_taps = backend, backend.device, head_taps
        self.taps = list(head_taps) if head_taps[-1] == FINAL else [*head_taps, FINAL]
        self.store = store or MemoryStore()

    def __contains__(self, text: Text) -> bool:
        return _key(text) in self.store.entries

    def put(self, text: Text, rows: Tensor) -> None:
        """Store the rows of a text if there is room for them."""
        if rows.nbytes <= self.store.room and text not in self:
            self.store.put(_key(text), rows)

    def features_of(self, texts: Sequence[Text]) -> Features:
        all_rows = [self.store.get(_key(text)) if text in self else None for text in texts]
        missing = [text for text, rows in zip(texts, all_rows) if rows is None]
        computed = iter(self.backend.compute_features(missing, self.taps) if missing else ())
        found = [next(computed) if rows is None else rows for rows in all_rows]

        width = found[0].shape[1]
        padded = found[0].new_zeros(len(texts), max(map(len, texts)), width)
        for index, (text, rows) in enumerate(zip(texts, found)):
            padded[index, : len(rows)] = rows
            self.put(text, rows)
        hidden_size = width // len(self.taps)
        return Features(padded[..., : len(self.head_taps) * hidden_size], padded[..., -hidden_size:])

    def fill(self, dataset: Any) -> None:
        """Compute the features of the whole dataset ahead of training, as far as there is room for them."""
        with stage("Computing the target's features", len(dataset), "text", phase="features") as progress:
            self.backend.fill_cache(self, dataset, progress.update)


def group_by_length(indices: np.ndarray, lengths: np.ndarray) -> Iterator[list[int]]:
    """Yield groups of examples of similar length, longest first, for passes that need no gradient."""
    waiting = sorted(indices.tolist(), key=lambda index: lengths[index])
    while waiting:
        count = max(1, INFERENCE_TOKENS // lengths[waiting[-1]])
        yield waiting[-count:]
        del waiting[-count:]


def _key(text: Text) -> bytes:
    return hashlib.sha256(array("q", text)).digest()
