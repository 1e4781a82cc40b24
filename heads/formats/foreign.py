"""Reading heads that other tools published: EAGLE, SpecForge, speculators, Medusa and vLLM's Medusa."""

from __future__ import annotations

import re
from typing import Any

import torch
from torch import Tensor

from ...base.errors import UserError
from ..config import HeadConfig

Tensors = dict[str, Tensor]
NORM_FLAGS = ("fc_norm", "norm_output", "norm_before_fc", "norm_before_residual")
TAPS = "eagle_aux_hidden_state_layer_ids"

# Keys that this reader acts on, or that do not affect what a head computes.
_KNOWN = {
    *NORM_FLAGS, TAPS, "eagle_config", "use_aux_norm", "hidden_size", "intermediate_size", "num_attention_heads",
    "num_key_value_heads", "head_dim", "rms_norm_eps", "vocab_size", "draft_vocab_size", "target_hidden_size",
    "max_position_embeddings", "rope_theta", "rope_scaling", "rope_parameters", "bias", "qkv_bias", "attention_bias",
    "architectures", "model_type", "base_model_name_or_path", "speculators_config", "speculators_model_type",
    "speculators_version", "transformer_layer_config", "embed_requires_grad", "tie_word_embeddings", "auto_map",
    "attention_dropout", "initializer_range", "pretraining_tp", "use_cache", "dtype", "torch_dtype", "layer_types",
    "transformers_version", "max_window_layers", "max_sequence_length", "sliding_window", "has_no_defaults_at_init",
    "medusa_num_heads", "medusa_num_layers", "version", "num_heads", "medusa_fc_bias", "original_lm_head",
    "truncated_vocab_size", "max_paths", "topk", "max_seq_len", "num_lookahead_tokens", "n_predict",
}  # fmt: skip
# Keys of which one value is supported. Any other key must be off: null, false or empty.
_FIXED = {"hidden_act": "silu", "num_hidden_layers": 1, "logit_scale": 1.0, "use_aux_hidden_state": True,
          "use_input_layernorm_in_first_layer": True, "use_last_layernorm": True}  # fmt: skip


def foreign_target(saved: dict[str, Any]) -> str | None:
    verifier = (saved.get("speculators_config") or {}).get("verifier") or {}
    return verifier.get("name_or_path") or saved.get("base_model_name_or_path")


def convert_foreign(saved: dict[str, Any], tensors: Tensors) -> tuple[HeadConfig, Tensors]:
    """A published config and tensors, in drafthead's terms. Unknown names are left for the loader to refuse."""
    try:
        if "medusa_num_heads" in saved or saved.get("model_type") == "medusa":
            return _medusa(saved, tensors)
        if saved.get("speculators_model_type", "eagle3") != "eagle3":
            raise UserError(
                f"speculators_model_type {saved['speculators_model_type']!r} is not supported, only eagle3."
            )
        if "model.embed_tokens.weight" in tensors and "fc.weight" not in tensors:
            raise UserError("it is a whole model, not a head. Pass it as the target or as the draft model.")
        return _eagle(saved, tensors)
    except KeyError as error:
        raise UserError(f"it lacks {error.args[0]}, which its layout requires.") from error


def _refuse_unknown_flags(saved: dict[str, Any], also_known: tuple[str, ...] = ()) -> None:
    for key, value in saved.items():
        if key in _KNOWN or key in also_known or key.startswith("_") or key.endswith("_token_id"):
            continue
        if value != _FIXED[key] if key in _FIXED else value:
            raise UserError(f"config.json sets {key} to {value!r}, which drafthead does not implement.")


def _rope(layer: dict[str, Any]) -> dict[str, Any]:
    rope = dict(layer.get("rope_parameters") or layer.get("rope_scaling") or {})
    kind = rope.pop("type", "default")
    return {"rope_type": kind, "rope_theta": float(layer.get("rope_theta") or 10000.0)} | rope


def _eagle(saved: dict[str, Any], tensors: Tensors) -> tuple[HeadConfig, Tensors]:
    layer, nested = saved.get("transformer_layer_config") or saved, saved.get("eagle_config") or {}
    for section in (saved, layer, nested):
        _refuse_unknown_flags(section)
    if "sliding_attention" in (layer.get("layer_types") or ()):
        raise UserError("config.json sets layer_types to sliding_attention, which drafthead does not implement.")
    renamed = {}
    for name, tensor in tensors.items():
        name = re.sub(r"^(midlayer|layers\.0)\.(?=input_layernorm|hidden_norm)", "", name)
        renamed[re.sub(r"^(midlayer|layers\.0)\.(self_attn\.|mlp\.)?", "layer.", name)] = tensor
    values: dict[str, Any] = {"head_type": "eagle", "fc_bias": saved.get("bias", True)}
    if "draft_vocab_size" in saved or "hidden_norm.weight" in renamed:
        values = {
            "head_type": "eagle3",
            "fc_bias": "fc.bias" in renamed,
            **{flag: bool(saved.get(flag)) for flag in NORM_FLAGS},
        }
        values["fc_norm"] |= bool(saved.get("use_aux_norm"))
        values["target_hidden_size"] = saved.get("target_hidden_size")
        # The nested list counts layers by their output, and the top-level one by their input.
        values["taps"] = saved.get(TAPS) if not nested.get(TAPS) else [tap + 1 for tap in nested[TAPS]]
        if saved.get(TAPS) and saved[TAPS] not in (values["taps"], nested.get(TAPS)):
            values["taps"] = saved[TAPS]
        renamed.pop("t2d", None)  # d2t says the same
        size = saved.get("draft_vocab_size") or layer["vocab_size"]
        if "lm_head.weight" in renamed or size != layer["vocab_size"]:
            offsets = renamed.pop("d2t", torch.zeros(size)) if size == layer["vocab_size"] else renamed.pop("d2t")
            if offsets.shape != (size,):
                raise UserError(f"tensor d2t has shape {list(offsets.shape)} instead of [{size}].")
            values["draft_vocab_size"], renamed["token_ids"] = size, torch.arange(size) + offsets.long()
    config = HeadConfig(
        hidden_size=layer["hidden_size"],
        vocab_size=layer["vocab_size"],
        target=foreign_target(saved),
        intermediate_size=layer["intermediate_size"],
        num_q_heads=layer["num_attention_heads"],
        num_kv_heads=layer.get("num_key_value_heads") or layer["num_attention_heads"],
        head_dim=layer.get("head_dim") or layer["hidden_size"] // layer["num_attention_heads"],
        rms_norm_eps=layer.get("rms_norm_eps", 1e-6),
        rope_parameters=_rope(layer),
        max_position_embeddings=layer.get("max_position_embeddings", 2048),
        own_embedding="embed_tokens.weight" in renamed,
        qkv_bias=bool(layer.get("qkv_bias") or layer.get("attention_bias")),
        **values,
    )
    return config, renamed


def _medusa(saved: dict[str, Any], tensors: Tensors) -> tuple[HeadConfig, Tensors]:
    vllm = "medusa_num_heads" not in saved
    if vllm:  # the original's config may be a copy of its target's, so its other keys say nothing about the head
        _refuse_unknown_flags(saved, ("num_hidden_layers",))
    renamed = {}
    for name, tensor in tensors.items():
        name = re.sub(r"^medusa_heads?\.", "", name)
        name = re.sub(r"^(\d+)\.(\d+)\.linear\.", r"blocks.\1.\2.", name)
        name = re.sub(r"^(\d+)\.\d+\.weight$", r"lm_heads.\1.weight", name)
        renamed[name.replace(".layers.", ".")] = tensor
    if saved.get("original_lm_head") and "lm_head.weight" not in renamed:
        renamed["lm_head.weight"] = renamed.pop("lm_heads.0.weight")
    outputs = [name for name in renamed if name.startswith("lm_head")]
    if vllm and not outputs:
        raise KeyError("lm_heads.0.weight")
    vocab_size = saved.get("vocab_size") or (len(renamed[outputs[0]]) if outputs else None)
    if outputs:
        ids = torch.arange(vocab_size or 0)
        if (saved.get("truncated_vocab_size") or len(ids)) < len(ids):
            ids = renamed["token_map"].long()
            if ids.shape != (saved["truncated_vocab_size"],) or not 0 <= ids.min() <= ids.max() < (vocab_size or 0):
                raise UserError(f"tensor token_map must hold {saved['truncated_vocab_size']} of the target's ids.")
            renamed |= {name: renamed[name][ids] for name in outputs if len(renamed[name]) == vocab_size}
        renamed.pop("token_map", None)
        renamed["token_ids"] = ids
    # The original's config often miscounts its depths, so the tensors decide.
    found = {name.split(".")[1] for name in renamed if name.startswith("blocks.")}
    config = HeadConfig(
        head_type="medusa",
        hidden_size=len(renamed["blocks.0.0.weight"]),
        vocab_size=vocab_size,
        draft_vocab_size=len(renamed["token_ids"]) if outputs else None,
        target=foreign_target(saved),
        medusa_depth=saved["num_heads"] if vllm else len(found),
        medusa_layers=saved.get("num_hidden_layers" if vllm else "medusa_num_layers", 1),
        fc_bias=bool(saved.get("medusa_fc_bias")) or not vllm,
        shared_lm_head=not outputs or "lm_head.weight" in renamed,
    )
    return config, renamed
