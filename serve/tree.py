"""The tree that a round verifies. A chain has no branches, and plain decoding is the root alone."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

MAX_ROWS = 512  # nodes of all requests in one round: far past the point where verifying stops being free


@dataclass(frozen=True)
class Shape:
    """A round's constants. The topology within them is data."""

    depth: int
    drafts: int  # nodes besides the root
    tail: int = 0  # the last depths, which only the lookup's hint fills

    @property
    def steps(self) -> int:
        """The depths that cost a run of the head or the draft model."""
        return self.depth - self.tail

    @property
    def is_chain(self) -> bool:
        return self.drafts == self.steps

    @property
    def beam(self) -> int:
        """Nodes that a drafter expands at each depth."""
        return 1 if self.is_chain else min(8, max(2, self.drafts // 3))

    @property
    def fan(self) -> int:
        """Children that a drafter keeps of each node."""
        return 1 if self.is_chain else self.drafts

    @property
    def lookahead(self) -> int:
        """KV entries that the target or a drafter writes in a round."""
        return 1 + max(self.drafts, (self.steps - 1) * self.beam)


PLAIN = Shape(0, 0)


@dataclass(frozen=True)
class Drafts:
    """What a drafter proposes. Draft i is node i + 1; node 0 is the root."""

    tokens: Tensor  # [B, N - 1]
    parents: Tensor  # [B, N - 1] node numbers
    broken: Tensor | None = None  # [B] the drafter met NaN


@dataclass(frozen=True)
class Tree:
    tokens: Tensor  # [B, N]
    parents: Tensor  # [B, N]

    @staticmethod
    def build(roots: Tensor, drafts: Drafts | None, vocab_size: int) -> Tree:
        """Drafts are never trusted: whatever they hold, tokens end up in range and parents before their children."""
        tokens = roots[:, None]
        parents = torch.zeros_like(tokens)
        if drafts is None:
            return Tree(tokens, parents)
        preceding = torch.arange(drafts.tokens.shape[1], device=roots.device)
        tokens = torch.cat((tokens, drafts.tokens.long().clamp(0, vocab_size - 1)), 1)
        parents = torch.cat((parents, drafts.parents.long().clamp(min=0).minimum(preceding)), 1)
        return Tree(tokens, parents)
