"""Writing heads in the layouts that vLLM, SGLang and speculators load."""

from __future__ import annotations

import json
import re
import shlex
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...base.errors import UserError, suggest
from ...base.files import SHARD_INDEX, adapter_base, atomic, find_folder, open_safetensors, read_json, shard_of_tensor
from ..config import HeadConfig, default_taps
from ..modules import Head
from .checkpoint import load_head, write_folder
from .foreign import NORM_FLAGS, TAPS, Tensors

FORMATS = ("vllm", "sglang", "speculators")
DEPTH = 3  # drafts a round in the printed commands
_EMBEDDING = "embed_tokens.weight"


def export_head(head: str | Path | Head, format: str, output: str | Path, target: str | None = None) -> str:
    """Write `head` to the new folder `output`, and return the command that serves it there."""
    if format not in FORMATS:
        raise UserError(f"format {format!r} is unknown. {suggest(format, FORMATS)}")
    folder = Path(output)
    if folder.is_file() or any(folder.glob("*")):
        raise UserError(f"{output} already exists. Choose another --output, or remove it.")
    loaded = head if isinstance(head, Head) else load_head(head)
    config, target = loaded.config, target or loaded.config.target
    if target is None:
        raise UserError("the head does not record its target. Name it with --target MODEL.")
    _refuse_inexpressible(config, format, target)
    tensors = dict(loaded.state_dict())
    saved, tensors = (
        _medusa(config, tensors) if config.head_type == "medusa" else _eagle(config, tensors, format, target)
    )
    with atomic(folder) as partial:
        write_folder(partial, saved, tensors)
    if format == "sglang":
        flags = {
            "algorithm": config.head_type.upper(),
            "draft-model-path": folder,
            "num-steps": DEPTH,
            "eagle-topk": 1,
            "num-draft-tokens": DEPTH + 1,
        }
        words = [word for name, value in flags.items() for word in (f"--speculative-{name}", str(value))]
        return shlex.join(["python", "-m", "sglang.launch_server", "--model-path", target, *words])
    speculative = {
        "method": config.head_type,
        "model": str(folder),
        "num_speculative_tokens": config.medusa_depth or DEPTH,
    }
    return shlex.join(["vllm", "serve", target, "--speculative-config", json.dumps(speculative)])


def _base_model(target: str) -> str:
    """`target` itself, unless it is an adapter."""
    folder = find_folder(target, ["config.json", "adapter_config.json"])
    if not (folder / "config.json").exists() and (folder / "adapter_config.json").exists():
        return _base_model(adapter_base(folder, target))
    return target


def _target_config(target: str) -> dict[str, Any]:
    return read_json(find_folder(_base_model(target), ["config.json"]) / "config.json")


def _target_embedding(target: str) -> Tensor:
    """Downloads only the shard that holds it."""
    model = _base_model(target)
    shards = shard_of_tensor(find_folder(model, ["config.json", SHARD_INDEX]))
    shard = next((file for name, file in shards.items() if name.endswith(_EMBEDDING)), "model.safetensors")
    if (path := find_folder(model, [shard]) / shard).exists():
        file = open_safetensors(path)
        if names := [name for name in file.keys() if name.endswith(_EMBEDDING)]:  # noqa: SIM118
            return file.get_tensor(names[0])
    raise UserError(f"speculators needs {_EMBEDDING} in safetensors, and {model} has none. Use --format vllm.")


def _has_default_taps(config: HeadConfig, target: str) -> bool:
    if config.taps is None:
        return True
    saved = _target_config(target)
    saved = saved.get("text_config", saved)
    layers = saved.get("num_hidden_layers") or saved.get("n_layer") or 0
    return layers > 6 and config.taps == default_taps(layers)


def _refuse_inexpressible(config: HeadConfig, format: str, target: str) -> None:
    kind, problem = config.head_type, None
    if (kind == "medusa" and format != "vllm") or (kind == "eagle" and format == "speculators"):
        problem = f"a head of type {kind}. Use --format vllm"
    elif (kind == "medusa" or format == "speculators") and config.draft_vocab_size is None:
        problem = "a head without an output layer of its own"
    elif config.fc_bias and kind != "medusa" and (kind, format) != ("eagle", "sglang"):
        problem = "fc_bias" + (". Use --format sglang" if kind == "eagle" else "")
    elif config.qkv_bias:
        problem = "qkv_bias"
    elif format == "sglang" and config.norm_before_residual:
        problem = "norm_before_residual. Use --format vllm, or train with head.norm_before_residual=false"
    elif format == "sglang" and config.own_embedding and config.hidden_size != config.feature_size:
        problem = "a head that is not as wide as its target, since SGLang uses the target's embedding"
    elif len(config.taps or range(3)) != 3:
        problem = f"{len(config.taps or ())} taps; it takes 3"
    elif format == "sglang" and not _has_default_taps(config, target) and (config.taps or [0])[0] != 2:
        # Its releases disagree on whether to add 1 to explicit ids, unless the first is 1 (our 2).
        problem = f"taps {config.taps} reliably; its first tap must be 2. Use --format vllm"
    if problem:
        raise UserError(f"the {format} layout cannot express {problem}.")


def _eagle(config: HeadConfig, tensors: Tensors, format: str, target: str) -> tuple[dict[str, Any], Tensors]:
    prefix = "midlayer" if config.head_type == "eagle3" and format != "speculators" else "layers.0"
    renamed = {}
    for name, tensor in tensors.items():
        name = re.sub(r"^layer\.(?=[qkvo]_proj)", "layer.self_attn.", name)
        name = re.sub(r"^layer\.(?=gate|up|down)", "layer.mlp.", name)
        renamed[re.sub(r"^(layer\.|(?=input_layernorm|hidden_norm))", f"{prefix}.", name)] = tensor
    scaling = {key: value for key, value in config.rope_parameters.items() if key != "rope_theta"}
    layer = {
        "model_type": "llama",
        "num_hidden_layers": 1,
        "hidden_size": config.hidden_size,
        "intermediate_size": config.intermediate_size,
        "num_attention_heads": config.num_q_heads,
        "num_key_value_heads": config.num_kv_heads,
        "head_dim": config.head_dim,
        "hidden_act": "silu",
        "rms_norm_eps": config.rms_norm_eps,
        "vocab_size": config.vocab_size,
        "max_position_embeddings": config.max_position_embeddings,
        "tie_word_embeddings": False,
        # Both spellings, for loaders on transformers 4 and 5.
        "rope_theta": config.rope_parameters["rope_theta"],
        "rope_scaling": None if scaling["rope_type"] == "default" else scaling,
        "rope_parameters": config.rope_parameters,
    }
    if config.head_type == "eagle":
        if format == "vllm":
            return {"architectures": ["LlamaForCausalLM"], **layer, "bias": False}, renamed
        # SGLang's fc always has a bias. The "bias" key stays out, as Llama layers read it as an attention bias.
        renamed.setdefault("fc.bias", renamed["fc.weight"].new_zeros(config.hidden_size))
        return {"architectures": ["LlamaForCausalLMEagle"], **layer}, renamed
    if (ids := renamed.pop("token_ids", None)) is not None:
        renamed["d2t"] = ids - torch.arange(len(ids))
        renamed["t2d"] = torch.zeros(config.vocab_size or 0, dtype=torch.bool).index_fill_(0, ids, True)
    flags: dict[str, Any] = {
        flag: getattr(config, flag) for flag in NORM_FLAGS
    }  # all of them: defaults differ between tools
    flags |= {"draft_vocab_size": config.draft_vocab_size, "target_hidden_size": config.feature_size}
    if config.taps is not None:
        flags[TAPS] = config.taps
    if format == "speculators":
        if _EMBEDDING not in renamed:  # under transformers 5.19, speculators leaves a missing one random, in silence
            renamed[_EMBEDDING] = _target_embedding(target).to(renamed["fc.weight"].dtype)
        return _speculators_config(layer, target) | flags, renamed
    if format == "sglang" and not _has_default_taps(config, target):
        flags["eagle_config"] = {TAPS: [tap - 1 for tap in config.taps or ()]}
    return {"architectures": ["LlamaForCausalLMEagle3"], **layer, **flags}, renamed


def _speculators_config(layer: dict[str, Any], target: str) -> dict[str, Any]:
    greedy = {"proposal_type": "greedy", "speculative_tokens": DEPTH, "verifier_accept_k": 1, "accept_tolerance": 0.0}
    return {
        "architectures": ["Eagle3Speculator"],
        "speculators_model_type": "eagle3",
        "transformer_layer_config": layer,
        "embed_requires_grad": False,
        "tie_word_embeddings": False,
        "speculators_config": {
            "algorithm": "eagle3",
            "default_proposal_method": "greedy",
            "proposal_methods": [greedy],
            "verifier": {"name_or_path": target, "architectures": _target_config(target).get("architectures") or []},
        },
    }


def _medusa(config: HeadConfig, tensors: Tensors) -> tuple[dict[str, Any], Tensors]:
    renamed = {re.sub(r"^(blocks\.\d+)", r"\1.layers", name): tensor for name, tensor in tensors.items()}
    ids = renamed.pop("token_ids")
    if config.draft_vocab_size != config.vocab_size:
        renamed["token_map"] = ids
    # No other key may hold "num" with "heads" or "layers": vLLM would take it for one of these two.
    saved = {
        "architectures": ["MedusaModel"],
        "model_type": "medusa",
        "hidden_size": config.hidden_size,
        "vocab_size": config.vocab_size,
        "truncated_vocab_size": config.draft_vocab_size,
        "num_heads": config.medusa_depth,
        "num_hidden_layers": config.medusa_layers,
        "medusa_fc_bias": config.fc_bias,
        "original_lm_head": config.shared_lm_head,
    }
    return saved, renamed
