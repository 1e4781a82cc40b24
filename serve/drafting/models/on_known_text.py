"""Running a head over one known text, with no engine around it."""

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


class DraftingAlone:
    """Roots are positions in the text, and must be asked for in rising order."""

    def __init__(self, model: DraftModel, tokens: Tensor, features: Tensor, page_size: int) -> None:
        """`features` [T, taps * H] are the target's for `tokens` [T]. One page holds the text and its drafts."""
        self.model, self.tokens, self.features, self.page_size = model, tokens, features, page_size
        self.kv = model.kv_shape.empty(page_size, features.dtype, features.device)
        self.table, self.zero, self.observed = tokens.new_zeros(1, 1), tokens.new_zeros(1), 0

    def logits_along(self, root: int, path: Sequence[int]) -> Tensor:
        """[len(path) + 1, C]: for the draft that follows `root`, and for that after each token of `path`."""
        batch = self._advance_to(root, len(path) + 1)
        logits, states = self.model.step(batch, Frontier.at(batch.roots), self.kv)
        by_depth = [logits[0, 0]]
        for depth, token in enumerate(path, 1):
            logits, states = self.model.step(batch, self._link(depth, token, states), self.kv)
            by_depth.append(logits[0, 0])
        return torch.stack(by_depth)

    def chain(self, root: int, depth: int) -> list[int]:
        """The greedy drafts that follow `root`."""
        batch = self._advance_to(root, depth)
        frontier, drafts = Frontier.at(batch.roots), list[int]()
        while len(drafts) < depth:
            logits, states = self.model.step(batch, frontier, self.kv)
            drafts.append(int(self.model.token_ids[logits.argmax()]))
            frontier = self._link(len(drafts), drafts[-1], states)
        return drafts

    def _link(self, depth: int, token: int, states: Tensor | None) -> Frontier:
        """The frontier of a chain."""
        return Frontier(depth, self.table.new_tensor([[token]]), self.table.new_tensor([[0, *range(depth)]]), states)

    def _advance_to(self, root: int, depth: int) -> DecodeBatch:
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
