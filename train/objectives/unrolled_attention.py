"""Attention for training a head that drafts a token at a time, at every position of a text at once."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from ...base.hardware import without_cudnn_attention
from ...kernels.reference.layers import rotate

SPARE_CHANNELS = 8  # only two are used, but fused attention needs a head size that is a multiple of 8
QUERIES_PER_CALL = 256  # with a sliding window, each call has a mask for this many queries and their keys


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

    A sliding window counts positions, and depth d of position t has position t + d. It therefore sees d fewer keys of
    the text. A text that is longer than that does need masks, and is attended to a few queries at a time.
    """

    def __init__(self, angles: Tensor, head_dim: int, window: int | None = None) -> None:
        self.angles, self.head_dim, self.window = angles, head_dim, window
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
        window = self.window or q.shape[1] + depth
        if depth == 0:
            return self._causal(q, k, v, window).flatten(2)
        earlier = slice(max(1, depth + 1 - window), depth)
        own_score, own_value = self._attend_to_own_drafts(q, [*self.keys[earlier], k], [*self.values[earlier], v])
        from_text, own_weight = self._attend_to_text(q, own_score, window - depth)
        return (from_text + own_weight * own_value).flatten(2)

    def _attend_to_own_drafts(self, q: Tensor, keys: list[Tensor], values: list[Tensor]) -> tuple[Tensor, Tensor]:
        """Return the summary's unscaled score [B, T, heads, 1], and the output [B, T, heads, D] without the text."""
        wide = torch.promote_types(q.dtype, torch.float32)
        products = [(q * key).sum(-1, dtype=wide) for key in keys]
        scores = torch.stack(products, -1) * self.head_dim**-0.5
        shares = scores.softmax(-1).to(q.dtype)
        weighted = [shares[..., index, None] * value for index, value in enumerate(values)]
        return scores.logsumexp(-1, keepdim=True) * self.head_dim**0.5, sum(weighted[1:], weighted[0])

    def _attend_to_text(self, q: Tensor, own_score: Tensor, window: int) -> tuple[Tensor, Tensor]:
        """Return the text's part of the output [B, T, heads, D], and the summary's weight [B, T, heads, 1]."""
        spare = self.head_dim  # the first spare channel
        coarse = own_score.detach().to(q.dtype)  # the score takes two channels, since bfloat16 has too few bits
        fine = (own_score - coarse).to(q.dtype)
        q = self._widen_and_shift(torch.cat((q, coarse, fine), -1))
        k, v = self._widen_and_shift(self.keys[0]), self._widen_and_shift(self.values[0])
        k[:, 0, :, spare : spare + 2] = 1  # the summary's score is then coarse + fine
        v[:, 0, :, spare] = 1
        out = self._causal(q, k, v, window, summaries=1)[:, 1:]
        return out[..., :spare], out[..., spare, None]

    def _widen_and_shift(self, x: Tensor) -> Tensor:
        """Pad with zeros to add the spare channels, and a first position for the summary."""
        channels = self.head_dim + SPARE_CHANNELS - x.shape[-1]
        return F.pad(x, (0, channels, 0, 0, 1, 0))

    def _causal(self, q: Tensor, k: Tensor, v: Tensor, window: int, summaries: int = 0) -> Tensor:
        """Attend to the last `window` positions, and always to the first `summaries`."""
        length = q.shape[1]
        if length - summaries <= window:
            return self._fused(q, k, v, None)
        positions, outputs = torch.arange(length, device=q.device), []
        for start in range(0, length, QUERIES_PER_CALL):
            own = slice(start, start + QUERIES_PER_CALL)
            in_reach = slice(max(summaries, start + 1 - window), own.stop)
            keys, values, seen = (torch.cat((x[:, :summaries], x[:, in_reach]), 1) for x in (k, v, positions[None]))
            distances = positions[own, None] - seen
            visible = (distances >= 0) & ((distances < window) | (seen < summaries))
            outputs.append(self._fused(q[:, own], keys, values, visible))
        return torch.cat(outputs, 1)

    def _fused(self, q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None) -> Tensor:
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        with without_cudnn_attention():
            out = F.scaled_dot_product_attention(q, k, v, visible, is_causal=visible is None, scale=self.head_dim**-0.5)
        return out.transpose(1, 2)
