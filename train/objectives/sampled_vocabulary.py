"""Estimates a softmax over the draft vocabulary from a sample of its tokens, which makes the loss much cheaper.

Each example gets a sample of its own, so the result depends neither on the micro-batches nor on the ranks. A token
that is drawn with probability p stands for 1 / p tokens, so log(1 / p) is added to the teacher's and the head's logit.
Without that term, a head learns to overrate rare tokens, which are in the sample mostly when they are right.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

PRIOR_SHARE = 0.1  # This share of the draws goes by token id, since tokenizers number their tokens about by frequency.
PRIOR_OFFSET = 300  # The first few hundred ids are bytes and control tokens, which are no commoner than the next.
SCALING_ROUNDS = 30


class VocabularySampler:
    def __init__(self, token_ids: np.ndarray, counts: np.ndarray, size: int) -> None:
        """Draw about `size` of the output layer's `token_ids`. `counts` [V] has each token's count in the text."""
        self._token_ids = token_ids
        prior, seen = 1 / (token_ids + PRIOR_OFFSET), counts[token_ids]
        frequencies = PRIOR_SHARE * prior / prior.sum() + (1 - PRIOR_SHARE) * seen / max(1, seen.sum())
        self._chances = np.minimum(1, frequencies)
        for _ in range(SCALING_ROUNDS):  # What the commonest tokens cannot take passes to the others.
            self._chances = np.minimum(1, self._chances * size / self._chances.sum())

    def draw(self, text: Tensor, seed: int) -> tuple[Tensor, Tensor]:
        """Return the rows of the output layer to score for this text, and the term to add to the logit of each.

        The text's own tokens are always among them.
        """
        chances = np.where(np.isin(self._token_ids, text.cpu().numpy()), 1, self._chances)
        (rows,) = np.nonzero(np.random.default_rng([seed, len(chances)]).random(len(chances)) < chances)
        offsets = torch.from_numpy(-np.log(chances[rows])).float()
        return torch.from_numpy(rows).to(text.device), offsets.to(text.device)
