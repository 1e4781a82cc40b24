"""The target's features from our own engine: kept as it writes the replies, or else from its prefill.

On exact kernels both ways give the same bits, so what is kept changes a run's speed and never its weights.
"""

from __future__ import annotations

import hashlib
import logging
import os
import shutil
import tempfile
from array import array
from collections.abc import Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ...base.models.architecture import FINAL
from ...kernels.rows import CausalRows
from ...serve.targets.protocol import Target, run_from_start
from .transformers_model import Teacher

logger = logging.getLogger(__name__)
DEFAULT_BUDGET = 16  # GiB
DISK_SHARE = 0.5  # of the free space, whatever the budget: checkpoints come first
READING = "Reading the target's features"
# Against transformers, and relative to a token's features: in float32, and with inputs rounded to 8 bits.
LARGEST_ERROR, LARGEST_NARROW_ERROR = 0.01, 0.1


class FeatureFile:
    """Features by text, in a file without a name: it takes none of the process's memory, and goes when that ends."""

    def __init__(self, folder: Path, budget: int, ranks: int = 1) -> None:
        self.room = int(min(budget, DISK_SHARE * shutil.disk_usage(folder).free) / ranks)  # bytes
        self._file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        self._offsets: dict[bytes, int] = {}
        self._end = 0

    def __contains__(self, text: Sequence[int]) -> bool:
        return _key(text) in self._offsets

    def put(self, text: Sequence[int], features: Tensor) -> None:
        """Does nothing once the budget or the disk is full."""
        if text in self or features.nbytes > self.room:
            return
        try:
            written = os.pwrite(self._file.fileno(), features.contiguous().numpy().data, self._end)
        except OSError:
            written = 0
        if written < features.nbytes:
            self.room = 0
            return
        self._offsets[_key(text)] = self._end
        self._end, self.room = self._end + written, self.room - written

    def get(self, text: Sequence[int], width: int) -> Tensor:
        """[T - 1, width], in float32."""
        features = torch.empty(len(text) - 1, width)
        self._file.seek(self._offsets[_key(text)])
        self._file.readinto(features.numpy().data)
        return features

    def close(self) -> None:
        self._file.close()


def _key(text: Sequence[int]) -> bytes:
    return hashlib.sha256(array("q", text)).digest()


class EngineFeatures:
    """A text's last token has none, as the engine never ran it, and nothing is learned from them."""

    def __init__(self, target: Target, head_taps: Sequence[int], kept: FeatureFile) -> None:
        self.target, self.head_taps, self.kept = target, head_taps, kept
        self.taps = list(head_taps) if head_taps[-1] == FINAL else [*head_taps, FINAL]
        self._hidden_size = target.hidden_size

    def of(self, texts: Sequence[Sequence[int]]) -> tuple[Tensor, Tensor]:
        """As `Teacher.features`: the taps [B, T, taps * H] and the final states [B, T, H], padded with zeros."""
        padded = pad_sequence([F.pad(self.of_text(text), (0, 0, 0, 1)) for text in texts], batch_first=True)
        return padded[..., : len(self.head_taps) * self._hidden_size], padded[..., -self._hidden_size :]

    def of_text(self, text: Sequence[int]) -> Tensor:
        if text in self.kept:
            return self.kept.get(text, len(self.taps) * self._hidden_size)
        tokens = torch.tensor(text[:-1])
        rows = CausalRows.build(tokens.new_zeros(1, 1), [0], [len(tokens)], page_size=len(tokens))
        with torch.no_grad():
            _, features = run_from_start(self.target, tokens, rows, self.taps)
        assert features is not None
        self.kept.put(text, features)
        return features

    def has_room_for(self, tokens: int) -> bool:
        return tokens * len(self.taps) * self._hidden_size * 4 <= self.kept.room

    def agree_with(self, teacher: Teacher, text: Sequence[int]) -> bool:
        """A family may do something between the engine's final state and its output layer, such as scale it."""
        ours = self.of([text])
        theirs = teacher.features(torch.tensor([text]), self.head_taps)
        errors = [
            ((one - other).norm(dim=-1) / other.norm(dim=-1))[0, :-1].median() for one, other in zip(ours, theirs)
        ]
        if max(errors) <= (LARGEST_NARROW_ERROR if self.target.precision.is_narrow else LARGEST_ERROR):
            return True
        logger.warning("note: the engine's features differ from transformers' by %.0f%%.", 100 * max(errors))
        return False
