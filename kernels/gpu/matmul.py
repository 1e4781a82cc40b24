"""A row-invariant matmul: y[m, n] = sum over k of x[m, k] * w[n, k], times scales[n], plus bias[n].

Every output sums over k in order in one float32 accumulator, with no split along k, so a row's bits depend neither on
the tile's shape nor on the other rows. Tiles can therefore be chosen freely from a table, without autotuning.
"""

from __future__ import annotations

import functools
import math
from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...base.models.weights import EightBit, Weight, dequantized, round_rows

SMALLEST_SHARED_MEMORY = 64 * 1024  # that of AMD's gfx942


@triton.jit
def multiply(
    x_rows: tl.tensor, live: tl.tensor, w: tl.tensor, scales: tl.tensor, bias: tl.tensor, n: tl.tensor,
    IN: tl.constexpr, GROUP: tl.constexpr, HAS_BIAS: tl.constexpr, BK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Compute one tile: the `live` rows at `x_rows`, times the rows `n` of `w`.

    GROUP is the number of inputs that share a scale, or 0 if the weights have no scales.
    """
    k = tl.arange(0, BK)
    x_tile = x_rows[:, None] + k[None, :]
    w_tile = w + n[None, :] * IN + k[:, None]
    total = tl.zeros((x_rows.shape[0], n.shape[0]), tl.float32)
    for done in range(0, IN, BK):
        if IN % BK == 0:
            a = tl.load(x_tile, mask=live[:, None], other=0.0)
            b = tl.load(w_tile)
        else:
            a = tl.load(x_tile, mask=live[:, None] & (k[None, :] < IN - done), other=0.0)
            b = tl.load(w_tile, mask=k[:, None] < IN - done, other=0.0)
        if w.dtype.element_ty == tl.uint8:
            # Few GPUs can convert float8_e4m3fn. Moved into the fields of a float16, its bits give the value / 256.
            b = b.to(tl.uint16)
            b = ((b & 0x80) << 8 | (b & 0x7F) << 7).to(tl.float16, bitcast=True) * 256
        if GROUP > 0 and GROUP < IN:
            b = b.to(tl.float32) * tl.load(scales + n * tl.cdiv(IN, GROUP) + done // GROUP)[None, :]
        total = tl.dot(a, b.to(a.dtype), total, input_precision="ieee")
        x_tile += BK
        w_tile += BK
    if GROUP == IN:
        total *= tl.load(scales + n)[None, :]
    if HAS_BIAS:
        # Triton would fuse a plain add into a single dot product, and the bits would then depend on the tile.
        total = tl.fma(total, 1.0, tl.load(bias + n).to(tl.float32)[None, :])
    return total


@triton.jit(do_not_specialize=["rows"])
def matmul_kernel(
    x: tl.tensor, w: tl.tensor, scales: tl.tensor, bias: tl.tensor, y: tl.tensor, rows: tl.tensor,
    OUT: tl.constexpr, IN: tl.constexpr, GROUP: tl.constexpr, HAS_BIAS: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
) -> None:  # fmt: skip
    # Bands of 8 row tiles go through the weights together, so that both operands stay in the L2 cache.
    band_size = 8 * tl.cdiv(OUT, BN)
    band, within = tl.program_id(0) // band_size, tl.program_id(0) % band_size
    height = tl.minimum(tl.cdiv(rows, BM) - band * 8, 8)
    m = ((band * 8 + within % height) * BM + tl.arange(0, BM)).to(tl.int64)
    n = (within // height * BN + tl.arange(0, BN)).to(tl.int64)
    total = multiply(x + m * IN, m < rows, w, scales, bias, n % OUT, IN, GROUP, HAS_BIAS, BK)
    tl.store(y + m[:, None] * OUT + n[None, :], total, mask=(m[:, None] < rows) & (n[None, :] < OUT))


@functools.cache
def shared_memory(device: torch.device) -> int:
    if device.type != "cuda":
        return SMALLEST_SHARED_MEMORY
    return int(triton.runtime.driver.active.utils.get_device_properties(device.index)["max_shared_mem"])


def choose_tile(rows: int, outputs: int, itemsize: int, memory: int) -> tuple[int, int, int, int, int]:
    """Return the tile's rows, columns and depth, and the number of warps and of pipeline stages.

    Layers with few outputs get tiles with few columns, so that there are enough tiles to fill the GPU.
    """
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


class TritonWeights:
    """A matrix, or a stack of experts, in the form that `multiply` takes."""

    def __init__(self, weight: Weight, bias: Tensor | None) -> None:
        *_, self.outputs, self.inputs = weight.shape
        if not isinstance(weight, EightBit):  # GGUF's schemes are dequantized
            self.weight: Tensor | EightBit = dequantized(weight).contiguous()
            values, scales, self.group = self.weight, self.weight, 0
        else:
            self.weight = replace(weight, values=weight.values.contiguous(), scales=weight.scales.contiguous())
            values, scales, self.group = self.weight.values, self.weight.scales, weight.group
            values = values if values.dtype == torch.int8 else values.view(torch.uint8)
        self.bias = None if bias is None else bias.contiguous()
        self.pointers = (values, scales, values if self.bias is None else self.bias)

    def constants(self, rows: int, x: Tensor) -> dict[str, int]:
        """Return the kernel's sizes and its tile, for inputs of about that many rows."""
        bm, bn, bk, warps, stages = choose_tile(rows, self.outputs, x.element_size(), shared_memory(x.device))
        if 0 < self.group < self.inputs:
            bk = math.gcd(bk, self.group)  # so that a row of weights has one scale in a tile
        sizes = {"OUT": self.outputs, "IN": self.inputs, "GROUP": self.group, "HAS_BIAS": self.bias is not None}
        return sizes | {"BM": bm, "BN": bn, "BK": bk, "num_warps": warps, "num_stages": stages}

    def unpack(self) -> tuple[Tensor, Tensor | None]:
        return dequantized(self.weight), self.bias


class TritonLinear(TritonWeights):
    def __init__(self, weight: Weight, bias: Tensor | None, logits: bool) -> None:
        super().__init__(weight, bias)
        self.result_dtype = torch.float32 if logits else weight.dtype

    def __call__(self, x: Tensor) -> Tensor:
        rows = x.shape[0]
        y, constants = x.new_empty(rows, self.outputs, dtype=self.result_dtype), self.constants(rows, x)
        tiles = triton.cdiv(rows, constants["BM"]) * triton.cdiv(self.outputs, constants["BN"])
        matmul_kernel[(tiles,)](x.contiguous(), *self.pointers, y, rows, **constants)
        return y

    def look_up(self, outputs: Tensor) -> Tensor:
        if isinstance(self.weight, EightBit):
            return self.weight[outputs].dequantize()
        return self.weight.index_select(0, outputs)


def pack_linear(
    weight: Weight, bias: Tensor | None = None, *, logits: bool = False, rounded: bool = False
) -> TritonLinear:
    return TritonLinear(round_rows(weight) if rounded and isinstance(weight, Tensor) else weight, bias, logits)
