"""The work that the device does: prefill, and the round, which is the only decode path."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ...kernels.records import Penalties
from ...kernels.rows import CausalRows, TreeRows
from ..batch import DecodeBatch, TreeMasks
from ..drafting.protocol import Drafter, FinalTokens
from ..drafting.tree import Accepted, Drafts, Tree
from ..params import MAX_LOGPROBS
from ..targets.protocol import Target
from .cache import KVCache
from .records import PrefillChunk


@dataclass(frozen=True)
class RoundTensors:
    """What a round leaves on the device."""

    drafts: Drafts | None
    hidden: Tensor  # [B * N, H] the target's final states
    accepted: Accepted


class Runner:
    def __init__(self, target: Target, drafter: Drafter, page_size: int) -> None:
        self.target, self.drafter, self.kernels, self.page_size = target, drafter, target.kernels, page_size

    def run_round(self, batch: DecodeBatch, cache: KVCache) -> RoundTensors:
        """Draft a tree, score it with the target, and keep the path that the target agrees with.

        Nothing here reads a tensor on the host, so the whole round can be replayed.
        """
        drafts = self.drafter.propose(batch, cache.drafter) if batch.shape.depth else None
        proposed = Tree.build(batch.roots, drafts)
        if batch.masks and drafts:
            proposed = _as_previewed(proposed, batch.masks)
        tree = proposed.within(self.target.vocab_size) if drafts else proposed

        rows = self.kernels.place_tree(batch.tables, batch.prefix, tree.parents, 0, batch.shape.depth, self.page_size)
        recurrence = cache.recurrence(rows, batch.request_indices)
        hidden, features = self.target(tree.tokens.flatten(), rows, cache.target, self.drafter.taps, recurrence)
        accepted = self._follow(batch, proposed, self._sample(batch, tree, rows, hidden))

        cache.keep(rows, accepted, recurrence)
        if batch.penalties:
            _count_emitted(batch.penalties, accepted)
        self.drafter.observe(batch, tree, accepted, features, cache.drafter)
        return RoundTensors(drafts, hidden, accepted)

    def preview(self, batch: DecodeBatch, cache: KVCache) -> TreeMasks:
        """Draft without verifying, and store the trees in the batch's masks, so that the round can stay one graph."""
        assert batch.masks is not None
        tree = Tree.build(batch.roots, self.drafter.propose(batch, cache.drafter)).within(self.target.vocab_size)
        batch.masks.tokens.copy_(tree.tokens)
        batch.masks.parents.copy_(tree.parents)
        return batch.masks

    def _sample(self, batch: DecodeBatch, tree: Tree, rows: TreeRows, hidden: Tensor) -> Tensor:
        """Sample the target's next token [B, N] at every node."""
        logits = self.target.logits(hidden).view(*tree.tokens.shape, -1)
        if batch.penalties:
            self.kernels.penalize(logits, batch.penalties, tree.tokens, rows)
        if batch.masks:
            self.kernels.mask_logits(logits, batch.masks.active, batch.masks.bits)
        return self.kernels.sample(logits, batch.sampling, rows.positions.view(tree.tokens.shape) + 1)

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

    def prefill(self, chunks: Sequence[PrefillChunk], cache: KVCache, drafter_only: bool = False) -> Tensor | None:
        """Write the KV of tokens that are already known, and return the target's final states [T, H] if it ran.

        Nothing is sampled here. A prompt's last token becomes the root of its first round.
        """

        def on_device(values: Sequence[int] | list[list[int]]) -> Tensor:
            return torch.tensor(values, dtype=torch.long).to(self.target.device)

        width = max(len(chunk.pages) for chunk in chunks)
        tables = on_device([[*chunk.pages, *[0] * (width - len(chunk.pages))] for chunk in chunks])
        starts, counts = [chunk.start for chunk in chunks], [len(chunk.tokens) - 1 for chunk in chunks]
        rows = CausalRows.build(tables, starts, counts, self.page_size)
        tokens = on_device([token for chunk in chunks for token in chunk.tokens[:-1]])
        request_indices, hidden, features = on_device([chunk.request_index for chunk in chunks]), None, None
        if not drafter_only:
            recurrence = cache.recurrence(rows, request_indices)
            hidden, features = self.target(tokens, rows, cache.target, self.drafter.taps, recurrence)
        final = FinalTokens(
            rows,
            tokens,
            next_tokens=on_device([token for chunk in chunks for token in chunk.tokens[1:]]),
            features=features,
            last=rows.starts[1:] - 1,
            request_indices=request_indices,
        )
        self.drafter.prefill(final, cache.drafter)
        return hidden


def _as_previewed(tree: Tree, masks: TreeMasks) -> Tree:
    """Give each request that has a grammar the tree that its masks were made for, in case the drafter's differs."""
    # This views the low byte of each int64 flag, because a cast would launch a kernel.
    is_masked = masks.active.view(torch.bool)[::8, None]
    return Tree(masks.tokens.where(is_masked, tree.tokens), masks.parents.where(is_masked, tree.parents))


def _count_emitted(penalties: Penalties, accepted: Accepted) -> None:
    """Add the round's emitted tokens to the counts that the penalties use."""
    depths = torch.arange(accepted.emitted.shape[1], device=accepted.emitted.device)
    is_real = depths <= accepted.counts[:, None]
    cells = penalties.request_indices[:, None] * penalties.counts.shape[1] + accepted.emitted
    penalties.counts.view(-1).scatter_add_(0, cells.flatten(), is_real.flatten().int())
