"""The parts of a gated delta net, in PyTorch. `Lines` says which rows get a result."""

from __future__ import annotations

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from ..rows import Lines


def _each_line(lines: Lines, states: Tensor) -> Iterator[tuple[Tensor, int, Tensor]]:
    """Yield each line's rows in order, its request index, and the state that it starts from."""
    columns = (lines.lengths, lines.request_indices, lines.prefix)
    for rows, length, index, prefix in zip(lines.rows, *(column.tolist() for column in columns)):
        yield rows[:length].flip(0), index, states[index] if prefix else torch.zeros_like(states[index])


def convolve(x: Tensor, weight: Tensor, histories: Tensor, lines: Lines) -> Tensor:
    """Return silu of the sum of each channel's last W inputs, weighted by `weight` [W, channels], oldest first.

    `x` is [T, channels], and `histories` [requests, W - 1, channels] are the inputs before each request's lines.
    """
    out, width = torch.empty_like(x), len(weight)
    for rows, index, history in _each_line(lines, histories):
        inputs = torch.cat((history, x[rows].to(history.dtype)))
        results = F.silu((inputs.unfold(0, width, 1) * weight.T).sum(-1)).to(x.dtype)
        wanted = slice(None) if lines.commits else slice(-1, None)
        out[rows[wanted]] = results[wanted]
        if lines.commits:
            histories[index] = inputs[len(rows) :]
    return out


def delta_rule(qkv: Tensor, decay: Tensor, rate: Tensor, memories: Tensor, lines: Lines) -> Tensor:
    """Apply the gated delta rule. Each head's memory M decays, stores the row's value, and is read with its query:

        M = decay * M;    M += rate * outer(k, v - k M);    out = q M / sqrt(key size)

    `memories` is [requests, value heads, key size, value size], and `decay` and `rate` are [T, value heads]. `qkv`
    [T, channels] holds the queries, keys and values. Value heads may share a query and a key, which are both scaled
    to length 1 here. The result is [T, value heads, value size].
    """
    _, heads, key_size, value_size = memories.shape
    key_width = (qkv.shape[1] - heads * value_size) // 2
    queries, keys, values = qkv.to(memories.dtype).split([key_width, key_width, heads * value_size], 1)

    def unit_vectors(joined: Tensor) -> Tensor:
        vectors = joined.unflatten(1, (-1, key_size)).repeat_interleave(heads * key_size // key_width, 1)
        return vectors * torch.rsqrt(vectors.square().sum(-1, keepdim=True) + 1e-6)

    queries, keys, values = unit_vectors(queries), unit_vectors(keys), values.unflatten(1, (heads, -1))
    out = qkv.new_empty(values.shape)
    for rows, index, memory in _each_line(lines, memories):
        for row in (in_order := rows.tolist()):
            memory = memory * decay[row, :, None, None]
            error = values[row] - (keys[row, :, :, None] * memory).sum(1)
            memory = memory + keys[row, :, :, None] * (error * rate[row, :, None])[:, None]
            if lines.commits or row == in_order[-1]:
                out[row] = (queries[row, :, :, None] * memory).sum(1) * key_size**-0.5
        if lines.commits:
            memories[index] = memory
    return out


def delta_gates(
    step_logits: Tensor, rate_logits: Tensor, log_decay: Tensor, step_bias: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the delta rule's decay and rate [T, value heads], in the dtype of `log_decay` [value heads].

    `log_decay` is the logarithm of each head's decay in a step of size 1.
    """
    steps = F.softplus(step_logits.to(log_decay.dtype) + step_bias)
    return (log_decay * steps).exp(), rate_logits.to(log_decay.dtype).sigmoid()


def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Return rms_norm(x) * weight * silu(gate), for `x` and `gate` [rows, width]. `weight` may have a wider dtype."""
    normed = torch.rms_norm(x.to(weight.dtype), weight.shape, weight, eps)
    return (normed * F.silu(gate.to(weight.dtype))).to(x.dtype)
