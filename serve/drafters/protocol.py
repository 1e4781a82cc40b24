"""What the engine asks of a drafter."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ...kernels.rows import Rows
from ..batch import Batch
from ..options import MAX_DEPTH
from ..tree import Drafts, Shape


@dataclass(frozen=True)
class Observed:
    """Tokens that have become final, by prefill or by acceptance."""

    rows: Rows
    tokens: Tensor  # [T]
    next_tokens: Tensor  # [T]
    features: Tensor | None  # [T, taps * H]
    last: Tensor  # [B] each request's last final row
    seats: Tensor  # [B]


class Drafter:
    """Observes final tokens and proposes trees. It holds no reference to the engine, and is never trusted.

    The base class is lookup alone: it has no state, and proposes the batch's hints as a chain.
    """

    taps: Sequence[int] = ()  # the target's features that it needs
    max_depth = MAX_DEPTH
    branches = False  # whether it can fill a tree

    def allocate(self, num_slots: int, seats: int) -> list[Tensor]:
        """Replace its state, and return its KV caches [layers, S, ...]."""
        return []

    def observes(self, shape: Shape) -> bool:
        """Whether to be shown a round of this shape. Skipped tokens are shown later, without features."""
        return bool(self.taps)

    @property
    def can_lag(self) -> bool:
        """Whether it has KV that falls behind in rounds it does not observe."""
        return False

    def observe(self, observed: Observed) -> None:
        """Bring its state up to date."""

    def propose(self, batch: Batch) -> Drafts:
        tokens = batch.hints.tokens[:, : batch.shape.depth]
        return Drafts(tokens, torch.arange(batch.shape.depth, device=tokens.device).expand_as(tokens))
