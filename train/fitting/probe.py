"""The probe: a short text and the head's logprobs on it, which the engine's self-check compares with its own."""

from __future__ import annotations

import torch
from torch import Tensor

from ...heads.modules import Probe
from ..objectives import Objective

PROBE_TOKENS = 96


@torch.no_grad()
def make_probe(objective: Objective, tokens: Tensor, features: Tensor, num_taps: int) -> Probe:
    """`tokens` [T + 1] must not be users' data: the probe ships with the head."""
    config, tops = objective.head.config, []
    slots = config.block_drafts if config.is_block else 1
    for depth, readouts in enumerate(objective.unroll(tokens[None], features[None], slots)):
        logprobs = objective.draft_logits(readouts[0, :-1], depth).float().log_softmax(-1)
        tops.append(logprobs.topk(min(4, logprobs.shape[1])))
    top_logprobs, top_ids = (torch.stack(by_slot, 1).squeeze(1) for by_slot in zip(*tops))
    first_channels = features[:-1].unflatten(1, (num_taps, -1))[:, :, :8].float()
    half_precision = torch.tensor(features.dtype.itemsize == 2)
    return Probe(tokens, first_channels, top_ids, top_logprobs, half_precision)
