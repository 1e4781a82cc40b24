"""EAGLE-3, EAGLE-1 and Medusa in the layouts that vLLM, SGLang and speculators load."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F

from ...base.errors import UserError
from ..config import NORM_FLAGS, HeadConfig, default_taps
from .export_target import EMBEDDING, ExportTarget
from .foreign_keys import TAPS_KEY
from .foreign_parts import Tensors, rename_tensors
from .layout_parts import HeadLayout, layer_config, speculators_config, with_vocabulary_maps

_ONE_LLAMA_LAYER = {"model_type": "llama", "num_hidden_layers": 1}


def to_layout(config: HeadConfig, tensors: Tensors, format: str, target: ExportTarget) -> HeadLayout:
    if problem := _inexpressible(config, format):
        raise UserError(f"the {format} layout cannot express {problem}.")
    if config.head_type == "medusa":
        return _medusa(config, tensors)
    config, tensors = _pad_attention_heads(config, tensors)
    return (_eagle3 if config.head_type == "eagle3" else _eagle)(config, tensors, format, target)


def _inexpressible(config: HeadConfig, format: str) -> str | None:
    kind = config.head_type
    if (kind == "medusa" and format != "vllm") or (kind == "eagle" and format == "speculators"):
        return f"a head of type {kind}. Use --format vllm"
    if (kind == "medusa" or format == "speculators") and config.draft_vocab_size is None:
        return "a head without an output layer of its own"
    if config.fc_bias and kind == "eagle3":
        return "fc_bias"
    if config.fc_bias and kind == "eagle" and format != "sglang":
        return "fc_bias. Use --format sglang"
    if config.qkv_bias:
        return "qkv_bias"
    if config.taps is not None and len(config.taps) != 3:
        return f"{len(config.taps)} taps; it takes 3"
    if format != "sglang":
        return None
    if config.norm_before_residual:
        return "norm_before_residual. Use --format vllm, or train with head.norm_before_residual=false"
    if config.own_embedding and config.hidden_size != config.feature_size:
        return "a head that is not as wide as its target, since SGLang uses the target's embedding"
    # Its releases disagree on whether to add 1 to explicit ids, unless the first is 1 (our 2).
    if config.taps is not None and config.taps[0] != 2:
        return f"taps {config.taps} reliably; its first tap must be 2. Use --format vllm"
    return None


def _pad_attention_heads(config: HeadConfig, tensors: Tensors) -> tuple[HeadConfig, Tensors]:
    """LlamaConfig wants hidden_size to be a multiple of num_q_heads, which not every target's is.

    Attention heads of zeros add nothing to the result, so they make up the number. At a hidden size of 5120, 4 KV
    heads with 6 query heads each become 4 with 8 each.
    """
    kv_heads, group = config.num_kv_heads, config.num_q_heads // config.num_kv_heads
    choices = [
        (wider_kv, wider_group)
        for wider_kv in range(kv_heads, 2 * kv_heads + 1)
        for wider_group in range(group, 2 * group + 1)
        if config.hidden_size % (wider_kv * wider_group) == 0
    ]
    if not choices:
        return config, tensors  # for LlamaConfig to refuse
    wider_kv, wider_group = min(choices, key=lambda choice: choice[0] * choice[1])

    def pad(rows: torch.Tensor, heads_per_kv: int, extra_per_kv: int) -> torch.Tensor:
        by_head = rows.unflatten(0, (kv_heads, heads_per_kv, config.head_dim))
        return F.pad(by_head, (0, 0, 0, 0, 0, extra_per_kv, 0, wider_kv - kv_heads)).flatten(0, 2)

    padded = {
        "layer.q_proj.weight": pad(tensors["layer.q_proj.weight"], group, wider_group - group),
        "layer.k_proj.weight": pad(tensors["layer.k_proj.weight"], 1, 0),
        "layer.v_proj.weight": pad(tensors["layer.v_proj.weight"], 1, 0),
        "layer.o_proj.weight": pad(tensors["layer.o_proj.weight"].T, group, wider_group - group).T,
    }
    return replace(config, num_q_heads=wider_kv * wider_group, num_kv_heads=wider_kv), tensors | padded


def _llama_names(tensors: Tensors, layer: str) -> Tensors:
    replacements = {
        r"^layer\.(?=[qkvo]_proj)": "layer.self_attn.",
        r"^layer\.(?=gate|up|down)": "layer.mlp.",
        r"^(layer\.|(?=input_layernorm|hidden_norm))": f"{layer}.",
    }
    return rename_tensors(tensors, replacements)


def _eagle(config: HeadConfig, tensors: Tensors, format: str, target: ExportTarget) -> HeadLayout:
    layer, tensors = layer_config(config, format, target, _ONE_LLAMA_LAYER), _llama_names(tensors, "layers.0")
    if format == "vllm":
        return HeadLayout(config, {"architectures": ["LlamaForCausalLM"], **layer, "bias": False}, tensors)
    # SGLang's fc always has a bias. The "bias" key stays out, as Llama layers read it as an attention bias.
    tensors.setdefault("fc.bias", tensors["fc.weight"].new_zeros(config.hidden_size))
    return HeadLayout(config, {"architectures": ["LlamaForCausalLMEagle"], **layer}, tensors)


def _eagle3(config: HeadConfig, tensors: Tensors, format: str, target: ExportTarget) -> HeadLayout:
    layer = layer_config(config, format, target, _ONE_LLAMA_LAYER)
    tensors = _llama_names(tensors, "layers.0" if format == "speculators" else "midlayer")
    tensors = with_vocabulary_maps(tensors, config.vocab_size)
    # Every flag is written, since their defaults differ between tools.
    flags: dict[str, Any] = {flag: getattr(config, flag) for flag in NORM_FLAGS}
    flags |= {"draft_vocab_size": config.draft_vocab_size, "target_hidden_size": config.feature_size}
    if config.taps is not None:
        flags[TAPS_KEY] = config.taps
    if format == "speculators":
        if EMBEDDING not in tensors:  # under transformers 5.19, speculators leaves a missing one random, in silence
            tensors[EMBEDDING] = target.read_embedding().to(tensors["fc.weight"].dtype)
        flags["embed_requires_grad"] = False
        return HeadLayout(config, speculators_config("Eagle3Speculator", config, layer, target) | flags, tensors)
    if format == "sglang" and config.taps is not None and config.taps != default_taps(target.num_layers):
        flags["eagle_config"] = {TAPS_KEY: [tap - 1 for tap in config.taps]}  # it counts layers by their output
    return HeadLayout(config, {"architectures": ["LlamaForCausalLMEagle3"], **layer, **flags}, tensors)


def _over_whole_vocabulary(rows: torch.Tensor, ids: torch.Tensor, vocab_size: int) -> torch.Tensor:
    """vLLM 0.32 refuses its own `token_map` as a weight that was not loaded, so a draft vocabulary is filled up.

    The other tokens get the mean row. Its logit is the mean of the logits, and vLLM drafts only the largest.
    """
    return rows.mean(0).expand(vocab_size, -1).index_copy(0, ids, rows)


def _medusa(config: HeadConfig, tensors: Tensors) -> HeadLayout:
    tensors = rename_tensors(tensors, {r"^(blocks\.\d+)": r"\1.layers"})
    ids = tensors.pop("token_ids")
    outputs = [name for name in tensors if name.startswith("lm_head")]
    tensors |= {name: _over_whole_vocabulary(tensors[name], ids, config.vocab_size or 0) for name in outputs}
    # No other key may hold "num" with "heads" or "layers": vLLM would take it for one of these two.
    saved = {
        "architectures": ["MedusaModel"],
        "model_type": "medusa",
        "hidden_size": config.hidden_size,
        "vocab_size": config.vocab_size,
        "num_heads": config.medusa_depth,
        "num_hidden_layers": config.medusa_layers,
        "medusa_fc_bias": config.fc_bias,
        "original_lm_head": config.shared_lm_head,
    }
    return HeadLayout(config, saved, tensors)
