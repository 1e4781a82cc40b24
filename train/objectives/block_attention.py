"""Attention for training a block head, in which many blocks draft from one text at once."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ...base.hardware import without_cudnn_attention
from ...heads.block import BlockMask
from ...kernels.reference.layers import rotate

MASK_CELLS = 2**24  # the largest mask that is built at once; a CPU takes an eighth of this
FEWEST_ROWS = 128  # the rows per chunk, where memory allows


def mask_cells(device: torch.device) -> int:
    return MASK_CELLS // 8 if device.type == "cpu" else MASK_CELLS


class AnchoredAttention:
    """The attention function of one layer. In one softmax, a block sees itself and the context before its anchor.

    This is the mask for two blocks of two rows, at the anchors 1 and 3, in a layer that is not causal:

                        context       block 0   block 1
        position        0  1  2  3    1  2      3  4
        block 0    1    x  .  .  .    x  x      .  .
                   2    x  .  .  .    x  x      .  .
        block 1    3    x  x  x  .    .  .      x  x
                   4    x  x  x  .    .  .      x  x

    The mask is built for a chunk of a few blocks at a time. If the masks of all chunks would be large together, none
    is kept, and the backward pass computes each chunk again. Shapes use B for texts, T for tokens per text, A for
    anchors per text and R for rows per block.
    """

    def __init__(self, context: tuple[Tensor, Tensor], anchors: Tensor, angles: Tensor, mask: BlockMask) -> None:
        """Take the context's unrotated keys and its values [B, T, num_kv_heads * D], and the anchors [B, A]."""
        self.anchors, self.angles, self.mask, self.head_dim = anchors, angles, mask, angles.shape[-1]
        keys, self.values = (x.unflatten(-1, (-1, self.head_dim)) for x in context)
        self.keys = rotate(keys, angles[: keys.shape[1]]).to(self.values.dtype)

    def __call__(self, *qkv: Tensor) -> Tensor:
        q, k, v = (x.unflatten(-1, (-1, self.head_dim)) for x in qkv)  # [B, A, R, heads, D]
        texts, blocks, block_size = q.shape[:3]
        positions = self.anchors[:, :, None] + torch.arange(block_size, device=q.device)
        angles = self.angles[positions]
        q, k = (rotate(x, angles).to(v.dtype) for x in (q, k))

        length, limit = self.keys.shape[1], mask_cells(q.device)
        # The scores between different blocks of a chunk are wasted work, so a chunk is kept shorter than the text.
        rows = min(max(FEWEST_ROWS, length // 2), limit // (texts * (length + length // 2 + FEWEST_ROWS)))
        recomputes = torch.is_grad_enabled() and texts * blocks * block_size * (length + rows) > limit
        results = []
        for chunk in zip(*(x.split(max(1, rows // block_size), 1) for x in (positions, q, k, v))):
            if recomputes:
                results.append(checkpoint(self._attend, *chunk, use_reentrant=False, preserve_rng_state=False))
            else:
                results.append(self._attend(*chunk))
        return torch.cat(results, 1).view(texts, blocks, block_size, -1)

    def _attend(self, positions: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Compute the output [B, blocks * R, num_q_heads, D] for one chunk of blocks."""
        queries_per_key = q.shape[3] // k.shape[3]  # fused attention takes a mask or grouped queries, but not both
        keys, values = (
            torch.cat((context, own.flatten(1, 2)), 1).repeat_interleave(queries_per_key, 2).transpose(1, 2)
            for context, own in ((self.keys, k), (self.values, v))
        )
        visible = torch.cat((self._sees_context(positions), self._sees_blocks(positions)), -1)
        with without_cudnn_attention():
            out = F.scaled_dot_product_attention(q.flatten(1, 2).transpose(1, 2), keys, values, visible[:, None])
        return out.transpose(1, 2)

    def _sees_context(self, positions: Tensor) -> Tensor:
        """Return the mask over the context [B, blocks * R, T] for the rows at `positions` [B, blocks, R]."""
        mask, context = self.mask, torch.arange(self.keys.shape[1], device=positions.device)
        anchors = positions[:, :, :1].expand_as(positions).flatten(1)[:, :, None]
        if not mask.window:
            return context < anchors
        oldest = (
            anchors - mask.window if mask.window_from_anchor else positions.flatten(1)[:, :, None] - mask.window + 1
        )
        return (context < anchors) & (context >= oldest)

    def _sees_blocks(self, positions: Tensor) -> Tensor:
        """Return the mask over the blocks [B, blocks * R, blocks * R]. A window always covers a whole block."""
        texts, blocks, block_size = positions.shape
        rows = torch.arange(blocks * block_size, device=positions.device)
        visible = rows[:, None] // block_size == rows // block_size
        if self.mask.causal:
            visible = visible & (rows[:, None] >= rows)
        return visible.expand(texts, -1, -1)
