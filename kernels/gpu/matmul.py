"""A row-invariant matmul: y[m, n] = sum over k of x[m, k] * w[n, k], times scales[n], plus bias[n].

Every output walks k in order in one float32 accumulator, with no split along k, so a row's bits depend neither on
the tile shape nor on the other rows. Tiles can therefore be chosen freely, from a table, without autotuning.
"""

from __future__ import annotations

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..records import round_to_int8

SMALLEST_SHARED_MEMORY = 64 * 1024  # gfx942


@triton.jit(do_not_specialize=["rows"])
def matmul_kernel(
    x: tl.tensor, w: tl.tensor, scales: tl.tensor, bias: tl.tensor, y: tl.tensor, rows: tl.tensor,
    OUT: tl.constexpr, IN: tl.constexpr, HAS_SCALES: tl.constexpr, HAS_BIAS: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
) -> None:  # fmt: skip
    # Bands of 8 row tiles sweep the weights together, so that both operands stay in the L2 cache.
    band_size = 8 * tl.cdiv(OUT, BN)
    band, within = tl.program_id(0) // band_size, tl.program_id(0) % band_size
    height = tl.minimum(tl.cdiv(rows, BM) - band * 8, 8)
    m = ((band * 8 + within % height) * BM + tl.arange(0, BM)).to(tl.int64)
    n = (within // height * BN + tl.arange(0, BN)).to(tl.int64)
    k = tl.arange(0, BK)
    x_tile = x + m[:, None] * IN + k[None, :]
    w_tile = w + (n % OUT)[None, :] * IN + k[:, None]
    total = tl.zeros((BM, BN), tl.float32)
    for done in range(0, IN, BK):
        if IN % BK == 0:
            a = tl.load(x_tile, mask=m[:, None] < rows, other=0.0)
            b = tl.load(w_tile)
        else:
            a = tl.load(x_tile, mask=(m[:, None] < rows) & (k[None, :] < IN - done), other=0.0)
            b = tl.load(w_tile, mask=k[:, None] < IN - done, other=0.0)
        total = tl.dot(a, b.to(a.dtype), total, input_precision="ieee")
        x_tile += BK
        w_tile += BK
    if HAS_SCALES:
        total *= tl.load(scales + n % OUT)[None, :]
    if HAS_BIAS:
        # Triton would fold a plain add into a lone dot product, and the bits would then depend on the tile.
        total = tl.fma(total, 1.0, tl.load(bias + n % OUT).to(tl.float32)[None, :])
    tl.store(y + m[:, None] * OUT + n[None, :], total, mask=(m[:, None] < rows) & (n[None, :] < OUT))


@functools.cache
def shared_memory(device: torch.device) -> int:
    if device.type != "cuda":
        return SMALLEST_SHARED_MEMORY
    return int(triton.runtime.driver.active.utils.get_device_properties(device.index)["max_shared_mem"])


def choose_tile(rows: int, outputs: int, itemsize: int, memory: int) -> tuple[int, int, int, int, int]:
    """Tile rows, columns and depth, warps and pipeline stages. Narrow layers get narrow tiles, to fill the chip."""
    wide = outputs > 8192
    if rows <= 16:
        bm, bn, bk, warps, stages = (16, 64, 256, 4, 4) if wide else (16, 32, 256, 4, 5)
    elif rows <= 32:
        bm, bn, bk, warps, stages = (32, 64, 128, 4, 6) if wide else (32, 32, 256, 4, 5)
    elif rows <= 128:
        bm, bn, bk, warps, stages = (64, 128, 128, 4, 4) if wide else (64, 32, 256, 4, 4)
    elif rows <= 512:
        bm, bn, bk, warps, stages = (128, 128, 64, 8, 4) if wide else (128, 64, 128, 4, 4)
    else:
        bm, bn, bk, warps, stages = 128, 256, 64, 8, 3
    if itemsize == 4:  # float32 runs without the matrix units, from registers
        bm, bn, bk = min(bm, 64), min(bn, 64), 32
    while (bm + bn) * bk * itemsize * stages > memory:
        bk, stages = (bk, stages - 1) if stages > 3 or bk == 32 else (bk // 2, stages)
    return bm, bn, bk, warps, stages


class TritonLinear:
    scales: Tensor | None

    def __init__(self, weight: Tensor, bias: Tensor | None, logits: bool, rounded: bool) -> None:
        self.bias, self.dtype = bias, weight.dtype
        self.result_dtype = torch.float32 if logits else weight.dtype
        self.weight, self.scales = round_to_int8(weight.contiguous()) if rounded else (weight.contiguous(), None)

    def __call__(self, x: Tensor) -> Tensor:
        weight, scales, bias = self.weight, self.scales, self.bias
        outputs, inputs = weight.shape
        y = x.new_empty(len(x), outputs, dtype=self.result_dtype)
        bm, bn, bk, warps, stages = choose_tile(len(x), outputs, x.element_size(), shared_memory(x.device))
        matmul_kernel[(triton.cdiv(len(x), bm) * triton.cdiv(outputs, bn),)](
            x.contiguous(), weight, weight if scales is None else scales, weight if bias is None else bias, y, len(x),
            outputs, inputs, scales is not None, bias is not None, bm, bn, bk, num_warps=warps, num_stages=stages,
        )  # fmt: skip
        return y

    def unpack(self) -> tuple[Tensor, Tensor | None]:
        weight = self.weight if self.scales is None else (self.weight * self.scales[:, None]).to(self.dtype)
        return weight, self.bias


def pack_linear(
    weight: Tensor, bias: Tensor | None = None, *, logits: bool = False, rounded: bool = False
) -> TritonLinear:
    return TritonLinear(weight, bias, logits, rounded)
