"""Loading a Llama-family checkpoint into the kernels' layout. No tensor may be missing or left over."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...base.errors import UserError
from ...base.models.state_dicts import check_all_used
from ...base.models.weights import Weight, dequantized, join_rows
from ...kernels.interface import Kernels
from ...kernels.records import Layer, Linear
from .families import head_dim, window_of
from .precision import Precision


@dataclass(frozen=True)
class LlamaWeights:
    embedding: Linear  # only its `look_up` is used
    layers: list[Layer]
    norm: Tensor
    output: Linear


class WeightLoader:
    """Checks a checkpoint's tensors against its config, and packs them for the fused decoder."""

    def __init__(
        self,
        name: str,
        config: Any,
        tensors: Mapping[str, Callable[[], Weight]],
        kernels: Kernels,
        precision: Precision,
        device: torch.device,
    ) -> None:
        """Prepare to load `tensors`, which are the readers that `ModelSource.weights` returns."""
        self.name, self.config, self.tensors = name, config, tensors
        self.kernels, self.precision, self.device = kernels, precision, device
        self._unused = set(tensors)

    def load(self) -> LlamaWeights:
        config = self.config
        embedding = self._vocabulary_layer("model.embed_tokens.weight")
        layers = [self._layer(index) for index in range(config.num_hidden_layers)]
        norm = self._vector("model.norm.weight", config.hidden_size)
        tied = config.tie_word_embeddings and "lm_head.weight" not in self.tensors
        output = embedding if tied else self._vocabulary_layer("lm_head.weight")
        check_all_used(self.name, config, (), self._unused)
        return LlamaWeights(embedding, layers, norm, output)

    def _vocabulary_layer(self, key: str) -> Linear:
        """Pack the embedding or the output layer."""
        weight = self._read(key, self.config.vocab_size, self.config.hidden_size)
        return self.kernels.pack_linear(weight, logits=True)

    def _layer(self, index: int) -> Layer:
        config, family, prefix = self.config, self.config.model_type, f"model.layers.{index}"
        attention, mlp = f"{prefix}.self_attn", f"{prefix}.mlp"
        hidden, inner = config.hidden_size, config.intermediate_size
        queries, keys = config.num_attention_heads * head_dim(config), config.num_key_value_heads * head_dim(config)
        attention_bias = family in ("llama", "qwen3") and config.attention_bias
        mlp_bias = family == "llama" and config.mlp_bias
        return Layer(
            attention_norm=self._vector(f"{prefix}.input_layernorm.weight", hidden),
            qkv=self._fuse(attention, hidden, attention_bias or family == "qwen2", q=queries, k=keys, v=keys),
            qk_norm=self._qk_norm(attention) if family == "qwen3" else None,
            out=self._fuse(attention, queries, attention_bias, o=hidden),
            mlp_norm=self._vector(f"{prefix}.post_attention_layernorm.weight", hidden),
            gate_up=self._fuse(mlp, hidden, mlp_bias, gate=inner, up=inner),
            down=self._fuse(mlp, inner, mlp_bias, down=hidden),
            window=window_of(config, index),
        )

    def _qk_norm(self, attention: str) -> Tensor:
        """Return the norms' weights with one row per query head, followed by one row per key head."""
        size = head_dim(self.config)
        queries = self._vector(f"{attention}.q_norm.weight", size).expand(self.config.num_attention_heads, -1)
        keys = self._vector(f"{attention}.k_norm.weight", size).expand(self.config.num_key_value_heads, -1)
        return torch.cat((queries, keys))

    def _fuse(self, prefix: str, inputs: int, biased: bool, **outputs: int) -> Linear:
        """Pack projections that share their input into one matrix. `outputs` gives each one's name and size."""
        weights = [self._read(f"{prefix}.{name}_proj.weight", rows, inputs) for name, rows in outputs.items()]
        biases = [self._vector(f"{prefix}.{name}_proj.bias", rows) for name, rows in outputs.items() if biased]
        return self.kernels.pack_linear(join_rows(weights), torch.cat(biases) if biased else None)

    def _vector(self, key: str, size: int) -> Tensor:
        """Read a vector, such as a norm's weights or a bias, in the dtype of activations."""
        return dequantized(self._read(key, size)).to(self.precision.activations)

    def _read(self, key: str, *shape: int) -> Weight:
        tensor = self.tensors[key]() if key in self.tensors else None
        if tensor is None or tensor.shape != shape:
            problem = "is missing" if tensor is None else f"has shape {list(tensor.shape)} instead of {list(shape)}"
            raise UserError(f"{self.name} is incomplete: tensor {key} {problem}. Copy or download it again.")
        self._unused.discard(key)
        return tensor.to(self.device, self.precision.weights) if isinstance(tensor, Tensor) else tensor.to(self.device)
