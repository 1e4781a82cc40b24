"""Measures a head's acceptance during training, without running the engine."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ...base.stats import STANDARD_DEPTH, HeldOutStats, Ratio, Stats, teacher_forced_rounds
from ..data.batches import Batches, TrainBatch
from ..data.examples import REPLY
from ..objectives import Objective
from ..teacher.transformers_model import TeacherModel

Choices = dict[tuple[int, ...], Tensor]  # the target's greedy choices [B, T], by the indices of a batch's examples


@torch.no_grad()
def measure_acceptance(
    model: Callable[..., Tensor],
    objective: Objective,
    batches: Batches,
    indices: np.ndarray | None = None,
    choices: Choices | None = None,
) -> HeldOutStats:
    """Measure the teacher-forced acceptance of a greedy chain, by default on the held-out examples.

    `model` is `objective` as accelerate wrapped it. The target's choices cost more to compute than the drafts, so
    pass the same `choices` to every call and they are computed only once.
    """
    depth = min(STANDARD_DEPTH, objective.max_depth or STANDARD_DEPTH)
    examples, choices = [], {} if choices is None else choices
    for group in batches.by_length(batches.held_out if indices is None else indices):
        batch, key = batches.load(group), tuple(group)
        if key not in choices:
            choices[key] = _target_choices(batch, objective.teacher)
        chains = model(batch, depth=depth).permute(1, 2, 0)  # [B, T, depth]
        for example in zip(batch.tokens.tolist(), batch.marks.tolist(), choices[key].tolist(), chains.tolist()):
            examples.append(Stats(_example_rounds(*example)))
    rounds = sum((example.rounds_by_accepted for example in examples), Counter[int]())
    drafts = Ratio.of([(example.accepted_tokens, example.rounds) for example in examples])
    return HeldOutStats(rounds, max_depth=depth, margin=drafts.margin)


def _target_choices(batch: TrainBatch, teacher: TeacherModel) -> Tensor:
    """Return the token [B, T] that the target would have generated at each position of the replies."""
    choices, in_reply = torch.zeros_like(batch.tokens), batch.marks == REPLY
    finals = batch.final.roll(1, 1)[in_reply]
    choices[in_reply] = torch.cat([teacher.logits(final).argmax(-1) for final in finals.split(128)])
    return choices


def _example_rounds(tokens: list[int], marks: list[int], choices: list[int], chains: list[list[int]]) -> Counter[int]:
    """Count the rounds of every reply in one example. `chains[t]` holds the drafts for position t + 2 onwards."""

    def drafts_from(position: int) -> list[int]:
        return chains[position - 2] if position >= 2 else []

    rounds: Counter[int] = Counter()
    for mark, run in itertools.groupby(range(1, len(tokens)), marks.__getitem__):
        if mark == REPLY:
            positions = list(run)
            rounds += teacher_forced_rounds(tokens, choices, range(positions[0], positions[-1] + 1), drafts_from)
    return rounds
