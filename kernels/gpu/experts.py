"""Mixtures of experts in Triton. A pair is a token together with one of the experts that it chose.

The pairs are sorted by expert, and each expert's pairs are divided into tiles. The grid is large enough for the most
tiles that there can be. Each program finds its own tile on the device, so the host reads nothing.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...base.models.weights import Weight
from .matmul import TritonWeights, multiply


@triton.jit
def experts_kernel(
    x: tl.tensor, w: tl.tensor, scales: tl.tensor, bias: tl.tensor, y: tl.tensor, order: tl.tensor, starts: tl.tensor,
    SHARING: tl.constexpr, E: tl.constexpr, BE: tl.constexpr,
    OUT: tl.constexpr, IN: tl.constexpr, GROUP: tl.constexpr, HAS_BIAS: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
) -> None:  # fmt: skip
    """Multiply one tile. Expert e has the pairs order[starts[e]:starts[e + 1]], and SHARING pairs share a row of x."""
    experts = tl.arange(0, BE)
    counts = tl.load(starts + experts + 1, mask=experts < E, other=0) - tl.load(starts + experts, experts < E, other=0)
    tiles = tl.cdiv(counts, BM)
    is_earlier = tl.cumsum(tiles, 0) <= tl.program_id(0)
    expert = tl.sum(is_earlier.to(tl.int64), 0)
    if expert < E:
        own_tile = tl.program_id(0) - tl.sum(tl.where(is_earlier, tiles, 0), 0)
        places = tl.load(starts + expert) + own_tile * BM + tl.arange(0, BM)
        live = places < tl.load(starts + expert + 1)
        pairs = tl.load(order + places, mask=live, other=0)
        n = tl.program_id(1) * BN + tl.arange(0, BN)
        x_rows, w_rows = x + pairs // SHARING * IN, expert * OUT + n % OUT
        total = multiply(x_rows, live, w, scales, bias, w_rows, IN, GROUP, HAS_BIAS, BK)
        tl.store(y + pairs[:, None] * OUT + n[None, :], total, mask=live[:, None] & (n[None, :] < OUT))


class TritonExperts(TritonWeights):
    def __call__(self, x: Tensor, chosen: Tensor) -> Tensor:
        count, pairs = self.weight.shape[0], chosen.numel()
        in_order, order = chosen.flatten().sort()
        starts = torch.searchsorted(in_order, torch.arange(count + 1, device=x.device))
        y = x.new_empty(*chosen.shape, self.outputs)
        constants = self.constants(triton.next_power_of_2(chosen.shape[0]) * chosen.shape[1] // count, x)
        grid = (min(pairs, pairs // constants["BM"] + count), triton.cdiv(self.outputs, constants["BN"]))
        experts_kernel[grid](
            x.contiguous(), *self.pointers, y, order, starts, chosen.shape[1] // x.shape[1], count,
            triton.next_power_of_2(count), **constants,
        )  # fmt: skip
        return y


def pack_experts(weight: Weight, bias: Tensor | None = None) -> TritonExperts:
    return TritonExperts(weight, bias)


@triton.jit
def weighted_sum_kernel(
    outputs: tl.tensor, weights: tl.tensor, out: tl.tensor, TOP_K: tl.constexpr, H: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """Add up a token's pairs in the order in which it chose the experts."""
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for choice in range(TOP_K):
        pair = token * TOP_K + choice
        output = tl.load(outputs + pair * H + column, mask=column < H, other=0.0)
        total += output.to(tl.float32) * tl.load(weights + pair).to(tl.float32)
    tl.store(out + token * H + column, total, mask=column < H)


def weighted_sum(outputs: Tensor, weights: Tensor) -> Tensor:
    tokens, top_k, width = outputs.shape
    out = outputs.new_empty(tokens, width)
    weighted_sum_kernel[(tokens, triton.cdiv(width, 1024))](
        outputs.contiguous(), weights.contiguous(), out, top_k, width, 1024
    )
    return out
