"""Tiny GGUF files, written from tiny transformers models in the way that llama.cpp's converter writes them."""

import zlib
from pathlib import Path

import gguf
import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

ARCHITECTURES = {"mistral": "llama", "qwen3_moe": "qwen3moe", "gemma3_text": "gemma3"}
# With these sizes, every row consists of whole blocks in any scheme.
WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2, "head_dim": 64}
_SCALES_AT = {"Q4_K": slice(0, 4), "Q5_K": slice(0, 4), "Q6_K": slice(208, 210)}  # where a block has its scales


def encode(values, kind, name=""):
    """Quantize `values`. The gguf package cannot make K-quants, so those get random blocks of a similar magnitude."""
    quant = gguf.GGMLQuantizationType[kind]
    if kind not in _SCALES_AT:
        return gguf.quantize(values, quant)
    block, size = gguf.GGML_QUANT_SIZES[quant]
    shape = (*values.shape[:-1], values.shape[-1] // block, size)
    blocks = np.random.default_rng(zlib.crc32(name.encode())).integers(256, size=shape, dtype=np.uint8)
    scales = np.array({"Q4_K": [1, 7.5], "Q5_K": [1, 15.5], "Q6_K": [1]}[kind])  # the minimums centre the codes
    for _ in range(2):
        blocks[..., _SCALES_AT[kind]] = scales.astype(np.float16).view(np.uint8)
        rows = blocks.reshape(*values.shape[:-1], -1)
        scales = scales * values.std() / gguf.dequantize(rows, quant).std()
    return rows


def _tensors(model, architecture):
    config, tensors = model.config, {}
    for name, tensor in model.state_dict().items():
        if name.endswith("experts.gate_up_proj"):
            tensors |= {
                name.replace("gate_up", part) + ".weight": half
                for part, half in zip(("gate", "up"), tensor.chunk(2, 1))
            }
        elif not (name == "lm_head.weight" and config.tie_word_embeddings):
            tensors[name + ".weight" if name.endswith("experts.down_proj") else name] = tensor
    known = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(known, config.num_hidden_layers)
    for name, tensor in tensors.items():
        if architecture == "llama" and ("q_proj" in name or "k_proj" in name):
            tensor = tensor.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        if architecture.startswith("gemma") and "norm" in name:
            tensor = tensor + 1
        yield names.get_name(name, try_suffixes=(".weight", ".bias")), tensor.contiguous().numpy()


def _metadata(config, tokenizer, architecture):
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    head_dim = getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
    settings = {
        "context_length": config.max_position_embeddings, "embedding_length": config.hidden_size,
        "block_count": config.num_hidden_layers, "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads, "attention.head_count_kv": config.num_key_value_heads,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps, "attention.key_length": head_dim,
        "attention.value_length": head_dim,
        "rope.freq_base": float(rope["rope_theta"]), "rope.dimension_count": head_dim,
        "expert_count": getattr(config, "num_experts", None),
        "expert_used_count": getattr(config, "num_experts_per_tok", None),
        "expert_feed_forward_length": getattr(config, "moe_intermediate_size", None),
        "attention.sliding_window": config.sliding_window if architecture.startswith("gemma") else None,
    }  # fmt: skip
    tokens, added = tokenizer.convert_ids_to_tokens(range(len(tokenizer))), tokenizer.added_tokens_decoder
    types = [(3 if added[at].special else 4) if at in added else 1 for at in range(len(tokens))]
    padding = range(len(tokens), config.vocab_size)
    vocabulary = {
        "model": "gpt2", "pre": "gpt-2", "tokens": tokens + [f"[PAD{at}]" for at in padding],
        "token_type": types + [5] * len(padding), "scores": [0.0] * config.vocab_size, "add_bos_token": False,
        "bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id,
    }  # fmt: skip
    return (
        {"general.name": config.model_type, "tokenizer.chat_template": tokenizer.chat_template}
        | {f"{architecture}.{key}": value for key, value in settings.items()}
        | {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()}
    )


def write_gguf(folder, path, kind="F32", kinds=None, metadata=None, more_tensors=None, tensors_per_part=0):
    """Convert the model in `folder`, and return the name of the file or of its first part.

    Matrices have the type `kind`, except those whose name contains a key of `kinds`.
    """
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32),
        AutoTokenizer.from_pretrained(folder),
    )
    architecture = ARCHITECTURES.get(model.config.model_type, model.config.model_type)
    metadata = _metadata(model.config, tokenizer, architecture) | (metadata or {})
    writer = gguf.GGUFWriter(
        path, metadata.pop("general.architecture", architecture), split_max_tensors=tensors_per_part
    )
    for key, value in metadata.items():
        if value is not None:
            is_count = type(value) is int and value >= 0  # llama.cpp takes these only as unsigned
            writer.add_key_value(
                key, value, gguf.GGUFValueType.UINT32 if is_count else gguf.GGUFValueType.get_type(value)
            )
    for name, values in (dict(_tensors(model, architecture)) | (more_tensors or {})).items():
        if values is None:
            continue
        own = next((each for part, each in (kinds or {}).items() if part in name), kind)
        own = own if values.ndim > 1 and "gate_inp" not in name else "F32"
        writer.add_tensor(name, encode(values, own, name), raw_dtype=gguf.GGMLQuantizationType[own])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return str(writer.format_shard_names(Path(path))[0])
