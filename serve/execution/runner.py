"""The work that the device does: prefill, and the round, which is the only decode path."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ...kernels.records import Penalties
from ...kernels.rows import TreeRows
from ..batch import DecodeBatch, PrefillBatch, TreeMasks, WindowPrefill
from ..drafting.protocol import Drafter, FinalTokens
from ..drafting.tree import Accepted, Drafts, Tree
from ..params import MAX_LOGPROBS
from ..targets.protocol import Target
from ..targets.recurrence import Recurrence
from .cache import KVCache


class Drafted(NamedTuple):
    """What a round's first stage passes on."""

    drafts: Drafts | None
    proposed: Tree
    tree: Tree  # the proposed tree, with every token within the vocabulary


class Scored(NamedTuple):
    """What a round's second stage passes on."""

    rows: TreeRows
    recurrence: Recurrence | None
    hidden: Tensor  # [B * N, H]
    features: Tensor | None
    logits: Tensor  # [B, N, V] with the penalties applied


@dataclass(frozen=True)
class RoundTensors:
    """What a round leaves on the device."""

    drafts: Drafts | None
    hidden: Tensor  # [B * N, H] the target's final states
    accepted: Accepted


@dataclass(frozen=True)
class Stages:
    """The three stages of a round, as functions that are called in order. Calling this object runs them all."""

    draft: Callable[[], Tree]
    score: Callable[[], None]
    accept: Callable[[], RoundTensors]

    def __call__(self) -> RoundTensors:
        self.draft()
        self.score()
        return self.accept()


class Runner:
    def __init__(self, target: Target, drafter: Drafter, page_size: int) -> None:
        self.target, self.drafter, self.kernels, self.page_size = target, drafter, target.kernels, page_size

    def run_round(self, batch: DecodeBatch, cache: KVCache) -> RoundTensors:
        return self.stages(batch, cache)()

    def stages(self, batch: DecodeBatch, cache: KVCache) -> Stages:
        """Return a round: draft a tree, score it with the target, and keep the path that the target agrees with.

        No stage reads a tensor on the host, so each can be replayed. Only the last one needs grammar masks, so the host
        can compute those from the first one's tree while the second one runs.
        """
        # The last stage empties these, so that the graphs of other layouts can use the same memory.
        drafted: list[Drafted] = []
        scored: list[Scored] = []

        def draft() -> Tree:
            drafted[:] = [self.draft(batch, cache)]
            return drafted[0].tree

        def score() -> None:
            scored[:] = [self.score(batch, drafted[0].tree, cache)]

        return Stages(draft, score, lambda: self.accept(batch, drafted.pop(), scored.pop(), cache))

    def draft(self, batch: DecodeBatch, cache: KVCache) -> Drafted:
        drafts = self.drafter.propose(batch.for_drafter(), cache.drafter) if batch.shape.depth else None
        proposed = Tree.build(batch.roots, drafts)
        return Drafted(drafts, proposed, proposed.within(self.target.vocab_size) if drafts else proposed)

    def score(self, batch: DecodeBatch, tree: Tree, cache: KVCache) -> Scored:
        rows = self.kernels.place_tree(batch.tables, batch.prefix, tree.parents, 0, batch.shape.depth, self.page_size)
        recurrence = cache.recurrence(rows, batch.request_indices)
        hidden, features = self.target(tree.tokens.flatten(), rows, cache.target, self.drafter.taps, recurrence)
        logits = self.target.logits(hidden).view(*tree.tokens.shape, -1)
        if batch.penalties:
            self.kernels.penalize(logits, batch.penalties, tree.tokens, rows)
        return Scored(rows, recurrence, hidden, features, logits)

    def accept(self, batch: DecodeBatch, drafted: Drafted, scored: Scored, cache: KVCache) -> RoundTensors:
        drafts, proposed, tree = drafted
        rows, recurrence, hidden, features, logits = scored
        if batch.masks:
            self.kernels.mask_logits(logits, batch.masks.active, batch.masks.bits)
            proposed = _without_unmasked_nodes(proposed, batch.masks) if drafts else proposed
        sampled = self.kernels.sample(logits, batch.sampling, rows.positions.view(tree.tokens.shape) + 1)
        accepted = self._follow(batch, proposed, sampled)

        cache.keep(rows, accepted, recurrence)
        if batch.penalties:
            _count_emitted(batch.penalties, accepted)
        self.drafter.observe(batch.for_drafter(), tree, accepted, features, cache.drafter)
        return RoundTensors(drafts, hidden, accepted)

    def _follow(self, batch: DecodeBatch, tree: Tree, sampled: Tensor) -> Accepted:
        path, counts = self.kernels.follow_matches(tree.tokens, tree.parents, sampled, batch.forced)
        root_rows = torch.arange(0, tree.tokens.numel(), tree.tokens.shape[1], device=path.device)
        on_path = sampled.gather(1, path)
        emitted = torch.where(batch.forced < 0, on_path, batch.forced).clamp(min=0)  # a failed sample is -1
        return Accepted(counts, path, path + root_rows[:, None], on_path, emitted)

    def logprobs(self, hidden: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the raw logprobs [T] of `tokens`, and the likeliest tokens' logprobs and ids [T, MAX_LOGPROBS].

        The logits are computed again, because penalties change a round's own logits in place, and a graph would have to
        hold on to them.
        """
        logits = self.target.logits(hidden)
        normalizer = self.kernels.log_normalizer(logits)[:, None]
        top_logits, top_ids = logits.topk(min(MAX_LOGPROBS, logits.shape[1]))
        return (logits.gather(1, tokens[:, None]) - normalizer)[:, 0], top_logits - normalizer, top_ids

    def prefill(
        self, batch: PrefillBatch, cache: KVCache, drafter_only: bool = False, window: WindowPrefill | None = None
    ) -> Tensor | None:
        """Write the KV of tokens that are already known, and return the target's final states [T, H] if it ran.

        Nothing is sampled here. A prompt's last token becomes the root of its first round.
        """
        rows, hidden, features = batch.rows, None, None
        if not drafter_only:
            recurrence = cache.recurrence(rows, batch.request_indices)
            hidden, features = self.target(batch.tokens, rows, cache.target, self.drafter.taps, recurrence)
        if window is not None:
            if window.batch is None:
                return hidden
            batch, rows = window.batch, window.batch.rows
            if features is not None and window.target_rows is not None:
                features = features.index_select(0, window.target_rows)
        last_rows = rows.starts[1:] - 1
        final = FinalTokens(rows, batch.tokens, batch.next_tokens, features, last_rows, batch.request_indices)
        self.drafter.prefill(final, cache.drafter)
        return hidden


def _without_unmasked_nodes(tree: Tree, masks: TreeMasks) -> Tree:
    """In each request that has a grammar, make the nodes that got no mask match no sample."""
    # This views the low byte of each int64 flag, because a cast would launch a kernel.
    is_masked = masks.active.view(torch.bool)[::8, None]
    return Tree(masks.tokens.where(is_masked, tree.tokens), tree.parents)


def _count_emitted(penalties: Penalties, accepted: Accepted) -> None:
    """Add the round's emitted tokens to the counts that the penalties use."""
    depths = torch.arange(accepted.emitted.shape[1], device=accepted.emitted.device)
    is_real = depths <= accepted.counts[:, None]
    cells = penalties.request_indices[:, None] * penalties.counts.shape[1] + accepted.emitted
    penalties.counts.view(-1).scatter_add_(0, cells.flatten(), is_real.flatten().int())
