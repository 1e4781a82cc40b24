"""The objectives of DFlash and DSpark. A block is drafted at each of some sampled anchors, and every slot is scored.

With a Markov head, a slot's hidden state is followed by the Markov embedding of the token before the slot, so its
shape is [..., H + rank]. Shapes also use A for the anchors per example.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...heads.block import BlockHead, DFlashConfig, default_block_taps
from ...heads.kinds import LayerType
from ..data.batches import TrainBatch
from ..recipe import HeadRecipe
from ..teacher.transformers_model import TeacherModel
from .block_attention import AnchoredAttention, mask_cells
from .chunked_loss import WHOLE, ChunkedLoss, LossChunk
from .layered import LayeredObjective
from .objective import StepMemory, copy_target_output_rows

FEWEST_TAPS = 3
SAMPLE_TOKENS = 64  # the scales of the taps are measured over this many tokens


class DFlashObjective(LayeredObjective):
    """Trains any block head, including the Markov and confidence heads if it has them."""

    head: BlockHead

    # Initialising

    @staticmethod
    def architecture(recipe: HeadRecipe, target: Any) -> dict[str, Any]:
        usual_type: LayerType = "sliding_attention" if recipe.sliding_window else "full_attention"
        layer_types = recipe.layer_types or [usual_type] * recipe.num_layers
        is_reduced = recipe.draft_vocab_size is not None and recipe.draft_vocab_size < target.vocab_size
        # Sliding layers are causal unless the config says otherwise, but the automatic window only limits the context.
        is_two_way = recipe.sliding_window == "auto" and recipe.layer_types is None and recipe.causal is None
        return {
            **LayeredObjective.architecture(recipe, target),
            **recipe.model_dump(include={"block_size", "sample_from_anchor", "window_from_anchor"}),
            "causal": False if is_two_way else recipe.causal,
            "sliding_window": recipe.longest_window if "sliding_attention" in layer_types else None,
            "layer_types": layer_types,
            "taps": recipe.taps or default_block_taps(target.num_hidden_layers, max(FEWEST_TAPS, len(layer_types))),
            "draft_vocab_size": recipe.draft_vocab_size if is_reduced else None,
            "mask_token_id": _default_mask_token(target) if recipe.mask_token_id is None else recipe.mask_token_id,
        }

    @staticmethod
    def initialise(head: BlockHead, recipe: HeadRecipe, teacher: TeacherModel, final_rms: Tensor) -> None:
        if head.lm_head is not None and recipe.output_init == "target":
            copy_target_output_rows(head, teacher)
        if head.lm_head is None or recipe.output_init == "target":
            # The target's rows expect inputs at the target's scale. Its few huge channels are left out.
            head.norm.weight.copy_(final_rms.clamp(max=final_rms.median()))
        if head.lm_head is None:
            head.norm.weight.mul_(teacher.logit_scale)
        # The residual stream starts as the input token's embedding. A tied output layer would therefore predict that
        # same token with certainty, at a loss of about 100. Negating half of the channels removes the similarity, and
        # does no harm to layers that are still random.
        head.norm.weight[1::2] *= -1
        head.fc.weight /= _relative_tap_scales(teacher, head.config.taps or [])
        if head.markov_head is not None:
            head.markov_head.markov_w1.weight.copy_(
                _random_projection(teacher.embedding, head.markov_head.markov_w1.weight)
            )
            nn.init.zeros_(head.markov_head.markov_w2.weight)

    # Unrolling

    @property
    def probe_depth(self) -> int:
        return self.head.config.num_slots

    def unroll(self, tokens: Tensor, features: Tensor, depth: int) -> list[Tensor]:
        """Run a block at every position, in groups the size of a training step. Position t has anchor t + 1."""
        anchors = torch.arange(1, tokens.shape[1] + 1, device=tokens.device).expand_as(tokens)
        contexts = self._contexts(features)
        parts = [self._run_blocks(tokens, contexts, some, depth) for some in anchors.split(self.recipe.num_anchors, 1)]
        return list(torch.cat(parts, 1).unbind(2))

    def _contexts(self, features: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Return each layer's keys and values for the text."""
        context = self.head.context(features.to(self._dtype))
        return [layer.self_attn.keys_and_values(context) for layer in self.head.layers]

    def _run_blocks(self, tokens: Tensor, contexts: list[tuple[Tensor, Tensor]], anchors: Tensor, depth: int) -> Tensor:
        """Return the hidden states [B, A, depth, H + rank] of the first slots of the blocks at `anchors` [B, A]."""
        head, config, length = self.head, self.head.config, tokens.shape[1]
        # Find the token before the one that each slot predicts. Tokens that wrap around never count in the loss.
        before_slots = (anchors[:, :, None] + torch.arange(depth, device=anchors.device)) % length
        previous = tokens.gather(1, before_slots.flatten(1)).view_as(before_slots)
        inputs = F.pad(previous[:, :, :1], (0, config.block_size - 1), value=config.mask_token_id)

        angles = self._angles_for(length + config.block_size)
        attentions = [AnchoredAttention(own, anchors, angles, mask) for own, mask in zip(contexts, config.layer_masks)]
        slots = head(self._embed(inputs).to(self._dtype), attentions)[:, :, -config.num_slots :]
        hidden = slots[:, :, :depth]
        if head.markov_head is None:
            return hidden
        return torch.cat((hidden, head.markov_head.markov_w1(previous)), -1)

    @property
    def _dtype(self) -> torch.dtype:
        return self.head.fc.weight.dtype

    @staticmethod
    def activation_bytes(config: DFlashConfig, depth: int, itemsize: int) -> int:
        taps = len(config.taps or ()) * config.feature_size * (4 + itemsize)
        keys = config.num_kv_heads * config.head_dim
        by_layer = 2 * config.hidden_size * itemsize + keys * (2 * 4 + 4 * itemsize)
        return taps + 3 * config.hidden_size * 4 + len(config.layer_types) * by_layer

    @classmethod
    def step_memory(cls, config: DFlashConfig, depth: int, itemsize: int, device: torch.device) -> StepMemory:
        masks = len(config.layer_types) * mask_cells(device) * itemsize
        return StepMemory(
            per_token=cls.activation_bytes(config, depth, itemsize),
            loss_depths=1,  # the loss treats all slots as rows of one depth
            per_anchor=cls._anchor_bytes(config, itemsize),
            fixed=masks,
        )

    @staticmethod
    def _anchor_bytes(config: DFlashConfig, itemsize: int) -> int:
        hidden, rotated = config.hidden_size, (config.num_q_heads + config.num_kv_heads) * config.head_dim
        norms = 2 * 2 * hidden * 4  # the input and the output of two norms, in float32
        projections = (5 * hidden + 4 * config.intermediate_size) * itemsize  # autocast copies the input of each
        attention = rotated * (2 * 4 + 2 * itemsize)
        outputs = 6 * (hidden + config.markov_rank) * 4  # three copies of the output, and their gradients
        return config.block_size * (len(config.layer_types) * (norms + projections + attention) + outputs)

    # Scoring

    def score(self, batch: TrainBatch, total_weights: Tensor) -> tuple[Tensor, Tensor]:
        shares = self.token_weights(batch.marks) / total_weights.clamp(min=1e-9)[:, None, None]
        anchors = sample_anchors(shares, self.recipe.num_anchors, batch.seeds)
        blocks = self._run_blocks(batch.tokens, self._contexts(batch.features), anchors.positions, self.depth)

        examples, cells = anchors.weights.flatten(1).nonzero(as_tuple=True)  # [N] the slots with a token to predict
        picks, slots = cells // self.depth, cells % self.depth
        hidden, shares = blocks[examples, picks, slots], anchors.weights[examples, picks, slots]
        final = batch.final[examples, anchors.positions[examples, picks] + slots]  # the teacher's inputs [N, H]

        weights = shares * self._depth_weights(shares.device)[slots]
        loss, hits, overlaps = self._score_slots(hidden, final, weights, self._chunks(batch, examples))
        if self.head.confidence_head is not None:
            loss = loss + self.recipe.confidence_weight * self._confidence_loss(hidden, overlaps, weights)
        return loss, torch.zeros_like(total_weights).index_add(0, slots, hits * shares)

    def _score_slots(
        self, hidden: Tensor, final: Tensor, weights: Tensor, chunks: list[LossChunk]
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the weighted loss and two values for each of the N slots.

        The first says whether the slot's draft is the teacher's likeliest token. The second is the overlap of the
        head's and the teacher's distributions, sum(min(p, q)), and is computed only for a confidence head.
        """
        hits, overlaps = torch.zeros_like(weights, dtype=torch.bool), torch.zeros_like(weights)

        def chunk_loss(chunk: LossChunk, states: Tensor, *matrices: Tensor) -> Tensor:
            span, probabilities = chunk.span, self._teacher_probabilities(final, chunk)
            logits = chunk.corrected(self._logits(states[0], matrices, chunk).float())
            with torch.no_grad():
                hits[span] = logits.gather(1, probabilities.argmax(-1, keepdim=True))[:, 0] == logits.amax(-1)
                if self.head.confidence_head is not None:
                    overlaps[span] = torch.minimum(probabilities, logits.softmax(-1)).sum(-1)
            return (self.loss.function(logits, probabilities) * weights[span]).sum()

        matrices = self._output_matrices()
        if self.head.lm_head is None:  # cast the target's output layer once here, and not for each chunk
            device = hidden.device.type
            is_mixed = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
            matrices[0] = matrices[0].to(torch.get_autocast_dtype(device) if is_mixed else hidden.dtype)
        return ChunkedLoss.apply(chunk_loss, chunks, hidden[None], *matrices), hits, overlaps

    def _confidence_loss(self, hidden: Tensor, overlaps: Tensor, weights: Tensor) -> Tensor:
        """Train the confidence head to predict the overlap, which is the chance that a sampled draft is accepted."""
        assert self.head.confidence_head is not None
        width = self.head.config.hidden_size
        logits = self.head.confidence_head(hidden[:, :width], hidden[:, width:]).float()
        return F.binary_cross_entropy_with_logits(logits, overlaps, weights, reduction="sum")

    def draft_logits(self, hidden: Tensor, depth: int) -> Tensor:
        return self._logits(hidden, self._output_matrices())

    def _logits(self, hidden: Tensor, matrices: Sequence[Tensor], chunk: LossChunk = WHOLE) -> Tensor:
        """Apply the output layer, and add the Markov head's term. `matrices` are those of `_output_matrices`."""
        output, width = chunk.rows_of(matrices[0]), self.head.config.hidden_size
        logits = self._apply_output_layer(hidden[..., :width].to(output.dtype), output, chunk)
        if self.head.markov_head is None:
            return logits
        markov_w2 = chunk.rows_of(matrices[1])
        return logits + F.linear(hidden[..., width:].to(markov_w2.dtype), markov_w2)

    def _output_matrices(self) -> list[Tensor]:
        markov = self.head.markov_head
        return [self._output_matrix(0), *([] if markov is None else [markov.markov_w2.weight])]


class DSparkObjective(DFlashObjective):
    @staticmethod
    def architecture(recipe: HeadRecipe, target: Any) -> dict[str, Any]:
        has_both_heads = recipe.confidence_head and recipe.markov_rank > 0
        return DFlashObjective.architecture(recipe, target) | {
            "markov_rank": recipe.markov_rank,
            "confidence_head": recipe.confidence_head,
            "confidence_head_with_markov": has_both_heads and recipe.confidence_head_with_markov,
        }


class Anchors(NamedTuple):
    positions: Tensor  # [B, A]
    weights: Tensor  # [B, A, K] the weight of each slot; all 0 in the spare entries of a text with few anchors


def sample_anchors(token_weights: Tensor, count: int, seeds: Sequence[int]) -> Anchors:
    """Draw up to `count` anchors per text, without replacement, from the positions that have something to predict.

    `token_weights` [K, B, T] says how much each token counts in each slot. Slot k of anchor a predicts token
    a + 1 + k. If 2 of a text's 6 anchors are drawn, each gets 3 times its weight, so that the loss is an estimate of
    the loss over all 6. The draw for a text depends only on its seed, and not on its padding or the other texts.
    """
    _, texts, length = token_weights.shape
    by_slot = [F.pad(weights, (0, slot + 1))[:, slot + 1 :] for slot, weights in enumerate(token_weights)]
    by_anchor = torch.stack(by_slot, -1)  # [B, T, K]
    is_useful = by_anchor.sum(-1) > 0

    draws = np.stack([np.random.default_rng(seed).random(length) for seed in seeds or [0] * texts])
    priorities = torch.from_numpy(draws).to(token_weights.device).where(is_useful, -1)
    positions = priorities.topk(max(1, min(count, length - 2))).indices  # the first and last token are never anchors

    stands_for = (is_useful.sum(1) / count).clamp(min=1)
    weights = by_anchor.gather(1, positions[:, :, None].expand(-1, -1, len(by_slot)))
    return Anchors(positions, weights * stands_for[:, None, None])


def _default_mask_token(target: Any) -> int:
    """Return the end-of-sequence token, since it has a trained embedding and no draft ever follows it."""
    ends = getattr(target, "eos_token_id", None)
    ends = ends if isinstance(ends, list) else [ends]
    return next((end for end in ends if end is not None and end < target.vocab_size), target.vocab_size - 1)


def _relative_tap_scales(teacher: TeacherModel, taps: list[int]) -> Tensor:
    """Return the size of each channel [taps * H], relative to a typical channel of the largest tap.

    The published layouts normalise the taps only after `fc`. Deep taps would then swamp shallow ones, and a few huge
    channels would swamp all others, so `fc` starts with its columns divided by these sizes. The same channels are
    large on any text, so arbitrary tokens are enough to measure them.
    """
    tokens = torch.arange(SAMPLE_TOKENS, device=teacher.device) * 37 % len(teacher.embedding)
    features, _ = teacher.features(tokens[None], taps)
    by_channel = features[0].float().abs().median(0).values.view(len(taps), -1)  # the first token would skew a mean
    by_tap = by_channel.median(1, keepdim=True).values.clamp(min=1e-6)
    return (by_channel.maximum(by_tap) / by_tap.max()).flatten()


def _random_projection(embedding: Tensor, like: Tensor) -> Tensor:
    """Project each token's embedding randomly and standardise it, so that similar tokens get similar rows."""
    projection = torch.randn(embedding.shape[1], like.shape[1]).to(embedding)
    codes = (embedding[: len(like)] @ projection).float()
    return (codes - codes.mean(0)) / codes.std(0).clamp(min=1e-6)
