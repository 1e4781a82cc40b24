"""Tiny random models of many families. Their sliding windows are shorter than the tests' texts."""

import torch
from tiny import EOS, VOCAB, make_tokenizer
from transformers import AutoConfig

from drafthead.base.models.architecture import auto_class

SIZES = {
    "vocab_size": VOCAB, "hidden_size": 40, "intermediate_size": 56, "num_hidden_layers": 3, "num_attention_heads": 4,
    "num_key_value_heads": 2, "max_position_embeddings": 256, "eos_token_id": EOS, "bos_token_id": 0, "pad_token_id": 1,
    "tie_word_embeddings": False,
}  # fmt: skip
HEAD = {"head_dim": 12}
SLIDING = HEAD | {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 24}
LOCAL_EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 3}
SHARED_EXPERT = EXPERTS | {"shared_expert_intermediate_size": 20}
HYBRID = {
    "head_dim": 16, "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 10, "linear_value_head_dim": 6,
}  # fmt: skip
GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.6, "attention_multiplier": 0.2, "logits_scaling": 1.5}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 16.0, "original_max_position_embeddings": 16}
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.5] * 5, "long_factor": [4.0] * 5}
FAMILIES = {
    "gemma2": SLIDING | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 6.0, "query_pre_attn_scalar": 20},
    "gemma3_text": SLIDING | {"query_pre_attn_scalar": 20},
    "gemma4_text": HEAD | {
        "num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 5,
        "global_head_dim": 16, "num_global_key_value_heads": 1, "attention_k_eq_v": True, "num_kv_shared_layers": 2,
        "vocab_size_per_layer_input": VOCAB, "hidden_size_per_layer_input": 8, "final_logit_softcapping": 6.0,
        "enable_moe_block": True, "num_experts": 6, "top_k_experts": 3, "moe_intermediate_size": 24,
    },
    "phi3": {"sliding_window": 5, "original_max_position_embeddings": 128, "rope_parameters": LONGROPE},
    "olmo": {"clip_qkv": 3.0},
    "olmo2": {},
    "granite": GRANITE,
    "granitemoe": GRANITE | LOCAL_EXPERTS,
    "smollm3": {"no_rope_layers": [1, 0, 1]},
    "glm4": HEAD,
    "ministral3": HEAD | {"rope_parameters": YARN | {"llama_4_scaling_beta": 0.3}},
    "mixtral": LOCAL_EXPERTS | {"sliding_window": 5},
    "qwen3_moe": HEAD | EXPERTS | {"norm_topk_prob": True},
    "gpt_oss": SLIDING | LOCAL_EXPERTS | {"rope_parameters": YARN},
    "gpt2": {"n_inner": 56},
    "qwen3_5_text": HYBRID,
    "qwen3_5_moe_text": HYBRID | SHARED_EXPERT,
    "qwen3_next": HYBRID | SHARED_EXPERT,
}  # fmt: skip
FUSED = {"mistral": {"sliding_window": 5}, "qwen2": {}, "qwen3": HEAD}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
MULTIMODAL = {  # the text model's family, and the vision tower
    "gemma3": ("gemma3_text", TOWER | {"image_size": 64, "patch_size": 4}),
    "gemma4": ("gemma4_text", TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 4}),
    "mistral3": ("ministral3", TOWER | {"model_type": "pixtral", "head_dim": 8}),
    "qwen3_5": ("qwen3_5_text", TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 40}),
}  # fmt: skip


def family_config(family, **changes):
    if family in MULTIMODAL:
        text_family, tower = MULTIMODAL[family]
        text = family_config(text_family, **changes)
        return AutoConfig.for_model(family, text_config=text, vision_config=tower, tie_word_embeddings=False)
    settings = SIZES | (FAMILIES | FUSED).get(family, {}) | changes
    if family == "gpt2":
        del settings["num_key_value_heads"]
    return AutoConfig.for_model(family, **settings)


def random_model(config, mixing=0.1, dtype=torch.float32):
    """Build a model in which no parameter has a neutral value, so that the engine cannot skip one unnoticed."""
    from transformers import AutoModelForImageTextToText

    torch.manual_seed(0)
    model = (AutoModelForImageTextToText if config.model_type in MULTIMODAL else auto_class(config)).from_config(config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            in_a_layer = ".layers." in name or ".h." in name
            if parameter.ndim == 1:
                parameter.add_(torch.rand_like(parameter) * 0.6 - 0.3)
            else:
                sharp = not in_a_layer or any(part in name for part in ("q_proj", "k_proj", "conv", "router", "gate."))
                parameter.normal_(0, 0.4 if sharp else mixing)
    return model.to(dtype).eval()


def make_family(folder, family, mixing=0.1, **changes):
    random_model(family_config(family, **changes), mixing).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return str(folder)
