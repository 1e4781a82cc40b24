"""What every kind of head is trained to do: match the teacher's next-token distribution at each draft depth.

Shapes: B examples of T tokens, K draft depths, N tokens to predict, H the hidden size. A readout is the vector that
the output layer turns into draft logits. The readout of depth k at position t predicts token t + k + 2:

    tokens     a  b  c  d  e
    depth 0    c  d  e            the target's features at `a` have already given `b`
    depth 1    d  e
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...heads.config import HeadConfig
from ...heads.modules import Head
from ..data.batches import TrainBatch
from ..recipe import HeadRecipe, TrainRecipe
from ..teacher.transformers_model import Teacher
from .losses import ChunkedLoss, cross_entropy, lk_loss, rows_per_chunk


class Objective(nn.Module, ABC):
    """The module that accelerate wraps. Its only parameters are the head's: the teacher stays outside.

    A kind of head fills in the abstract methods.
    """

    def __init__(self, head: Head, teacher: Teacher, recipe: TrainRecipe) -> None:
        super().__init__()
        self.head, self.teacher, self.recipe = head, teacher, recipe
        self.depth = self.trained_depth(head.config, recipe)
        self.token_ids = None if head.token_ids is None else head.token_ids.to(teacher.device)
        self.teacher_rows = None if self.token_ids is None else teacher.output_rows(self.token_ids)

    # How it starts

    @staticmethod
    @abstractmethod
    def architecture(recipe: HeadRecipe, target: Any) -> dict[str, Any]:
        """The fields of a new head's `HeadConfig`, given the target's transformers config."""

    @staticmethod
    def for_target(config: HeadConfig, target: Any) -> HeadConfig:
        """A new or warm-started head's config, with whatever the target still decides."""
        return config

    @staticmethod
    @abstractmethod
    def initialise(head: Any, recipe: HeadRecipe, teacher: Teacher, final_rms: Tensor) -> None:
        """Improve on random weights. `final_rms` [H] is the size of each channel of the target's final state."""

    # How it unrolls

    @staticmethod
    @abstractmethod
    def trained_depth(config: HeadConfig, recipe: TrainRecipe) -> int:
        """K: how many draft depths the loss covers."""

    @property
    def max_depth(self) -> int | None:
        """How deep the head can draft, if there is a limit."""
        return None

    @abstractmethod
    def unroll(self, tokens: Tensor, features: Tensor, depth: int) -> list[Tensor]:
        """A readout [B, T, H] for each depth, as in the engine when all earlier drafts are the text's own tokens."""

    @staticmethod
    @abstractmethod
    def activation_bytes(config: HeadConfig, depth: int, itemsize: int) -> int:
        """What one token's unroll keeps for the backward pass, if matmuls run in a type of `itemsize` bytes."""

    @staticmethod
    def anchor_bytes(config: HeadConfig, itemsize: int) -> int:
        """The same for each anchor of a block head, beyond what the tokens keep."""
        return 0

    # How it is scored

    def auxiliary_loss(self, readouts: Tensor, final: Tensor, weights: Tensor) -> Tensor | float:
        """Added to the loss on the logits. `readouts` is [K, N, H], `final` [N, H] and `weights` [K, N]."""
        return 0.0

    def token_weights(self, marks: Tensor) -> Tensor:
        """[K, B, T]: how much predicting each token counts at each depth. Depth k cannot reach the first k + 2."""
        weight_of_mark = torch.tensor([0.0, self.recipe.prompt_weight, 1.0], device=marks.device)
        positions = torch.arange(marks.shape[1], device=marks.device)
        depths = torch.arange(self.depth, device=marks.device)
        reachable = positions >= depths[:, None] + 2  # [K, T]
        return weight_of_mark[marks] * reachable[:, None]

    def forward(self, batch: TrainBatch, total_weights: Tensor | None = None, depth: int = 0) -> Any:
        """`score` if `total_weights` is given, else `draft`. Both go through here, where ZeRO-3 gathers weights."""
        return self.draft(batch, depth) if total_weights is None else self.score(batch, total_weights)

    def score(self, batch: TrainBatch, total_weights: Tensor) -> tuple[Tensor, Tensor]:
        """This batch's share of the step's loss, and of its accuracy [K].

        `total_weights` [K] sums `token_weights` over the whole step, on all ranks.
        """
        shares = self.token_weights(batch.marks) / total_weights.clamp(min=1e-9)[:, None, None]
        examples, positions = shares[0].nonzero(as_tuple=True)  # [N] the tokens to predict
        shares = shares[:, examples, positions]  # [K, N]
        final = batch.final[examples, positions - 1]  # [N, H] from which the teacher predicts them

        readouts_by_depth = []
        for depth, readout in enumerate(self.unroll(batch.tokens, batch.features, self.depth)):
            drafted_from = (positions - 2 - depth).clamp(min=0)  # where this clamps, the share is 0
            readouts_by_depth.append(readout[examples, drafted_from])
        readouts = torch.stack(readouts_by_depth)  # [K, N, H]

        loss_weights = shares * self._depth_weights(shares.device)[:, None]
        loss, hits = self._distillation_loss(readouts, final, loss_weights)
        return loss + self.auxiliary_loss(readouts, final, loss_weights), (hits * shares).sum(1)

    def _depth_weights(self, device: torch.device) -> Tensor:
        """[K], which sum to 1."""
        decay = self.recipe.depth_decay ** torch.arange(self.depth, device=device)
        return decay / decay.sum()

    def _distillation_loss(self, readouts: Tensor, final: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """The weighted loss on the logits, and whether each draft [K, N] is the teacher's likeliest token."""
        divergence = lk_loss if self.recipe.loss == "lk" else cross_entropy
        hits = torch.zeros_like(weights, dtype=torch.bool)

        def chunk_loss(span: slice, chunk: Tensor, *matrices: Tensor) -> Tensor:
            wanted = self._teacher_probabilities(final[span])
            likeliest = wanted.argmax(-1, keepdim=True)
            loss = chunk.new_zeros((), dtype=torch.float32)
            for depth, readout in enumerate(chunk):
                matrix = matrices[depth % len(matrices)]
                logits = F.linear(readout, matrix.to(readout.dtype)).float()
                loss = loss + (divergence(logits, wanted) * weights[depth, span]).sum()
                hits[depth, span] = logits.detach().gather(1, likeliest)[:, 0] == logits.detach().amax(-1)
            return loss

        output_layers = 1 if self.head.config.shared_lm_head else self.depth
        matrices = [self._output_matrix(depth) for depth in range(output_layers)]
        return ChunkedLoss.apply(chunk_loss, self._rows_at_once(), readouts, *matrices), hits

    def _teacher_probabilities(self, final: Tensor) -> Tensor:
        """Over the draft vocabulary. Not renormalised for LK, so that the overlap is the true acceptance rate."""
        if self.recipe.loss == "lk" and self.token_ids is not None:
            return self.teacher.logits(final).softmax(-1)[:, self.token_ids]
        return self.teacher.logits(final, self.teacher_rows).softmax(-1)

    def draft(self, batch: TrainBatch, depth: int) -> Tensor:
        """The greedy drafts [depth, B, T], as the target's token ids."""
        drafts = []
        for at_depth, readout in enumerate(self.unroll(batch.tokens, batch.features, depth)):
            chunks = readout.flatten(0, 1).split(self._rows_at_once())
            picks = torch.cat([self.draft_logits(chunk, at_depth).argmax(-1) for chunk in chunks])
            token_ids = picks if self.token_ids is None else self.token_ids[picks]
            drafts.append(token_ids.view_as(batch.tokens))
        return torch.stack(drafts)

    def draft_logits(self, readout: Tensor, depth: int) -> Tensor:
        matrix = self._output_matrix(depth)
        return F.linear(readout.to(matrix.dtype), matrix)

    def _output_matrix(self, depth: int) -> Tensor:
        layer = self.head.output_layer(depth)
        return self.teacher.weight if layer is None else layer.weight

    def _rows_at_once(self) -> int:
        whole_vocabulary = self.token_ids is None or self.recipe.loss == "lk"
        columns = len(self.teacher.weight) if whole_vocabulary else self.head.config.draft_vocab_size
        return rows_per_chunk(columns or 1, self.teacher.device)


def copy_target_output_rows(head: Head, teacher: Teacher) -> None:
    """Start the head's output layer as the target's rows for the draft vocabulary."""
    layer = head.output_layer(0)
    assert layer is not None
    layer.weight.copy_(teacher.weight[head.token_ids])
