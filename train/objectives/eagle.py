"""The objectives of the EAGLE heads. At each depth, their one layer takes its own last state and the next token."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ...base.hardware import without_cudnn_attention
from ...heads.eagle import NORM_FLAGS, Eagle3Config, Eagle3Head, EagleConfig, EagleHead
from ...kernels.reference.layers import rotate
from ..recipe import HeadRecipe
from ..teacher.transformers_model import TeacherModel
from .layered import LayeredObjective
from .objective import StepMemory, copy_target_output_rows, draft_vocab_size

SPARE_CHANNELS = 8  # only two are used, but fused attention needs a head size that is a multiple of 8
SMALLEST_CHANNEL_RMS = 0.005  # a channel that is idle on one text must not get a huge weight


class AutoregressiveObjective(LayeredObjective):
    head: EagleHead

    def unroll(self, tokens: Tensor, features: Tensor, depth: int) -> list[Tensor]:
        head = self.head
        dtype = next(head.parameters()).dtype
        attention = UnrolledAttention(self._angles_for(tokens.shape[1] + depth), head.config.head_dim)

        def first_state(features: Tensor) -> Tensor:
            return head.first_state(features.to(dtype))

        def draft_step(state: Tensor, at_depth: int) -> tuple[Tensor, Tensor]:
            next_tokens = tokens.roll(-at_depth - 1, 1)  # the tokens that wrap around never count in the loss
            return head(self._embed(next_tokens).to(dtype), state, functools.partial(attention.at, at_depth))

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
        keys_and_values = 2 * config.num_q_heads * config.head_dim * itemsize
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
        return {
            **LayeredObjective.architecture(recipe, target),
            **recipe.model_dump(include={"taps", *NORM_FLAGS}),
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
        return normed_taps + depth * (norms + joined_input + _layer_bytes(config, itemsize))


def _layer_bytes(config: EagleConfig, itemsize: int) -> int:
    """Estimate the bytes per token and per depth that the Llama layer keeps for the backward pass."""
    stream = 2 * config.hidden_size * 4  # the input and the output of the layer's norm, in float32
    projections = (2 * config.hidden_size + 4 * config.intermediate_size) * itemsize
    attention = 8 * config.num_q_heads * config.head_dim * itemsize
    return stream + projections + attention


class UnrolledAttention:
    """Attention that is called once per draft depth, and remembers the keys of the earlier calls.

    In a single softmax, position t attends to the keys of depth 0 up to t, and to its own keys at later depths. This
    is what position 2 sees at depth 2:

        position   0  1  2  3
        depth 0    x  x  x  .      the text
        depth 1    .  .  x  .      its own drafts
        depth 2    .  .  x  .

    No mask is built. Instead, one summary key is placed before the text, and stands for the keys of a position's own
    drafts. Its score is the log-sum-exp of their scores, which the query carries in spare channels. Its value is a 1
    in a spare channel, so the output shows how much weight the summary received. That weight is then divided among
    the drafts' values. Each depth thus takes one call of plain causal attention.
    """

    def __init__(self, angles: Tensor, head_dim: int) -> None:
        self.angles, self.head_dim = angles, head_dim
        self.keys: list[Tensor] = []  # [B, T, num_q_heads, D] for each depth so far
        self.values: list[Tensor] = []

    def at(self, depth: int, *qkv: Tensor) -> Tensor:
        """Attend at this depth. A depth that is computed again for the backward pass leaves the stored keys alone."""
        q, k, v = (x.unflatten(-1, (-1, self.head_dim)) for x in qkv)  # [B, T, heads, D]
        angles = self.angles[depth : depth + q.shape[1]]
        q, k = (rotate(x, angles).to(v.dtype) for x in (q, k))
        k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
        if depth == len(self.keys):
            self.keys.append(k)
            self.values.append(v)
        if depth == 0:
            return self._causal(q, k, v).flatten(2)
        own_score, own_value = self._attend_to_own_drafts(q, [*self.keys[1:depth], k], [*self.values[1:depth], v])
        from_text, own_weight = self._attend_to_text(q, own_score)
        return (from_text + own_weight * own_value).flatten(2)

    def _attend_to_own_drafts(self, q: Tensor, keys: list[Tensor], values: list[Tensor]) -> tuple[Tensor, Tensor]:
        """Return the summary's unscaled score [B, T, heads, 1], and the output [B, T, heads, D] without the text."""
        wide = torch.promote_types(q.dtype, torch.float32)
        products = [(q * key).sum(-1, dtype=wide) for key in keys]
        scores = torch.stack(products, -1) * self.head_dim**-0.5
        shares = scores.softmax(-1).to(q.dtype)
        weighted = [shares[..., index, None] * value for index, value in enumerate(values)]
        return scores.logsumexp(-1, keepdim=True) * self.head_dim**0.5, sum(weighted[1:], weighted[0])

    def _attend_to_text(self, q: Tensor, own_score: Tensor) -> tuple[Tensor, Tensor]:
        """Return the text's part of the output [B, T, heads, D], and the summary's weight [B, T, heads, 1]."""
        spare = self.head_dim  # the first spare channel
        coarse = own_score.detach().to(q.dtype)  # the score takes two channels, since bfloat16 has too few bits
        fine = (own_score - coarse).to(q.dtype)
        q = self._widen_and_shift(torch.cat((q, coarse, fine), -1))
        k, v = self._widen_and_shift(self.keys[0]), self._widen_and_shift(self.values[0])
        k[:, 0, :, spare : spare + 2] = 1  # the summary's score is then coarse + fine
        v[:, 0, :, spare] = 1
        out = self._causal(q, k, v)[:, 1:]
        return out[..., :spare], out[..., spare, None]

    def _widen_and_shift(self, x: Tensor) -> Tensor:
        """Pad with zeros to add the spare channels, and a first position for the summary."""
        channels = self.head_dim + SPARE_CHANNELS - x.shape[-1]
        return F.pad(x, (0, channels, 0, 0, 1, 0))

    def _causal(self, *qkv: Tensor) -> Tensor:
        q, k, v = (x.transpose(1, 2) for x in qkv)
        with without_cudnn_attention():
            out = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=self.head_dim**-0.5)
        return out.transpose(1, 2)
