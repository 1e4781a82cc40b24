"""Growing a tree on the device, from a draft model's logits and the n-gram drafts."""

from __future__ import annotations

import torch
from torch import Tensor

from ...kernels.interface import Kernels
from ...kernels.records import Candidates, DraftStep
from ..batch import DecodeBatch
from ..shape import Shape
from .lookup.drafter import LookupDrafter
from .models.protocol import DraftModel, Frontier
from .protocol import Drafter, FinalTokens
from .tree import Accepted, Drafts, Tree


class TreeDrafter(Drafter):
    """Expands the likeliest nodes at each depth, and then keeps the likeliest nodes overall.

    Suppose that the model gives "a" 0.6 and "the" 0.3, and then gives "cat" 0.4 after "a" and 0.9 after "the". The
    candidates' chances are 0.6 for "a", 0.3 for "the", 0.27 for "the cat" and 0.24 for "a cat". A tree of three drafts
    holds the first three.
    """

    branches = True

    def __init__(self, model: DraftModel, kernels: Kernels, page_size: int) -> None:
        self.model, self.kernels, self.page_size = model, kernels, page_size
        self.taps, self.kv_shape, self.max_depth = model.taps, model.kv_shape, model.max_depth
        self.lookahead, self.drafts_block = model.lookahead, model.drafts_block
        self.context_tokens = model.context_tokens
        self._lookup_alone = LookupDrafter()

    def propose(self, batch: DecodeBatch, kv: Tensor) -> Drafts:
        if not batch.shape.steps:
            return self._lookup_alone.propose(batch, kv)
        shape, ngram_drafts, token_ids = batch.shape, batch.ngram_drafts, self.model.token_ids
        assert ngram_drafts is not None
        fan = min(shape.fan, len(token_ids))
        width = 1 + shape.beam * shape.fan  # with a tiny vocabulary, some candidates stay empty
        candidates = Candidates.empty(len(batch), shape.depth, width, batch.roots.device)
        frontiers = [Frontier.at(batch.roots)]
        expanded = frontiers[0].parents  # the root is candidate 0
        for depth in range(shape.steps):
            frontier, is_last = frontiers[-1], depth + 1 == shape.steps
            logits, states = self.model.step(batch, frontier, kv)
            ngram_depth = shape.depth if is_last else depth + 1
            step = DraftStep(depth, expanded, logits, token_ids, fan, ngram_depth)
            self.kernels.add_children(candidates, step, ngram_drafts, batch.sampling, batch.prefix)
            if shape.is_chain or not is_last:
                children, next_number = range(depth + 1, depth + 2), frontier.parents.shape[1]
                expanded, tokens, parents = self.kernels.choose_nodes(candidates, children, shape.beam, next_number)
                frontiers.append(Frontier(depth + 1, tokens, torch.cat((frontier.parents, parents), 1), states))
        if shape.is_chain:  # take the best node at each depth
            tokens, parents = torch.cat([link.tokens for link in frontiers[1:]], 1), frontiers[-1].parents[:, 1:]
        else:
            _, tokens, parents = self.kernels.choose_nodes(candidates, range(1, shape.depth + 1), shape.drafts, 1)
        return Drafts(tokens, parents, candidates.chances)

    def prefill(self, final: FinalTokens, kv: Tensor) -> None:
        self.model.observe(final, kv)

    def keeps_up(self, shape: Shape) -> bool:
        # A head cannot catch up later, because the target's features exist only during the round.
        return bool(self.taps) or shape.steps > 0

    def observe(self, batch: DecodeBatch, tree: Tree, accepted: Accepted, features: Tensor | None, kv: Tensor) -> None:
        """Run the model on each accepted path. Rows past its end land after the new root, and are overwritten later."""
        if not self.keeps_up(batch.shape):
            return
        requests, length = accepted.path.shape
        chain = torch.arange(-1, length - 1, device=batch.roots.device).clamp(min=0).expand(requests, -1)
        first_rows = torch.arange(0, requests * length, length, device=batch.roots.device)
        final = FinalTokens(
            rows=self.kernels.place_tree(batch.tables, batch.prefix, chain, 0, length - 1, self.page_size),
            tokens=tree.tokens.gather(1, accepted.path).flatten(),
            next_tokens=accepted.emitted.flatten(),
            features=None if features is None else features.index_select(0, accepted.rows.flatten()),
            last=first_rows + accepted.counts,
            request_indices=batch.request_indices,
        )
        self.model.observe(final, kv)
