"""Losses between a head's logits and the teacher's probabilities, taken without ever holding all the logits."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

LOGITS_AT_ONCE = 2**25  # elements; on a CPU, a sixteenth of that stays in its cache
LK_SHARPNESS = 3.0


def rows_per_chunk(columns: int, device: torch.device) -> int:
    elements = LOGITS_AT_ONCE // 16 if device.type == "cpu" else LOGITS_AT_ONCE
    return max(64, elements // columns)


def cross_entropy(logits: Tensor, wanted: Tensor) -> Tensor:
    """For each row of `logits` [N, V], against the probabilities `wanted` [N, V]."""
    return -(wanted * logits.log_softmax(-1)).sum(-1)


def lk_loss(logits: Tensor, wanted: Tensor) -> Tensor:
    """One minus the acceptance rate. That has weak gradients while it is low, so cross-entropy leads and then fades.

    `wanted` sums to less than 1 where the teacher favours tokens outside the draft vocabulary.
    """
    logprobs = logits.log_softmax(-1)
    unnormalised_cross_entropy = -(wanted * logprobs).sum(-1)
    coverage = wanted.sum(-1).clamp(min=1e-9)
    acceptance = torch.minimum(wanted, logprobs.exp()).sum(-1)
    blend = torch.exp(-LK_SHARPNESS * acceptance.detach())
    return blend * unnormalised_cross_entropy / coverage + (1 - blend) * (1 - acceptance)


class ChunkedLoss(torch.autograd.Function):
    """Sums a loss over chunks of rows, taking each chunk's gradients at once so that its logits can be freed."""

    @staticmethod
    def forward(ctx: Any, loss_of: Callable[..., Tensor], size: int, readouts: Tensor, *matrices: Tensor) -> Tensor:
        """`loss_of(span, readouts[:, span], *matrices)` is the loss of `size` rows of `readouts` [K, N, H]."""
        leaves = [matrix.detach().requires_grad_(matrix.requires_grad) for matrix in matrices]
        total = readouts.new_zeros((), dtype=torch.float32)
        readout_gradient = torch.zeros_like(readouts)
        for first in range(0, readouts.shape[1], size):
            span = slice(first, first + size)
            with torch.enable_grad():
                chunk = readouts[:, span].detach().requires_grad_()
                loss = loss_of(span, chunk, *leaves)
            loss.backward()
            assert chunk.grad is not None
            total = total + loss.detach()
            readout_gradient[:, span] = chunk.grad
        for leaf in leaves:  # a rank with nothing to predict must still report a gradient for every parameter
            if leaf.requires_grad and leaf.grad is None:
                leaf.grad = torch.zeros_like(leaf)
        ctx.gradients = [readout_gradient, *(leaf.grad for leaf in leaves)]
        return total

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return None, None, *(None if gradient is None else gradient * scale for gradient in ctx.gradients)
