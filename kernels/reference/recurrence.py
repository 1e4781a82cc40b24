"""The parts of a gated delta net, in PyTorch. `Lines` says which rows get a result."""

from __future__ import annotations

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from ..rows import Lines

LINES_AT_ONCE = 32  # each of them holds a copy of its state


def _line_groups(lines: Lines, states: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Yield lines of equal length: their rows in order [lines, length], request indices, and starting states."""
    for length in set(lines.lengths.tolist()) - {0}:
        for some in (lines.lengths == length).nonzero()[:, 0].split(LINES_AT_ONCE):
            indices, is_new = lines.request_indices[some], lines.prefix[some] == 0
            starting = states[indices].masked_fill_(is_new.view(-1, *[1] * (states.ndim - 1)), 0)
            yield lines.rows[some, :length].flip(1), indices, starting


def convolve(x: Tensor, weight: Tensor, histories: Tensor, lines: Lines) -> Tensor:
    """Return silu of the sum of each channel's last W inputs, weighted by `weight` [W, channels], oldest first.

    `x` is [T, channels], and `histories` [requests, W - 1, channels] are the inputs before each request's lines.
    """
    out, width = torch.empty_like(x), len(weight)
    for rows, indices, history in _line_groups(lines, histories):
        inputs = torch.cat((history, x[rows].to(history.dtype)), 1)
        results = F.silu((inputs.unfold(1, width, 1) * weight.T).sum(-1)).to(x.dtype)
        wanted = slice(None) if lines.commits else slice(-1, None)
        out[rows[:, wanted]] = results[:, wanted]
        if lines.commits:
            histories[indices] = inputs[:, rows.shape[1] :]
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
    for rows, indices, memory in _line_groups(lines, memories):
        line_keys, line_queries, line_values = keys[rows, :, :, None], queries[rows, :, :, None], values[rows]
        decays, rates, length = decay[rows, :, None, None], rate[rows, :, None], rows.shape[1]
        for step in range(length):
            memory = memory * decays[:, step]
            error = line_values[:, step] - (line_keys[:, step] * memory).sum(2)
            memory = memory + line_keys[:, step] * (error * rates[:, step])[:, :, None]
            if lines.commits or step == length - 1:
                out[rows[:, step]] = ((line_queries[:, step] * memory).sum(2) * key_size**-0.5).to(out.dtype)
        if lines.commits:
            memories[indices] = memory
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
