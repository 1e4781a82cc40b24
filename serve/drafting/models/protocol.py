"""The interface of a head or a smaller model. It only produces logits, and the engine grows trees from them."""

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
    """The R nodes per request that a draft step expands. They are the last of all the nodes expanded so far."""

    depth: int
    tokens: Tensor  # [B, R]
    parents: Tensor  # [B, expanded so far] nodes are numbered in order of expansion, as in the drafter's KV
    states: Tensor | None  # what the previous step returned; for EAGLE, this is [B, expanded before, H]

    @property
    def first(self) -> int:
        """Return the number of the frontier's first node."""
        return self.parents.shape[1] - self.tokens.shape[1]

    @staticmethod
    def at(roots: Tensor) -> Frontier:
        return Frontier(0, roots[:, None], roots.new_zeros(len(roots), 1), None)


class DraftModel(Protocol):
    taps: Sequence[int]  # a model without taps needs only tokens, so it can skip rounds and catch up later
    kv_shape: KVShape
    max_depth: int
    lookahead: int  # the KV entries that it writes from the root on, however small the round's tree is
    context_tokens: int | None  # how many tokens before the root it needs the KV of; None means all
    drafts_block: bool  # whether one pass drafts all depths, so that further steps cost little
    token_ids: Tensor  # [C] the target's id for each draft logit

    def observe(self, final: FinalTokens, kv: Tensor) -> None:
        """Update the model's KV and other state with tokens that have become final."""

    def step(self, batch: DecodeBatch, frontier: Frontier, kv: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the draft logits [B, R, C] for the frontier's children, and the states for the next frontier.

        If the logits do not depend on the node, they may be [B, 1, C].
        """
