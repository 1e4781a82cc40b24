"""Running a head over one known text, with no engine around it."""

from __future__ import annotations

from torch import Tensor

from ...kernels.records import Sampling
from ...kernels.rows import CausalRows
from ..batch import DecodeBatch
from ..shape import PLAIN
from .models import DraftModel, Frontier
from .protocol import FinalTokens


class DraftingAlone:
    """Roots are positions in the text, and must be asked for in rising order."""

    def __init__(self, model: DraftModel, tokens: Tensor, features: Tensor, page_size: int) -> None:
        """`features` [T, taps * H] are the target's for `tokens` [T]. One page holds the text and its drafts."""
        self.model, self.tokens, self.features, self.page_size = model, tokens, features, page_size
        self.kv = model.kv_shape.empty(page_size, features.dtype, features.device)
        self.table, self.zero, self.observed = tokens.new_zeros(1, 1), tokens.new_zeros(1), 0

    def first_logits(self, root: int) -> Tensor:
        """[C], for the draft that follows `root`."""
        batch = self._advance_to(root)
        return self.model.step(batch, Frontier.at(batch.roots), self.kv)[0][0, 0]

    def chain(self, root: int, depth: int) -> list[int]:
        """The greedy drafts that follow `root`."""
        batch = self._advance_to(root)
        frontier, drafts = Frontier.at(batch.roots), list[int]()
        while len(drafts) < depth:
            logits, states = self.model.step(batch, frontier, self.kv)
            draft = self.model.token_ids[logits.argmax(-1)]
            drafts.append(int(draft))
            parents = self.table.new_tensor([[0, *range(len(drafts))]])
            frontier = Frontier(len(drafts), draft, parents, states)
        return drafts

    def _advance_to(self, root: int) -> DecodeBatch:
        zero, first = self.zero, self.observed
        if root > first:
            rows = CausalRows.build(self.table, [first], [root - first], self.page_size)
            tokens, next_tokens = self.tokens[first:root], self.tokens[first + 1 : root + 1]
            last = zero + root - first - 1
            self.model.observe(FinalTokens(rows, tokens, next_tokens, self.features[first:root], last, zero), self.kv)
            self.observed = root
        unused = Sampling(zero, zero, zero, zero, zero)
        return DecodeBatch(PLAIN, zero, zero + root, self.tokens[root, None], self.table, self.table - 1, unused, None)
