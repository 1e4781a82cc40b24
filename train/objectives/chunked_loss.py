"""Computes a loss a few rows at a time, so that the logits of a whole batch never exist at once."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

LOGITS_AT_ONCE = 2**25  # the logits per chunk; a CPU takes a sixteenth of this, which fits in its cache
LOW_MEMORY_DIVISOR = 4


def rows_per_chunk(columns: int, device: torch.device, low_memory: bool = False) -> int:
    elements = LOGITS_AT_ONCE // 16 if device.type == "cpu" else LOGITS_AT_ONCE
    return max(64, elements // (LOW_MEMORY_DIVISOR if low_memory else 1) // columns)


class LossChunk(NamedTuple):
    """Some of the tokens to predict, and the part of the draft vocabulary that they are scored on."""

    span: slice
    vocabulary: Tensor | None = None  # the rows of the output layer, or None for all of them
    logit_offsets: Tensor | None = None  # A sampled vocabulary adds these to the logits.

    def rows_of(self, matrix: Tensor) -> Tensor:
        return matrix if self.vocabulary is None else matrix.index_select(0, self.vocabulary)

    def corrected(self, logits: Tensor) -> Tensor:
        return logits if self.logit_offsets is None else logits + self.logit_offsets


WHOLE = LossChunk(slice(None))


class ChunkedLoss(torch.autograd.Function):
    """Sums a loss over chunks of rows. It computes each chunk's gradients at once, and then frees its logits."""

    @staticmethod
    def forward(
        ctx: Any, loss_of: Callable[..., Tensor], chunks: list[LossChunk], hidden: Tensor, *matrices: Tensor
    ) -> Tensor:
        """Sum `loss_of(chunk, hidden[:, chunk.span], *matrices)` over the chunks of `hidden` [K, N, H]."""
        leaves = [matrix.detach().requires_grad_(matrix.requires_grad) for matrix in matrices]
        total = hidden.new_zeros((), dtype=torch.float32)
        hidden_gradient = torch.zeros_like(hidden)
        for chunk in chunks:
            with torch.enable_grad():
                states = hidden[:, chunk.span].detach().requires_grad_()
                loss = loss_of(chunk, states, *leaves)
            loss.backward()
            assert states.grad is not None
            total = total + loss.detach()
            hidden_gradient[:, chunk.span] = states.grad
        for leaf in leaves:  # a rank with nothing to predict must still report a gradient for every parameter
            if leaf.requires_grad and leaf.grad is None:
                leaf.grad = torch.zeros_like(leaf)
        ctx.gradients = [hidden_gradient, *(leaf.grad for leaf in leaves)]
        return total

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        gradients, ctx.gradients = ctx.gradients, None  # the output layer's is large, so it is neither copied nor kept
        return None, None, *(None if gradient is None else gradient.mul_(scale) for gradient in gradients)
