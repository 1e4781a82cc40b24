"""Computes a loss a few rows at a time, so that the logits of a whole batch never exist at once."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

LOGITS_AT_ONCE = 2**25  # the logits per chunk; a CPU takes a sixteenth of this, which fits in its cache
LOW_MEMORY_DIVISOR = 4


def rows_per_chunk(columns: int, device: torch.device, low_memory: bool = False) -> int:
    elements = LOGITS_AT_ONCE // 16 if device.type == "cpu" else LOGITS_AT_ONCE
    return max(64, elements // (LOW_MEMORY_DIVISOR if low_memory else 1) // columns)


class ChunkedLoss(torch.autograd.Function):
    """Sums a loss over chunks of rows. It computes each chunk's gradients at once, and then frees its logits."""

    @staticmethod
    def forward(ctx: Any, loss_of: Callable[..., Tensor], size: int, hidden: Tensor, *matrices: Tensor) -> Tensor:
        """Sum `loss_of(span, hidden[:, span], *matrices)` over spans of `size` rows of `hidden` [K, N, H]."""
        leaves = [matrix.detach().requires_grad_(matrix.requires_grad) for matrix in matrices]
        total = hidden.new_zeros((), dtype=torch.float32)
        hidden_gradient = torch.zeros_like(hidden)
        for first in range(0, hidden.shape[1], size):
            span = slice(first, first + size)
            with torch.enable_grad():
                chunk = hidden[:, span].detach().requires_grad_()
                loss = loss_of(span, chunk, *leaves)
            loss.backward()
            assert chunk.grad is not None
            total = total + loss.detach()
            hidden_gradient[:, span] = chunk.grad
        for leaf in leaves:  # a rank with nothing to predict must still report a gradient for every parameter
            if leaf.requires_grad and leaf.grad is None:
                leaf.grad = torch.zeros_like(leaf)
        ctx.gradients = [hidden_gradient, *(leaf.grad for leaf in leaves)]
        return total

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        gradients, ctx.gradients = ctx.gradients, None  # the output layer's is large, so it is neither copied nor kept
        return None, None, *(None if gradient is None else gradient.mul_(scale) for gradient in gradients)
