"""The cache of the target's features, which sits in front of whichever backend computes them.

The features of a text are one row per token: the tapped hidden states side by side, followed by the final hidden
state. A backend may leave out the row of the last token, from which nothing is learned. Shapes: B texts of up to T
tokens, and hidden size H.

Of a long text, only the rows at some positions may be wanted. The target still reads all that comes before them.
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
from ..data.excerpts import WHOLE_EXAMPLES, WHOLE_UP_TO, Excerpts
from ..progress import stage

Text = Sequence[int]
Positions = np.ndarray | None  # They are in order. None stands for all the positions of a text.
DISK_SHARE = 0.5  # The cache takes at most this share of the free disk space, to leave room for checkpoints.
INFERENCE_TOKENS = 2048  # A pass that needs no gradient takes about this many tokens.


class Features(NamedTuple):
    """The features of a batch of texts, padded on the right with zeros."""

    taps: Tensor  # [B, T, taps * H]
    final: Tensor  # [B, T, H]


class FeatureSource(Protocol):
    """Where training gets its features from."""

    device: torch.device

    def features_of(self, texts: Sequence[Text], positions: Sequence[Positions] = ()) -> Features: ...


class FeatureBackend(Protocol):
    """A loaded copy of the target that computes features: the engine's or transformers'."""

    device: torch.device

    def compute_features(self, texts: Sequence[Text], taps: Sequence[int]) -> list[Tensor]:
        """Return the rows of each text. The last of `taps` is always FINAL."""

    def compute_excerpt(self, text: Text, taps: Sequence[int], positions: np.ndarray) -> Tensor:
        """Return the rows at these positions, without holding those of the whole text."""

    def fill_cache(self, cache: FeatureCache, dataset: Any, excerpts: Excerpts, advance: Callable[[int], Any]) -> None:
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
        self._positions: dict[bytes, np.ndarray] = {}  # of each text that is stored only in part

    def __contains__(self, text: Text) -> bool:
        return _key(text) in self.store.entries

    def holds(self, text: Text, positions: Positions) -> bool:
        key = _key(text)
        if key not in self._positions:
            return key in self.store.entries
        return positions is not None and bool(np.isin(positions, self._positions[key]).all())

    def put(self, text: Text, rows: Tensor, positions: Positions = None) -> None:
        """Store the rows at these positions of a text, if there is room for them."""
        if rows.nbytes > self.store.room or self.holds(text, positions):
            return
        key = _key(text)
        self.store.entries.pop(key, None)
        self._positions.pop(key, None)
        self.store.put(key, rows)
        if positions is not None and key in self.store.entries:
            self._positions[key] = positions

    def put_ending(self, count: int | None, text: Text, rows: Tensor) -> None:
        """Take all the rows of a text, and store those of its last `count` tokens. None stores them all."""
        if count is None or len(text) <= max(count, WHOLE_UP_TO):
            self.put(text, rows)
        else:
            self.put(text, rows[len(text) - count :], np.arange(len(text) - count, len(text)))

    def _get(self, text: Text, positions: Positions) -> Tensor:
        key = _key(text)
        if positions is not None and key in self._positions:
            positions = np.searchsorted(self._positions[key], positions)
        return rows_at(self.store.get(key), positions)

    def features_of(self, texts: Sequence[Text], positions: Sequence[Positions] = ()) -> Features:
        """Return the features of each text at its `positions`, which by default are all."""
        wanted = list(zip(texts, positions or [None] * len(texts), strict=True))
        stored = [self._get(*each) if self.holds(*each) else None for each in wanted]
        missing = [each for each, rows in zip(wanted, stored) if rows is None]
        computed = iter(compute_rows(self.backend, missing, self.taps))
        found = [next(computed) if rows is None else rows for rows in stored]

        width, longest = found[0].shape[1], max(len(text if own is None else own) for text, own in wanted)
        padded = found[0].new_zeros(len(texts), longest, width)
        for index, ((text, own), rows) in enumerate(zip(wanted, found)):
            padded[index, : len(rows)] = rows
            if text not in self:
                self.put(text, rows, own)
        hidden_size = width // len(self.taps)
        return Features(padded[..., : len(self.head_taps) * hidden_size], padded[..., -hidden_size:])

    def fill(self, dataset: Any, excerpts: Excerpts = WHOLE_EXAMPLES) -> None:
        """Compute the features of the whole dataset ahead of training, as far as there is room for them."""
        with stage("Computing the target's features", len(dataset), "text", phase="features") as progress:
            self.backend.fill_cache(self, dataset, excerpts, progress.update)


def compute_rows(
    backend: FeatureBackend, wanted: Sequence[tuple[Text, Positions]], taps: Sequence[int]
) -> list[Tensor]:
    """Compute the whole texts in one batch, and the excerpts one by one."""
    whole = [text for text, positions in wanted if positions is None]
    computed = iter(backend.compute_features(whole, taps) if whole else ())
    return [next(computed) if own is None else backend.compute_excerpt(text, taps, own) for text, own in wanted]


def rows_at(rows: Tensor, positions: Positions, start: int = 0) -> Tensor:
    """Select among consecutive rows, of which the first has the position `start`. Other positions are left out."""
    if positions is None:
        return rows
    return rows[torch.from_numpy(positions[(positions >= start) & (positions < start + len(rows))] - start)]


def group_by_length(indices: np.ndarray, lengths: np.ndarray) -> Iterator[list[int]]:
    """Yield groups of examples of similar length, longest first, for passes that need no gradient."""
    waiting = sorted(indices.tolist(), key=lambda index: lengths[index])
    while waiting:
        count = max(1, INFERENCE_TOKENS // lengths[waiting[-1]])
        yield waiting[-count:]
        del waiting[-count:]


def _key(text: Text) -> bytes:
    return hashlib.sha256(array("q", text)).digest()
