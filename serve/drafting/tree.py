"""The tree that a round verifies. A chain is a tree without branches, and plain decoding verifies the root alone."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Drafts:
    """What a drafter proposes. Draft i is node i + 1, because node 0 is the root."""

    tokens: Tensor  # [B, N - 1]
    parents: Tensor  # [B, N - 1] node numbers
    chances: Tensor | None = None  # the scores that the drafts were ranked by; NaN here reveals a broken drafter


@dataclass(frozen=True)
class Tree:
    tokens: Tensor  # [B, N]
    parents: Tensor  # [B, N]

    @staticmethod
    def build(roots: Tensor, drafts: Drafts | None) -> Tree:
        """Put the drafts below the roots, with each parent clamped so that it comes before its children."""
        tokens = roots[:, None]
        parents = torch.zeros_like(tokens)
        if drafts is None:
            return Tree(tokens, parents)
        preceding = torch.arange(drafts.tokens.shape[1], device=roots.device)
        tokens = torch.cat((tokens, drafts.tokens.long()), 1)
        parents = torch.cat((parents, drafts.parents.long().clamp(min=parents, max=preceding)), 1)
        return Tree(tokens, parents)

    def within(self, vocab_size: int) -> Tree:
        """Return a tree that a model can run. A draft outside the vocabulary matches no sample, so any will do."""
        return Tree(self.tokens.clamp(0, vocab_size - 1), self.parents)


@dataclass(frozen=True)
class Accepted:
    """The path that the target agreed with. A row's entries after the request's last accepted node are meaningless."""

    counts: Tensor  # [B] the number of accepted drafts
    path: Tensor  # [B, K + 1] nodes, from the root on
    rows: Tensor  # [B, K + 1] the same nodes, as rows of the target's pass
    sampled: Tensor  # [B, K + 1] the target's sample at each of those nodes
    emitted: Tensor  # [B, K + 1] those samples, except where a token is forced
