"""Paged attention whose result for a row is the same in a prefill, a plain step or a tree.

Every path does the same arithmetic. The keys are divided by absolute position into splits, and the splits into tiles.
Each split runs its own online softmax over its tiles, and the splits are merged in order. A tile that a row cannot see
leaves every bit of the row's state unchanged, so it does not matter whether tiles before a sliding window are skipped.

The first 16 splits have 128 keys each, and each later doubling of the context adds 8 splits. A short context thus
occupies many programs, while 128k tokens need only 64 partial results per query.

A long prefill does all this in one kernel. A tree or a short prefill has too few rows to occupy the GPU, and takes two.
The first covers the whole tiles of the prefix, once for all rows and in parallel over splits. The second merges those
results and continues over each row's own last tiles.

A lane is one query head of one row. Where the number of lanes decides the matrix instruction, as on Hopper, every
program is padded to as many lanes as a prefill's, so that all paths use the same instruction.
"""

from __future__ import annotations

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..records import USUAL_SCORING, Attend, Scoring
from ..rows import CausalRows, Rows, TreeRows
from .tiles import MULTIPROCESSORS, has_warpgroups, shared_memory

FIRST_SPLIT, SPLITS_PER_DOUBLING = tl.constexpr(128), tl.constexpr(8)
ENOUGH_PROGRAMS = 2048  # this many fill any GPU; with more work, a program takes several splits
LOG2E = tl.constexpr(math.log2(math.e))  # scores are kept as powers of two
EMPTY = tl.constexpr(-1e30)  # the running maximum before any key; finite, so that EMPTY - EMPTY is 0


@triton.jit
def split_of(position: tl.tensor) -> tl.tensor:
    units, earlier = position // FIRST_SPLIT, position * 0
    while units >= 2 * SPLITS_PER_DOUBLING:
        units, earlier = units // 2, earlier + SPLITS_PER_DOUBLING
    return earlier + units


@triton.jit
def start_of(split: tl.tensor) -> tl.tensor:
    doublings = tl.maximum(split // SPLITS_PER_DOUBLING - 1, 0)
    return ((split - doublings * SPLITS_PER_DOUBLING) << doublings) * FIRST_SPLIT


def count_splits(length: int) -> int:
    """Count the splits that `length` keys have. This is the host's version of `split_of(length - 1) + 1`."""
    units = (length - 1) // FIRST_SPLIT.value
    doublings = (units // (2 * SPLITS_PER_DOUBLING.value)).bit_length()
    return doublings * SPLITS_PER_DOUBLING.value + (units >> doublings) + 1


@triton.jit
def fresh_state(ROWS: tl.constexpr, BLOCK: tl.constexpr) -> tuple[tl.tensor, ...]:
    return tl.full((ROWS,), EMPTY, tl.float32), tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS, BLOCK), tl.float32)


@triton.jit
def attend_tile(
    top: tl.tensor, mass: tl.tensor, out: tl.tensor, q: tl.tensor, head_cache: tl.tensor, table: tl.tensor,
    entries: tl.tensor, written: tl.tensor, visible: tl.tensor,
    SCALE: tl.constexpr, CAP: tl.constexpr, SLOT: tl.constexpr, D: tl.constexpr, PAGE: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Continue an online softmax over one tile. `written` marks the entries that are safe to read.

    `top` is the largest score so far, `mass` the sum of the weights, and `out` the weighted sum of the values. A slot
    holds SLOT numbers of keys, followed by as many of values.
    """
    d = tl.arange(0, q.shape[1])[None, :]
    slots = tl.load(table + entries // PAGE, mask=written, other=0) * PAGE + entries % PAGE
    at = head_cache + slots[:, None] * (2 * SLOT) + d
    keys = tl.load(at, mask=written[:, None] & (d < D), other=0.0)
    values = tl.load(at + SLOT, mask=written[:, None] & (d < D), other=0.0)
    scores = tl.dot(q, tl.trans(keys), input_precision="ieee")
    if CAP > 0:  # tanh(x) = 2 sigmoid(2 x) - 1
        scores = (2 * tl.sigmoid(scores * (2 * SCALE / CAP)) - 1) * (CAP * LOG2E)
    else:
        scores *= SCALE * LOG2E
    scores = tl.where(visible, scores, float("-inf"))
    new_top = tl.maximum(top, tl.max(scores, 1))
    weights = tl.exp2(scores - new_top[:, None]).to(values.dtype)
    decay = tl.exp2(top - new_top)
    # tl.sum's order of summation changes with the number of rows; a dot product's does not.
    ones = tl.full((entries.shape[0], 16), 1.0, values.dtype)
    mass = mass * decay + tl.max(tl.dot(weights, ones, input_precision="ieee"), 1)
    return new_top, mass, tl.dot(weights, values, out * decay[:, None], input_precision="ieee")


@triton.jit
def merge(
    top: tl.tensor, mass: tl.tensor, out: tl.tensor, top2: tl.tensor, mass2: tl.tensor, out2: tl.tensor
) -> tuple[tl.tensor, ...]:
    new_top = tl.maximum(top, top2)
    first, second = tl.exp2(top - new_top), tl.exp2(top2 - new_top)
    return new_top, mass * first + mass2 * second, out * first[:, None] + out2 * second[:, None]


@triton.jit
def oldest_seen(position: tl.tensor, WINDOW: tl.constexpr) -> tl.tensor:
    return tl.maximum(position + 1 - WINDOW, 0) if WINDOW else position * 0


@triton.jit
def normalized(
    top: tl.tensor, mass: tl.tensor, out: tl.tensor, sinks: tl.tensor, live: tl.tensor, SINKS: tl.constexpr
) -> tl.tensor:
    """Finish the softmax. A sink counts as one more key, whose value is zero."""
    if SINKS:
        top, mass, out = merge(top, mass, out, tl.load(sinks, mask=live, other=0.0) * LOG2E, 1.0, tl.zeros_like(out))
    return out / mass[:, None]


@triton.jit
def load_state(
    sums: tl.tensor, outs: tl.tensor, state: tl.tensor, live: tl.tensor, BLOCK: tl.constexpr
) -> tuple[tl.tensor, ...]:
    top = tl.load(sums + state * 2, mask=live, other=EMPTY)
    mass = tl.load(sums + state * 2 + 1, mask=live, other=0.0)
    return top, mass, tl.load(outs + state[:, None] * BLOCK + tl.arange(0, BLOCK), mask=live[:, None], other=0.0)


@triton.jit
def merge_stored(
    sums: tl.tensor, outs: tl.tensor, states: tl.tensor, live: tl.tensor, first: tl.tensor, last: tl.tensor,
    BLOCK: tl.constexpr, STAGES: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Merge the splits from `first` up to `last`, which `shared_prefix_kernel` has finished."""
    top, mass, out = fresh_state(live.shape[0], BLOCK)
    for split in tl.range(first, last, num_stages=STAGES):
        top2, mass2, out2 = load_state(sums, outs, states + split, live, BLOCK)
        top, mass, out = merge(top, mass, out, top2, mass2, out2)
    return top, mass, out


@triton.jit
def pad_state(top: tl.tensor, mass: tl.tensor, out: tl.tensor, ROWS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Repeat a state's lanes until there are ROWS of them."""
    LANES: tl.constexpr = out.shape[0]
    BLOCK: tl.constexpr = out.shape[1]
    if LANES < ROWS:
        top = tl.reshape(tl.broadcast_to(top[None, :], (ROWS // LANES, LANES)), (ROWS,))
        mass = tl.reshape(tl.broadcast_to(mass[None, :], (ROWS // LANES, LANES)), (ROWS,))
        out = tl.reshape(tl.broadcast_to(out[None, :, :], (ROWS // LANES, LANES, BLOCK)), (ROWS, BLOCK))
    return top, mass, out


@triton.jit(do_not_specialize=["pages", "splits"])
def prefill_kernel(
    queries: tl.tensor, cache: tl.tensor, tables: tl.tensor, prefixes: tl.tensor, starts: tl.tensor,
    sums: tl.tensor, outs: tl.tensor, sinks: tl.tensor, result: tl.tensor, pages: tl.tensor, splits: tl.tensor,
    SCALE: tl.constexpr, CAP: tl.constexpr, WINDOW: tl.constexpr, SINKS: tl.constexpr,
    GROUP: tl.constexpr, NKV: tl.constexpr, SLOT: tl.constexpr, D: tl.constexpr, PAGE: tl.constexpr,
    TILE: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr, RESUMES: tl.constexpr,
) -> None:  # fmt: skip
    """Attend from ROWS lanes. With RESUMES, `shared_prefix_kernel` has covered the whole tiles of the prefix."""
    head, request = tl.program_id(1), tl.program_id(2)
    start = tl.load(starts + request)
    count = (tl.load(starts + request + 1) - start).to(tl.int32)
    if tl.program_id(0) * ROWS < count * GROUP:
        prefix = tl.load(prefixes + request).to(tl.int32)
        lane = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
        row, d = lane // GROUP, tl.arange(0, BLOCK)[None, :]
        query = ((start + row) * NKV + head) * GROUP + lane % GROUP
        at = query[:, None] * D + d
        live = (row < count)[:, None] & (d < D)
        q = tl.load(queries + at, mask=live, other=0.0)
        end = prefix + tl.minimum(count, (tl.program_id(0) * ROWS + ROWS - 1) // GROUP + 1)
        positions = (prefix + row)[:, None]
        begin = oldest_seen(prefix + tl.program_id(0) * ROWS // GROUP, WINDOW) // TILE * TILE
        if RESUMES:
            shared = prefix // TILE * TILE
            oldest_split, begin = split_of(begin), tl.maximum(begin, shared)
            states = query.to(tl.int32) * splits  # a short prefill's offsets fit in 32 bits, which saves registers
            top, mass, out = merge_stored(sums, outs, states, row < count, oldest_split, split_of(shared), BLOCK, 2)
        else:
            top, mass, out = fresh_state(ROWS, BLOCK)
        for split in range(split_of(begin), split_of(end - 1) + 1):
            if RESUMES:
                begun = row < tl.where(start_of(split) < shared, count, 0)
                top2, mass2, out2 = load_state(sums, outs, states + split, begun, BLOCK)
            else:
                top2, mass2, out2 = fresh_state(ROWS, BLOCK)
            for tile in range(tl.maximum(start_of(split), begin), tl.minimum(start_of(split + 1), end), TILE):
                entries = tile + tl.arange(0, TILE)
                visible = (entries[None, :] <= positions) & (entries[None, :] >= oldest_seen(positions, WINDOW))
                top2, mass2, out2 = attend_tile(
                    top2, mass2, out2, q, cache + head * D, tables + request * pages, entries, entries < end,
                    visible, SCALE, CAP, SLOT, D, PAGE,
                )  # fmt: skip
            top, mass, out = merge(top, mass, out, top2, mass2, out2)
        out = normalized(top, mass, out, sinks + head * GROUP + lane % GROUP, row < count, SINKS)
        tl.store(result + at, out, mask=live)


@triton.jit(do_not_specialize=["requests", "pages", "nodes", "splits", "spread"])
def shared_prefix_kernel(
    queries: tl.tensor, cache: tl.tensor, tables: tl.tensor, prefixes: tl.tensor, sums: tl.tensor, outs: tl.tensor,
    places: tl.tensor, requests: tl.tensor, pages: tl.tensor, nodes: tl.tensor, splits: tl.tensor, spread: tl.tensor,
    SCALE: tl.constexpr, CAP: tl.constexpr, WINDOW: tl.constexpr, SINKS: tl.constexpr,
    GROUP: tl.constexpr, NKV: tl.constexpr, SLOT: tl.constexpr, D: tl.constexpr, PAGE: tl.constexpr,
    TILE: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr, FROM_ROOT: tl.constexpr, CAUSAL: tl.constexpr,
) -> None:  # fmt: skip
    """Store the state of every `spread`th split. `places` holds a tree's positions, or a prefill's `starts`."""
    head = tl.program_id(1)
    for request in range(tl.program_id(2), requests, tl.num_programs(2)):
        if CAUSAL:
            start = tl.load(places + request)
            count = (tl.load(places + request + 1) - start).to(tl.int32)
        else:
            start, count = tl.cast(request, tl.int64) * nodes, nodes
        prefix, first_lane = tl.load(prefixes + request).to(tl.int32), tl.program_id(0) // spread * ROWS
        begin, shared = oldest_seen(prefix, WINDOW) // TILE * TILE, prefix // TILE * TILE
        first_split = split_of(begin) + tl.program_id(0) % spread
        has_work = (shared > 0) & (first_lane < count * GROUP)
        for split in range(first_split, tl.where(has_work, split_of(shared - 1) + 1, 0), spread):
            end = tl.minimum(shared, start_of(split + 1))
            lane = first_lane + tl.arange(0, ROWS)
            live, d = lane < count * GROUP, tl.arange(0, BLOCK)[None, :]
            query = ((start + lane // GROUP) * NKV + head) * GROUP + lane % GROUP
            q = tl.load(queries + query[:, None] * D + d, mask=live[:, None] & (d < D), other=0.0)
            top, mass, out = fresh_state(ROWS, BLOCK)
            window_row = lane * 0 if FROM_ROOT else lane // GROUP
            if CAUSAL:
                positions = prefix + window_row
            else:
                positions = tl.load(places + start + window_row, mask=live, other=0).to(tl.int32)
            oldest = oldest_seen(positions, WINDOW)[:, None]
            for tile in range(tl.maximum(start_of(split), begin), end, TILE):
                entries = tile + tl.arange(0, TILE)
                top, mass, out = attend_tile(
                    top, mass, out, q, cache + head * D, tables + request * pages, entries, entries < end,
                    entries[None, :] >= oldest, SCALE, CAP, SLOT, D, PAGE,
                )  # fmt: skip
            state = query * splits + split
            tl.store(sums + state * 2, top, mask=live)
            tl.store(sums + state * 2 + 1, mass, mask=live)
            tl.store(outs + state[:, None] * BLOCK + d, out, mask=live[:, None])


@triton.jit(do_not_specialize=["pages", "nodes", "splits", "line"])
def node_kernel(
    queries: tl.tensor, cache: tl.tensor, tables: tl.tensor, prefixes: tl.tensor, sums: tl.tensor, outs: tl.tensor,
    row_positions: tl.tensor, ancestors: tl.tensor, sinks: tl.tensor, result: tl.tensor,
    pages: tl.tensor, nodes: tl.tensor, splits: tl.tensor, line: tl.tensor,
    SCALE: tl.constexpr, CAP: tl.constexpr, WINDOW: tl.constexpr, SINKS: tl.constexpr,
    GROUP: tl.constexpr, NKV: tl.constexpr, SLOT: tl.constexpr, D: tl.constexpr, PAGE: tl.constexpr,
    TILE: tl.constexpr, BLOCK: tl.constexpr, LANES: tl.constexpr, ROWS: tl.constexpr,
    FROM_ROOT: tl.constexpr, TWO_WAY: tl.constexpr,
) -> None:  # fmt: skip
    """Finish one node's GROUP lanes. They are padded to LANES for merging, and to ROWS for the dot products."""
    node, head = tl.program_id(0), tl.program_id(1)
    request = node // nodes
    prefix = tl.load(prefixes + request).to(tl.int32)
    last_node = (request + 1) * nodes - 1 if TWO_WAY else node  # the node whose ancestors this one sees
    end = tl.load(row_positions + last_node).to(tl.int32) + 1
    oldest = oldest_seen(prefix if FROM_ROOT else tl.load(row_positions + node).to(tl.int32), WINDOW)
    shared = prefix // TILE * TILE
    first_query, unfinished = (node.to(tl.int64) * NKV + head) * GROUP, split_of(shared)
    lane, oldest_split = tl.arange(0, LANES), split_of(oldest_seen(prefix, WINDOW))
    top, mass, out = merge_stored(
        sums, outs, (first_query + lane) * splits, lane < GROUP, oldest_split, unfinished, BLOCK, 3
    )
    top, mass, out = pad_state(top, mass, out, ROWS)
    live, d = tl.arange(0, ROWS) < GROUP, tl.arange(0, BLOCK)[None, :]
    query = first_query + tl.arange(0, ROWS)
    q = tl.load(queries + query[:, None] * D + d, mask=live[:, None] & (d < D), other=0.0)
    for split in range(unfinished, split_of(end - 1) + 1):
        begun = tl.arange(0, ROWS) < tl.where(start_of(split) < shared, GROUP, 0)
        top2, mass2, out2 = load_state(sums, outs, query * splits + split, begun, BLOCK)
        for tile in range(tl.maximum(start_of(split), shared), tl.minimum(start_of(split + 1), end), TILE):
            positions = tile + tl.arange(0, TILE)
            visible = (positions >= oldest) & (positions < end)
            in_tree = (positions >= prefix) & (positions < end)
            ancestor = tl.load(ancestors + last_node * line + end - 1 - positions, mask=in_tree, other=0).to(tl.int32)
            top2, mass2, out2 = attend_tile(
                top2, mass2, out2, q, cache + head * D, tables + request * pages,
                tl.where(in_tree, prefix + ancestor, positions), positions < end, visible[None, :],
                SCALE, CAP, SLOT, D, PAGE,
            )  # fmt: skip
        top, mass, out = merge(top, mass, out, top2, mass2, out2)
    out = normalized(top, mass, out, sinks + head * GROUP + tl.arange(0, ROWS), live, SINKS)
    tl.store(result + query[:, None] * D + d, out, mask=live[:, None] & (d < D))


def plan_attention(rows: Rows) -> Attend:
    tables = rows.tables.contiguous()
    requests, pages = tables.shape

    def attend(queries: Tensor, cache: Tensor, scoring: Scoring = USUAL_SCORING) -> Tensor:
        q = queries.contiguous()
        _, _, heads_per_slot, size = cache.shape
        num_kv_heads, sinks = scoring.num_kv_heads or heads_per_slot, q if scoring.sinks is None else scoring.sinks
        group, block = q.shape[1] // num_kv_heads, max(16, triton.next_power_of_2(size))
        tile = 16 if block > 256 else 64 if block * q.element_size() <= 256 else 32
        shape = (
            scoring.scale_for(size), float(scoring.cap), scoring.window, scoring.sinks is not None,
            group, num_kv_heads, heads_per_slot * size, size, rows.page_size, tile, block,
        )  # fmt: skip
        # Fusing a multiply into an add changes its rounding, and the compiler may do so in one kernel but not another.
        options = {"enable_fp_fusion": False, "num_stages": _stages(q, tile, block)}
        result, splits = torch.empty_like(q), count_splits(pages * rows.page_size)
        prefill_lanes = max(16, min(64, 8192 // block))  # more would spill registers
        fewest_lanes = 64 if prefill_lanes == 64 and q.element_size() == 2 and has_warpgroups(q.device) else 16

        def cover_prefix(places: Tensor, longest: int, lanes: int, from_root: bool) -> tuple[Tensor, Tensor]:
            sums = q.new_empty(*q.shape[:2], splits, 2, dtype=torch.float32)
            outs = q.new_empty(*q.shape[:2], splits, block, dtype=torch.float32)
            blocks, is_causal = triton.cdiv(longest * group, lanes), isinstance(rows, CausalRows)
            # Most requests of a padded prefill are empty, so each program goes through all of them, and fewer start.
            side_by_side, enough = (1, ENOUGH_PROGRAMS // 4) if is_causal else (requests, ENOUGH_PROGRAMS)
            spread = min(splits, triton.cdiv(enough, blocks * num_kv_heads * side_by_side))
            shared_prefix_kernel[(spread * blocks, num_kv_heads, side_by_side)](
                q, cache, tables, rows.prefix, sums, outs, places, requests, pages, longest, splits, spread,
                *shape, lanes, from_root, is_causal, **options,
            )  # fmt: skip
            return sums, outs

        if isinstance(rows, CausalRows):
            is_short = q.shape[0] * q.shape[1] < MULTIPROCESSORS * prefill_lanes
            states = cover_prefix(rows.starts, rows.longest, prefill_lanes, False) if is_short else (q, q)
            lanes, stages = (fewest_lanes, 1) if is_short else (prefill_lanes, options["num_stages"])
            prefill_kernel[(triton.cdiv(rows.longest * group, lanes), num_kv_heads, requests)](
                q, cache, tables, rows.prefix, rows.starts, *states, sinks, result, pages, splits,
                *shape, lanes, is_short, **options | {"num_stages": stages},
            )  # fmt: skip
            return result.flatten(1)
        assert isinstance(rows, TreeRows)
        _, nodes, line = rows.ancestors.shape
        lanes = fewest_lanes if nodes * group <= 16 or block > 128 else 64
        states = cover_prefix(rows.positions, nodes, lanes, scoring.window_from_root)
        node_lanes = max(16, triton.next_power_of_2(group))
        node_kernel[(len(q), num_kv_heads)](
            q, cache, tables, rows.prefix, *states, rows.positions, rows.ancestors, sinks, result,
            pages, nodes, splits, line, *shape, node_lanes, max(node_lanes, fewest_lanes),
            scoring.window_from_root, scoring.two_way, **options | {"num_stages": 1},
        )  # fmt: skip
        return result.flatten(1)

    return attend


def _stages(q: Tensor, tile: int, block: int) -> int:
    """Return 3 pipeline stages if the queries and two tiles of keys and values fit in shared memory, or else 1."""
    needed = (64 + 2 * 2 * tile) * block * q.element_size()
    return 3 if needed + 16 * 1024 <= shared_memory(q.device) else 1
