"""Which examples make up each step, and their tensors. A step's batch depends on its number alone."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ...base.errors import UserError
from ..progress import stage
from ..teacher.features import READING, EngineFeatures
from ..teacher.transformers_model import Teacher
from .examples import IGNORED

GROUPED_BATCHES = 32  # batches drawn together and then sorted by length
INFERENCE_TOKENS = 2048


@dataclass(frozen=True)
class TrainBatch:
    """Padded on the right, which causal attention ignores."""

    tokens: Tensor  # [B, T]
    marks: Tensor  # [B, T]
    features: Tensor  # [B, T, taps * H]
    final: Tensor  # [B, T, H]
    seeds: Sequence[int] = ()  # for what an objective draws: one an example, the same on any rank, and new each step


@dataclass(frozen=True)
class KeptFeatures:
    features: Tensor  # [T, taps * H]
    final: Tensor  # [T, H]


class Batches:
    def __init__(
        self,
        dataset: Any,
        teacher: Teacher,
        taps: Sequence[int],
        holdout: int,
        batch_size: int,
        seed: int,
        from_engine: EngineFeatures | None = None,
    ) -> None:
        """Without `from_engine`, the features are the teacher's."""
        self.from_engine = from_engine
        self.dataset, self.teacher, self.taps, self.batch_size, self.seed = dataset, teacher, taps, batch_size, seed
        self.lengths = dataset.data.column("length").to_numpy()
        usable = np.random.default_rng(seed).permutation(np.flatnonzero(self.lengths >= 3))
        if not len(usable):
            raise UserError("the target wrote nothing to learn from. Give it prompts with --data.")
        held = max(1, min(holdout, len(usable) // 10))
        self.held_out = usable[:held]
        self.training = usable[held:] if len(usable) > 1 else usable
        self.steps_per_epoch = -(-len(self.training) // batch_size)
        self.kept: dict[int, KeptFeatures] = {}
        self._epoch = functools.lru_cache(1)(self._plan_epoch)

    def _plan_epoch(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """The examples in the order in which they are cut into batches, and the order in which those are taken."""
        random = np.random.default_rng([self.seed, epoch])
        shuffled = random.permutation(self.training)
        group = np.arange(len(shuffled)) // (GROUPED_BATCHES * self.batch_size)
        by_group_then_length = np.lexsort((self.lengths[shuffled], group))
        return shuffled[by_group_then_length], random.permutation(self.steps_per_epoch)

    def indices(self, step: int) -> list[int]:
        """The global batch: examples of similar length."""
        epoch, step_in_epoch = divmod(step, self.steps_per_epoch)
        examples, batch_order = self._epoch(epoch)
        first = batch_order[step_in_epoch] * self.batch_size
        return examples[first : first + self.batch_size].tolist()

    def by_length(self, indices: np.ndarray) -> Iterator[list[int]]:
        """Groups for passes that need no gradient."""
        waiting = sorted(indices.tolist(), key=lambda index: self.lengths[index])
        while waiting:
            count = max(1, INFERENCE_TOKENS // self.lengths[waiting[-1]])
            yield waiting[-count:]
            del waiting[-count:]

    def feature_bytes(self) -> int:
        return int(self.lengths.sum()) * (len(self.taps) + 1) * self.teacher.weight[0].nbytes

    def keep_features(self) -> None:
        """Run the teacher once for all epochs, in an order that a resumed run repeats."""
        everything = np.union1d(self.training, self.held_out)
        with stage(READING, len(everything), "text") as reading:
            for group in self.by_length(everything):
                batch = self.load(group)
                for row, index in enumerate(group):
                    length = self.lengths[index]
                    self.kept[index] = KeptFeatures(
                        batch.features[row, :length].clone(), batch.final[row, :length].clone()
                    )
                reading.update(len(group))

    def marks(self, indices: list[int]) -> Tensor:
        return self._column(self.dataset[indices], "marks")

    def load(self, indices: list[int], step: int = 0) -> TrainBatch:
        """With no indices, a batch that counts for nothing, so that an idle rank still joins every collective."""
        rows = self.dataset[indices] if indices else {"tokens": [[0] * 3], "marks": [[IGNORED] * 3]}
        tokens, marks = self._column(rows, "tokens"), self._column(rows, "marks")
        if self.from_engine is not None:
            features, final = self.from_engine.of(rows["tokens"])
        elif indices and all(index in self.kept for index in indices):
            features = pad_sequence([self.kept[index].features for index in indices], batch_first=True)
            final = pad_sequence([self.kept[index].final for index in indices], batch_first=True)
        else:
            features, final = self.teacher.features(tokens, self.taps)
        seeds = [int(np.random.SeedSequence([self.seed, step, index]).generate_state(1)[0]) for index in indices or [0]]
        return TrainBatch(tokens, marks, features, final, seeds)

    def _column(self, rows: dict[str, list[list[int]]], name: str) -> Tensor:
        return pad_sequence([torch.tensor(row) for row in rows[name]], batch_first=True).to(self.teacher.device)
