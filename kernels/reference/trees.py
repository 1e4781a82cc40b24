"""Growing a tree from draft logits, and finding its nodes' places in the cache, in PyTorch."""

from __future__ import annotations

import torch
from torch import Tensor

from ..records import Candidates, DraftStep, NgramDrafts, Sampling
from ..rows import TreeRows, slots_of
from .sampling import gumbel


def place_tree(tables: Tensor, prefix: Tensor, parents: Tensor, first: int, depth: int, page_size: int) -> TreeRows:
    """Return the rows for the nodes from `first` on, in trees up to `depth` deep.

    `parents` is [B, N], and the root is its own parent. With a prefix of 10, the parents 0, 0, 0, 2 give the cache
    entries 10, 11, 12, 13 and the positions 10, 11, 11, 12.
    """
    nodes = torch.arange(first, parents.shape[1], device=parents.device).expand(len(parents), -1)
    upward = [nodes]
    for _ in range(depth):
        upward.append(parents.gather(1, upward[-1]))
    ancestors = torch.stack(upward, -1)
    depths = (ancestors[:, :, :-1] != 0).sum(-1)
    slots = slots_of(tables, prefix[:, None] + nodes, page_size)
    return TreeRows(tables, prefix, (prefix[:, None] + depths).flatten(), slots.flatten(), page_size, ancestors)


def add_children(
    candidates: Candidates, step: DraftStep, ngram_drafts: NgramDrafts, sampling: Sampling, prefix: Tensor
) -> None:
    """Fill the candidates' row below `step.depth` with each expanded node's likeliest children.

    Below a node that lies on the n-gram draft, the draft's next token gets its hit rate, and the model's probabilities
    share the rest. With a hit rate of 0.5 for "cat", the probabilities 0.2 for "cat" and 0.6 for "dog" become 0.6 and
    0.3.
    """
    depth, width = step.depth, candidates.width
    probs, columns = _with_noise(step, sampling, prefix).softmax(-1, dtype=torch.float32).topk(step.fan)
    tokens = step.token_ids[columns].expand(*step.expanded.shape, -1)  # [B, R, fan]
    chances = candidates.chances.gather(1, step.expanded) if depth else probs.new_ones(step.expanded.shape)  # [B, R]

    on_ngram = step.expanded == depth * width
    hit_rate = ngram_drafts.hit_rates[:, depth, None] * on_ngram
    probs = probs * (1 - hit_rate[:, :, None])
    is_ngram = on_ngram[:, :, None] & (tokens == ngram_drafts.tokens[:, depth, None, None])
    first = (depth + 1) * width + 1
    children = slice(first, first + step.expanded.shape[1] * step.fan)
    candidates.chances[:, children] = (chances[:, :, None] * probs).masked_fill(is_ngram, 0).flatten(1)
    candidates.tokens[:, children] = tokens.flatten(1)
    candidates.parents[:, children] = step.expanded.repeat_interleave(step.fan, 1)

    ngram_prob = (hit_rate + (probs * is_ngram).sum(2)).clamp(max=1)
    chance, reached = (chances * ngram_prob).sum(1), on_ngram.any(1)
    for below in range(depth + 1, step.ngram_depth + 1):
        chance = chance if below == depth + 1 else chance * ngram_drafts.hit_rates[:, below - 1]
        candidates.chances[:, below * width] = chance
        candidates.tokens[:, below * width] = ngram_drafts.tokens[:, below - 1] * reached
        candidates.parents[:, below * width] = (below - 1) * width * reached


def _with_noise(step: DraftStep, sampling: Sampling, prefix: Tensor) -> Tensor:
    """Add the noise that the target will add to its own logits, so that the best draft is the likeliest sample."""
    if not sampling.temperature.any():
        return step.logits
    temperature = sampling.temperature[:, None, None].to(step.logits.dtype)
    noise = gumbel(sampling.seed[:, None, None], prefix[:, None, None] + step.depth + 1, step.token_ids)
    return torch.where(temperature > 0, step.logits / temperature + noise, step.logits)


def choose_nodes(candidates: Candidates, depths: range, count: int, first_number: int) -> tuple[Tensor, Tensor, Tensor]:
    """Choose the `count` likeliest candidates at `depths`, and number them from `first_number` on, best first.

    Return their indices, their tokens and their parents' numbers, all [B, count]. No child is likelier than its parent,
    and a tie goes to the earlier candidate, so parents come first. NaN counts as a probability of 0.
    """
    begin, end = depths.start * candidates.width, depths.stop * candidates.width
    order = candidates.chances[:, begin:end].nan_to_num(0).argsort(dim=1, descending=True, stable=True)
    chosen = begin + order[:, :count]
    numbers = torch.arange(first_number, first_number + count, device=chosen.device)
    candidates.numbers.scatter_(1, chosen, numbers.expand_as(chosen))
    parents = candidates.numbers.gather(1, candidates.parents.gather(1, chosen))
    return chosen, candidates.tokens.gather(1, chosen), parents
