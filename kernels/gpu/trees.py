"""Growing a tree from draft logits, and finding its nodes' places in the cache, in Triton."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..records import Candidates, DraftStep, NgramDrafts, Sampling
from ..rows import TreeRows
from .sampling import INF, NODE_BLOCK, gumbel, load_tile

TOP_CHUNK = 2048  # the logits that one program holds in its registers
SCAN_BLOCK = 1024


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


@triton.jit(do_not_specialize=["depth", "rows", "fan"])
def top_of_chunks_kernel(
    logits: tl.tensor, token_ids: tl.tensor, temperatures: tl.tensor, seeds: tl.tensor, prefixes: tl.tensor,
    best_logits: tl.tensor, best_columns: tl.tensor, masses: tl.tensor,
    depth: tl.tensor, rows: tl.tensor, fan: tl.tensor, C: tl.constexpr, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    """Read one chunk of one row of logits, and add noise. Keep its `fan` best, and its sum of exp(logit - best)."""
    row, chunks = tl.program_id(0).to(tl.int64), (C + CHUNK - 1) // CHUNK
    request, chunk = row // rows, row * chunks + tl.program_id(1)
    columns, x = load_tile(logits + row * C, tl.program_id(1) * CHUNK, C, CHUNK)
    temperature = tl.load(temperatures + request).to(tl.float32)
    if temperature > 0:
        seed, position = tl.load(seeds + request), tl.load(prefixes + request) + depth + 1
        x = x / temperature + gumbel(seed, position, tl.load(token_ids + columns, mask=columns < C, other=0))
    ranked = tl.where(x == x, x, -INF)
    top = tl.max(ranked, 0)
    tl.store(masses + chunk, tl.sum(tl.where(x == -INF, 0.0, tl.exp(x - top)), 0))  # NaN if any is NaN or infinity
    for rank in range(fan):
        best = tl.max(ranked, 0)
        column = tl.min(tl.where(ranked == best, columns, C), 0)
        tl.store(best_logits + chunk * fan + rank, best)
        tl.store(best_columns + chunk * fan + rank, tl.minimum(column, C - 1))
        ranked, columns = tl.where(columns == column, -INF, ranked), tl.where(columns == column, C, columns)


@triton.jit(
    do_not_specialize=["size", "width", "depth", "beam", "rows", "fan", "chunks", "ngram_stride", "ngram_depth"]
)
def add_children_kernel(
    chances: tl.tensor, tokens: tl.tensor, parents: tl.tensor, expanded: tl.tensor, best_logits: tl.tensor,
    best_columns: tl.tensor, masses: tl.tensor, token_ids: tl.tensor, ngram_tokens: tl.tensor, hit_rates: tl.tensor,
    size: tl.tensor, width: tl.tensor, depth: tl.tensor, beam: tl.tensor, rows: tl.tensor, fan: tl.tensor,
    chunks: tl.tensor, ngram_stride: tl.tensor, ngram_depth: tl.tensor, CHUNKS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Expand one node per program: take the softmax and the top k over its chunks, and merge in the n-gram draft."""
    request, first_chunk = tl.program_id(0) // beam, tl.program_id(0) // (beam // rows) * chunks
    chunk, first = first_chunk + tl.arange(0, CHUNKS), first_chunk * fan
    tops = tl.load(best_logits + chunk * fan, mask=chunk < first_chunk + chunks, other=-INF)
    top = tl.max(tops, 0)
    total = tl.sum(tl.load(masses + chunk, mask=chunk < first_chunk + chunks, other=0.0) * tl.exp(tops - top), 0)

    own, ngram_start = request * size, request * ngram_stride
    parent = tl.load(expanded + tl.program_id(0))
    on_ngram = parent == depth * width
    chance = tl.where(depth > 0, tl.load(chances + own + parent), 1.0)
    ngram_prob = tl.where(on_ngram, tl.load(hit_rates + ngram_start + depth), 0.0)
    rest = 1 - ngram_prob
    logit, index = tl.full((), INF, tl.float32), tl.full((), -1, tl.int32)
    for rank in range(fan):
        logit, index = next_best(best_logits + first, chunks * fan, logit, index, -INF, BLOCK)
        token, prob = tl.load(token_ids + tl.load(best_columns + first + index)), rest * tl.exp(logit - top) / total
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
    """Find the top k in two stages, so that the logits are read once, and by many programs at a time."""
    (requests, rows, columns), beam = step.logits.shape, step.expanded.shape[1]
    chunk = min(TOP_CHUNK, triton.next_power_of_2(columns))
    chunks = triton.cdiv(columns, chunk)
    masses = candidates.chances.new_empty(requests * rows, chunks)
    best_logits = masses.new_empty(*masses.shape, step.fan)
    best_columns = torch.empty_like(best_logits, dtype=torch.int32)
    top_of_chunks_kernel[(requests * rows, chunks)](
        step.logits.contiguous(), step.token_ids, sampling.temperature.contiguous(), sampling.seed.contiguous(),
        prefix.contiguous(), best_logits, best_columns, masses, step.depth, rows, step.fan, columns, chunk,
    )  # fmt: skip
    add_children_kernel[(requests * beam,)](
        candidates.chances, candidates.tokens, candidates.parents, step.expanded.contiguous(), best_logits,
        best_columns, masses, step.token_ids, ngram_drafts.tokens, ngram_drafts.hit_rates, candidates.tokens.shape[1],
        candidates.width, step.depth, beam, rows, step.fan, chunks, ngram_drafts.tokens.shape[1], step.ngram_depth,
        triton.next_power_of_2(chunks), SCAN_BLOCK,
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
        size, depths.start * candidates.width, depths.stop * candidates.width, count, first_number, SCAN_BLOCK,
    )  # fmt: skip
    return chosen, tokens, parents
