"""What the trainer predicts the engine will see: held-out acceptance, and the probe for the self-check."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from ..heads.modules import Probe
from ..serve.scheduling.stats import Stats
from .data.batches import Batches, TrainBatch
from .data.examples import REPLY
from .objectives import Objective
from .teacher import Teacher

CHAIN = 3
PROBE_TOKENS = 96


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
def measure_acceptance(model: Callable[..., Tensor], objective: Objective, batches: Batches) -> Stats:
    """Teacher-forced acceptance of a greedy chain. On the target's own greedy replies it equals the engine's.

    `model` is `objective` as accelerate wrapped it.
    """
    depth = min(CHAIN, objective.max_depth or CHAIN)
    stats = Stats(max_depth=depth)
    for group in batches.by_length(batches.held_out):
        batch = batches.load(group)
        accepted_from = _count_accepted(model(batch, depth=depth), batch, batches.teacher)
        for accepted, marks in zip(accepted_from.tolist(), batch.marks.tolist()):
            count_rounds(stats, accepted, marks)
    return stats


def _count_accepted(drafts: Tensor, batch: TrainBatch, teacher: Teacher) -> Tensor:
    """[B, T]: how many of each position's `drafts` [K, B, T] in a row are the target's own choices."""
    next_choices = torch.cat([teacher.logits(final).argmax(-1) for final in batch.final.flatten(0, 1).split(128)])
    choices = next_choices.view_as(batch.tokens).roll(1, 1)  # what the target would have written at each position
    unbroken = torch.ones_like(choices, dtype=torch.bool)
    accepted = torch.zeros_like(choices)
    for depth, drafted in enumerate(drafts):
        ahead = depth + 2
        unbroken &= drafted == choices.roll(-ahead, 1)
        accepted += unbroken
        unbroken &= drafted == batch.tokens.roll(-ahead, 1)  # deeper drafts were fed the text's token
    return accepted


@torch.no_grad()
def make_probe(objective: Objective, tokens: Tensor, features: Tensor, num_taps: int) -> Probe:
    """`tokens` [T + 1] must not be users' data: the probe ships with the head."""
    (readouts,) = objective.unroll(tokens[None], features[None], depth=1)
    logprobs = objective.draft_logits(readouts[0, :-1], 0).float().log_softmax(-1)
    top_logprobs, top_ids = logprobs.topk(min(4, logprobs.shape[1]))
    first_channels = features[:-1].unflatten(1, (num_taps, -1))[:, :, :8].float()
    half_precision = torch.tensor(features.dtype.itemsize == 2)
    return Probe(tokens, first_channels, top_ids, top_logprobs, half_precision)
