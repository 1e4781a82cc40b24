"""The objectives of the EAGLE heads. At each depth, the head takes its own last state and the next token."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ...heads.eagle import NORM_FLAGS, Eagle3Config, Eagle3Head, EagleConfig, EagleHead
from ..recipe import HeadRecipe
from ..teacher.transformers_model import TeacherModel
from .layered import LayeredObjective
from .objective import StepMemory, copy_target_output_rows, draft_vocab_size
from .unrolled_attention import UnrolledAttention

COPYING_ROPE_THETA = 1e9  # most channels then hardly turn, so they can match tokens at any distance
SMALLEST_CHANNEL_RMS = 0.005  # a channel that is idle on one text must not get a huge weight


class AutoregressiveObjective(LayeredObjective):
    head: EagleHead

    def unroll(self, tokens: Tensor, features: Tensor, depth: int) -> list[Tensor]:
        head = self.head
        dtype = next(head.parameters()).dtype
        angles, config = self._angles_for(tokens.shape[1] + depth), head.config
        attentions = [
            UnrolledAttention(angles, config.head_dim, config.sliding_window) for _ in range(config.num_layers)
        ]

        def first_state(features: Tensor) -> Tensor:
            return head.first_state(features.to(dtype))

        def draft_step(state: Tensor, at_depth: int) -> tuple[Tensor, Tensor]:
            next_tokens = tokens.roll(-at_depth - 1, 1)  # the tokens that wrap around never count in the loss
            by_layer = (functools.partial(attention.at, at_depth) for attention in attentions)
            return head(self._embed(next_tokens).to(dtype), state, *by_layer)

        state, hidden_by_depth = self._run(first_state, features), []
        for at_depth in range(depth):
            hidden, state = self._run(draft_step, state, at_depth)
            hidden_by_depth.append(hidden)
        return hidden_by_depth

    def _run(self, part: Callable[..., Any], *inputs: Any) -> Any:
        """With `low_memory`, keep only the inputs, and have the backward pass compute the part again."""
        if self.low_memory and torch.is_grad_enabled():
            return checkpoint(part, *inputs, use_reentrant=False, preserve_rng_state=False)
        return part(*inputs)

    @classmethod
    def step_memory(cls, config: EagleConfig, depth: int, itemsize: int, device: torch.device) -> StepMemory:
        usual = super().step_memory(config, depth, itemsize, device)
        keys_and_values = 2 * config.num_layers * config.num_q_heads * config.head_dim * itemsize
        kept = (depth + 1) * config.hidden_size * 4 + depth * keys_and_values
        one_depth = cls.activation_bytes(config, 2, itemsize) - cls.activation_bytes(config, 1, itemsize)
        during_loss = kept + usual.per_token - cls.activation_bytes(config, depth, itemsize)
        return usual._replace(recomputing=(during_loss, kept + depth * config.hidden_size * 4 + one_depth))


class EagleObjective(AutoregressiveObjective):
    """EAGLE-1 and EAGLE-2 also learn to reproduce the target's next final hidden state."""

    @staticmethod
    def initialise(head: EagleHead, recipe: HeadRecipe, teacher: TeacherModel, final_rms: Tensor) -> None:
        """Scale `fc` so that the embedding and the state, which no norm evens out, contribute equally."""
        embedding_scale = teacher.embedding[:4096].float().std()
        head.fc.weight[:, : head.config.hidden_size] *= final_rms.median() / embedding_scale

    @staticmethod
    def activation_bytes(config: EagleConfig, depth: int, itemsize: int) -> int:
        regression = 2 * config.hidden_size * 4  # the output hidden state and its error, in float32
        return depth * (regression + _layer_bytes(config, itemsize))

    def auxiliary_loss(self, hidden: Tensor, final: Tensor, weights: Tensor) -> Tensor:
        expected = final.float().expand_as(hidden)
        distance = F.smooth_l1_loss(hidden.float(), expected, reduction="none").mean(-1)
        return self.recipe.feature_weight * (distance * weights).sum()


class Eagle3Objective(AutoregressiveObjective):
    """EAGLE-3 has an output layer of its own, and is scored only on its logits."""

    @staticmethod
    def architecture(recipe: HeadRecipe, target: Any) -> dict[str, Any]:
        slow_rotation = {"rope_parameters": {"rope_type": "default", "rope_theta": COPYING_ROPE_THETA}}
        return {
            **LayeredObjective.architecture(recipe, target),
            **(slow_rotation if recipe.attention_init == "copying" else {}),
            **recipe.model_dump(include={"taps", "num_layers", *NORM_FLAGS}),
            "draft_vocab_size": draft_vocab_size(recipe, target),
        }

    @staticmethod
    def initialise(head: Eagle3Head, recipe: HeadRecipe, teacher: TeacherModel, final_rms: Tensor) -> None:
        if recipe.output_init == "target":
            copy_target_output_rows(head, teacher)
            # Those rows expect inputs at the target's scale. Its few huge channels are left out.
            head.norm.weight.copy_(final_rms.clamp(max=final_rms.median()))

    @staticmethod
    def adapt_to_features(head: Eagle3Head, features: Tensor) -> None:
        """Start the norm over all taps so that every channel has unit size. The deepest tap would drown the others."""
        if head.input_norm is not None:
            normed = F.rms_norm(features.float(), features.shape[-1:])[1:]  # the first token is an attention sink
            channel_rms = normed.square().mean(0).sqrt()
            head.input_norm.weight.copy_(1 / channel_rms.clamp(min=SMALLEST_CHANNEL_RMS))

    @staticmethod
    def activation_bytes(config: Eagle3Config, depth: int, itemsize: int) -> int:
        tap_width = config.num_taps * config.feature_size
        normed_taps = tap_width * (2 * 4 + itemsize)  # two copies in float32, and fc's input
        norms = 3 * 2 * config.hidden_size * 4  # the norms of the embedding, the state and the output
        joined_input = 3 * 2 * config.hidden_size * itemsize  # autocast copies it for each of q, k and v
        later_input = config.hidden_size * (2 * 4 + 3 * itemsize)  # a later layer's input norm, and those three copies
        layers = config.num_layers * _layer_bytes(config, itemsize) + (config.num_layers - 1) * later_input
        return normed_taps + depth * (norms + joined_input + layers)


def _layer_bytes(config: EagleConfig, itemsize: int) -> int:
    """Estimate the bytes per token and per depth that the Llama layer keeps for the backward pass."""
    stream = 2 * config.hidden_size * 4  # the input and the output of the layer's norm, in float32
    projections = (2 * config.hidden_size + 4 * config.intermediate_size) * itemsize
    attention = 8 * config.num_q_heads * config.head_dim * itemsize
    return stream + projections + attention
