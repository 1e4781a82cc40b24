"""The fused decoder for the Llama family."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...heads.config import FINAL
from ...heads.rotary import rotary_table
from ...kernels.interface import Kernels
from ...kernels.rows import Rows
from .families import head_dim
from .protocol import KVShape
from .weights import LlamaWeights


class LlamaTarget:
    """A `Target`."""

    def __init__(self, config: Any, weights: LlamaWeights, kernels: Kernels, max_positions: int) -> None:
        self.kernels, self.max_positions = kernels, max_positions
        self.embedding, self.layers, self.norm = weights.embedding, weights.layers, weights.norm
        self.logits = weights.output
        self.dtype, self.device = self.embedding.dtype, self.embedding.device
        self.vocab_size, self.eps = config.vocab_size, config.rms_norm_eps
        self.kv_shape = KVShape(len(self.layers), config.num_key_value_heads, head_dim(config))
        angles = rotary_table(config.rope_parameters, head_dim(config), config.max_position_embeddings, max_positions)
        self.angles = angles.to(self.device, self.dtype)
        self.stack = kernels.stack(self.layers, self.angles, self.eps)

    def __call__(
        self, tokens: Tensor, rows: Rows, kv: Tensor, taps: Sequence[int] = ()
    ) -> tuple[Tensor, Tensor | None]:
        streams = self.stack(self.embedding.index_select(0, tokens), rows, kv, taps)
        streams[FINAL], _ = self.kernels.add_norm(streams[len(self.layers)], None, self.norm, self.eps)
        features = torch.cat([streams[tap] for tap in taps], -1) if taps else None
        return streams[FINAL], features
