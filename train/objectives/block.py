"""DFlash and DSpark: each of some sampled anchors drafts a block, and each slot is scored on its logits.

A slot's readout is the backbone's. With a Markov head, markov_w1 of the token before follows it: [..., H + rank].
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...heads.config import HeadConfig, default_block_taps
from ...heads.kinds import LayerType
from ...heads.modules import BlockHead
from ..data.batches import TrainBatch
from ..recipe import HeadRecipe, TrainRecipe
from ..teacher.transformers_model import Teacher
from .anchors import sample_anchors
from .block_attention import AnchoredAttention
from .layered import LayeredObjective, checked_taps
from .losses import ChunkedLoss, cross_entropy, lk_loss
from .objective import copy_target_output_rows

FEWEST_TAPS = 3
SAMPLE_TOKENS = 64  # over which the taps' scales are measured


class BlockObjective(LayeredObjective):
    head: BlockHead

    # How it starts

    @staticmethod
    def architecture(recipe: HeadRecipe, target: Any) -> dict[str, Any]:
        is_dspark = recipe.type == "dspark"
        usual_type: LayerType = "sliding_attention" if recipe.sliding_window else "full_attention"
        layer_types = recipe.layer_types or [usual_type] * recipe.num_layers
        is_reduced = recipe.draft_vocab_size is not None and recipe.draft_vocab_size < target.vocab_size
        markov_rank, confidence_head = (recipe.markov_rank, recipe.confidence_head) if is_dspark else (0, False)
        return {
            **LayeredObjective.architecture(recipe, target),
            **recipe.model_dump(
                include={"block_size", "sample_from_anchor", "sliding_window", "window_from_anchor", "causal"}
            ),
            "layer_types": layer_types,
            "taps": recipe.taps or default_block_taps(target.num_hidden_layers, max(FEWEST_TAPS, len(layer_types))),
            "draft_vocab_size": recipe.draft_vocab_size if is_reduced else None,
            "mask_token_id": _default_mask_token(target) if recipe.mask_token_id is None else recipe.mask_token_id,
            "markov_rank": markov_rank,
            "confidence_head": confidence_head,
            "confidence_head_with_markov": confidence_head and markov_rank > 0 and recipe.confidence_head_with_markov,
        }

    @staticmethod
    def for_target(config: HeadConfig, target: Any) -> HeadConfig:
        checked_taps(config, target)
        return config

    @staticmethod
    def initialise(head: BlockHead, recipe: HeadRecipe, teacher: Teacher, final_rms: Tensor) -> None:
        if head.lm_head is not None and recipe.output_init == "target":
            copy_target_output_rows(head, teacher)
        if head.lm_head is None or recipe.output_init == "target":
            # The target's rows expect its scale, though not its few huge channels.
            head.norm.weight.copy_(final_rms.clamp(max=final_rms.median()))
        # The stream starts as an embedding. A tied output layer would take that for a sure draft of the same token,
        # at a loss of about 100. Negating half the channels breaks the likeness, and costs random layers nothing.
        head.norm.weight[1::2] *= -1
        head.fc.weight /= _relative_tap_scales(teacher, head.config.taps or [])
        if head.markov_head is not None:
            head.markov_head.markov_w1.weight.copy_(_sketch(teacher.embedding, head.markov_head.markov_w1.weight))
            nn.init.zeros_(head.markov_head.markov_w2.weight)

    # How it unrolls

    @staticmethod
    def trained_depth(config: HeadConfig, recipe: TrainRecipe) -> int:
        return config.block_drafts

    @property
    def max_depth(self) -> int:
        return self.head.config.block_drafts

    def unroll(self, tokens: Tensor, features: Tensor, depth: int) -> list[Tensor]:
        """A block at every position, as many at a time as in a training step. The features at t serve anchor t + 1."""
        anchors = torch.arange(1, tokens.shape[1] + 1, device=tokens.device).expand_as(tokens)
        contexts = self._contexts(features)
        parts = [self._run_blocks(tokens, contexts, some, depth) for some in anchors.split(self.recipe.num_anchors, 1)]
        return list(torch.cat(parts, 1).unbind(2))

    def _contexts(self, features: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Each layer's keys and values of the text."""
        context = self.head.context(features.to(self._dtype))
        return [layer.self_attn.keys_and_values(context) for layer in self.head.layers]

    def _run_blocks(self, tokens: Tensor, contexts: list[tuple[Tensor, Tensor]], anchors: Tensor, depth: int) -> Tensor:
        """The readouts [B, A, depth, H + rank] of the first slots of the blocks at `anchors` [B, A]."""
        head, config, length = self.head, self.head.config, tokens.shape[1]
        # The token before each slot's. What wraps around is never supervised.
        before_slots = (anchors[:, :, None] + torch.arange(depth, device=anchors.device)) % length
        previous = tokens.gather(1, before_slots.flatten(1)).view_as(before_slots)
        inputs = F.pad(previous[:, :, :1], (0, config.block_size - 1), value=config.mask_token_id)

        angles = self._angles_for(length + config.block_size)
        attentions = [AnchoredAttention(own, anchors, angles, view) for own, view in zip(contexts, config.block_views)]
        slots = head(self._embed(inputs).to(self._dtype), attentions)[:, :, -config.block_drafts :]
        readouts = slots[:, :, :depth]
        if head.markov_head is None:
            return readouts
        return torch.cat((readouts, head.markov_head.markov_w1(previous)), -1)

    @property
    def _dtype(self) -> torch.dtype:
        return self.head.fc.weight.dtype

    @staticmethod
    def activation_bytes(config: HeadConfig, depth: int, itemsize: int) -> int:
        taps = len(config.taps or ()) * config.feature_size * (4 + itemsize)
        keys = config.num_kv_heads * config.head_dim
        by_layer = 2 * config.hidden_size * itemsize + keys * (2 * 4 + 4 * itemsize)
        return taps + 3 * config.hidden_size * 4 + len(config.layer_types) * by_layer

    @staticmethod
    def anchor_bytes(config: HeadConfig, itemsize: int) -> int:
        hidden, rotated = config.hidden_size, (config.num_q_heads + config.num_kv_heads) * config.head_dim
        norms = 2 * 2 * hidden * 4  # the input and the result of two, in float32
        projections = (5 * hidden + 4 * config.intermediate_size) * itemsize  # autocast copies each one's input
        attention = rotated * (2 * 4 + 2 * itemsize)
        readouts = 6 * (hidden + config.markov_rank) * 4  # normalised, joined, gathered, and their gradients
        return config.block_size * (len(config.layer_types) * (norms + projections + attention) + readouts)

    # How it is scored

    def score(self, batch: TrainBatch, total_weights: Tensor) -> tuple[Tensor, Tensor]:
        shares = self.token_weights(batch.marks) / total_weights.clamp(min=1e-9)[:, None, None]
        anchors = sample_anchors(shares, self.recipe.num_anchors, batch.seeds)
        blocks = self._run_blocks(batch.tokens, self._contexts(batch.features), anchors.positions, self.depth)

        examples, cells = anchors.weights.flatten(1).nonzero(as_tuple=True)  # [N] the slots with a token to predict
        picks, slots = cells // self.depth, cells % self.depth
        readouts, shares = blocks[examples, picks, slots], anchors.weights[examples, picks, slots]
        final = batch.final[examples, anchors.positions[examples, picks] + slots]  # from which the teacher predicts

        weights = shares * self._depth_weights(shares.device)[slots]
        loss, hits, overlaps = self._score_slots(readouts, final, weights)
        if self.head.confidence_head is not None:
            loss = loss + self.recipe.confidence_weight * self._confidence_loss(readouts, overlaps, weights)
        return loss, torch.zeros_like(total_weights).index_add(0, slots, hits * shares)

    def _score_slots(self, readouts: Tensor, final: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The weighted loss, and for each of the N slots: whether its draft is the teacher's, and sum(min(p, q))."""
        divergence = lk_loss if self.recipe.loss == "lk" else cross_entropy
        hits, overlaps = torch.zeros_like(weights, dtype=torch.bool), torch.zeros_like(weights)

        def chunk_loss(span: slice, chunk: Tensor, *matrices: Tensor) -> Tensor:
            wanted, logits = self._teacher_probabilities(final[span]), _logits(chunk[0], matrices).float()
            with torch.no_grad():
                hits[span] = logits.gather(1, wanted.argmax(-1, keepdim=True))[:, 0] == logits.amax(-1)
                if self.head.confidence_head is not None:
                    overlaps[span] = torch.minimum(wanted, logits.softmax(-1)).sum(-1)
            return (divergence(logits, wanted) * weights[span]).sum()

        matrices = self._output_matrices()
        if self.head.lm_head is None:  # the target's is cast once, and not for each chunk
            device = readouts.device.type
            is_mixed = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
            matrices[0] = matrices[0].to(torch.get_autocast_dtype(device) if is_mixed else readouts.dtype)
        return ChunkedLoss.apply(chunk_loss, self._rows_at_once(), readouts[None], *matrices), hits, overlaps

    def _confidence_loss(self, readouts: Tensor, overlaps: Tensor, weights: Tensor) -> Tensor:
        """The overlap of the two distributions is the chance that a sampled draft is accepted."""
        assert self.head.confidence_head is not None
        hidden = self.head.config.hidden_size
        logits = self.head.confidence_head(readouts[:, :hidden], readouts[:, hidden:]).float()
        return F.binary_cross_entropy_with_logits(logits, overlaps, weights, reduction="sum")

    def draft_logits(self, readout: Tensor, depth: int) -> Tensor:
        return _logits(readout, self._output_matrices())

    def _output_matrices(self) -> list[Tensor]:
        markov = self.head.markov_head
        return [self._output_matrix(0), *([] if markov is None else [markov.markov_w2.weight])]


def _logits(readouts: Tensor, matrices: Sequence[Tensor]) -> Tensor:
    """Each matrix reads its own part of the readouts: the output layer, and then markov_w2 if there is one."""
    parts = readouts.split([matrix.shape[1] for matrix in matrices], -1)
    terms = [F.linear(part.to(matrix.dtype), matrix) for part, matrix in zip(parts, matrices)]
    return sum(terms[1:], terms[0])


def _default_mask_token(target: Any) -> int:
    """The end of a reply: it has a trained embedding, and no draft follows it."""
    ends = getattr(target, "eos_token_id", None)
    ends = ends if isinstance(ends, list) else [ends]
    return next((end for end in ends if end is not None and end < target.vocab_size), target.vocab_size - 1)


def _relative_tap_scales(teacher: Teacher, taps: list[int]) -> Tensor:
    """[taps * H]: how large each channel is, where a usual one of the largest tap is 1.

    The published layouts normalise the taps only after `fc`. Deep taps would drown shallow ones, and a few huge
    channels all the others, so `fc` starts with its columns divided by these. Any tokens show which those are.
    """
    tokens = torch.arange(SAMPLE_TOKENS, device=teacher.device) * 37 % len(teacher.embedding)
    features, _ = teacher.features(tokens[None], taps)
    by_channel = features[0].float().abs().median(0).values.view(len(taps), -1)  # a mean would follow the first token
    by_tap = by_channel.median(1, keepdim=True).values.clamp(min=1e-6)
    return (by_channel.maximum(by_tap) / by_tap.max()).flatten()


def _sketch(embedding: Tensor, like: Tensor) -> Tensor:
    """A standardised random projection of each token's embedding, so that similar tokens start with similar codes."""
    projection = torch.randn(embedding.shape[1], like.shape[1]).to(embedding)
    codes = (embedding[: len(like)] @ projection).float()
    return (codes - codes.mean(0)) / codes.std(0).clamp(min=1e-6)
