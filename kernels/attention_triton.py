"""Paged attention whose result for a row does not depend on how that row came to be computed.

Every path does the same arithmetic. Keys are cut into splits of SPLIT and tiles of TILE by absolute position. A
split is a running softmax over its tiles, started afresh, and splits are merged in order. Tiles that a row cannot
see leave its state as it was, in every bit.

Prefill does all this in one program. A tree takes two kernels: the first folds the prefix's whole tiles, once for
all nodes and in parallel over splits; the second merges those and goes on over each node's own last tiles.
"""

from __future__ import annotations

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from .attention import Attend
from .matmul_triton import shared_memory
from .rows import CausalRows, Rows, TreeRows

SPLIT = 512
EMPTY = tl.constexpr(-1e30)  # the running maximum before any key; finite, so that EMPTY - EMPTY is 0


@triton.jit
def fresh_state(ROWS: tl.constexpr, BLOCK: tl.constexpr) -> tuple[tl.tensor, ...]:
    return tl.full((ROWS,), EMPTY, tl.float32), tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS, BLOCK), tl.float32)


@triton.jit
def fold(
    top: tl.tensor, mass: tl.tensor, out: tl.tensor, q: tl.tensor, head_cache: tl.tensor, table: tl.tensor,
    entries: tl.tensor, written: tl.tensor, visible: tl.tensor,
    SCALE: tl.constexpr, NKV: tl.constexpr, D: tl.constexpr, PAGE: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Continue a running softmax over one tile. `written` marks the entries that are safe to read."""
    d = tl.arange(0, q.shape[1])[None, :]
    slots = tl.load(table + entries // PAGE, mask=written, other=0) * PAGE + entries % PAGE
    at = head_cache + slots[:, None] * (2 * NKV * D) + d
    keys = tl.load(at, mask=written[:, None] & (d < D), other=0.0)
    values = tl.load(at + NKV * D, mask=written[:, None] & (d < D), other=0.0)
    scores = tl.where(visible, tl.dot(q, tl.trans(keys), input_precision="ieee") * SCALE, float("-inf"))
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


@triton.jit(do_not_specialize=["pages"])
def prefill_kernel(
    queries: tl.tensor, cache: tl.tensor, tables: tl.tensor, prefixes: tl.tensor, starts: tl.tensor,
    result: tl.tensor, pages: tl.tensor,
    SCALE: tl.constexpr, GROUP: tl.constexpr, NKV: tl.constexpr, D: tl.constexpr, PAGE: tl.constexpr,
    TILE: tl.constexpr, SPLIT: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    head, request = tl.program_id(1), tl.program_id(2)
    start = tl.load(starts + request)
    count = (tl.load(starts + request + 1) - start).to(tl.int32)
    if tl.program_id(0) * ROWS < count * GROUP:
        prefix = tl.load(prefixes + request).to(tl.int32)
        lane = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
        row, d = lane // GROUP, tl.arange(0, BLOCK)[None, :]
        at = (((start + row) * NKV + head) * GROUP + lane % GROUP)[:, None] * D + d
        live = (row < count)[:, None] & (d < D)
        q = tl.load(queries + at, mask=live, other=0.0)
        end = prefix + tl.minimum(count, (tl.program_id(0) * ROWS + ROWS - 1) // GROUP + 1)
        top, mass, out = fresh_state(ROWS, BLOCK)
        for split in range(0, end, SPLIT):
            top2, mass2, out2 = fresh_state(ROWS, BLOCK)
            for tile in range(split, tl.minimum(split + SPLIT, end), TILE):
                entries = tile + tl.arange(0, TILE)
                top2, mass2, out2 = fold(
                    top2, mass2, out2, q, cache + head * D, tables + request * pages, entries, entries < end,
                    entries[None, :] <= (prefix + row)[:, None], SCALE, NKV, D, PAGE,
                )  # fmt: skip
            top, mass, out = merge(top, mass, out, top2, mass2, out2)
        tl.store(result + at, out / mass[:, None], mask=live)


@triton.jit(do_not_specialize=["pages", "nodes", "splits"])
def shared_prefix_kernel(
    queries: tl.tensor, cache: tl.tensor, tables: tl.tensor, prefixes: tl.tensor, sums: tl.tensor, outs: tl.tensor,
    pages: tl.tensor, nodes: tl.tensor, splits: tl.tensor,
    SCALE: tl.constexpr, GROUP: tl.constexpr, NKV: tl.constexpr, D: tl.constexpr, PAGE: tl.constexpr,
    TILE: tl.constexpr, SPLIT: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    split, head, request = tl.program_id(0) % splits, tl.program_id(1), tl.program_id(2)
    end = tl.minimum(tl.load(prefixes + request).to(tl.int32) // TILE * TILE, (split + 1) * SPLIT)
    if split * SPLIT < end:
        lane = tl.program_id(0) // splits * ROWS + tl.arange(0, ROWS)
        live, d = lane < nodes * GROUP, tl.arange(0, BLOCK)[None, :]
        query = ((request.to(tl.int64) * nodes + lane // GROUP) * NKV + head) * GROUP + lane % GROUP
        q = tl.load(queries + query[:, None] * D + d, mask=live[:, None] & (d < D), other=0.0)
        top, mass, out = fresh_state(ROWS, BLOCK)
        for tile in range(split * SPLIT, end, TILE):
            entries = tile + tl.arange(0, TILE)
            top, mass, out = fold(
                top, mass, out, q, cache + head * D, tables + request * pages, entries, entries < end,
                (entries < end)[None, :], SCALE, NKV, D, PAGE,
            )  # fmt: skip
        state = query * splits + split
        tl.store(sums + state * 2, top, mask=live)
        tl.store(sums + state * 2 + 1, mass, mask=live)
        tl.store(outs + state[:, None] * BLOCK + d, out, mask=live[:, None])


@triton.jit
def load_state(
    sums: tl.tensor, outs: tl.tensor, state: tl.tensor, live: tl.tensor, BLOCK: tl.constexpr
) -> tuple[tl.tensor, ...]:
    top = tl.load(sums + state * 2, mask=live, other=EMPTY)
    mass = tl.load(sums + state * 2 + 1, mask=live, other=0.0)
    return top, mass, tl.load(outs + state[:, None] * BLOCK + tl.arange(0, BLOCK), mask=live[:, None], other=0.0)


@triton.jit(do_not_specialize=["pages", "nodes", "splits", "line"])
def node_kernel(
    queries: tl.tensor, cache: tl.tensor, tables: tl.tensor, prefixes: tl.tensor, sums: tl.tensor, outs: tl.tensor,
    ancestors: tl.tensor, depths: tl.tensor, result: tl.tensor,
    pages: tl.tensor, nodes: tl.tensor, splits: tl.tensor, line: tl.tensor,
    SCALE: tl.constexpr, GROUP: tl.constexpr, NKV: tl.constexpr, D: tl.constexpr, PAGE: tl.constexpr,
    TILE: tl.constexpr, SPLIT: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    node, head = tl.program_id(0), tl.program_id(1)
    request = node // nodes
    prefix = tl.load(prefixes + request).to(tl.int32)
    end = prefix + tl.load(depths + node).to(tl.int32) + 1
    shared = prefix // TILE * TILE
    live, d = tl.arange(0, ROWS) < GROUP, tl.arange(0, BLOCK)[None, :]
    query = (node.to(tl.int64) * NKV + head) * GROUP + tl.arange(0, ROWS)
    q = tl.load(queries + query[:, None] * D + d, mask=live[:, None] & (d < D), other=0.0)
    top, mass, out = fresh_state(ROWS, BLOCK)
    for done in tl.range(0, shared // SPLIT, num_stages=3):
        top1, mass1, out1 = load_state(sums, outs, query * splits + done, live, BLOCK)
        top, mass, out = merge(top, mass, out, top1, mass1, out1)
    for split in range(shared // SPLIT * SPLIT, end, SPLIT):
        begun = tl.arange(0, ROWS) < tl.where(split < shared, GROUP, 0)
        top2, mass2, out2 = load_state(sums, outs, query * splits + split // SPLIT, begun, BLOCK)
        for tile in range(tl.maximum(split, shared), tl.minimum(split + SPLIT, end), TILE):
            positions = tile + tl.arange(0, TILE)
            in_tree = (positions >= prefix) & (positions < end)
            ancestor = tl.load(ancestors + node * line + end - 1 - positions, mask=in_tree, other=0).to(tl.int32)
            top2, mass2, out2 = fold(
                top2, mass2, out2, q, cache + head * D, tables + request * pages,
                tl.where(in_tree, prefix + ancestor, positions), positions < end, (positions < end)[None, :],
                SCALE, NKV, D, PAGE,
            )  # fmt: skip
        top, mass, out = merge(top, mass, out, top2, mass2, out2)
    tl.store(result + query[:, None] * D + d, out / mass[:, None], mask=live[:, None] & (d < D))


def plan_attention(rows: Rows) -> Attend:
    tables = rows.tables.contiguous()
    requests, pages = tables.shape

    def attend(q: Tensor, cache: Tensor) -> Tensor:
        q = q.contiguous()
        _, _, num_kv_heads, size = cache.shape
        group, block = q.shape[1] // num_kv_heads, max(16, triton.next_power_of_2(size))
        tile = 64 if block * q.element_size() <= 256 else 32
        shape = (math.log2(math.e) / math.sqrt(size), group, num_kv_heads, size, rows.page_size, tile, SPLIT, block)
        # Fusing a multiply into an add changes its rounding, and the compiler may do so in one kernel but not another.
        options = {"enable_fp_fusion": False, "num_stages": 3 if shared_memory(q.device) > 128 * 1024 else 1}
        result = torch.empty_like(q)
        if isinstance(rows, CausalRows):
            grid = (triton.cdiv(rows.longest * group, 64), num_kv_heads, requests)
            prefill_kernel[grid](q, cache, tables, rows.prefix, rows.starts, result, pages, *shape, 64, **options)
            return result.flatten(1)
        assert isinstance(rows, TreeRows)
        _, nodes, line = rows.ancestors.shape
        splits = triton.cdiv(pages * rows.page_size, SPLIT)
        sums = q.new_empty(*q.shape[:2], splits, 2, dtype=torch.float32)
        outs = q.new_empty(*q.shape[:2], splits, block, dtype=torch.float32)
        lanes = 16 if nodes * group <= 16 else 64
        common = (q, cache, tables, rows.prefix, sums, outs)
        shared_prefix_kernel[(splits * triton.cdiv(nodes * group, lanes), num_kv_heads, requests)](
            *common, pages, nodes, splits, *shape, lanes, **options
        )
        node_kernel[(len(q), num_kv_heads)](
            *common, rows.ancestors, rows.depths, result, pages, nodes, splits, line,
            *shape, max(16, triton.next_power_of_2(group)), **options | {"num_stages": 1},
        )  # fmt: skip
        return result.flatten(1)

    return attend
