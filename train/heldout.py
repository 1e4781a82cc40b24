"""What the trainer predicts the engine will see: held-out acceptance, and the probe for the self-check."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from ..heads.modules import Probe
from ..serve.scheduling.stats import Stats
from .data.batches import Batches
from .data.examples import REPLY
from .objective import Objective

CHAIN = 3
PROBE_TOKENS = 96


def count_rounds(stats: Stats, runs: list[int], marks: list[int]) -> None:
    """Play the engine's rounds over each reply. `runs[t]` is how many drafts from row t would be accepted."""
    position = 1
    while position < len(marks):
        if marks[position] != REPLY:
            position += 1
            continue
        accepted = runs[position - 2] if position > 1 else 0
        while marks[position : position + accepted + 1] != [REPLY] * (accepted + 1):
            accepted -= 1  # the reply ends first
        stats.rounds_by_accepted[accepted] += 1
        position += accepted + 1


@torch.no_grad()
def measure_acceptance(model: Callable[..., Tensor], objective: Objective, batches: Batches) -> Stats:
    """Teacher-forced acceptance of a greedy chain. On the target's own greedy replies it equals the engine's."""
    depth = min(CHAIN, objective.head.config.medusa_depth or CHAIN)
    stats = Stats(max_depth=depth)
    for group in batches.by_length(batches.held_out):
        batch = batches.load(group)
        drafts = model(batch, depth=depth)
        wanted = torch.cat([batches.teacher.logits(rows).argmax(-1) for rows in batch.final.flatten(0, 1).split(128)])
        wanted = wanted.view_as(batch.tokens).roll(1, 1)  # the target's own choice for each position
        alive = torch.ones_like(wanted, dtype=torch.bool)
        runs = torch.zeros_like(wanted)
        for step, drafted in enumerate(drafts):
            alive &= drafted == wanted.roll(-step - 2, 1)
            runs += alive
            alive &= drafted == batch.tokens.roll(-step - 2, 1)  # deeper drafts were fed the text's token
        for row_runs, marks in zip(runs.tolist(), batch.marks.tolist()):
            count_rounds(stats, row_runs, marks)
    return stats


@torch.no_grad()
def make_probe(objective: Objective, tokens: Tensor, features: Tensor, num_taps: int) -> Probe:
    """`tokens` [T + 1] must not be users' data: the probe ships with the head."""
    readout = objective.unroll(tokens[None], features[None], 1)[0][0, :-1]
    top = objective.draft_logits(readout, 0).float().log_softmax(-1)
    logprobs, ids = top.topk(min(4, top.shape[1]))
    first_channels = features[:-1].unflatten(1, (num_taps, -1))[:, :, :8].float()
    return Probe(tokens, first_channels, ids, logprobs, torch.tensor(features.dtype.itemsize == 2))
