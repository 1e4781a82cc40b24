"""The device's side of the engine: prefill, and the one decode path."""

from __future__ import annotations

import torch
from torch import Tensor

from ..kernels.rows import CausalRows, TreeRows
from .batch import Batch, logprob_records
from .decoder import Decoder
from .drafters.protocol import Drafter, Observed
from .penalties import Penalties
from .request import Request
from .scheduler import Chunk
from .tree import Tree


class Runner:
    def __init__(self, target: Decoder, drafter: Drafter, page_size: int, seats: int) -> None:
        self.target, self.drafter, self.kernels, self.page_size = target, drafter, target.kernels, page_size
        self.spare_seat = seats
        self.penalties = Penalties(seats + 1, target.vocab_size, target.device)

    def allocate(self, num_pages: int) -> list[Tensor]:
        """Replace the KV caches, which the target and the drafter index with the same page tables."""
        num_slots = num_pages * self.page_size
        return [self.target.allocate(num_slots), *self.drafter.allocate(num_slots, self.spare_seat + 1)]

    def run_round(self, batch: Batch) -> Tensor:
        """Draft a tree, score it with the target, and keep the path that the target agrees with.

        Returns a `Verdict` row a request. Nothing here waits for the device, so it can be captured as a graph.
        """
        depth, requests = batch.shape.depth, batch.layout.requests
        drafts = self.drafter.propose(batch) if depth else None
        tree = Tree.build(batch.roots, drafts, self.target.vocab_size)
        rows = self.kernels.place_tree(batch.tables, batch.prefix, tree.parents, 0, depth, self.page_size)
        hidden, features = self.target(tree.tokens.flatten(), rows, self.drafter.taps)
        logits = self.target.logits(hidden).unflatten(0, tree.tokens.shape)
        adjusted = logits.clone() if batch.layout.adjusts and batch.layout.logprobs else logits
        if batch.layout.adjusts:
            self.kernels.penalize(adjusted, self.penalties.for_round(batch), tree.tokens, rows)
        sampled = self.kernels.sample(adjusted, batch.sampling, rows.positions.view(requests, -1) + 1)
        path, accepted = self.kernels.follow_matches(tree.tokens, tree.parents, sampled, batch.forced)

        sampled = sampled.gather(1, path)
        emitted = torch.where(batch.forced < 0, sampled, batch.forced).clamp(min=0)
        path_rows = path + torch.arange(requests, device=path.device)[:, None] * tree.tokens.shape[1]
        if depth:
            self._keep(rows, path, accepted)
        if batch.layout.adjusts:
            self.penalties.record(batch, emitted, accepted)
        if self.drafter.observes(batch.shape) and not depth:  # the tree is its own path
            roots = path_rows[:, 0]
            self.drafter.observe(Observed(rows, batch.roots, emitted[:, 0], features, roots, batch.seats))
        elif self.drafter.observes(batch.shape):
            self._observe(batch, tree.tokens.gather(1, path), emitted, features, path_rows, accepted)
        broken = torch.zeros_like(accepted) if drafts is None or drafts.broken is None else drafts.broken
        verdicts = torch.cat((accepted[:, None], broken[:, None], path, sampled), 1).double()
        if not batch.layout.logprobs:
            return verdicts
        raw = logits.flatten(0, 1)[path_rows]
        return torch.cat((verdicts, logprob_records(raw, self.kernels.log_normalizer(raw.flatten(0, 1)), emitted)), 1)

    def _keep(self, rows: TreeRows, path: Tensor, accepted: Tensor) -> None:
        """Move the accepted nodes' KV into consecutive slots."""
        slots = rows.slots.view(len(path), -1)
        self.kernels.move_slots(self.target.cache, slots.gather(1, path[:, 1:]), slots[:, 1 : path.shape[1]], accepted)

    def _observe(
        self,
        batch: Batch,
        tokens: Tensor,
        emitted: Tensor,
        features: Tensor | None,
        path_rows: Tensor,
        accepted: Tensor,
    ) -> None:
        # Rows past the accepted ones land beyond the new root, where the next round overwrites them.
        requests, count = tokens.shape
        chain = torch.arange(-1, count - 1, device=tokens.device).clamp(min=0).expand(requests, -1)
        rows = self.kernels.place_tree(batch.tables, batch.prefix, chain, 0, count - 1, self.page_size)
        last = torch.arange(requests, device=accepted.device) * count + accepted
        features = None if features is None else features.index_select(0, path_rows.flatten())
        self.drafter.observe(Observed(rows, tokens.flatten(), emitted.flatten(), features, last, batch.seats))

    def prefill(self, chunks: list[Chunk[Request]], run_target: bool = True) -> None:
        """Write the KV of tokens that are already known. Nothing is sampled: the last token waits for a round."""
        device, sequences = self.target.device, [chunk.sequence for chunk in chunks]
        width = max(len(sequence.pages) for sequence in sequences)
        tables = torch.tensor([[*s.pages, *[0] * (width - len(s.pages))] for s in sequences], device=device)
        rows = CausalRows.build(tables, [c.start for c in chunks], [c.count for c in chunks], self.page_size)
        tokens, next_tokens = (
            tables.new_tensor(
                [t for c in chunks for t in c.sequence.tokens[c.start + shift : c.start + c.count + shift]]
            )
            for shift in (0, 1)
        )
        features = self.target(tokens, rows, self.drafter.taps)[1] if run_target else None
        seats = tables.new_tensor([sequence.seat for sequence in sequences])
        self.drafter.observe(Observed(rows, tokens, next_tokens, features, rows.starts[1:] - 1, seats))
