"""Runs a served head over one known text, without an engine."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ....kernels.records import Sampling
from ....kernels.rows import CausalRows
from ...batch import DecodeBatch
from ...shape import Shape
from ..protocol import FinalTokens
from .protocol import DraftModel, Frontier


class KnownTextDrafter:
    """Drafts from any position of one text. Each `root` is such a position, and the roots must never decrease."""

    def __init__(self, model: DraftModel, tokens: Tensor, features: Tensor, page_size: int) -> None:
        """Take `tokens` [T] and the target's `features` [T, taps * H]. One page must hold the text and its drafts."""
        self.model, self.tokens, self.features, self.page_size = model, tokens, features, page_size
        self.kv = model.kv_shape.empty(page_size, features.dtype, features.device)
        self.table, self.zero, self.observed = tokens.new_zeros(1, 1), tokens.new_zeros(1), 0

    def logits_along(self, root: int, path: Sequence[int]) -> Tensor:
        """Return the logits [len(path) + 1, C] for the draft after `root`, and after each token of `path`."""
        batch = self._advance_to(root, len(path) + 1)
        logits, states = self.model.step(batch, Frontier.at(batch.roots), self.kv)
        by_depth = [logits[0, 0]]
        for depth, token in enumerate(path, 1):
            logits, states = self.model.step(batch, self._chain_frontier(depth, token, states), self.kv)
            by_depth.append(logits[0, 0])
        return torch.stack(by_depth)

    def chain(self, root: int, depth: int) -> list[int]:
        """Return the greedy drafts that follow `root`."""
        batch = self._advance_to(root, depth)
        frontier, drafts = Frontier.at(batch.roots), list[int]()
        while len(drafts) < depth:
            logits, states = self.model.step(batch, frontier, self.kv)
            drafts.append(int(self.model.token_ids[logits.argmax()]))
            frontier = self._chain_frontier(len(drafts), drafts[-1], states)
        return drafts

    def _chain_frontier(self, depth: int, token: int, states: Tensor | None) -> Frontier:
        return Frontier(depth, self.table.new_tensor([[token]]), self.table.new_tensor([[0, *range(depth)]]), states)

    def _advance_to(self, root: int, depth: int) -> DecodeBatch:
        """Let the model observe the text before `root`, and return a batch of one request with that root."""
        zero, first = self.zero, self.observed
        if root > first:
            rows = CausalRows.build(self.table, [first], [root - first], self.page_size)
            tokens, next_tokens = self.tokens[first:root], self.tokens[first + 1 : root + 1]
            last = zero + root - first - 1
            self.model.observe(FinalTokens(rows, tokens, next_tokens, self.features[first:root], last, zero), self.kv)
            self.observed = root
        unused = Sampling(zero, zero, zero, zero, zero)
        shape, roots = Shape(depth, depth), self.tokens[root, None]
        return DecodeBatch(shape, zero, zero + root, roots, self.table, self.table - 1, unused, None)
