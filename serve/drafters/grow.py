"""Growing a tree on the device, from a model's draft logits and the lookup's hints."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from ...kernels.interface import Kernels
from ...kernels.records import Candidates, DraftStep
from ..batch import Batch
from ..tree import Drafts
from .protocol import Drafter


@dataclass(frozen=True)
class Frontier:
    """The R nodes a request that a draft step expands. They are the last of the nodes expanded so far."""

    depth: int
    tokens: Tensor  # [B, R]
    parents: Tensor  # [B, expanded so far] numbered in that order, which is also their order in the drafter's KV
    states: Tensor | None  # [B, expanded before, H] what those nodes passed on to their children

    @property
    def first(self) -> int:
        """The number of its first node."""
        return self.parents.shape[1] - self.tokens.shape[1]

    @staticmethod
    def at(roots: Tensor) -> Frontier:
        return Frontier(0, roots[:, None], roots.new_zeros(len(roots), 1), None)


class ModelDrafter(Drafter, ABC):
    """Expands the likeliest nodes of each depth, then keeps the likeliest nodes of all."""

    branches = True

    def __init__(self, kernels: Kernels, token_ids: Tensor, page_size: int) -> None:
        self.kernels, self.page_size = kernels, page_size
        self.token_ids = token_ids  # [C] the target's id for each draft logit

    @abstractmethod
    def step(self, batch: Batch, frontier: Frontier) -> tuple[Tensor, Tensor | None]:
        """Draft logits [B, R, C] for the nodes' children, and the states of all nodes expanded so far."""

    def propose(self, batch: Batch) -> Drafts:
        shape, kernels = batch.shape, self.kernels
        if not shape.steps:
            return super().propose(batch)
        fan = min(shape.fan, len(self.token_ids))
        width = max(1 + shape.beam * fan, -(-shape.drafts // shape.depth))
        candidates = Candidates.empty(len(batch.roots), shape.depth, width, batch.roots.device)
        frontier = Frontier.at(batch.roots)
        expanded = frontier.parents
        for depth in range(shape.steps):
            logits, states = self.step(batch, frontier)
            is_last = depth + 1 == shape.steps
            step = DraftStep(depth, expanded, logits, self.token_ids, fan, shape.depth if is_last else depth + 1)
            kernels.add_children(candidates, step, batch.hints, batch.sampling, batch.prefix)
            if not is_last:
                below = range(depth + 1, depth + 2)
                expanded, tokens, parents = kernels.choose_nodes(
                    candidates, below, shape.beam, frontier.parents.shape[1]
                )
                frontier = Frontier(depth + 1, tokens, torch.cat((frontier.parents, parents), 1), states)
        if shape.is_chain:
            chain = [kernels.choose_nodes(candidates, range(at, at + 1), 1, at) for at in range(1, shape.depth + 1)]
            _, tokens, parents = (torch.cat(column, 1) for column in zip(*chain))
        else:
            _, tokens, parents = kernels.choose_nodes(candidates, range(1, shape.depth + 1), shape.drafts, 1)
        return Drafts(tokens, parents, broken=candidates.chances.isnan().any(1))
