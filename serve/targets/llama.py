"""The fused decoder for the Llama family."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...base.models.architecture import FINAL
from ...heads.rotary import rotary_table
from ...kernels.interface import Kernels
from ...kernels.records import Scoring
from ...kernels.rows import Rows
from .families import head_dim
from .precision import Precision
from .protocol import AttentionShape, KVShape, Parts
from .recurrence import Recurrence, RecurrentShape
from .weights import LlamaWeights


class LlamaTarget:
    """The `Target` that runs Llama, Mistral, Qwen2 and Qwen3 on the kernels alone."""

    recurrent_shape: RecurrentShape | None = None

    def __init__(
        self, config: Any, weights: LlamaWeights, kernels: Kernels, precision: Precision, max_positions: int
    ) -> None:
        self.kernels, self.precision, self.max_positions = kernels, precision, max_positions
        self.layers, self.norm, self.hidden_size = weights.layers, weights.norm, config.hidden_size
        self.embed: Callable[[Tensor], Tensor] = weights.embedding.look_up
        self.logits: Callable[[Tensor], Tensor] = weights.output
        self.dtype, self.device = precision.activations, self.norm.device
        self.vocab_size, self.num_layers, self.eps = config.vocab_size, len(self.layers), config.rms_norm_eps
        self.kv_shape = KVShape(len(self.layers), config.num_key_value_heads, head_dim(config))
        angles = rotary_table(config.rope_parameters, head_dim(config), config.max_position_embeddings, max_positions)
        self.angles = angles.to(self.device, self.dtype)
        self.stack = kernels.stack(self.layers, self.angles, self.eps)
        first, scorings = self.layers[0], {Scoring(window=layer.window) for layer in self.layers}
        self.parts = Parts(
            linears=[first.qkv, first.out, first.gate_up, first.down, weights.output],
            attentions=[AttentionShape(config.num_attention_heads, head_dim(config), each) for each in scorings],
            qk_norm=first.qk_norm,
        )

    def __call__(
        self, tokens: Tensor, rows: Rows, kv: Tensor, taps: Sequence[int] = (), recurrence: Recurrence | None = None
    ) -> tuple[Tensor, Tensor | None]:
        streams = self.stack(self.embed(tokens), rows, kv, taps)
        streams[FINAL], _ = self.kernels.add_norm(streams[len(self.layers)], None, self.norm, self.eps)
        features = torch.cat([streams[tap] for tap in taps], -1) if taps else None
        return streams[FINAL], features

    def check(self) -> str | None:
        """Do nothing, since none of the model's own code runs here, and the loader refuses any tensor it cannot use."""
        return None
