"""The device's side of lookup: a drafter that proposes the round's n-gram drafts unchanged."""

from __future__ import annotations

import torch
from torch import Tensor

from ...batch import DecodeBatch
from ..protocol import Drafter
from ..tree import Drafts


class LookupDrafter(Drafter):
    """Proposes each request's n-gram draft as a chain."""

    def propose(self, batch: DecodeBatch, kv: Tensor) -> Drafts:
        assert batch.ngram_drafts is not None
        tokens = batch.ngram_drafts.tokens
        parents = torch.arange(batch.shape.depth, device=tokens.device)
        return Drafts(tokens, parents.expand_as(tokens))
