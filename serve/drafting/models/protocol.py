"""What a tree is grown from: a head or a smaller model, which only produces logits."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from ...batch import DecodeBatch
from ...targets.protocol import KVShape
from ..protocol import FinalTokens


@dataclass(frozen=True)
class Frontier:
    """The R nodes a request that a draft step expands. They are the last of the nodes expanded so far."""

    depth: int
    tokens: Tensor  # [B, R]
    parents: Tensor  # [B, expanded so far] numbered in that order, which is also their order in the drafter's KV
    states: Tensor | None  # what the step before passed on: for EAGLE, [B, expanded before, H]

    @property
    def first(self) -> int:
        """The number of its first node."""
        return self.parents.shape[1] - self.tokens.shape[1]

    @staticmethod
    def at(roots: Tensor) -> Frontier:
        return Frontier(0, roots[:, None], roots.new_zeros(len(roots), 1), None)


class DraftModel(Protocol):
    taps: Sequence[int]  # without any, it needs only tokens, and can catch up later on rounds that it sat out
    kv_shape: KVShape
    max_depth: int
    lookahead: int  # KV entries that it writes from the root on, however small the round's shape
    token_ids: Tensor  # [C] the target's id for each draft logit

    def observe(self, final: FinalTokens, kv: Tensor) -> None:
        """Bring its state up to date."""

    def step(self, batch: DecodeBatch, frontier: Frontier, kv: Tensor) -> tuple[Tensor, Tensor | None]:
        """Draft logits [B, R, C] for the frontier's children, and the states for the next step's frontier."""
