"""Which positions of a batch a block head drafts from in one training step."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor


class Anchors(NamedTuple):
    positions: Tensor  # [B, A]
    weights: Tensor  # [B, A, K] of each slot's prediction; 0 throughout where a text has fewer than A anchors


def sample_anchors(token_weights: Tensor, count: int, seeds: Sequence[int]) -> Anchors:
    """Up to `count` anchors a text, without replacement, among those with something to predict.

    `token_weights` [K, B, T] says how much each token counts in each slot. Slot k of the anchor a predicts token
    a + 1 + k. If 2 of a text's 6 anchors are drawn, each weighs 3 times as much, so the loss estimates that of all.
    A text's draw depends on its seed alone, and not on its padding or its neighbours.
    """
    _, texts, length = token_weights.shape
    by_slot = [F.pad(weights, (0, slot + 1))[:, slot + 1 :] for slot, weights in enumerate(token_weights)]
    by_anchor = torch.stack(by_slot, -1)  # [B, T, K]
    is_useful = by_anchor.sum(-1) > 0

    draws = np.stack([np.random.default_rng(seed).random(length) for seed in seeds or [0] * texts])
    priorities = torch.from_numpy(draws).to(token_weights.device).where(is_useful, -1)
    positions = priorities.topk(max(1, min(count, length - 2))).indices  # the first and last token are never anchors

    stands_for = (is_useful.sum(1) / count).clamp(min=1)
    weights = by_anchor.gather(1, positions[:, :, None].expand(-1, -1, len(by_slot)))
    return Anchors(positions, weights * stands_for[:, None, None])
