"""A row-invariant matmul: y[m, n] = sum over k of x[m, k] * w[n, k], times scales[n], plus bias[n].

A row's bits depend neither on the tile's shape nor on the other rows, for two reasons:

- The order of summation is fixed for each matrix. Each part of k is summed in order in a float32 accumulator, and the
  parts are added in order, whether one program computed them all or each had its own.
- The weights are the left operand. The compiler chooses the matrix instruction by that operand's height, which is then
  at least 64 for any number of rows. With the inputs on the left, Hopper would use one instruction for few rows and
  another for many, and those two group the products of 8-bit weights differently.
"""

from __future__ import annotations

import math
from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...base.models.weights import EightBit, Weight, dequantized, round_rows
from .tiles import MOST_ROWS, MULTIPROCESSORS, Operands, Tile, choose_tile, part_length


@triton.jit
def sum_products(
    x_rows: tl.tensor, live: tl.tensor, w: tl.tensor, scales: tl.tensor, n: tl.tensor, first: tl.tensor,
    last: tl.tensor, IN: tl.constexpr, GROUP: tl.constexpr, BK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Sum over k from `first` up to `last`, and return the tile transposed, with a row per output."""
    k = tl.arange(0, BK)
    x_tile = x_rows[None, :] + k[:, None]
    w_tile = w + n[:, None] * IN + k[None, :]
    total = tl.zeros((n.shape[0], x_rows.shape[0]), tl.float32)
    for done in range(first, last, BK):
        if IN % BK == 0:
            inputs = tl.load(x_tile + done, mask=live[None, :], other=0.0)
            weights = tl.load(w_tile + done)
        else:
            inputs = tl.load(x_tile + done, mask=live[None, :] & (k[:, None] < IN - done), other=0.0)
            weights = tl.load(w_tile + done, mask=k[None, :] < IN - done, other=0.0)
        if w.dtype.element_ty == tl.uint8:
            # Few GPUs can convert float8_e4m3fn. Moved into the fields of a float16, its bits give the value / 256.
            bits = weights.to(tl.uint16)
            weights = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).to(tl.float16, bitcast=True) * 256
        if GROUP > 0 and GROUP < IN:
            weights = weights.to(tl.float32) * tl.load(scales + n * tl.cdiv(IN, GROUP) + done // GROUP)[:, None]
        total = tl.dot(weights.to(inputs.dtype), inputs, total, input_precision="ieee")
    return total


@triton.jit
def add_unfused(total: tl.tensor, addend: tl.tensor) -> tl.tensor:
    """Add two tiles. Triton may fuse a plain add into a dot product, and the bits would then depend on the tile."""
    return tl.fma(total, 1.0, addend)


@triton.jit
def scale_and_shift(
    total: tl.tensor, scales: tl.tensor, bias: tl.tensor, n: tl.tensor, SCALED: tl.constexpr, HAS_BIAS: tl.constexpr
) -> tl.tensor:
    if HAS_BIAS:
        shift = tl.load(bias + n).to(tl.float32)[None, :]
        total = tl.fma(total, tl.load(scales + n)[None, :], shift) if SCALED else add_unfused(total, shift)
    elif SCALED:
        total *= tl.load(scales + n)[None, :]
    return total


@triton.jit
def multiply(
    x_rows: tl.tensor, live: tl.tensor, w: tl.tensor, scales: tl.tensor, bias: tl.tensor, n: tl.tensor,
    IN: tl.constexpr, GROUP: tl.constexpr, HAS_BIAS: tl.constexpr, BK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Compute one tile in a single part: the `live` rows at `x_rows`, times the rows `n` of `w`.

    GROUP is the number of inputs that share a scale, or 0 if the weights have no scales.
    """
    total = tl.trans(sum_products(x_rows, live, w, scales, n, 0, IN, IN, GROUP, BK))
    return scale_and_shift(total, scales, bias, n, GROUP == IN, HAS_BIAS)


@triton.jit(do_not_specialize=["rows"])
def matmul_kernel(
    x: tl.tensor, w: tl.tensor, scales: tl.tensor, bias: tl.tensor, y: tl.tensor, partials: tl.tensor,
    arrivals: tl.tensor, rows: tl.tensor, PART: tl.constexpr, PARALLEL: tl.constexpr,
    OUT: tl.constexpr, IN: tl.constexpr, GROUP: tl.constexpr, HAS_BIAS: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
) -> None:  # fmt: skip
    """Compute one tile, or with PARALLEL one part of it, which goes to `partials` [parts, rows, OUT]."""
    PARTS: tl.constexpr = (IN + PART - 1) // PART
    # Bands of 8 row tiles go through the weights together, so that both operands stay in the L2 cache.
    band_size = 8 * tl.cdiv(OUT, BN)
    band, within = tl.program_id(0) // band_size, tl.program_id(0) % band_size
    height = tl.minimum(tl.cdiv(rows, BM) - band * 8, 8)
    m = ((band * 8 + within % height) * BM + tl.arange(0, BM)).to(tl.int64)
    n = (within // height * BN + tl.arange(0, BN)).to(tl.int64)
    x_rows, live, w_rows = x + m * IN, m < rows, n % OUT
    at, inside = m[:, None] * OUT + n[None, :], live[:, None] & (n[None, :] < OUT)
    if PARTS == 1:
        tl.store(y + at, multiply(x_rows, live, w, scales, bias, w_rows, IN, GROUP, HAS_BIAS, BK), mask=inside)
    elif PARALLEL:
        first = tl.program_id(1) * PART
        part = sum_products(x_rows, live, w, scales, w_rows, first, tl.minimum(first + PART, IN), IN, GROUP, BK)
        tl.store(partials + tl.program_id(1) * rows * OUT + at, tl.trans(part), mask=inside)
        # The last program to arrive adds the parts, so none waits. One thread counts, once all have stored.
        tl.debug_barrier()
        if tl.atomic_add(arrivals + tl.program_id(0), 1, sem="acq_rel") == PARTS - 1:
            tl.store(arrivals + tl.program_id(0), 0)
            total = tl.zeros((BM, BN), tl.float32)
            for index in tl.range(PARTS, loop_unroll_factor=4 if BM <= 32 else 1):  # large tiles would spill
                stored = tl.load(partials + index * rows * OUT + at, mask=inside, other=0.0, cache_modifier=".cg")
                total = add_unfused(stored, total)
            tl.store(y + at, scale_and_shift(total, scales, bias, w_rows, GROUP == IN, HAS_BIAS), mask=inside)
    else:
        total = tl.zeros((BN, BM), tl.float32)
        for first in range(0, IN, PART):
            part = sum_products(x_rows, live, w, scales, w_rows, first, tl.minimum(first + PART, IN), IN, GROUP, BK)
            total = add_unfused(part, total)
        tl.store(y + at, scale_and_shift(tl.trans(total), scales, bias, w_rows, GROUP == IN, HAS_BIAS), mask=inside)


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
        self.scaled_in_blocks = 0 < self.group < self.inputs
        self.bias = None if bias is None else bias.contiguous()
        self.pointers = (values, scales, values if self.bias is None else self.bias)

    def constants(self, rows: int, x: Tensor) -> dict[str, int]:
        """Return the sizes and the tile for `multiply`, for about that many rows per matrix."""
        return self._constants(self._tile(rows, 1, x))

    def _tile(self, rows: int, parts: int, x: Tensor) -> Tile:
        values = self.pointers[0]
        rounded_rows = min(triton.next_power_of_2(rows), MOST_ROWS)
        all_outputs = values.numel() // self.inputs  # the experts of a stack run side by side
        operands = Operands(x.element_size(), values.element_size(), self.scaled_in_blocks)
        return choose_tile(rounded_rows, all_outputs, parts, operands, x.device)

    def _constants(self, tile: Tile) -> dict[str, int]:
        # A row of weights must have one scale in a tile.
        depth = math.gcd(tile.depth, self.group) if self.scaled_in_blocks else tile.depth
        sizes = {"OUT": self.outputs, "IN": self.inputs, "GROUP": self.group, "HAS_BIAS": self.bias is not None}
        shape = {"BM": tile.rows, "BN": tile.outputs, "BK": depth}
        return sizes | shape | {"num_warps": tile.warps, "num_stages": tile.stages}

    def unpack(self) -> tuple[Tensor, Tensor | None]:
        return dequantized(self.weight), self.bias


class TritonLinear(TritonWeights):
    def __init__(self, weight: Weight, bias: Tensor | None, logits: bool) -> None:
        super().__init__(weight, bias)
        self.result_dtype = torch.float32 if logits else weight.dtype
        self.part_length = part_length(self.outputs, self.inputs)
        self.parts = triton.cdiv(self.inputs, self.part_length)
        # This counts each tile's finished parts, and is zero between launches, which must therefore share a stream.
        self.arrivals = torch.zeros(MULTIPROCESSORS, dtype=torch.int32, device=weight.device)

    def __call__(self, x: Tensor) -> Tensor:
        rows = x.shape[0]
        y, tile = x.new_empty(rows, self.outputs, dtype=self.result_dtype), self._tile(rows, self.parts, x)
        tiles = triton.cdiv(rows, tile.rows) * triton.cdiv(self.outputs, tile.outputs)
        partials = x.new_empty(self.parts, *y.shape, dtype=torch.float32) if tile.parallel_parts else y
        matmul_kernel[(tiles, self.parts if tile.parallel_parts else 1)](
            x.contiguous(), *self.pointers, y, partials, self.arrivals, rows, self.part_length, tile.parallel_parts,
            **self._constants(tile),
        )  # fmt: skip
        return y

    def look_up(self, outputs: Tensor) -> Tensor:
        if isinstance(self.weight, EightBit):
            return self.weight[outputs].dequantize()
        return self.weight.index_select(0, outputs)


def pack_linear(
    weight: Weight, bias: Tensor | None = None, *, logits: bool = False, rounded: bool = False
) -> TritonLinear:
    return TritonLinear(round_rows(weight) if rounded and isinstance(weight, Tensor) else weight, bias, logits)
