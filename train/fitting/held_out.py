"""What the trainer predicts the engine will see: held-out acceptance, and the probe for the self-check."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ...base.stats import Stats
from ..data.batches import Batches, TrainBatch
from ..data.examples import REPLY
from ..objectives import Objective
from ..teacher.transformers_model import Teacher

CHAIN = 3
Choices = dict[tuple[int, ...], Tensor]  # for a group of examples, the target's likeliest tokens


def count_rounds(stats: Stats, accepted_from: list[int], marks: list[int]) -> None:
    """Play the engine's rounds over each reply.

    `accepted_from[t]` is how many drafts from the features at t would be accepted. The first of them is token t + 2.
    """
    position = 1  # of the next token to write
    while position < len(marks):
        if marks[position] != REPLY:
            position += 1
            continue
        accepted = accepted_from[position - 2] if position > 1 else 0
        while marks[position : position + accepted + 1] != [REPLY] * (accepted + 1):
            accepted -= 1  # the reply ends first
        stats.rounds_by_accepted[accepted] += 1
        position += accepted + 1


@torch.no_grad()
def measure_acceptance(
    model: Callable[..., Tensor],
    objective: Objective,
    batches: Batches,
    indices: np.ndarray | None = None,
    choices: Choices | None = None,
) -> Stats:
    """Teacher-forced acceptance of a greedy chain. On the target's own greedy replies it equals the engine's.

    `model` is `objective` as accelerate wrapped it. `indices` are the held-out examples unless given. The target's
    choices cost more than the drafts, so `choices` keeps them for the next call.
    """
    depth = min(CHAIN, objective.max_depth or CHAIN)
    stats, choices = Stats(max_depth=depth), {} if choices is None else choices
    for group in batches.by_length(batches.held_out if indices is None else indices):
        batch, key = batches.load(group), tuple(group)
        if key not in choices:
            choices[key] = _target_choices(batch, batches.teacher)
        accepted_from = _count_accepted(model(batch, depth=depth), batch, choices[key])
        for accepted, marks in zip(accepted_from.tolist(), batch.marks.tolist()):
            count_rounds(stats, accepted, marks)
    return stats


def _target_choices(batch: TrainBatch, teacher: Teacher) -> Tensor:
    """[B, T]: what the target would have written at each position of the replies."""
    choices, in_reply = torch.zeros_like(batch.tokens), batch.marks == REPLY
    finals = batch.final.roll(1, 1)[in_reply]
    choices[in_reply] = torch.cat([teacher.logits(final).argmax(-1) for final in finals.split(128)])
    return choices


def _count_accepted(drafts: Tensor, batch: TrainBatch, choices: Tensor) -> Tensor:
    """[B, T]: how many of each position's `drafts` [K, B, T] in a row are the target's own `choices`."""
    unbroken = torch.ones_like(choices, dtype=torch.bool)
    accepted = torch.zeros_like(choices)
    for depth, drafted in enumerate(drafts):
        ahead = depth + 2
        unbroken &= drafted == choices.roll(-ahead, 1)
        accepted += unbroken
        unbroken &= drafted == batch.tokens.roll(-ahead, 1)  # deeper drafts were fed the text's token
    return accepted
