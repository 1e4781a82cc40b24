"""The parts that the published layouts share: config keys, tensor names and the draft vocabulary."""

from __future__ import annotations

import copy
import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...base.errors import UserError, first_line
from ..config import HeadConfig, LayeredConfig
from ..eagle import NORM_FLAGS
from .export_target import EMBEDDING, OUTPUT_LAYER, ExportTarget
from .shapes import layer_sizes, size_of

Tensors = dict[str, Tensor]
TAPS_KEY = "eagle_aux_hidden_state_layer_ids"

# The keys in the next six sets are accepted with any value: they are read, or they mean nothing to a head.
_READ = {
    *NORM_FLAGS, TAPS_KEY, "eagle_config", "use_aux_norm", "num_aux_hidden_states", "hidden_size", "intermediate_size",
    "intermediate_size_mlp", "num_attention_heads", "num_key_value_heads", "head_dim", "rms_norm_eps", "vocab_size",
    "draft_vocab_size", "target_hidden_size", "max_position_embeddings", "rope_theta", "rope_scaling",
    "rope_parameters", "bias", "qkv_bias", "attention_bias", "model_type", "base_model_name_or_path",
    "speculators_config", "speculators_model_type", "transformer_layer_config", "layer_types", "sliding_window",
    "use_sliding_window", "medusa_num_heads", "medusa_num_layers", "num_heads", "medusa_fc_bias", "original_lm_head",
    "truncated_vocab_size", "target_vocab_size", "target_model_name_or_path", "target_layer_ids",
}  # fmt: skip
# Each of these describes tensors. If the head lacks them, the key is left over from the target's config.
_SHOWN_BY_TENSORS = {
    "num_hidden_layers", "draft_num_hidden_layers", "mlp_bias", "lm_head_bias", "use_bias", "use_qkv_bias", "qk_norm",
    "use_qk_norm", "attn_output_gate", "kv_lora_rank", "q_lora_rank", "qk_head_dim", "qk_nope_head_dim",
    "qk_rope_head_dim", "v_head_dim", "quantization_config", "vision_config", "audio_config",
}  # fmt: skip
_BOOKKEEPING = {
    "architectures", "auto_map", "dtype", "torch_dtype", "transformers_version", "speculators_version", "version",
    "has_no_defaults_at_init", "id2label", "label2id", "return_dict", "tie_encoder_decoder", "use_bfloat16",
    "use_cache", "tie_word_embeddings", "modal_type", "has_lm_head", "is_decoder", "chunk_size_feed_forward",
    "output_hidden_states", "output_attentions", "use_mrope",
}  # fmt: skip
_FOR_TRAINING = {
    "attention_dropout", "initializer_range", "pretraining_tp", "embed_requires_grad", "gradient_checkpointing",
    "max_sequence_length", "max_seq_len", "attention_backend", "attn_implementation", "ttt_length", "step_loss_decay",
    "trim_loss_positions", "embd_pdrop", "resid_pdrop",
}  # fmt: skip
_FOR_DECODING = {
    "max_paths", "topk", "num_lookahead_tokens", "n_predict", "do_sample", "temperature", "top_k", "top_p",
    "typical_p", "max_length", "length_penalty", "repetition_penalty", "num_beams", "num_beam_groups",
    "num_return_sequences",
}  # fmt: skip
_ABOUT_OTHER_LAYERS = {
    "max_window_layers", "next_layer_regular", "parallel_draft_heads_num_layers", "num_nextn_predict_layers",
    "num_target_layers", "mlp_only_layers", "decoder_sparse_step", "first_k_dense_replace", "norm_topk_prob",
    "n_group", "topk_group", "topk_method", "scoring_func", "routed_scaling_factor", "aux_loss_alpha", "seq_aux",
    "ep_size", "attention_head_dim", "cla_share_factor", "dense_list", "org_vocab_size", "pool_type",
    "target_num_hidden_layers", "full_attention_interval", "target_layer_count",
}  # fmt: skip
_ACCEPTED = _READ | _SHOWN_BY_TENSORS | _BOOKKEEPING | _FOR_TRAINING | _FOR_DECODING | _ABOUT_OTHER_LAYERS
# This matches private keys, special tokens, and keys about the target's family, its mixture of experts, its recurrent
# layers or its own draft layers.
_ACCEPTED_PATTERN = re.compile(
    r"^_|_id$|_token_(index|ids)$|^target_\w*model_type$|(^|_)(experts?|moe|router)(_|$)|^(linear|mamba|mtp)_"
)
# These are the prefixes that a training loop's wrappers leave on tensor names, and the tensors that only training uses.
_WRAPPERS = r"^((model|module|_orig_mod|draft_model)\.)+"
_TRAINING_TENSORS = re.compile(r"(^|\.)rotary_emb\.inv_freq$|^verifier_(lm_head|norm)\.weight$")

_COUNTS = {
    "hidden_size", "num_attention_heads", "num_key_value_heads", "head_dim", "vocab_size", "draft_vocab_size",
    "target_hidden_size", "truncated_vocab_size", "num_target_layers", "target_num_hidden_layers",
}  # fmt: skip

# Each of these keys is supported with only one value.
_FIXED = {
    "hidden_act": "silu", "logit_scale": 1.0, "partial_rotary_factor": 1.0, "norm_type": "rms",
    "use_rotary_pos_emb": True, "position_embedding_type": "rope", "parallel_draft_step": 1,
    "eagle_decoder_type": "llama", "use_aux_hidden_state": True, "use_input_layernorm_in_first_layer": True,
    "use_last_layernorm": True,
}  # fmt: skip


class ExportedHead(NamedTuple):
    config: HeadConfig  # the head as the destination sees it, which may differ from the original
    saved: dict[str, Any]  # the contents of config.json
    tensors: Tensors


def cannot_express(format: str, what: str) -> UserError:
    return UserError(f"the {format} layout cannot express {what}.")


def refuse_unknown_keys(
    section: dict[str, Any], also_known: Collection[str] = (), also_fixed: Mapping[str, Any] | None = None
) -> None:
    """Refuse any key that is unknown and switched on, since it could change what the head computes.

    Trainers also copy many keys from the target's config that mean nothing to a head, and those are ignored. It is
    safe to ignore a key that would add a tensor, since loading refuses unknown tensors.
    """
    fixed = {**_FIXED, **(also_fixed or {})}
    for key, value in section.items():
        if key in _COUNTS and not isinstance(value, int | None):
            raise UserError(f"config.json sets {key} to {value!r}. It must be a whole number.")
        if value is None or key in _ACCEPTED or key in also_known or _ACCEPTED_PATTERN.search(key):
            continue
        is_supported = value == fixed[key] if key in fixed else not value
        if not is_supported:
            raise UserError(f"config.json sets {key} to {value!r}, which drafthead does not implement.")


def rename_tensors(tensors: Tensors, replacements: dict[str, str]) -> Tensors:
    """Apply each replacement, a regular expression and its substitute, to every name in order."""
    renamed: Tensors = {}
    for old_name, tensor in tensors.items():
        name = old_name
        for pattern, replacement in replacements.items():
            name = re.sub(pattern, replacement, name)
        if name in renamed:
            raise UserError(f"tensor {old_name} is also there under another name.")
        renamed[name] = tensor
    return renamed


def with_our_names(tensors: Tensors, replacements: dict[str, str]) -> Tensors:
    """Rename a published head's tensors, and leave out those that only its trainer used."""
    renamed = rename_tensors(tensors, {_WRAPPERS: ""} | replacements)
    return {name: tensor for name, tensor in renamed.items() if not _TRAINING_TENSORS.search(name)}


def refuse_whole_model(tensor_names: Collection[str]) -> None:
    if "model.embed_tokens.weight" in tensor_names and not {"fc.weight", "model.fc.weight"} & set(tensor_names):
        raise UserError("it is a whole model, not a head. Pass it as the target or as the draft model.")


def read_target(saved: dict[str, Any]) -> str | None:
    """Return the target that a config in any published layout names, if it names one."""
    verifier = (saved.get("speculators_config") or {}).get("verifier") or {}
    return (
        verifier.get("name_or_path") or saved.get("target_model_name_or_path") or saved.get("base_model_name_or_path")
    )


def read_layer_config(layer: dict[str, Any], tensors: Tensors) -> dict[str, Any]:
    """Translate a Llama or Qwen3 config into the fields of `LayeredConfig`."""
    return {
        **layer_sizes(layer, tensors),
        "own_embedding": EMBEDDING in tensors,
        "rms_norm_eps": layer.get("rms_norm_eps") or 1e-6,
        "rope_parameters": _read_rope(layer),
        "max_position_embeddings": layer.get("max_position_embeddings") or 2048,
    }


def _read_rope(layer: dict[str, Any]) -> dict[str, Any]:
    """Return the rotary settings as transformers 5 reads them. For text, mrope equals the default type."""
    given = layer.get("rope_scaling") or layer.get("rope_parameters") or {}
    if any(isinstance(value, dict) for value in given.values()):  # there are settings for each type of layer
        in_use = [given[layer_type] for layer_type in layer.get("layer_types") or ["full_attention"]]
        if any(settings != in_use[0] for settings in in_use):
            raise UserError("its rope_parameters differ from layer to layer, which drafthead does not implement.")
        given = in_use[0]
    given = {key: value for key, value in given.items() if value is not None}
    rope = {"rope_type": given.get("type", "default"), "rope_theta": float(layer.get("rope_theta") or 10000.0)}
    rope |= {key: value for key, value in given.items() if key != "type" and not key.startswith("mrope_")}
    return rope | {"rope_type": "default"} if rope["rope_type"] == "mrope" else rope


def read_switch(settings: dict[str, Any], key: str) -> bool:
    """Return a setting that is off unless it is given. Text such as "false" is refused, since it would count as on."""
    value = settings.get(key, False)
    if value not in (True, False):
        raise UserError(f"config.json sets {key} to {value!r}. Set it to true or false.")
    return bool(value)


def check_tap_count(config: HeadConfig, count: int, tensors: Tensors) -> None:
    """Refuse a head whose `fc` reads another number of taps than `count`. Tensors cannot show which layers they are."""
    read, remainder = divmod(size_of(tensors, "fc.weight", 1) or 0, config.feature_size)
    if read and read != count and not remainder:
        raise UserError(f"its fc.weight reads {read} of the target's layers, not {count}. Give those with --taps.")


def has_qkv_bias(tensors: Tensors) -> bool:
    return size_of(tensors, "q_proj.bias") is not None


def write_layer_config(
    config: LayeredConfig, format: str, family_keys: dict[str, Any], target: ExportTarget
) -> dict[str, Any]:
    """Return the Llama or Qwen3 config of the head's layers. `family_keys` go into it, and include the model_type.

    vLLM, SGLang and speculators all read this config with transformers, so it is checked with the same class.
    """
    from transformers import CONFIG_MAPPING

    scaling = {key: value for key, value in config.rope_parameters.items() if key != "rope_theta"}
    layer = {
        **family_keys,
        "hidden_size": config.hidden_size,
        "intermediate_size": config.intermediate_size,
        "num_attention_heads": config.num_q_heads,
        "num_key_value_heads": config.num_kv_heads,
        "head_dim": config.head_dim,
        "hidden_act": "silu",
        "rms_norm_eps": float(config.rms_norm_eps),
        "vocab_size": config.vocab_size,
        "max_position_embeddings": config.max_position_embeddings,
        "tie_word_embeddings": False,
        # transformers 4 reads the first two of these keys, and transformers 5 reads the third.
        "rope_theta": config.rope_parameters["rope_theta"],
        "rope_scaling": None if scaling["rope_type"] == "default" else scaling,
        "rope_parameters": config.rope_parameters,
    }
    if format == "sglang":  # without a dtype, SGLang assumes float16 and fails on bfloat16 features
        layer["dtype"] = layer["torch_dtype"] = target.dtype
    reader = CONFIG_MAPPING[layer["model_type"]]
    try:
        reader.from_dict(copy.deepcopy(layer))
    except Exception as error:  # its validators raise errors of several types
        raise UserError(f"{format} would refuse this head, as {reader.__name__} does: {first_line(error)}") from error
    return layer


def read_draft_vocabulary(tensors: Tensors, size: int | None, vocab_size: int) -> int | None:
    """Replace `d2t` in `tensors` by `token_ids`, and return the size of the draft vocabulary.

    The result is None if the head uses the target's output layer. `d2t` holds the offset of each token id from its
    row, so [0, 3, 3] stands for the ids [0, 4, 5].
    """
    tensors.pop("t2d", None)  # d2t holds the same information
    size = size_of(tensors, OUTPUT_LAYER) or size or vocab_size
    if size == vocab_size:
        tensors.setdefault("d2t", torch.zeros(size))
        if OUTPUT_LAYER not in tensors and not tensors["d2t"].any():
            del tensors["d2t"]
            return None
    offsets = tensors.pop("d2t")
    if offsets.shape != (size,):
        raise UserError(f"tensor d2t has shape {list(offsets.shape)} instead of [{size}].")
    tensors["token_ids"] = torch.arange(size) + offsets.long()
    return size


def write_draft_vocabulary(tensors: Tensors, vocab_size: int | None, always_mapped: bool = False) -> Tensors:
    """Replace `token_ids` by `d2t` and `t2d`. Since `t2d` is only a mask, the rows are sorted by token id.

    Most loaders refuse those two for a head that drafts the whole vocabulary, so it gets them only if `always_mapped`.
    """
    if "token_ids" not in tensors:
        return dict(tensors)
    ids, order = tensors["token_ids"].sort()
    by_row = (OUTPUT_LAYER, "markov_head.markov_w2.weight")
    tensors = {name: x[order] if name in by_row else x for name, x in tensors.items() if name != "token_ids"}
    if len(ids) == vocab_size and not always_mapped:
        return tensors
    is_drafted = torch.zeros(vocab_size or 0, dtype=torch.bool).index_fill_(0, ids, True)
    return tensors | {"d2t": ids - torch.arange(len(ids)), "t2d": is_drafted}
