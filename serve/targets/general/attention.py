"""Paged tree attention, behind transformers' `AttentionInterface`.

The model sees T sequences of one token each, so queries, keys and values come as [T, heads, 1, D].
"""

from __future__ import annotations

import math
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ..protocol import KVShape
from .forward_context import AttentionCall, current_pass


def kv_shape_for(calls: list[AttentionCall]) -> KVShape:
    """Every layer's slot has the room that the widest needs, in a whole number of any layer's heads."""
    head_size = math.lcm(*(call.shape.head_size for call in calls))
    widest = max((call.shape.scoring.num_kv_heads or 0) * call.shape.head_size for call in calls)
    return KVShape(sum(call.writes for call in calls), -(-widest // head_size), head_size)


def paged_attention(
    module: Any, queries: Tensor, keys: Tensor, values: Tensor, *_: Any, **__: Any
) -> tuple[Tensor, None]:
    """What the other arguments mean was settled by the survey."""
    forward = current_pass.get()
    call = forward.calls[forward.calls_made]
    forward.calls_made += 1
    num_q_heads, head_size, scoring = call.shape
    value_size = values.shape[3]
    cache = forward.kv[call.kv_layer].flatten(2).unflatten(2, (-1, head_size))
    if call.writes:
        if value_size < head_size:  # as in DeepSeek's latent attention
            values = F.pad(values, (0, head_size - value_size))
        for half, new in enumerate((keys, values)):
            rounded = forward.kernels.round_for_cache(new[:, :, 0].to(forward.dtype), cache.dtype)
            cache[:, half, : scoring.num_kv_heads].index_copy_(0, forward.rows.slots, rounded)
    out = forward.attend(queries[:, :, 0].to(forward.dtype), cache, scoring)
    return out.view(-1, 1, num_q_heads, head_size)[..., :value_size], None
