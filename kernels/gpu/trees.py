"""Growing a tree from draft logits, and finding its nodes' places in the cache, in Triton."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from ..records import Candidates, DraftStep, NgramDrafts, Sampling
from ..rows import TreeRows
from .sampling import INF, NODE_BLOCK, block_for, find_top, gumbel, load_tile, masses


@triton.jit(do_not_specialize=["pages", "nodes", "first", "path_length"])
def place_tree_kernel(
    tables: tl.tensor, prefixes: tl.tensor, parents: tl.tensor, ancestors: tl.tensor, positions: tl.tensor,
    slots: tl.tensor, pages: tl.tensor, nodes: tl.tensor, first: tl.tensor, path_length: tl.tensor,
    PAGE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    request, node = tl.program_id(0), first + tl.arange(0, BLOCK).to(tl.int64)
    live, row = node < nodes, request * (nodes - first) + node - first
    entry = tl.load(prefixes + request) + node
    page = tl.load(tables + request * pages + entry // PAGE, mask=live, other=0)
    tl.store(slots + row, page * PAGE + entry % PAGE, mask=live)
    above, position = node, entry - node
    for step in range(path_length):
        tl.store(ancestors + row * path_length + step, above, mask=live)
        position += ((above != 0) & (step + 1 < path_length)).to(tl.int64)
        above = tl.load(parents + request * nodes + above, mask=live, other=0)
    tl.store(positions + row, position, mask=live)


def place_tree(tables: Tensor, prefix: Tensor, parents: Tensor, first: int, depth: int, page_size: int) -> TreeRows:
    requests, nodes = parents.shape
    tables, prefix = tables.contiguous(), prefix.contiguous()
    ancestors = parents.new_empty(requests, nodes - first, depth + 1)
    positions, slots = (parents.new_empty(requests * (nodes - first)) for _ in range(2))
    place_tree_kernel[(requests,)](
        tables, prefix, parents.contiguous(), ancestors, positions, slots, tables.shape[1], nodes, first, depth + 1,
        page_size, NODE_BLOCK,
    )  # fmt: skip
    return TreeRows(tables, prefix, positions, slots, page_size, ancestors)


@triton.jit
def next_best(
    values: tl.tensor, count: tl.tensor, last: tl.tensor, last_index: tl.tensor, NAN: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Return the value and index that follow `last` at `last_index`, in descending order of value and then by index."""
    best, where = tl.full((BLOCK,), -INF, tl.float32), tl.zeros((BLOCK,), tl.int32) + count
    for start in range(0, count, BLOCK):
        index = start + tl.arange(0, BLOCK)
        x = tl.load(values + index, mask=index < count, other=0.0)
        x = tl.where(x == x, x, NAN)
        follows = (index < count) & ((x < last) | ((x == last) & (index > last_index)))
        better = follows & ((x > best) | (where == count))
        best, where = tl.where(better, x, best), tl.where(better, index, where)
    top = tl.max(best, 0)
    return top, tl.min(tl.where(best == top, where, count), 0)


@triton.jit(do_not_specialize=["size", "width", "depth", "beam", "fan", "ngram_stride", "ngram_depth"])
def add_children_kernel(
    chances: tl.tensor, tokens: tl.tensor, parents: tl.tensor, expanded: tl.tensor, logits: tl.tensor,
    token_ids: tl.tensor, temperatures: tl.tensor, seeds: tl.tensor, prefixes: tl.tensor, ngram_tokens: tl.tensor,
    hit_rates: tl.tensor, size: tl.tensor, width: tl.tensor, depth: tl.tensor, beam: tl.tensor, fan: tl.tensor,
    ngram_stride: tl.tensor, ngram_depth: tl.tensor, C: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Expand one node per program: add noise, take the softmax and the top k, and merge in the n-gram draft."""
    request, row = tl.program_id(0) // beam, logits + tl.program_id(0).to(tl.int64) * C
    temperature = tl.load(temperatures + request).to(tl.float32)
    if temperature > 0:
        seed, position = tl.load(seeds + request), tl.load(prefixes + request) + depth + 1
        for start in range(0, C, BLOCK):
            columns, x = load_tile(row, start, C, BLOCK)
            noise = gumbel(seed, position, tl.load(token_ids + columns, mask=columns < C, other=0))
            tl.store(row + columns, x / temperature + noise, mask=columns < C)
    tl.debug_barrier()
    top, _ = find_top(row, C, BLOCK)
    total, _ = masses(row, top, 1.0, -INF, INF, C, BLOCK)
    total = tl.where(top < INF, total, float("nan"))

    own, ngram_start = request * size, request * ngram_stride
    parent = tl.load(expanded + tl.program_id(0))
    on_ngram = parent == depth * width
    chance = tl.where(depth > 0, tl.load(chances + own + parent), 1.0)
    ngram_prob = tl.where(on_ngram, tl.load(hit_rates + ngram_start + depth), 0.0)
    rest = 1 - ngram_prob
    logit, column = tl.full((), INF, tl.float32), tl.full((), -1, tl.int32)
    for rank in range(fan):
        logit, column = next_best(row, C, logit, column, -INF, BLOCK)
        token, prob = tl.load(token_ids + column), rest * tl.exp(logit - top) / total
        is_ngram = on_ngram & (token == tl.load(ngram_tokens + ngram_start + depth))
        ngram_prob = tl.where(is_ngram, tl.minimum(ngram_prob + prob, 1.0), ngram_prob)
        child = own + (depth + 1) * width + 1 + tl.program_id(0) % beam * fan + rank
        tl.store(chances + child, tl.where(is_ngram, 0.0, chance * prob))
        tl.store(tokens + child, token)
        tl.store(parents + child, parent)
    if on_ngram:
        for below in range(depth + 1, ngram_depth + 1):
            chance *= tl.where(below == depth + 1, ngram_prob, tl.load(hit_rates + ngram_start + below - 1))
            tl.store(chances + own + below * width, chance)
            tl.store(tokens + own + below * width, tl.load(ngram_tokens + ngram_start + below - 1))
            tl.store(parents + own + below * width, (below - 1) * width)


def add_children(
    candidates: Candidates, step: DraftStep, ngram_drafts: NgramDrafts, sampling: Sampling, prefix: Tensor
) -> None:
    requests, beam, columns = step.logits.shape
    add_children_kernel[(requests * beam,)](
        candidates.chances, candidates.tokens, candidates.parents, step.expanded.contiguous(), step.logits.contiguous(),
        step.token_ids, sampling.temperature.contiguous(), sampling.seed.contiguous(), prefix.contiguous(),
        ngram_drafts.tokens, ngram_drafts.hit_rates, candidates.tokens.shape[1], candidates.width, step.depth, beam,
        step.fan, ngram_drafts.tokens.shape[1], step.ngram_depth, columns, block_for(columns), num_warps=16,
    )  # fmt: skip


@triton.jit(do_not_specialize=["size", "begin", "end", "count", "first_number"])
def choose_nodes_kernel(
    chances: tl.tensor, tokens: tl.tensor, parents: tl.tensor, numbers: tl.tensor,
    chosen: tl.tensor, chosen_tokens: tl.tensor, chosen_parents: tl.tensor,
    size: tl.tensor, begin: tl.tensor, end: tl.tensor, count: tl.tensor, first_number: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    own = tl.program_id(0) * size
    chance, index = tl.full((), INF, tl.float32), tl.full((), -1, tl.int32)
    for rank in range(count):
        chance, index = next_best(chances + own + begin, end - begin, chance, index, 0.0, BLOCK)
        candidate, out = own + begin + index, tl.program_id(0) * count + rank
        tl.store(chosen + out, begin + index)
        tl.store(chosen_tokens + out, tl.load(tokens + candidate))
        tl.store(chosen_parents + out, tl.load(numbers + own + tl.load(parents + candidate)))
        tl.store(numbers + candidate, first_number + rank)
        tl.debug_barrier()  # its children will read that number


def choose_nodes(candidates: Candidates, depths: range, count: int, first_number: int) -> tuple[Tensor, Tensor, Tensor]:
    requests, size = candidates.tokens.shape
    chosen, tokens, parents = (candidates.tokens.new_empty(requests, count) for _ in range(3))
    choose_nodes_kernel[(requests,)](
        candidates.chances, candidates.tokens, candidates.parents, candidates.numbers, chosen, tokens, parents,
        size, depths.start * candidates.width, depths.stop * candidates.width, count, first_number, 512,
    )  # fmt: skip
    return chosen, tokens, parents
