"""Which examples make up each step, and their tensors. A step's batch depends only on the step's number."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ...base.data.conversations import Dialogue
from ...base.data.row_requests import RowRequest
from ...base.errors import UserError
from ..teacher.features import FeatureSource, group_by_length
from .examples import IGNORED, PROMPT, REPLY
from .excerpts import WHOLE_EXAMPLES, Excerpts
from .shards import usable_examples
from .split import split_by_conversation, split_by_position

GROUPED_BATCHES = 32  # This many batches are drawn together and then sorted by length, to reduce padding.


@dataclass(frozen=True)
class TrainBatch:
    """A batch of B examples, padded on the right to T tokens. Causal attention ignores the padding."""

    tokens: Tensor  # [B, T]
    marks: Tensor  # [B, T]
    features: Tensor  # [B, T, taps * H]
    final: Tensor  # [B, T, H]
    # One seed per example, for an objective's random choices. It is the same on every rank, and new at each step.
    seeds: Sequence[int] = ()


class Batches:
    """Splits a dataset into held-out and training examples, and loads them with their features."""

    def __init__(
        self,
        dataset: Any,
        features: FeatureSource,
        holdout: int,
        batch_size: int,
        seed: int,
        conversations: np.ndarray | None = None,
        excerpts: Excerpts = WHOLE_EXAMPLES,
    ) -> None:
        """`conversations` has each example's hash from `conversation_hashes`. Without it, the split is random."""
        self.dataset, self.features, self.batch_size, self.seed = dataset, features, batch_size, seed
        self.excerpts, needed = excerpts, excerpts.lengths(dataset)
        self.lengths = np.minimum(needed, excerpts.most_rows(int(needed.max(initial=0))))  # as a step takes them
        usable = np.random.default_rng(seed).permutation(usable_examples(self.lengths))
        if not len(usable):
            raise UserError("the target generated nothing to learn from. Give it prompts with --data.")
        if conversations is None:
            self.held_out, training = split_by_position(usable, holdout)
        else:
            self.held_out, training = split_by_conversation(usable, conversations, holdout)
        self._train_on(training)
        self._epoch = functools.lru_cache(1)(self._plan_epoch)

    def hold_out_among_first(self, count: int, holdout: int) -> None:
        """Keep the random split that the first `count` examples had alone, and train on all the later ones."""
        usable = usable_examples(self.lengths)
        first = np.random.default_rng(self.seed).permutation(usable[usable < count])
        self.held_out, training = split_by_position(first, holdout)
        self._train_on(np.concatenate((training, usable[usable >= count])))

    def _train_on(self, training: np.ndarray) -> None:
        self.training = training
        self.has_held_out = self.held_out[0] not in training  # A single conversation is on both sides.
        self.training_tokens = int(self.lengths[training].sum())
        self.steps_per_epoch = math.ceil(len(training) / self.batch_size)

    def _plan_epoch(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the order in which the examples are cut into batches, and the order in which those batches run."""
        random = np.random.default_rng([self.seed, epoch])
        shuffled = random.permutation(self.training)
        group = np.arange(len(shuffled)) // (GROUPED_BATCHES * self.batch_size)
        by_group_then_length = np.lexsort((self.lengths[shuffled], group))
        return shuffled[by_group_then_length], random.permutation(self.steps_per_epoch)

    def indices(self, step: int) -> list[int]:
        """Return the examples of a step, over all ranks. They have similar lengths."""
        epoch, step_in_epoch = divmod(step, self.steps_per_epoch)
        examples, batch_order = self._epoch(epoch)
        first = batch_order[step_in_epoch] * self.batch_size
        return examples[first : first + self.batch_size].tolist()

    def held_out_prompts(self) -> list[Dialogue]:
        """Return each held-out example up to its last reply, with its row's request. A plain text gives its half."""
        prompts = {}
        for index in self.held_out.tolist() if self.has_held_out else ():
            row = self.dataset[index]
            tokens, marks = row["tokens"], row["marks"]
            reply_starts = [at for at in range(1, len(marks)) if marks[at] == REPLY != marks[at - 1]]
            prompt = tokens[: reply_starts[-1] if reply_starts and PROMPT in marks else len(tokens) // 2]
            request = RowRequest.from_json(row["request"]) if row.get("request") else None
            unseeded = request and request.with_fields({"seed": None}).to_json()  # A repeated request counts once.
            prompts[tuple(prompt), unseeded] = Dialogue.of_tokens(prompt, request)
        return list(prompts.values())

    def by_length(self, indices: np.ndarray) -> Iterator[list[int]]:
        return group_by_length(indices, self.lengths)

    def marks(self, indices: list[int], step: int = 0) -> Tensor:
        by_example = map(self.excerpts.for_step, self.dataset[indices]["marks"], self._seeds(indices, step))
        return self._padded([marks for _, marks in by_example])

    def load(self, indices: list[int], step: int = 0) -> TrainBatch:
        """Load these examples. No indices give a batch of weight zero, so that an idle rank joins every collective."""
        rows = self.dataset[indices] if indices else {"tokens": [[0] * 3], "marks": [[IGNORED] * 3]}
        seeds = self._seeds(indices or [0], step)
        positions, marks = zip(*map(self.excerpts.for_step, rows["marks"], seeds))
        features, final = self.features.features_of(rows["tokens"], positions)
        tokens = [text if taken is None else np.take(text, taken) for text, taken in zip(rows["tokens"], positions)]
        return TrainBatch(self._padded(tokens), self._padded(marks), features, final, seeds)

    def _seeds(self, indices: list[int], step: int) -> list[int]:
        return [int(np.random.SeedSequence([self.seed, step, index]).generate_state(1)[0]) for index in indices]

    def _padded(self, rows: Sequence[Any]) -> Tensor:
        return pad_sequence([torch.tensor(row) for row in rows], batch_first=True).to(self.features.device)
