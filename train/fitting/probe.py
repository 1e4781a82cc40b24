"""Records the probe: a short text and the head's logprobs on it. The engine's self-check must reproduce them."""

from __future__ import annotations

import torch
from torch import Tensor

from ...heads.modules import Probe
from ..objectives import Objective

PROBE_TOKENS = 96


@torch.no_grad()
def make_probe(objective: Objective, tokens: Tensor, features: Tensor, num_taps: int) -> Probe:
    """Run the head over `tokens` [T + 1]. They must not be the user's data, since the probe is saved with the head."""
    tops = []
    for depth, hidden in enumerate(objective.unroll(tokens[None], features[None], objective.probe_depth)):
        logprobs = objective.draft_logits(hidden[0, :-1], depth).float().log_softmax(-1)
        tops.append(logprobs.topk(min(4, logprobs.shape[1])))
    top_logprobs, top_ids = (torch.stack(by_depth, 1).squeeze(1) for by_depth in zip(*tops))
    first_channels = features[:-1].unflatten(1, (num_taps, -1))[:, :, :8].float()
    half_precision = torch.tensor(features.dtype.itemsize == 2)
    return Probe(tokens, first_channels, top_ids, top_logprobs, half_precision)
