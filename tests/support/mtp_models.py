"""Tiny random models that ship with an MTP layer, and transformers' own MTP module as the reference for that layer.

The tensors' names are written out here, so that a mistake in the product's table of names cannot cancel out.
"""

import copy
import json
import re
from pathlib import Path

import torch
from families import FAMILIES, HEAD, SIZES, YARN, family_config, random_model
from safetensors.torch import load_file, save_file
from tiny import make_tokenizer
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.modeling_layers import MtpModel

ROUTED = {
    "n_routed_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 24, "n_group": 3, "topk_group": 2,
    "routed_scaling_factor": 1.5,
}  # fmt: skip
LATENT = {
    "q_lora_rank": 20, "kv_lora_rank": 14, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 10,
    "num_key_value_heads": 4,
}  # fmt: skip
# As in the published models. transformers takes the class of the MTP norms from the last layer.
ENDS_IN_ATTENTION = {"layer_types": ["linear_attention", "linear_attention", "full_attention"]}
SETTINGS = {
    **dict.fromkeys(("qwen3_5_text", "qwen3_5", "qwen3_5_moe_text", "qwen3_next"), ENDS_IN_ATTENTION),
    "glm4_moe": ROUTED | HEAD | {"first_k_dense_replace": 1, "use_qk_norm": True, "attention_bias": True},
    "glm4_moe_lite": ROUTED | LATENT,
    "deepseek_v3": ROUTED | LATENT | {"first_k_dense_replace": 1, "rope_parameters": YARN | {"mscale_all_dim": 1.0}},
    "mimo": {},
    "mimo_v2_flash": ROUTED | HEAD | {"v_head_dim": 10, "sliding_window": 5},
}  # fmt: skip
QWEN = {"^enorm": "pre_fc_norm_embedding", "^hnorm": "pre_fc_norm_hidden", "^eh_proj": "fc", "^post_norm": "norm"}
MIMO = {"^enorm": "token_layernorm", "^hnorm": "hidden_layernorm", "^eh_proj": "input_proj"}
MIMO_V2 = {"post_attention_layernorm": "pre_mlp_layernorm", "sinks": "attention_sink_bias"}
NAMES = {
    "qwen": QWEN | {"^mtp_block": "layers.0", "^": "mtp."},
    "mimo_v2": MIMO_V2 | {"^post_norm": "final_layernorm", r"^mtp_block\.": "", "^": "model.mtp.layers.0."},
    "mimo": MIMO | {"^post_norm": "final_layernorm", r"^mtp_block\.": "", "^": "model.mtp_layers.0."},
    "": {"^post_norm": "shared_head.norm", r"^mtp_block\.": "", "^": "model.layers.3."},
}


def _reference(model, family):
    """Build transformers' MTP module for the model, with random weights."""
    config = model.config.get_text_config()
    config.num_mtp_layers, config.mtp_hidden_states_first = 1, family == "mimo"
    is_v2 = family == "mimo_v2_flash"
    config.mtp_layer_types = ["sliding_attention" if is_v2 else "full_attention"]
    config.mtp_mlp_layer_types = ["dense" if is_v2 else "sparse"]
    ends = copy.deepcopy(model)  # the module initialises the embedding and the output layer that it shares
    reference = MtpModel(ends, 1).eval()
    reference.tie_with_main_model(model)
    for name, tensor in reference.layers.state_dict().items():
        if tensor.ndim == 1:
            tensor.add_(torch.rand_like(tensor) * 0.6 - 0.3)
        else:
            tensor.normal_(0, 0.3 if re.search(r"q_proj|k_proj|gate\.", name) else 0.1)
    reference.config._attn_implementation = reference.config._experts_implementation = "eager"
    return reference


def _as_stored(reference, family):
    tensors = {}
    for name, tensor in reference.layers[0].state_dict().items():
        for pattern, replacement in next(NAMES[start] for start in NAMES if family.startswith(start)).items():
            name = re.sub(pattern, replacement, name, count=1)
        experts, _, last = name.rpartition(".")
        if not experts.endswith(".experts") or family == "qwen3_5_moe_text":  # that one keeps its experts stacked
            tensors[name] = tensor
            continue
        for index, matrix in enumerate(tensor):
            parts = zip(("gate", "up"), matrix.chunk(2)) if last == "gate_up_proj" else [("down", matrix)]
            tensors |= {f"{experts}.{index}.{part}_proj.weight": rows.clone() for part, rows in parts}
    return tensors


@torch.no_grad()
def make_mtp_model(folder, family, mixing=0.1):
    """Save a model with an MTP layer. Return a function that gives transformers' draft logits for it."""
    base = "qwen2" if family == "mimo" else family
    config = family_config(base, **SETTINGS[family]) if base in (*FAMILIES, "qwen2", "qwen3_5") else None
    model = random_model(config or AutoConfig.for_model(base, **SIZES | SETTINGS[family]), mixing)
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    saved = json.loads((folder / "config.json").read_text())
    saved.get("text_config", saved)["mtp_num_hidden_layers" if "qwen3_5" in family else "num_nextn_predict_layers"] = 1
    if family == "mimo":  # as MiMo-7B has it
        auto_map = {
            "AutoConfig": "own_code.MiMoConfig",
            "AutoModelForCausalLM": "own_code.MiMoForCausalLM",
        }
        saved |= {"model_type": "mimo", "architectures": ["MiMoForCausalLM"], "auto_map": auto_map}
    (folder / "config.json").write_text(json.dumps(saved))
    if family == "qwen3_5":
        model = AutoModelForCausalLM.from_pretrained(folder)
    reference = _reference(model, family)
    change_tensors(folder, lambda tensors: tensors | _as_stored(reference, family))

    @torch.no_grad()
    def draft_logits(tokens, root, depth):
        """Return the logits [depth, V] that follow `tokens[root]` if each draft is the text's next token."""
        states = model.get_decoder()(tokens[None, :root]).last_hidden_state
        for length in range(root, root + depth):
            output = reference.forward_layer(0, states, torch.arange(length)[None], None, tokens[None, 1 : length + 1])
            states = torch.cat((states, output[:, -1:]), 1)
        return model.lm_head(states[0, root:])

    return draft_logits


def change_tensors(folder, change):
    path = Path(folder) / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(change(tensors), path, metadata={"format": "pt"})
