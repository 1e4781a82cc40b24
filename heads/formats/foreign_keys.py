"""Which keys of a published config.json may be passed over.

A key that is switched on and unknown could change what the head computes, so it is refused. Trainers also copy many
keys from the target's config that mean nothing to a head. Any that would add a tensor is safe to pass over, since
loading refuses an unknown tensor.
"""

from __future__ import annotations

import re
from typing import Any

from ...base.errors import UserError
from ..config import NORM_FLAGS

TAPS_KEY = "eagle_aux_hidden_state_layer_ids"

_READ = {
    *NORM_FLAGS, TAPS_KEY, "eagle_config", "use_aux_norm", "num_aux_hidden_states", "hidden_size", "intermediate_size",
    "intermediate_size_mlp", "num_attention_heads", "num_key_value_heads", "head_dim", "rms_norm_eps", "vocab_size",
    "draft_vocab_size", "target_hidden_size", "max_position_embeddings", "rope_theta", "rope_scaling",
    "rope_parameters", "bias", "qkv_bias", "attention_bias", "model_type", "base_model_name_or_path",
    "speculators_config", "speculators_model_type", "transformer_layer_config", "layer_types", "sliding_window",
    "use_sliding_window", "medusa_num_heads", "medusa_num_layers", "num_heads", "medusa_fc_bias", "original_lm_head",
    "truncated_vocab_size",
}  # fmt: skip
_BOOKKEEPING = {
    "architectures", "auto_map", "dtype", "torch_dtype", "transformers_version", "speculators_version", "version",
    "has_no_defaults_at_init", "id2label", "label2id", "return_dict", "tie_encoder_decoder", "use_bfloat16",
    "use_cache", "tie_word_embeddings", "modal_type", "has_lm_head",
}  # fmt: skip
_FOR_TRAINING = {
    "attention_dropout", "initializer_range", "pretraining_tp", "embed_requires_grad", "gradient_checkpointing",
    "max_sequence_length", "max_seq_len",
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
    "ep_size", "use_qk_norm", "attention_head_dim", "cla_share_factor", "dense_list", "org_vocab_size", "pool_type",
}  # fmt: skip
_PASSED_OVER = _READ | _BOOKKEEPING | _FOR_TRAINING | _FOR_DECODING | _ABOUT_OTHER_LAYERS
# Private keys, special tokens, the target's family, and its mixture of experts.
_PASSED_OVER_PATTERN = re.compile(r"^_|_id$|_token_index$|^target_\w*model_type$|(^|_)(experts?|moe|router)(_|$)")

# Keys of which one value is supported.
_FIXED = {
    "hidden_act": "silu", "num_hidden_layers": 1, "logit_scale": 1.0, "partial_rotary_factor": 1.0, "norm_type": "rms",
    "use_rotary_pos_emb": True, "position_embedding_type": "rope", "parallel_draft_step": 1,
    "eagle_decoder_type": "llama", "use_aux_hidden_state": True, "use_input_layernorm_in_first_layer": True,
    "use_last_layernorm": True,
}  # fmt: skip
# Model-Optimizer turns these on for EAGLE-3 and off for EAGLE-1.
EAGLE3_PARTS = ("use_aux_hidden_state", "use_input_layernorm_in_first_layer", "use_last_layernorm")


def refuse_unknown_keys(
    section: dict[str, Any], also_known: tuple[str, ...] = (), also_fixed: dict[str, Any] | None = None
) -> None:
    fixed = _FIXED | (also_fixed or {})
    for key, value in section.items():
        if value is None or key in _PASSED_OVER or key in also_known or _PASSED_OVER_PATTERN.search(key):
            continue
        is_supported = value == fixed[key] if key in fixed else not value
        if not is_supported:
            raise UserError(f"config.json sets {key} to {value!r}, which drafthead does not implement.")
