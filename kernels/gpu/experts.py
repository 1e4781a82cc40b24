"""Mixtures of experts in Triton. A pair is a token together with one of the experts that it chose.

The pairs are sorted by expert once per layer, and each expert's pairs are divided into tiles. The grid is large enough
for the most tiles that there can be. Each program finds its own tile on the device, so the host reads nothing.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...base.models.weights import Weight
from ..records import ExpertPairs
from .matmul import TritonWeights, multiply

PAIRS_PER_STEP = 1024


@triton.jit
def choose_experts_kernel(
    logits: tl.tensor, weights: tl.tensor, chosen: tl.tensor,
    E: tl.constexpr, TOP_K: tl.constexpr, RENORMALIZE: tl.constexpr, BE: tl.constexpr, BK: tl.constexpr,
) -> None:  # fmt: skip
    """Choose a token's likeliest experts under the softmax of its logits. Even NaN gives indices below E."""
    token, experts, choices = tl.program_id(0).to(tl.int64), tl.arange(0, BE), tl.arange(0, BK)
    own = tl.load(logits + token * E + experts, mask=experts < E, other=-float("inf")).to(tl.float32)
    odds = tl.exp(own - tl.max(own, 0))
    probabilities = odds / tl.sum(odds, 0)
    remaining = tl.where(experts < E, probabilities, -1.0)
    top_weights, top_experts = tl.zeros((BK,), tl.float32), tl.zeros((BK,), tl.int32)
    for choice in range(TOP_K):
        best = tl.min(tl.where((remaining == tl.max(remaining, 0)) & (experts < E), experts, E - 1), 0)
        top_weights = tl.where(choices == choice, tl.sum(tl.where(experts == best, probabilities, 0.0), 0), top_weights)
        top_experts = tl.where(choices == choice, best, top_experts)
        remaining = tl.where(experts == best, -1.0, remaining)
    if RENORMALIZE:
        top_weights /= tl.sum(top_weights, 0)
    tl.store(weights + token * TOP_K + choices, top_weights, mask=choices < TOP_K)
    tl.store(chosen + token * TOP_K + choices, top_experts, mask=choices < TOP_K)


def choose_experts(logits: Tensor, top_k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    tokens, count = logits.shape
    weights, chosen = (logits.new_empty(tokens, top_k, dtype=dtype) for dtype in (torch.float32, torch.long))
    choose_experts_kernel[(tokens,)](
        logits.contiguous(), weights, chosen, count, top_k, renormalize, triton.next_power_of_2(count),
        triton.next_power_of_2(top_k), num_warps=1,
    )  # fmt: skip
    return weights, chosen


@triton.jit(do_not_specialize=["pairs"])
def sort_pairs_kernel(
    chosen: tl.tensor, order: tl.tensor, starts: tl.tensor, pairs: tl.tensor, E: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """Count the pairs of all lower experts, and write one expert's pairs after them. Program E only counts."""
    expert, offsets = tl.program_id(0), tl.arange(0, BLOCK)
    lower = tl.zeros((BLOCK,), tl.int32)
    for done in range(0, pairs, BLOCK):
        lower += (tl.load(chosen + done + offsets, mask=done + offsets < pairs, other=E) < expert).to(tl.int32)
    place = tl.sum(lower, 0)
    tl.store(starts + expert, place)
    for done in range(0, pairs, BLOCK):
        is_own = tl.load(chosen + done + offsets, mask=done + offsets < pairs, other=-1) == expert
        tl.store(order + place + tl.cumsum(is_own.to(tl.int32), 0) - 1, done + offsets, mask=is_own)
        place += tl.sum(is_own.to(tl.int32), 0)


def sort_pairs(chosen: Tensor, count: int) -> ExpertPairs:
    order, starts = chosen.new_empty(chosen.numel()), chosen.new_empty(count + 1)
    sort_pairs_kernel[(count + 1,)](chosen.contiguous(), order, starts, chosen.numel(), count, PAIRS_PER_STEP)
    return ExpertPairs(order, starts, chosen.shape[1])


@triton.jit
def experts_kernel(
    x: tl.tensor, w: tl.tensor, scales: tl.tensor, bias: tl.tensor, y: tl.tensor, order: tl.tensor, starts: tl.tensor,
    SHARING: tl.constexpr, E: tl.constexpr, BE: tl.constexpr, GATED: tl.constexpr,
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
        outputs = n % OUT
        if GATED:  # each gate is next to its up projection, so that one tile has both
            outputs = outputs // 2 + outputs % 2 * (OUT // 2)
        x_rows, w_rows = x + pairs // SHARING * IN, expert * OUT + outputs
        total = multiply(x_rows, live, w, scales, bias, w_rows, IN, GROUP, HAS_BIAS, BK)
        if GATED:
            gate, up = tl.split(tl.reshape(total, (BM, BN // 2, 2)))
            column = tl.program_id(1) * (BN // 2) + tl.arange(0, BN // 2)
            places_in_y = y + pairs[:, None] * (OUT // 2) + column[None, :]
            tl.store(places_in_y, gate * tl.sigmoid(gate) * up, mask=live[:, None] & (column[None, :] < OUT // 2))
        else:
            tl.store(y + pairs[:, None] * OUT + n[None, :], total, mask=live[:, None] & (n[None, :] < OUT))


class TritonExperts(TritonWeights):
    def __call__(self, x: Tensor, pairs: ExpertPairs, gated: bool = False) -> Tensor:
        count, rows = self.weight.shape[0], pairs.order.shape[0]
        y = x.new_empty(pairs.tokens, pairs.top_k, self.outputs // 2 if gated else self.outputs)
        constants = self.constants(triton.next_power_of_2(pairs.tokens) * pairs.top_k // count, x)
        grid = (min(rows, rows // constants["BM"] + count), triton.cdiv(self.outputs, constants["BN"]))
        # With fused multiply-adds, the bits of the activation could depend on the tile.
        experts_kernel[grid](
            x.contiguous(), *self.pointers, y, pairs.order, pairs.starts, pairs.top_k // x.shape[1], count,
            triton.next_power_of_2(count), gated, **constants, enable_fp_fusion=False,
        )  # fmt: skip
        return y


def pack_experts(weight: Weight, bias: Tensor | None = None) -> TritonExperts:
    return TritonExperts(weight, bias)


@triton.jit
def weighted_sum_kernel(
    outputs: tl.tensor, weights: tl.tensor, residual: tl.tensor, out: tl.tensor,
    TOP_K: tl.constexpr, H: tl.constexpr, ADD: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Add up a token's pairs in the order in which it chose the experts."""
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for choice in range(TOP_K):
        pair = token * TOP_K + choice
        output = tl.load(outputs + pair * H + column, mask=column < H, other=0.0)
        total += output.to(tl.float32) * tl.load(weights + pair).to(tl.float32)
    if ADD:
        total += tl.load(residual + token * H + column, mask=column < H, other=0.0).to(tl.float32)
    tl.store(out + token * H + column, total, mask=column < H)


def weighted_sum(outputs: Tensor, weights: Tensor, residual: Tensor | None = None) -> Tensor:
    tokens, top_k, width = outputs.shape
    out = outputs.new_empty(tokens, width)
    weighted_sum_kernel[(tokens, triton.cdiv(width, 1024))](
        outputs.contiguous(), weights.contiguous(), out if residual is None else residual.contiguous(), out,
        top_k, width, residual is not None, 1024,
    )  # fmt: skip
    return out
