"""Building a tree on the device from a model's draft logits and the lookup's hints."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels.backend import Kernels
from ..batch import Batch
from ..tree import Drafts
from .protocol import Drafter


@dataclass(frozen=True)
class Frontier:
    """The R nodes a request that a draft step expands."""

    tokens: Tensor  # [B, R]
    states: Tensor | None  # [B, R, H] what each node's parent passed on; None at the root
    ancestors: Tensor  # [B, R, depth + 1] in the drafter's own KV, as in TreeRows

    @property
    def depth(self) -> int:
        return self.ancestors.shape[2] - 1

    @staticmethod
    def at(roots: Tensor) -> Frontier:
        return Frontier(roots[:, None], None, roots.new_zeros(len(roots), 1, 1))


class ModelDrafter(Drafter, ABC):
    """Expands the likeliest nodes of each depth, then keeps the likeliest nodes of all."""

    branches = True

    def __init__(self, kernels: Kernels, token_ids: Tensor, page_size: int, lookup: bool) -> None:
        self.kernels, self.page_size, self.lookup = kernels, page_size, lookup
        self.token_ids = token_ids  # [C] the target's id for each draft logit

    @abstractmethod
    def step(self, batch: Batch, frontier: Frontier) -> tuple[Tensor, Tensor | None]:
        """Draft logits [B, R, C] for the nodes' children, and the states [B, R, H] to pass to them."""

    def propose(self, batch: Batch) -> Drafts:
        if not batch.shape.steps:
            return super().propose(batch)
        shape, frontier = batch.shape, Frontier.at(batch.roots)
        chance = torch.ones_like(frontier.tokens, dtype=torch.float32)  # that the target reaches each frontier node
        on_hint = torch.ones_like(frontier.tokens, dtype=torch.bool)
        numbers = torch.zeros_like(frontier.tokens)  # of the frontier among the candidates, where the root is 0
        candidates: list[tuple[Tensor, Tensor, Tensor]] = []
        count = 1
        for depth in range(shape.steps):
            logits, states = self.step(batch, frontier)
            keep = 1 if shape.is_chain else shape.drafts - depth  # a node's ancestors take places in the tree too
            odds, tokens = self._children(batch, logits, depth, on_hint, keep)
            fan = tokens.shape[2]
            chance, picks = (chance[:, :, None] * odds).flatten(1).topk(min(keep, tokens.shape[1] * fan))
            tokens, parents = tokens.flatten(1).gather(1, picks), picks // fan
            candidates.append((chance, tokens, numbers.gather(1, parents)))
            if self.lookup:
                on_hint = on_hint.gather(1, parents) & (picks % fan == 0)
            if depth + 1 == shape.steps:
                break
            beam = min(shape.beam, picks.shape[1])
            lanes = torch.arange(beam, device=picks.device).expand(len(picks), -1)
            numbers, count = count + lanes, count + picks.shape[1]
            chance, parents, on_hint = chance[:, :beam], parents[:, :beam], on_hint[:, :beam]
            entries = 1 + depth * shape.beam + lanes
            ancestors = torch.cat((entries[:, :, None], _rows(frontier.ancestors, parents)), 2)
            frontier = Frontier(tokens[:, :beam], None if states is None else _rows(states, parents), ancestors)
        if shape.tail:
            candidates.append(_follow_hint(batch, chance * on_hint, count))
        chances, tokens, parents = (torch.cat(column, 1) for column in zip(*candidates))
        broken = chances.isnan().any(1)
        return Drafts(
            *((tokens, parents) if shape.is_chain else _rerank(chances, tokens, parents, shape.drafts)), broken
        )

    def _children(self, batch: Batch, logits: Tensor, depth: int, on_hint: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """The chances and tokens [B, R, fan] of each node's likeliest children. With lookup, the first is the hint."""
        # The target will add the same noise, so the draft that wins with it is the likeliest sample.
        sampling = batch.sampling
        logits = self.kernels.add_noise(
            logits, self.token_ids, sampling.temperature, sampling.seed, batch.prefix + depth + 1
        )
        odds, picks = logits.softmax(-1, dtype=torch.float32).topk(min(count, logits.shape[-1]))
        tokens = self.token_ids[picks]
        if not self.lookup:
            return odds, tokens
        hint = batch.hints[:, depth, None, None].expand(-1, tokens.shape[1], 1)
        trust = (batch.trust[:, depth, None] * on_hint).float()[:, :, None]
        odds, agrees = odds * (1 - trust), tokens == hint
        hint_odds = (trust + (odds * agrees).sum(2, keepdim=True)).clamp(max=1)
        return torch.cat((hint_odds, odds * ~agrees), 2), torch.cat((hint, tokens), 2)


def _rows(values: Tensor, picks: Tensor) -> Tensor:
    return values.gather(1, picks[:, :, None].expand(-1, -1, values.shape[2]))


def _follow_hint(batch: Batch, hinted: Tensor, first: int) -> tuple[Tensor, Tensor, Tensor]:
    """The rest of the hint, as a chain of candidates below the last step's, which are numbered from `first`.

    `hinted` [B, R] holds the chance of the one among them that lies on the hint, and 0 for the others.
    """
    steps, (chance, lane) = batch.shape.steps, hinted.max(1, keepdim=True)
    links = torch.arange(batch.shape.tail - 1, device=lane.device).expand(len(lane), -1) + hinted.shape[1]
    return (
        chance * batch.trust[:, steps:].float().cumprod(1),
        batch.hints[:, steps:],
        torch.cat((lane, links), 1) + first,
    )


def _rerank(chances: Tensor, tokens: Tensor, parents: Tensor, drafts: int) -> tuple[Tensor, Tensor]:
    """The best candidates, best first. No child beats its parent and the sort is stable, so parents come first."""
    order = chances.nan_to_num(0).argsort(dim=1, descending=True, stable=True)
    nodes = F.pad(order.argsort(1) + 1, (1, 0))  # each candidate's number in the tree
    order = order[:, :drafts]
    spare = (0, drafts - order.shape[1])  # a tiny vocabulary may not fill the tree
    return F.pad(tokens.gather(1, order), spare), F.pad(nodes.gather(1, parents.gather(1, order)), spare)
