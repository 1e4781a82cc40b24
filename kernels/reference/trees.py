"""Growing a tree from draft logits, and finding its nodes' places in the cache, in PyTorch."""

from __future__ import annotations

import torch
from torch import Tensor

from ..records import Candidates, DraftStep, Hints, Sampling
from ..rows import TreeRows, slots_of
from .sampling import gumbel


def place_tree(tables: Tensor, prefix: Tensor, parents: Tensor, first: int, depth: int, page_size: int) -> TreeRows:
    """The rows for the nodes from `first` on, in trees up to `depth` deep. `parents` is [B, N], with 0 for the root.

    With a prefix of 10, the parents 0, 0, 0, 2 give the entries 10, 11, 12, 13 and the positions 10, 11, 11, 12.
    """
    nodes = torch.arange(first, parents.shape[1], device=parents.device).expand(len(parents), -1)
    line = [nodes]
    for _ in range(depth):
        line.append(parents.gather(1, line[-1]))
    ancestors = torch.stack(line, -1)
    depths = (ancestors[:, :, :-1] != 0).sum(-1)
    slots = slots_of(tables, prefix[:, None] + nodes, page_size)
    return TreeRows(tables, prefix, (prefix[:, None] + depths).flatten(), slots.flatten(), page_size, ancestors)


def add_children(candidates: Candidates, step: DraftStep, hints: Hints, sampling: Sampling, prefix: Tensor) -> None:
    """Fill the candidates' row below `step.depth` with each expanded node's likeliest children.

    Below a node on the hint, the hint's token takes its trust, and the model's odds share the rest. With a trust of
    0.5 in "cat", the odds cat 0.2 and dog 0.6 become cat 0.6 and dog 0.3.
    """
    depth, width = step.depth, candidates.width
    odds, columns = _with_noise(step, sampling, prefix).softmax(-1, dtype=torch.float32).topk(step.fan)
    tokens = step.token_ids[columns]  # [B, R, fan]
    chances = candidates.chances.gather(1, step.expanded) if depth else torch.ones_like(odds[:, :, 0])  # [B, R]

    on_hint = step.expanded == depth * width
    trust = hints.trust[:, depth, None] * on_hint
    odds = odds * (1 - trust[:, :, None])
    is_hint = on_hint[:, :, None] & (tokens == hints.tokens[:, depth, None, None])
    first = (depth + 1) * width + 1
    children = slice(first, first + step.expanded.shape[1] * step.fan)
    candidates.chances[:, children] = (chances[:, :, None] * odds).masked_fill(is_hint, 0).flatten(1)
    candidates.tokens[:, children] = tokens.flatten(1)
    candidates.parents[:, children] = step.expanded.repeat_interleave(step.fan, 1)

    hint_odds = (trust + (odds * is_hint).sum(2)).clamp(max=1)
    chance, reached = (chances * hint_odds).sum(1), on_hint.any(1)
    for below in range(depth + 1, step.hint_depth + 1):
        chance = chance if below == depth + 1 else chance * hints.trust[:, below - 1]
        candidates.chances[:, below * width] = chance
        candidates.tokens[:, below * width] = hints.tokens[:, below - 1] * reached
        candidates.parents[:, below * width] = (below - 1) * width * reached


def _with_noise(step: DraftStep, sampling: Sampling, prefix: Tensor) -> Tensor:
    """The target will add the same noise to its logits, so the draft that wins with it is the likeliest sample."""
    if not sampling.temperature.any():
        return step.logits
    temperature = sampling.temperature[:, None, None].to(step.logits.dtype)
    noise = gumbel(sampling.seed[:, None, None], prefix[:, None, None] + step.depth + 1, step.token_ids)
    return torch.where(temperature > 0, step.logits / temperature + noise, step.logits)


def choose_nodes(candidates: Candidates, depths: range, count: int, first_number: int) -> tuple[Tensor, Tensor, Tensor]:
    """Number the likeliest candidates of `depths` from `first_number` on, best first.

    Returns them, their tokens and their parents' numbers, all [B, count]. No child is likelier than its parent, and
    ties go to the earlier candidate, so parents come first. NaN counts as no chance.
    """
    begin, end = depths.start * candidates.width, depths.stop * candidates.width
    order = candidates.chances[:, begin:end].nan_to_num(0).argsort(dim=1, descending=True, stable=True)
    chosen = begin + order[:, :count]
    numbers = torch.arange(first_number, first_number + count, device=chosen.device)
    candidates.numbers.scatter_(1, chosen, numbers.expand_as(chosen))
    parents = candidates.numbers.gather(1, candidates.parents.gather(1, chosen))
    return chosen, candidates.tokens.gather(1, chosen), parents
