"""The base class of all objectives. Every head learns to match the teacher's next-token distribution at each depth.

Shapes use B for examples, T for tokens per example, K for draft depths, N for the tokens to predict and H for the
hidden size. The head's output hidden state at depth k and position t predicts token t + k + 2:

    tokens     a  b  c  d  e
    depth 0    c  d  e            the target itself has already generated `b` from `a`
    depth 1    d  e
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...heads.config import HeadConfig
from ...heads.modules import Head
from ..data.batches import TrainBatch
from ..data.examples import IGNORED
from ..losses import LOSSES
from ..recipe import HeadRecipe, TrainRecipe
from ..teacher.transformers_model import TeacherModel
from .chunked_loss import WHOLE, ChunkedLoss, LossChunk, rows_per_chunk
from .sampled_vocabulary import VocabularySampler


class StepMemory(NamedTuple):
    """The bytes that a head keeps for the backward pass of one training step."""

    per_token: int
    loss_depths: int  # the number of depths whose logits one chunk of the loss holds at once
    per_anchor: int = 0  # only a block head has anchors
    # With `low_memory`, the bytes per token during the loss, and during the backward pass, if they are fewer.
    recomputing: tuple[int, int] | None = None
    fixed: int = 0  # this part does not depend on the size of the batch


class Objective(nn.Module, ABC):
    """The module that accelerate wraps for training. Its only parameters are the head's, not the teacher's.

    Each kind of head has a subclass that implements the abstract methods.
    """

    low_memory = False  # whether a step trades some speed for memory, which changes its result only by rounding

    def __init__(self, head: Head, teacher: TeacherModel, recipe: TrainRecipe) -> None:
        super().__init__()
        self.head, self.teacher, self.recipe = head, teacher, recipe
        self.loss = LOSSES[recipe.loss]
        self.depth = self.trained_depth(head.config, recipe)
        self.token_ids = None if head.token_ids is None else head.token_ids.to(teacher.device)
        self.teacher_rows = None if self.token_ids is None else teacher.output_rows(self.token_ids)
        self._sampler: VocabularySampler | None = None

    def sample_vocabulary(self, size: int, counts: np.ndarray) -> None:
        """Score about `size` tokens per example. `counts` [V] says how often each token is in the training text.

        The output layer then stays as it is, because most of its rows would seldom get a gradient.
        """
        token_ids = np.arange(len(counts)) if self.token_ids is None else self.token_ids.cpu().numpy()
        if size < len(token_ids):
            self._sampler = VocabularySampler(token_ids, counts, size)
            for layer in filter(None, map(self.head.output_layer, range(self.depth))):
                layer.requires_grad_(False)

    # Initialising

    @staticmethod
    @abstractmethod
    def architecture(recipe: HeadRecipe, target: Any) -> dict[str, Any]:
        """Return a new head's config fields, except hidden_size and vocab_size. `target` is a transformers config."""

    @staticmethod
    @abstractmethod
    def initialise(head: Any, recipe: HeadRecipe, teacher: TeacherModel, final_rms: Tensor) -> None:
        """Replace a new head's random weights by better ones.

        `final_rms` [H] is the root mean square of each channel of the target's final hidden state.
        """

    @staticmethod
    def adapt_to_features(head: Any, features: Tensor) -> None:
        """Suit a new head's weights to the scale of its features [T, taps * H], measured on one text."""

    # Unrolling

    @staticmethod
    def trained_depth(config: HeadConfig, recipe: TrainRecipe) -> int:
        """Return K, the number of draft depths that the loss covers."""
        return config.max_depth or recipe.unroll_steps

    @property
    def max_depth(self) -> int | None:
        return self.head.config.max_depth

    @property
    def probe_depth(self) -> int:
        """Return the number of draft depths that the head's probe records."""
        return 1

    @abstractmethod
    def unroll(self, tokens: Tensor, features: Tensor, depth: int) -> list[Tensor]:
        """Return the head's output hidden states [B, T, H] for each depth.

        They equal what the engine computes when all earlier drafts are the text's own tokens.
        """

    @staticmethod
    @abstractmethod
    def activation_bytes(config: Any, depth: int, itemsize: int) -> int:
        """Estimate the bytes per token that `unroll` keeps for the backward pass. Matmuls use `itemsize` bytes."""

    @classmethod
    def step_memory(cls, config: Any, depth: int, itemsize: int, device: torch.device) -> StepMemory:
        """Estimate what `score` keeps, including the unroll. A subclass that overrides `score` overrides this too."""
        hidden_states = 3 * depth * config.hidden_size * 4  # as gathered, as stacked, and their gradient
        return StepMemory(cls.activation_bytes(config, depth, itemsize) + hidden_states, loss_depths=depth)

    # Scoring

    def auxiliary_loss(self, hidden: Tensor, final: Tensor, weights: Tensor) -> Tensor | float:
        """Return a term to add to the loss on the logits. `hidden` is [K, N, H], `final` [N, H], `weights` [K, N]."""
        return 0.0

    def token_weights(self, marks: Tensor) -> Tensor:
        """Return the weight [K, B, T] of each token at each depth. Depth k cannot predict the first k + 2 tokens."""
        weight_of_mark = torch.tensor([0.0, self.recipe.prompt_weight, 1.0], device=marks.device)
        positions = torch.arange(marks.shape[1], device=marks.device)
        depths = torch.arange(self.depth, device=marks.device)
        reachable = positions >= depths[:, None] + 2  # [K, T]
        return weight_of_mark[marks] * reachable[:, None]

    def forward(self, batch: TrainBatch, total_weights: Tensor | None = None, depth: int = 0) -> Any:
        """Call `score` if `total_weights` is given, and otherwise `draft`. ZeRO-3 gathers weights only in here."""
        return self.draft(batch, depth) if total_weights is None else self.score(batch, total_weights)

    def score(self, batch: TrainBatch, total_weights: Tensor) -> tuple[Tensor, Tensor]:
        """Return this batch's share of the step's loss, and its share of the step's accuracy per depth [K].

        `total_weights` [K] is the sum of `token_weights` over the whole step, on all ranks.
        """
        shares = self.token_weights(batch.marks) / total_weights.clamp(min=1e-9)[:, None, None]
        examples, positions = shares[0].nonzero(as_tuple=True)  # [N] the tokens to predict
        shares = shares[:, examples, positions]  # [K, N]
        final = batch.final[examples, positions - 1]  # [N, H] the states from which the teacher predicts them

        hidden_by_depth = []
        for depth, unrolled in enumerate(self.unroll(batch.tokens, batch.features, self.depth)):
            drafted_from = (positions - 2 - depth).clamp(min=0)  # a clamped position has a share of 0
            hidden_by_depth.append(unrolled[examples, drafted_from])
        hidden = torch.stack(hidden_by_depth)  # [K, N, H]

        loss_weights = shares * self._depth_weights(shares.device)[:, None]
        loss, hits = self._distillation_loss(hidden, final, loss_weights, self._chunks(batch, examples))
        return loss + self.auxiliary_loss(hidden, final, loss_weights), (hits * shares).sum(1)

    def _depth_weights(self, device: torch.device) -> Tensor:
        """Return the weight of each depth in the loss. The K weights sum to 1."""
        decay = self.recipe.depth_decay ** torch.arange(self.depth, device=device)
        return decay / decay.sum()

    def _chunks(self, batch: TrainBatch, examples: Tensor) -> list[LossChunk]:
        """Divide the N tokens to predict into chunks. `examples` [N] has the example of each, in ascending order."""
        if self._sampler is None:
            size = self._rows_at_once()
            return [LossChunk(slice(first, first + size)) for first in range(0, len(examples), size)]
        chunks, end = [], 0
        for example, count in enumerate(examples.bincount().tolist()):
            text = batch.tokens[example, batch.marks[example] != IGNORED]
            vocabulary, offsets = self._sampler.draw(text, batch.seeds[example])
            size, start, end = rows_per_chunk(len(vocabulary) or 1, text.device, self.low_memory), end, end + count
            chunks += [LossChunk(slice(at, min(at + size, end)), vocabulary, offsets) for at in range(start, end, size)]
        return chunks

    def _distillation_loss(
        self, hidden: Tensor, final: Tensor, weights: Tensor, chunks: list[LossChunk]
    ) -> tuple[Tensor, Tensor]:
        """Return the weighted loss on the logits, and whether each draft [K, N] is the teacher's likeliest token."""
        hits = torch.zeros_like(weights, dtype=torch.bool)

        def chunk_loss(chunk: LossChunk, states_by_depth: Tensor, *matrices: Tensor) -> Tensor:
            probabilities = self._teacher_probabilities(final, chunk)
            likeliest = probabilities.argmax(-1, keepdim=True)
            loss = states_by_depth.new_zeros((), dtype=torch.float32)
            for depth, states in enumerate(states_by_depth):
                matrix = chunk.rows_of(matrices[depth % len(matrices)]).to(states.dtype)
                logits = chunk.corrected(self._apply_output_layer(states, matrix, chunk).float())
                loss = loss + (self.loss.function(logits, probabilities) * weights[depth, chunk.span]).sum()
                hits[depth, chunk.span] = logits.detach().gather(1, likeliest)[:, 0] == logits.detach().amax(-1)
            return loss

        is_shared = all(self.head.output_layer(depth) is self.head.output_layer(0) for depth in range(self.depth))
        matrices = [self._output_matrix(depth) for depth in range(1 if is_shared else self.depth)]
        return ChunkedLoss.apply(chunk_loss, chunks, hidden, *matrices), hits

    def _teacher_probabilities(self, final: Tensor, chunk: LossChunk) -> Tensor:
        """Return the teacher's probabilities for the chunk's part of `final` [N, H] and of the draft vocabulary."""
        final = final[chunk.span]
        if chunk.vocabulary is not None:
            token_ids = chunk.vocabulary if self.token_ids is None else self.token_ids[chunk.vocabulary]
            return chunk.corrected(self.teacher.logits(final, self.teacher.output_rows(token_ids))).softmax(-1)
        if not self.loss.renormalised and self.token_ids is not None:
            return self.teacher.logits(final).softmax(-1)[:, self.token_ids]
        return self.teacher.logits(final, self.teacher_rows).softmax(-1)

    def draft(self, batch: TrainBatch, depth: int) -> Tensor:
        """Return the greedy drafts [depth, B, T], as the target's token ids."""
        drafts = []
        for at_depth, hidden in enumerate(self.unroll(batch.tokens, batch.features, depth)):
            chunks = hidden.flatten(0, 1).split(self._rows_at_once())
            picks = torch.cat([self.draft_logits(chunk, at_depth).argmax(-1) for chunk in chunks])
            token_ids = picks if self.token_ids is None else self.token_ids[picks]
            drafts.append(token_ids.view_as(batch.tokens))
        return torch.stack(drafts)

    def draft_logits(self, hidden: Tensor, depth: int) -> Tensor:
        matrix = self._output_matrix(depth)
        return self._apply_output_layer(hidden.to(matrix.dtype), matrix)

    def _apply_output_layer(self, hidden: Tensor, matrix: Tensor, chunk: LossChunk = WHOLE) -> Tensor:
        """Return the logits as `ServedHead` computes them. `matrix` has the chunk's rows, in the dtype of `hidden`."""
        if self.head.output_layer(0) is not None:
            return F.linear(hidden, matrix)
        bias = self.teacher.bias
        logits = F.linear(hidden, matrix, None if bias is None else chunk.rows_of(bias).to(matrix.dtype))
        return self.teacher.scale_and_cap(logits.float()) if self.head.config.predicts_final_state else logits

    def _output_matrix(self, depth: int) -> Tensor:
        layer = self.head.output_layer(depth)
        return self.teacher.weight if layer is None else layer.weight

    def _rows_at_once(self) -> int:
        whole_vocabulary = self.token_ids is None or not self.loss.renormalised
        columns = len(self.teacher.weight) if whole_vocabulary else self.head.config.draft_vocab_size
        return rows_per_chunk(columns or 1, self.teacher.device, self.low_memory)


def copy_target_output_rows(head: Head, teacher: TeacherModel) -> None:
    """Initialise the head's output layer with the target's rows for the draft vocabulary, at its logits' scale."""
    layer = head.output_layer(0)
    assert layer is not None
    layer.weight.copy_(teacher.weight[head.token_ids].float() * teacher.logit_scale)


def draft_vocab_size(recipe: HeadRecipe, target: Any) -> int:
    """Return the recipe's size of the draft vocabulary, limited to the target's vocabulary."""
    return min(recipe.draft_vocab_size or target.vocab_size, target.vocab_size)
