"""The objective of an MTP layer. At each depth, the layer takes its own last output and the text's next token."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ...base.hardware import without_cudnn_attention
from ...heads.mtp import MtpConfig, MtpHead, mtp_settings
from ..recipe import HeadRecipe, TrainRecipe
from ..teacher.transformers_model import TeacherModel
from .objective import Objective

QUERIES_AT_ONCE = 256


class MtpObjective(Objective):
    head: MtpHead

    def __init__(self, head: MtpHead, teacher: TeacherModel, recipe: TrainRecipe) -> None:
        super().__init__(head, teacher, recipe)
        self.angles = torch.empty(2, 0)

    @staticmethod
    def architecture(recipe: HeadRecipe, target: Any) -> dict[str, Any]:
        return mtp_settings(target)

    @staticmethod
    def initialise(head: MtpHead, recipe: HeadRecipe, teacher: TeacherModel, final_rms: Tensor) -> None:
        """Leave the weights as they are. A run never starts from random ones, but from the target's own layer."""

    def unroll(self, tokens: Tensor, features: Tensor, depth: int) -> list[Tensor]:
        head, length = self.head, tokens.shape[1]
        if self.angles.shape[1] < length + depth:
            self.angles = head.rotary_table(2 * (length + depth)).to(self.teacher.device)
        dtype, attention = next(head.parameters()).dtype, RecursiveAttention(head.config.layer_window)
        states = [features.to(dtype)]
        for at_depth in range(depth):
            next_tokens = tokens.roll(-at_depth - 1, 1)  # the tokens that wrap around never count in the loss
            angles = self.angles[:, None, at_depth : at_depth + length].to(dtype)
            states.append(head(self.teacher.embedding[next_tokens].to(dtype), states[-1], angles, attend=attention))
        return states[1:]

    @staticmethod
    def activation_bytes(config: MtpConfig, depth: int, itemsize: int) -> int:
        layer, hidden = config.layer_config(), config.hidden_size
        mlp = 4 * getattr(layer, "intermediate_size", 0) * itemsize
        if hasattr(layer, "moe_intermediate_size") and config.layer.get("mlp_layer_types") != ["dense"]:
            shared = getattr(layer, "shared_expert_intermediate_size", 0)
            shared += getattr(layer, "n_shared_experts", 0) * layer.moe_intermediate_size
            per_expert = (4 * layer.moe_intermediate_size + 2 * hidden) * itemsize
            mlp = layer.num_experts_per_tok * per_expert + 4 * shared * itemsize
        head_dim = getattr(layer, "qk_head_dim", None) or getattr(layer, "head_dim", None)
        queries = layer.num_attention_heads * head_dim if head_dim else hidden
        attention = queries * (4 * 4 + (8 + 2 * depth) * itemsize)  # each depth copies the keys and values before it
        norms = 5 * 3 * hidden * 4  # each keeps three tensors in float32
        return depth * (norms + 6 * hidden * itemsize + attention + mlp)


class RecursiveAttention:
    """A `RotatedAttention` that is called once per depth, and keeps the first depth's keys and values as serving does.

    At every depth, position t attends to the first depth's rows up to t, and to its own rows of the later depths. The
    queries are taken a block at a time, and the backward pass computes each block again, so the memory is linear in T.
    """

    def __init__(self, window: int) -> None:
        self.window = window
        self.keys: list[Tensor] = []  # [B, heads, T, D] for each depth so far
        self.values: list[Tensor] = []

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor, scale: float, sinks: Tensor | None) -> Tensor:
        (_, heads, length, head_dim), value_dim = queries.shape, values.shape[3]
        queries, sharing = queries.to(values.dtype), heads // keys.shape[1]
        self.keys.append(keys.to(values.dtype).repeat_interleave(sharing, 1))
        # Fused attention needs values of the keys' size, and latent attention has smaller ones.
        self.values.append(F.pad(values, (0, head_dim - value_dim)).repeat_interleave(sharing, 1))
        blocks = [slice(start, min(start + QUERIES_AT_ONCE, length)) for start in range(0, length, QUERIES_AT_ONCE)]
        attend: Callable[..., Tensor] = functools.partial(self._attend, len(self.keys) - 1, scale, sinks)
        if len(blocks) > 1 and torch.is_grad_enabled():
            attend = functools.partial(checkpoint, attend, use_reentrant=False, preserve_rng_state=False)
        out = torch.cat([attend(queries[:, :, block], block) for block in blocks], 2)
        return out[..., :value_dim].transpose(1, 2)

    def _attend(self, depth: int, scale: float, sinks: Tensor | None, queries: Tensor, block: slice) -> Tensor:
        window, device = self.window or block.stop + depth, queries.device
        text = slice(max(0, block.start - window), block.stop)
        positions = torch.arange(block.stop, device=device)
        behind = positions[block, None] - positions[text]
        own = torch.eye(queries.shape[2], dtype=torch.bool, device=device)
        sees_text = (behind >= 0) & (behind + depth < window)
        mask = torch.cat([sees_text, *(own & (depth - earlier < window) for earlier in range(1, depth + 1))], 1)
        keys, values = (
            torch.cat([first[:, :, text], *(each[:, :, block] for each in later[:depth])], 2)
            for first, *later in (self.keys, self.values)
        )
        if sinks is not None:  # a sink is one more key, with a learned score and a value of zero
            keys, values = F.pad(keys, (0, 0, 0, 1)), F.pad(values, (0, 0, 0, 1))
            scores = torch.where(mask, 0.0, -torch.inf).expand(len(sinks), -1, -1)
            mask = torch.cat((scores, sinks[:, None, None].expand(-1, len(mask), 1)), 2).to(queries.dtype)
        with without_cudnn_attention():
            return F.scaled_dot_product_attention(queries, keys, values, mask, scale=scale)
