"""An inference-only decoder for the Llama family, over a paged KV cache."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..base.errors import UserError
from ..heads.config import FINAL
from ..heads.rotary import check_rope, rotary_table
from ..kernels.interface import Kernels
from ..kernels.records import Layer, Linear
from ..kernels.rows import Rows

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")


def check_supported(name: str, config: Any) -> None:
    try:
        if config.model_type not in FAMILIES:
            raise UserError(f"its architecture is {config.model_type}, and the engine runs {', '.join(FAMILIES)}.")
        if getattr(config, "quantization_config", None):
            raise UserError("it is quantized (quantization_config). Use the unquantized weights.")
        if config.hidden_act != "silu":
            raise UserError(f"its hidden_act is {config.hidden_act}, and only silu is supported.")
        check_rope(config.rope_parameters)
    except UserError as error:
        raise UserError(
            f"the engine cannot run {name}: {error}\n"
            "train-head can still train a head for it, and export-head hands that to vLLM or SGLang."
        ) from None


def head_dim(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def context_limit(config: Any) -> tuple[int, str]:
    """The longest sequence that the decoder computes as transformers does, and the config key that says so."""
    limit, rope = config.max_position_embeddings, config.rope_parameters
    if rope["rope_type"] == "yarn" and rope.get("factor"):
        limit = max(limit, int(rope["factor"] * rope.get("original_max_position_embeddings", limit)))
    window = getattr(config, "sliding_window", None)
    slides = config.model_type == "mistral" or "sliding_attention" in (getattr(config, "layer_types", None) or ())
    # Within its window, sliding attention is full attention.
    return (window, "sliding_window") if window and slides and window < limit else (limit, "max_position_embeddings")


class Decoder:
    def __init__(
        self,
        name: str,
        config: Any,
        weights: Mapping[str, Callable[[], Tensor]],
        kernels: Kernels,
        dtype: torch.dtype,
        device: torch.device,
        max_positions: int,
    ) -> None:
        self.config, self.kernels, self.dtype, self.device = config, kernels, dtype, device
        self.vocab_size, self.eps = config.vocab_size, config.rms_norm_eps
        hidden, inner, size = config.hidden_size, config.intermediate_size, head_dim(config)
        num_q_heads, num_kv_heads = config.num_attention_heads, config.num_key_value_heads
        unused = {key for key in weights if not key.endswith("inv_freq")}

        def take(key: str, *shape: int) -> Tensor:
            tensor = weights[key]() if key in weights else None
            if tensor is None or tensor.shape != shape:
                problem = "is missing" if tensor is None else f"has shape {list(tensor.shape)} instead of {list(shape)}"
                raise UserError(f"{name} is incomplete: tensor {key} {problem}. Copy or download it again.")
            unused.discard(key)
            return tensor.to(device, dtype)

        def fuse(prefix: str, inputs: int, biased: bool, **outputs: int) -> Linear:
            weight = torch.cat([take(f"{prefix}.{key}_proj.weight", rows, inputs) for key, rows in outputs.items()])
            biases = [take(f"{prefix}.{key}_proj.bias", rows) for key, rows in outputs.items() if biased]
            return kernels.pack_linear(weight, torch.cat(biases) if biased else None)

        attention_bias = config.model_type in ("llama", "qwen3") and config.attention_bias
        mlp_bias = config.model_type == "llama" and config.mlp_bias

        def load_layer(prefix: str) -> Layer:
            attention, queries, keys = f"{prefix}.self_attn", num_q_heads * size, num_kv_heads * size
            qk_norm = None
            if config.model_type == "qwen3":
                counts = {"q": num_q_heads, "k": num_kv_heads}
                qk_norm = torch.cat(
                    [take(f"{attention}.{key}_norm.weight", size).expand(n, -1) for key, n in counts.items()]
                )
            return Layer(
                take(f"{prefix}.input_layernorm.weight", hidden),
                fuse(attention, hidden, attention_bias or config.model_type == "qwen2", q=queries, k=keys, v=keys),
                qk_norm,
                fuse(attention, queries, attention_bias, o=hidden),
                take(f"{prefix}.post_attention_layernorm.weight", hidden),
                fuse(f"{prefix}.mlp", hidden, mlp_bias, gate=inner, up=inner),
                fuse(f"{prefix}.mlp", inner, mlp_bias, down=hidden),
            )

        self.embedding = take("model.embed_tokens.weight", self.vocab_size, hidden)
        self.layers = [load_layer(f"model.layers.{index}") for index in range(config.num_hidden_layers)]
        self.norm = take("model.norm.weight", hidden)
        tied = config.tie_word_embeddings and "lm_head.weight" not in weights
        output = self.embedding if tied else take("lm_head.weight", self.vocab_size, hidden)
        self.logits = kernels.pack_linear(output, logits=True)
        if unused:
            raise UserError(f"{name} has tensor {min(unused)}, which its config.json does not account for.")
        angles = rotary_table(config.rope_parameters, size, config.max_position_embeddings, max_positions)
        self.angles = angles.to(device, dtype)
        self.stack = kernels.stack(self.layers, self.angles, self.eps)
        self.slot_shape = (2, num_kv_heads, size)
        self.allocate(0)

    def sharing_weights(self) -> Decoder:
        """A decoder with these weights, ready for a KV cache of its own."""
        return copy.copy(self)

    def allocate(self, num_slots: int) -> Tensor:
        """Replace the KV cache [layers, S, 2, num_kv_heads, D]."""
        self.cache = torch.empty(len(self.layers), num_slots, *self.slot_shape, dtype=self.dtype, device=self.device)
        return self.cache

    def __call__(self, tokens: Tensor, rows: Rows, taps: Sequence[int] = ()) -> tuple[Tensor, Tensor | None]:
        """For `tokens` [T]: the final hidden states [T, H], and the tapped ones [T, taps * H]."""
        streams = self.stack(self.embedding.index_select(0, tokens), rows, self.cache, taps)
        streams[FINAL], _ = self.kernels.add_norm(streams[len(self.layers)], None, self.norm, self.eps)
        return streams[FINAL], torch.cat([streams[tap] for tap in taps], -1) if taps else None
