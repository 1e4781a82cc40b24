"""The parts of a gated delta net, in Triton.

Prefill, trees and commits all run the same compiled kernel, and take the same steps in the same order.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..rows import Lines

VALUES_PER_PROGRAM = 32


@triton.jit
def input_at(
    step: tl.tensor, first_row: tl.tensor, x: tl.tensor, history_end: tl.tensor, channel: tl.tensor,
    has_past: tl.tensor, CHANNELS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Load some channels at a step of a line. Negative steps lie in the request's history, before `history_end`."""
    row = tl.load(first_row - step, mask=step >= 0, other=0)
    from_line, from_history = tl.where(step >= 0, CHANNELS, 0), tl.where(has_past & (step < 0), CHANNELS, 0)
    new = tl.load(x + row * CHANNELS + channel, mask=channel < from_line, other=0.0).to(tl.float32)
    return new + tl.load(history_end + step * CHANNELS, mask=channel < from_history, other=0.0)


@triton.jit(do_not_specialize=["longest", "commits"])
def convolve_kernel(
    rows: tl.tensor, lengths: tl.tensor, request_indices: tl.tensor, prefix: tl.tensor, longest: tl.tensor,
    commits: tl.tensor, x: tl.tensor, weight: tl.tensor, histories: tl.tensor, out: tl.tensor,
    WIDTH: tl.constexpr, CHANNELS: tl.constexpr, SPAN: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Compute out = silu(sum over j of weight[j] * the input WIDTH - 1 - j steps back), for SPAN steps of a line.

    Only the first WIDTH - 1 steps read the history. They all lie in the first span, whose program can thus update it.
    """
    span, line = tl.program_id(0), tl.program_id(2)
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    live, has_past = channel < CHANNELS, tl.load(prefix + line) > 0
    length = tl.load(lengths + line).to(tl.int32)
    first_row = rows + line * longest + length - 1
    history_end = histories + (tl.load(request_indices + line) + 1) * (WIDTH - 1) * CHANNELS + channel
    start = tl.where(commits != 0, span * SPAN, length - 1)
    for step in range(start, tl.minimum(start + SPAN, length)):
        total = tl.zeros((BLOCK,), tl.float32)
        for j in tl.static_range(WIDTH):
            value = input_at(step + 1 - WIDTH + j, first_row, x, history_end, channel, has_past, CHANNELS)
            total += value * tl.load(weight + j * CHANNELS + channel, mask=live, other=0.0).to(tl.float32)
        tl.store(out + tl.load(first_row - step) * CHANNELS + channel, total * tl.sigmoid(total), mask=live)
    if (commits != 0) & (span == 0):
        for j in tl.static_range(WIDTH - 1):
            kept = input_at(length + 1 - WIDTH + j, first_row, x, history_end, channel, has_past, CHANNELS)
            tl.debug_barrier()  # every thread has read what this overwrites
            tl.store(history_end + (1 - WIDTH + j) * CHANNELS, kept, mask=live)


@triton.jit
def unit_vector(at: tl.tensor, live: tl.tensor) -> tl.tensor:
    vector = tl.load(at, mask=live, other=0.0).to(tl.float32)
    return vector * tl.rsqrt(tl.sum(vector * vector, 0) + 1e-6)


@triton.jit(do_not_specialize=["longest", "commits"])
def delta_rule_kernel(
    rows: tl.tensor, lengths: tl.tensor, request_indices: tl.tensor, prefix: tl.tensor, longest: tl.tensor,
    commits: tl.tensor, qkv: tl.tensor, decay: tl.tensor, rate: tl.tensor, memories: tl.tensor, out: tl.tensor,
    CHANNELS: tl.constexpr, HEADS: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, SCALE: tl.constexpr,
    BK: tl.constexpr, BV: tl.constexpr,
) -> None:  # fmt: skip
    """Compute M = decay * M;  M += rate * outer(k, v - k M);  out = q M * SCALE, for BV columns of one M."""
    line, head = tl.program_id(0), tl.program_id(1)
    key_width: tl.constexpr = (CHANNELS - HEADS * DV) // 2
    i, d = tl.arange(0, BK), tl.program_id(2) * BV + tl.arange(0, BV)
    committed = memories + ((tl.load(request_indices + line) * HEADS + head) * DK + i[:, None]) * DV + d[None, :]
    remembered = tl.where(tl.load(prefix + line) > 0, DV, 0)  # no columns are loaded before a request's first token
    memory = tl.load(committed, mask=(i < DK)[:, None] & (d < remembered)[None, :], other=0.0)
    length = tl.load(lengths + line).to(tl.int32)
    for step in range(length):
        row = tl.load(rows + line * longest + length - 1 - step)
        query = qkv + row * CHANNELS + head // (HEADS * DK // key_width) * DK + i
        q, k = unit_vector(query, i < DK), unit_vector(query + key_width, i < DK)
        v = tl.load(qkv + row * CHANNELS + 2 * key_width + head * DV + d, mask=d < DV, other=0.0).to(tl.float32)
        memory *= tl.load(decay + row * HEADS + head)
        change = (v - tl.sum(k[:, None] * memory, 0)) * tl.load(rate + row * HEADS + head)
        memory += k[:, None] * change[None, :]
        wanted = d < tl.where((commits != 0) | (step == length - 1), DV, 0)
        tl.store(out + (row * HEADS + head) * DV + d, tl.sum(q[:, None] * memory, 0) * SCALE, mask=wanted)
    if commits != 0:
        tl.store(committed, memory, mask=(i < DK)[:, None] & (d < DV)[None, :])


def _line_arguments(lines: Lines) -> tuple[Tensor | int, ...]:
    tensors = (lines.rows, lines.lengths, lines.request_indices, lines.prefix)
    return *(tensor.contiguous() for tensor in tensors), lines.rows.shape[1], int(lines.commits)


def convolve(x: Tensor, weight: Tensor, histories: Tensor, lines: Lines) -> Tensor:
    x, (width, channels) = x.contiguous(), weight.shape
    out, span = torch.empty_like(x), max(width - 1, 1)
    spans = triton.cdiv(lines.rows.shape[1], span) if lines.commits else 1
    convolve_kernel[(spans, triton.cdiv(channels, 256), len(lines.rows))](
        *_line_arguments(lines), x, weight, histories, out, width, channels, span, 256, enable_fp_fusion=False
    )
    return out


def delta_rule(qkv: Tensor, decay: Tensor, rate: Tensor, memories: Tensor, lines: Lines) -> Tensor:
    _, heads, key_size, value_size = memories.shape
    out = qkv.new_empty(len(qkv), heads, value_size)
    delta_rule_kernel[(len(lines.rows), heads, triton.cdiv(value_size, VALUES_PER_PROGRAM))](
        *_line_arguments(lines), qkv.contiguous(), decay.contiguous(), rate.contiguous(), memories, out,
        qkv.shape[1], heads, key_size, value_size, key_size**-0.5, triton.next_power_of_2(key_size), VALUES_PER_PROGRAM,
        enable_fp_fusion=False,
    )  # fmt: skip
    return out


@triton.jit
def delta_gates_kernel(
    step_logits: tl.tensor, rate_logits: tl.tensor, log_decay: tl.tensor, step_bias: tl.tensor, decay: tl.tensor,
    rate: tl.tensor, HEADS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Compute decay = exp(log_decay * softplus(step_logits + step_bias)) and rate = sigmoid(rate_logits)."""
    head = tl.arange(0, BLOCK)
    at, live = tl.program_id(0).to(tl.int64) * HEADS + head, head < HEADS
    logit = tl.load(step_logits + at, mask=live, other=0.0).to(tl.float32)
    logit += tl.load(step_bias + head, mask=live, other=0.0).to(tl.float32)
    # log(1 + tail) loses a small tail to rounding, and its Taylor series does not.
    tail = tl.exp(-tl.abs(logit))
    step = tl.maximum(logit, 0.0) + tl.where(tail < 0.01, tail * (1 - tail * (0.5 - tail / 3)), tl.log(1 + tail))
    tl.store(decay + at, tl.exp(tl.load(log_decay + head, mask=live, other=0.0) * step), mask=live)
    tl.store(rate + at, tl.sigmoid(tl.load(rate_logits + at, mask=live, other=0.0).to(tl.float32)), mask=live)


def delta_gates(
    step_logits: Tensor, rate_logits: Tensor, log_decay: Tensor, step_bias: Tensor
) -> tuple[Tensor, Tensor]:
    rows, heads = step_logits.shape
    decay, rate = (log_decay.new_empty(rows, heads) for _ in range(2))
    delta_gates_kernel[(rows,)](
        step_logits.contiguous(), rate_logits.contiguous(), log_decay, step_bias, decay, rate, heads,
        triton.next_power_of_2(heads), num_warps=1,
    )  # fmt: skip
    return decay, rate


@triton.jit
def gated_norm_kernel(
    x: tl.tensor, gate: tl.tensor, weight: tl.tensor, out: tl.tensor, eps: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Compute out = x / sqrt(mean(x ** 2) + eps) * weight * silu(gate)."""
    column = tl.arange(0, BLOCK)
    at, live = tl.program_id(0).to(tl.int64) * WIDTH + column, column < WIDTH
    value = tl.load(x + at, mask=live, other=0.0).to(tl.float32)
    normed = value * tl.rsqrt(tl.sum(value * value, 0) / WIDTH + eps) * tl.load(weight + column, mask=live, other=0.0)
    own_gate = tl.load(gate + at, mask=live, other=0.0).to(tl.float32)
    tl.store(out + at, normed * own_gate * tl.sigmoid(own_gate), mask=live)


def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    out, (rows, width) = x.new_empty(x.shape), x.shape
    gated_norm_kernel[(rows,)](
        x.contiguous(), gate.contiguous(), weight, out, eps, width, triton.next_power_of_2(width), num_warps=1
    )
    return out
