"""What a head is trained to do: match the teacher's next-token distribution at every draft depth."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..heads.modules import Head, MedusaHead
from .data.batches import TrainBatch
from .recipe import TrainRecipe
from .teacher import Teacher
from .unroll import Unroll

LOGITS_AT_ONCE = 2**25  # elements; on a CPU, a sixteenth of that stays in its cache
LK_SHARPNESS = 3.0


class Objective(nn.Module):
    """The module that accelerate wraps. Its only parameters are the head's: the teacher stays outside."""

    def __init__(self, head: Head, teacher: Teacher, recipe: TrainRecipe) -> None:
        super().__init__()
        self.head, self.teacher, self.recipe = head, teacher, recipe
        self.depth = head.config.medusa_depth if isinstance(head, MedusaHead) else recipe.unroll_steps
        self.unroll = Unroll(head, teacher.embedding)
        self.token_ids = None if head.token_ids is None else head.token_ids.to(teacher.device)
        self.teacher_rows = None if self.token_ids is None else teacher.output_rows(self.token_ids)

    def weights(self, marks: Tensor) -> Tensor:
        """[K, B, T]: how much predicting each token counts at each depth. Depth k cannot reach the first k + 2."""
        by_mark = torch.tensor([0.0, self.recipe.prompt_weight, 1.0], device=marks.device)
        reach = (
            torch.arange(marks.shape[1], device=marks.device) - 2
            >= torch.arange(self.depth, device=marks.device)[:, None]
        )
        return by_mark[marks] * reach[:, None]

    def forward(self, batch: TrainBatch, totals: Tensor | None = None, depth: int = 0) -> Any:
        """This batch's share of the loss, and its weighted hits [K], given the step's total weights [K].

        Without `totals`: the drafted ids [depth, B, T]. Both go through `forward`, where ZeRO-3 gathers the weights.
        """
        if totals is None:
            unrolled = self.unroll(batch.tokens, batch.features, depth)
            return torch.stack([self._draft(readout, step) for step, readout in enumerate(unrolled)])
        weights = self.weights(batch.marks) / totals.clamp(min=1e-9)[:, None, None]
        rows, columns = weights[0].nonzero(as_tuple=True)  # the tokens to predict
        unrolled = self.unroll(batch.tokens, batch.features, self.depth)
        readouts = torch.stack(
            [readout[rows, (columns - 2 - step).clamp(min=0)] for step, readout in enumerate(unrolled)]
        )
        weights, final = weights[:, rows, columns], batch.final[rows, columns - 1]
        decay = self.recipe.depth_decay ** torch.arange(self.depth, device=weights.device)
        scaled, hits = weights * (decay / decay.sum())[:, None], weights.new_zeros(self.depth)

        def chunk_loss(span: slice, readouts: Tensor, *matrices: Tensor) -> Tensor:
            wanted = self._teacher_probabilities(final[span])
            best, total = wanted.argmax(-1), readouts.new_zeros((), dtype=torch.float32)
            for step, readout in enumerate(readouts):
                logits = F.linear(readout, matrices[step % len(matrices)].to(readout.dtype)).float()
                total = total + (self._divergence(logits, wanted) * scaled[step, span]).sum()
                hits[step] += (
                    (logits.detach().gather(1, best[:, None])[:, 0] == logits.detach().amax(-1)) * weights[step, span]
                ).sum()
            return total

        matrices = [self._matrix(step) for step in range(1 if self.head.config.shared_lm_head else self.depth)]
        loss = ChunkedLoss.apply(chunk_loss, self._rows_at_once(), readouts, *matrices)
        if self.head.config.head_type == "eagle":  # its readout is also its guess of the next feature
            distance = F.smooth_l1_loss(readouts.float(), final.float().expand_as(readouts), reduction="none").mean(-1)
            loss = loss + self.recipe.feature_weight * (distance * scaled).sum()
        return loss, hits

    def _matrix(self, depth: int) -> Tensor:
        layer = self.head.output_layer(depth)
        return self.teacher.weight if layer is None else layer.weight

    def _rows_at_once(self) -> int:
        columns = len(self.teacher.weight if self.token_ids is None or self.recipe.loss == "lk" else self.token_ids)
        return max(64, LOGITS_AT_ONCE // (16 if self.teacher.device.type == "cpu" else 1) // columns)

    def _teacher_probabilities(self, final: Tensor) -> Tensor:
        """Over the draft vocabulary. Not renormalised for LK, so that the overlap is the true acceptance rate."""
        if self.recipe.loss == "lk" and self.token_ids is not None:
            return self.teacher.logits(final).softmax(-1)[:, self.token_ids]
        return self.teacher.logits(final, self.teacher_rows).softmax(-1)

    def _divergence(self, logits: Tensor, wanted: Tensor) -> Tensor:
        logprobs = logits.log_softmax(-1)
        cross_entropy = -(wanted * logprobs).sum(-1)
        if self.recipe.loss == "ce":
            return cross_entropy
        # Acceptance has weak gradients while it is low, so cross-entropy leads at first and then fades.
        acceptance = torch.minimum(wanted, logprobs.exp()).sum(-1)
        blend = torch.exp(-LK_SHARPNESS * acceptance.detach())
        return blend * cross_entropy / wanted.sum(-1).clamp(min=1e-9) + (1 - blend) * (1 - acceptance)

    def draft_logits(self, readout: Tensor, depth: int) -> Tensor:
        matrix = self._matrix(depth)
        return F.linear(readout.to(matrix.dtype), matrix)

    def _draft(self, readout: Tensor, depth: int) -> Tensor:
        chunks = readout.flatten(0, 1).split(self._rows_at_once())
        picks = torch.cat([self.draft_logits(chunk, depth).argmax(-1) for chunk in chunks]).view(readout.shape[:2])
        return picks if self.token_ids is None else self.token_ids[picks]


class ChunkedLoss(torch.autograd.Function):
    """Sums a loss over chunks of rows, taking each chunk's gradients at once so that its logits can be freed."""

    @staticmethod
    def forward(ctx: Any, loss_of: Callable[..., Tensor], size: int, readouts: Tensor, *matrices: Tensor) -> Tensor:
        leaves = [matrix.detach().requires_grad_(matrix.requires_grad) for matrix in matrices]
        total, gradient = readouts.new_zeros((), dtype=torch.float32), torch.zeros_like(readouts)
        for first in range(0, readouts.shape[1], size):
            span = slice(first, first + size)
            with torch.enable_grad():
                chunk = readouts[:, span].detach().requires_grad_()
                loss = loss_of(span, chunk, *leaves)
            loss.backward()
            assert chunk.grad is not None
            total, gradient[:, span] = total + loss.detach(), chunk.grad
        # A rank with nothing to predict must still report a gradient for every parameter.
        ctx.gradients = [
            gradient,
            *(torch.zeros_like(x) if x.requires_grad and x.grad is None else x.grad for x in leaves),
        ]
        return total

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return None, None, *(None if gradient is None else gradient * scale for gradient in ctx.gradients)
