"""The small operations of a decoder layer, in Triton. Each program sees one row, so no row affects another."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..reference import layers as reference
from ..rows import Rows

activate = reference.activate  # on a GPU, PyTorch treats every element alike


@triton.jit
def add_norm_kernel(
    x: tl.tensor, residual: tl.tensor, weight: tl.tensor, normed: tl.tensor, total: tl.tensor, eps: tl.tensor,
    H: tl.constexpr, ADD: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Compute total = x + residual, and normed = total / sqrt(mean(total ** 2) + eps) * weight."""
    column = tl.arange(0, BLOCK)
    live = column < H
    at = tl.program_id(0).to(tl.int64) * H + column
    value = tl.load(x + at, mask=live, other=0.0).to(tl.float32)
    if ADD:
        rounded = (value + tl.load(residual + at, mask=live, other=0.0).to(tl.float32)).to(total.dtype.element_ty)
        tl.store(total + at, rounded, mask=live)
        value = rounded.to(tl.float32)
    scale = tl.rsqrt(tl.sum(value * value, 0) / H + eps)
    tl.store(normed + at, value * scale * tl.load(weight + column, mask=live, other=0.0).to(tl.float32), mask=live)


def add_norm(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    x = x.contiguous()
    normed, total = torch.empty_like(x), x if residual is None else torch.empty_like(x)
    block = triton.next_power_of_2(x.shape[1])
    add_norm_kernel[(len(x),)](
        x, x if residual is None else residual.contiguous(), weight, normed, total, eps,
        x.shape[1], residual is not None, block, num_warps=8 if block >= 2048 else 4,
    )  # fmt: skip
    return normed, total


@triton.jit
def row_sum_kernel(x: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    tl.store(out + row, tl.sum(tl.load(x + row * WIDTH + column, mask=column < WIDTH, other=0.0).to(tl.float32), 0))


def row_sum(x: Tensor) -> Tensor:
    out = x.new_empty(len(x), dtype=torch.float32)
    row_sum_kernel[(len(x),)](x.contiguous(), out, x.shape[1], triton.next_power_of_2(x.shape[1]))
    return out


@triton.jit
def swiglu_kernel(gate_up: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """Compute out = gate * sigmoid(gate) * up."""
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    live = column < WIDTH
    gate = tl.load(gate_up + row * 2 * WIDTH + column, mask=live, other=0.0).to(tl.float32)
    up = tl.load(gate_up + (row * 2 + 1) * WIDTH + column, mask=live, other=0.0).to(tl.float32)
    tl.store(out + row * WIDTH + column, gate * tl.sigmoid(gate) * up, mask=live)


def swiglu(gate_up: Tensor) -> Tensor:
    width = gate_up.shape[1] // 2
    out = gate_up.new_empty(len(gate_up), width)
    swiglu_kernel[(len(out), triton.cdiv(width, 1024))](gate_up.contiguous(), out, width, 1024)
    return out


@triton.jit
def rotate_and_store_kernel(
    qkv: tl.tensor, angles: tl.tensor, norm: tl.tensor, positions: tl.tensor, slots: tl.tensor, q: tl.tensor,
    cache: tl.tensor, eps: tl.tensor, NQ: tl.constexpr, NKV: tl.constexpr, D: tl.constexpr, NORM: tl.constexpr,
    HEADS: tl.constexpr, HALF: tl.constexpr,
) -> None:  # fmt: skip
    """Rotate the halves (a, b) of each query and key to (a cos - b sin, b cos + a sin), and copy the values."""
    row = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * HEADS + tl.arange(0, HEADS))[:, None]
    d = tl.arange(0, HALF)[None, :]
    live = (head < NQ + 2 * NKV) & (d < D // 2)
    turns = live & (head < NQ + NKV)
    source = qkv + (row * (NQ + 2 * NKV) + head) * D + d
    a = tl.load(source, mask=live, other=0.0).to(tl.float32)
    b = tl.load(source + D // 2, mask=live, other=0.0).to(tl.float32)
    x, y = a, b
    if NORM:
        scale = tl.rsqrt(tl.sum(a * a + b * b, 1) / D + eps)[:, None]
        x = a * scale * tl.load(norm + head * D + d, mask=turns, other=0.0).to(tl.float32)
        y = b * scale * tl.load(norm + head * D + D // 2 + d, mask=turns, other=0.0).to(tl.float32)
    own_angles = angles + tl.load(positions + row) * 2 * D
    cos = tl.load(own_angles + d, mask=d < D // 2, other=0.0).to(tl.float32)
    sin = tl.load(own_angles + D + D // 2 + d, mask=d < D // 2, other=0.0).to(tl.float32)
    a = tl.where(turns, x * cos - y * sin, a)
    b = tl.where(turns, y * cos + x * sin, b)
    if NQ > 0:
        query = q + (row * NQ + head) * D + d
        tl.store(query, a, mask=live & (head < NQ))
        tl.store(query + D // 2, b, mask=live & (head < NQ))
    stored = cache + (tl.load(slots + row) * 2 * NKV + head - NQ) * D + d
    tl.store(stored, a, mask=live & (head >= NQ))
    tl.store(stored + D // 2, b, mask=live & (head >= NQ))


def rotate_and_store(
    qkv: Tensor, angles: Tensor, cache: Tensor, rows: Rows, norm: Tensor | None = None, eps: float = 0.0
) -> Tensor:
    _, _, num_kv_heads, size = cache.shape
    heads = qkv.shape[1] // size
    q = qkv.new_empty(len(qkv), heads - 2 * num_kv_heads, size)
    rotate_and_store_kernel[(len(qkv), triton.cdiv(heads, 8))](
        qkv.contiguous(), angles, qkv if norm is None else norm, rows.positions, rows.slots,
        q if q.numel() else qkv, cache, eps, q.shape[1], num_kv_heads, size, norm is not None, 8,
        triton.next_power_of_2(size // 2), enable_fp_fusion=False,
    )  # fmt: skip
    return q


@triton.jit(do_not_specialize=["num_slots", "moves"])
def move_slots_kernel(
    caches: tl.tensor, sources: tl.tensor, destinations: tl.tensor, counts: tl.tensor, num_slots: tl.tensor,
    moves: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Copy some columns of all of a request's slots. One program does that in order, so the slots may overlap."""
    request = tl.program_id(0)
    column = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    layer = caches + tl.program_id(1).to(tl.int64) * num_slots * WIDTH + column
    for step in range(tl.load(counts + request).to(tl.int32)):
        source = tl.load(sources + request * moves + step)
        destination = tl.load(destinations + request * moves + step)
        live = column < tl.where(source == destination, 0, WIDTH)
        tl.store(layer + destination * WIDTH, tl.load(layer + source * WIDTH, mask=live), mask=live)


def move_slots(caches: Tensor, sources: Tensor, destinations: Tensor, counts: Tensor) -> None:
    width = caches[0, 0].numel()
    move_slots_kernel[(len(sources), len(caches), triton.cdiv(width, 1024))](
        caches, sources.contiguous(), destinations.contiguous(), counts, caches.shape[1], sources.shape[1], width, 1024
    )
