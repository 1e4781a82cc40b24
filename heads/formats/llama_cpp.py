"""The GGUF layout, in which llama.cpp loads EAGLE-3, DFlash and DSpark heads. It is only written, and never read.

The file's architecture is `eagle3` or `dflash`, and DSpark is `dflash` with more tensors. A head is written for one
GGUF target, whose tokenizer it carries.
"""

from __future__ import annotations

import re
import shlex
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...base.errors import UserError
from ...base.models.gguf.file import STAND_IN_NAME, GgufFile, is_gguf
from ..block import DFlashConfig
from ..config import HeadConfig, LayeredConfig
from ..eagle import Eagle3Config
from ..rotary import check_rope, rotary_frequencies
from . import dflash, eagle
from .engines import drafts_per_round
from .export_target import EMBEDDING, open_checked_target
from .published import Tensors

# llama.cpp hands a head the inputs of the target's layers only for these architectures, and aborts for the others.
TARGET_ARCHITECTURES = (
    "llama", "qwen3", "qwen3moe", "qwen3next", "qwen35", "qwen35moe", "gemma4", "gpt-oss", "minimax-m2",
)  # fmt: skip
_OUTER_NAMES = {
    "embed_tokens": "token_embd", "fc": "fc", "input_norm": "enc.output_norm", "norm": "output_norm",
    "lm_head": "output", "markov_w1": "markov_w1", "markov_w2": "markov_w2", "proj": "conf_proj",
}  # fmt: skip
_LAYER_NAMES = {
    "input_layernorm": "attn_norm", "q_proj": "attn_q", "k_proj": "attn_k", "v_proj": "attn_v", "o_proj": "attn_output",
    "q_norm": "attn_q_norm", "k_norm": "attn_k_norm", "post_attention_layernorm": "ffn_norm", "gate_proj": "ffn_gate",
    "up_proj": "ffn_up", "down_proj": "ffn_down",
}  # fmt: skip
_Q8_BLOCK = 32


class GgufHead(NamedTuple):
    """A head that is ready to be written for llama.cpp."""

    architecture: str
    settings: dict[str, Any]  # by their keys in the file, without the architecture's prefix
    tensors: Tensors  # by their names in the file
    target: GgufFile
    mask_token_id: int | None
    spec_type: str  # the value of llama-server's --spec-type
    drafts: int

    def command(self, location: str) -> str:
        words = ["llama-server", "-m", str(self.target.path), "-md", location, "--spec-type", self.spec_type]
        return shlex.join([*words, "--spec-draft-n-max", str(self.drafts)])


def convert(name: str, config: HeadConfig, tensors: Tensors, target_name: str) -> GgufHead:
    """Convert a head for the GGUF file `target_name`, or raise `UserError` if llama.cpp could not run the two."""
    if not isinstance(config, Eagle3Config | DFlashConfig):
        raise _cannot_run(f"a head of type {config.head_type}. Train one with --head-type eagle3, dflash or dspark")
    target = _open_target(target_name, name, config)
    vocab_size = len(target.metadata["tokenizer.ggml.tokens"])
    settings = _layer_settings(config) | {"target_layers": config.taps_for(target.setting("block_count"))}
    if isinstance(config, Eagle3Config):
        settings |= _eagle3_settings(config)
        renamed = _in_file(_with_interleaved_channels(tensors, config.head_dim), vocab_size, "blk.0.attn_norm_2")
        if config.rope_parameters["rope_type"] == "llama3":
            renamed["rope_freqs.weight"] = _frequency_divisors(config)
        return GgufHead("eagle3", settings, renamed, target, None, "draft-eagle3", drafts_per_round(config))

    if config.sample_from_anchor and not config.markov_rank:
        config, tensors = dflash.with_empty_markov_head(config, tensors)
    settings |= _block_settings(config)
    renamed = _in_file(_with_usable_confidence_head(config, tensors), vocab_size, "enc.output_norm")
    spec_type = "draft-dspark" if config.markov_rank else "draft-dflash"
    return GgufHead("dflash", settings, renamed, target, config.mask_token_id, spec_type, drafts_per_round(config))


def _cannot_run(what: str) -> UserError:
    return UserError(f"llama.cpp cannot run {what}.")


def _open_target(name: str, head_name: str, head: HeadConfig) -> GgufFile:
    if not is_gguf(name):
        raise UserError(
            f"--format gguf needs the GGUF file that llama.cpp will serve, and {name} is not one. "
            "Name that file with --target FILE.gguf."
        )
    target = GgufFile(Path(name).expanduser())
    if target.architecture not in TARGET_ARCHITECTURES:
        raise _cannot_run(
            f"a head for {name}, because it does not expose the layers of the architecture {target.architecture}. It "
            f"does for {', '.join(TARGET_ARCHITECTURES)}. Serve this file and its head with serve-head instead"
        )
    if "tokenizer.ggml.tokens" not in target.metadata:
        raise UserError(f"{name} has no tokenizer. Convert the model again with its tokenizer.")
    open_checked_target(name, head_name, head)
    # That check needs transformers, which cannot read every architecture that llama.cpp can.
    width, layers = target.setting("embedding_length"), target.setting("block_count")
    if head.feature_size != width:
        raise UserError(f"{head_name} was trained for hidden size {head.feature_size}, but {name} has {width}.")
    if (deepest := max(head.taps_for(layers))) >= layers:
        raise _cannot_run(f"a head that taps layer {deepest}. It reads the inputs of layers 0 to {layers - 1}")
    return target


def _layer_settings(config: LayeredConfig) -> dict[str, Any]:
    return {
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_q_heads,
        "attention.head_count_kv": config.num_kv_heads,
        "attention.key_length": config.head_dim,
        "attention.value_length": config.head_dim,
        "attention.layer_norm_rms_epsilon": float(config.rms_norm_eps),
        "rope.dimension_count": config.head_dim,
        **_rotary_settings(config),
    }


def _rotary_settings(config: LayeredConfig) -> dict[str, Any]:
    """Return the rotary keys. Llama 3's scaling has none, and is stored as a tensor instead."""
    rope = config.rope_parameters
    check_rope(rope)
    settings: dict[str, Any] = {"rope.freq_base": float(rope["rope_theta"])}
    if rope["rope_type"] in ("linear", "yarn"):
        original_length = rope.get("original_max_position_embeddings") or config.max_position_embeddings
        factor = rope.get("factor") or config.max_position_embeddings / original_length
        settings |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": float(factor)}
        settings["rope.scaling.original_context_length"] = original_length
    if rope["rope_type"] == "yarn":
        for key in ("attention_factor", "mscale", "mscale_all_dim"):
            if rope.get(key):
                raise _cannot_run(f"a head whose YaRN settings include {key}")
        given = {key: float(rope[key]) for key in ("beta_fast", "beta_slow") if rope.get(key)}
        settings |= {f"rope.scaling.yarn_{key}": value for key, value in given.items()}
    return settings


def _frequency_divisors(config: LayeredConfig) -> Tensor:
    """Return the number [D / 2] by which the scaling divides each rotary frequency."""
    scaled, unscaled = config.rope_parameters, config.rope_parameters | {"rope_type": "default"}
    sizes = config.head_dim, config.max_position_embeddings
    return rotary_frequencies(unscaled, *sizes)[0] / rotary_frequencies(scaled, *sizes)[0]


def _eagle3_settings(config: Eagle3Config) -> dict[str, Any]:
    for flag in ("fc_norm", "norm_output", "qk_norm", "qkv_bias", "fc_bias"):
        if getattr(config, flag):
            raise _cannot_run(
                f"an EAGLE-3 head with {flag}. Train a new head, which has no {flag} by default. Leave head.init_from "
                "out, because a warm start keeps the old head's architecture"
            )
    if config.num_taps != 3:
        raise _cannot_run(f"an EAGLE-3 head with {config.num_taps} taps. Train one with three")
    if config.num_layers != 1:
        raise _cannot_run(f"an EAGLE-3 head with {config.num_layers} layers. Train one with head.num_layers=1")
    eagle.note_ignored_window(config, "llama.cpp")
    return {
        "block_count": 1,
        "target_hidden_size": config.feature_size,
        "norm_before_fc": config.norm_before_fc,
        "norm_before_residual": config.norm_before_residual,
    }


def _block_settings(config: DFlashConfig) -> dict[str, Any]:
    if config.hidden_size != config.feature_size:
        raise _cannot_run("a block head that is not as wide as its target. Use --format vllm")
    if config.rope_parameters["rope_type"] == "llama3":
        raise _cannot_run("a block head with Llama 3's rotary scaling. Train an EAGLE-3 head for this target")
    causal = {mask.causal for mask in config.layer_masks}
    if len(causal) > 1:
        raise _cannot_run("a block head in which only some layers are causal. Train one with head.causal=false")
    settings: dict[str, Any] = {
        "block_count": len(config.layer_types),
        "block_size": config.block_size,
        "sample_from_anchor": config.sample_from_anchor,
        "attention.causal": causal.pop(),
        "has_confidence_head": bool(config.confidence_head and config.markov_rank),
    }
    if config.has_sliding_layers:
        dflash.note_other_window(config, "gguf")
        settings["attention.sliding_window"] = config.sliding_window
        settings["attention.sliding_window_pattern"] = [mask.window > 0 for mask in config.layer_masks]
    return settings


def _with_usable_confidence_head(config: DFlashConfig, tensors: Tensors) -> Tensors:
    """Give the confidence head the Markov embedding as an input, as llama.cpp does. Without that embedding, drop it."""
    if not (config.confidence_head and config.markov_rank):
        return {name: tensor for name, tensor in tensors.items() if not name.startswith("confidence_head.")}
    weight = tensors["confidence_head.proj.weight"]
    missing_inputs = config.hidden_size + config.markov_rank - weight.shape[1]
    return tensors | {"confidence_head.proj.weight": F.pad(weight, (0, missing_inputs))}


def _with_interleaved_channels(tensors: Tensors, head_dim: int) -> Tensors:
    """Interleave the two halves of each query and key, since llama.cpp's EAGLE-3 rotates neighbouring channels."""
    names = ("layer.q_proj.weight", "layer.k_proj.weight")
    halves = {name: tensors[name].unflatten(0, (-1, 2, head_dim // 2)) for name in names}
    return tensors | {name: weight.transpose(1, 2).flatten(0, 2) for name, weight in halves.items()}


def _in_file(tensors: Tensors, vocab_size: int, hidden_norm: str) -> Tensors:
    """Rename the tensors for the file. `hidden_norm` is that norm's name, which depends on the architecture."""
    renamed, outer_names = {}, _OUTER_NAMES | {"hidden_norm": hidden_norm}
    for name, tensor in _fitted_to_vocabulary(tensors, vocab_size).items():
        if name == "token_ids":
            renamed["d2t"] = tensor.long()  # these are the target's ids, although other layouts store offsets
            continue
        *_, module, kind = name.split(".")
        layer = numbered[1] if (numbered := re.match(r"layers\.(\d+)", name)) else 0
        renamed[f"{outer_names.get(module) or f'blk.{layer}.{_LAYER_NAMES[module]}'}.{kind}"] = tensor.float()
    return renamed


def _fitted_to_vocabulary(tensors: Tensors, vocab_size: int) -> Tensors:
    """Fit every table to the file's number of tokens. Models that share a tokenizer may pad it differently."""
    by_draft_token = ["token_ids", "lm_head.weight", "markov_head.markov_w2.weight"]
    by_target_token = [EMBEDDING, "markov_head.markov_w1.weight"]
    fitted = dict(tensors)
    if "token_ids" in tensors:
        is_known = tensors["token_ids"] < vocab_size
        fitted |= {name: tensors[name][is_known] for name in by_draft_token if name in tensors}
        if torch.equal(fitted["token_ids"].long(), torch.arange(vocab_size)):
            del fitted["token_ids"]
    else:
        by_target_token += by_draft_token
    for name in tensors.keys() & by_target_token:
        fitted[name] = F.pad(tensors[name], (0, 0, 0, vocab_size - len(tensors[name])))
    return fitted


def write(head: GgufHead, path: Path) -> None:
    """Write the file. Matrices have 8 bits, as when drafthead drafts, unless their width rules that out."""
    import gguf

    writer = gguf.GGUFWriter(path, head.architecture)
    for key, value in head.settings.items():
        is_count = type(value) is int  # llama.cpp refuses a signed count, which is what the writer would choose
        value_type = gguf.GGUFValueType.UINT32 if is_count else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(f"{head.architecture}.{key}", value, value_type)
    with head.target.stand_in() as folder:
        for key, field in gguf.GGUFReader(folder / STAND_IN_NAME).fields.items():
            if key.startswith("tokenizer.") and key != "tokenizer.ggml.mask_token_id" and field.data:
                item_type = field.types[1] if len(field.types) > 1 else None
                writer.add_key_value(key, field.contents(), field.types[0], item_type)
    if head.mask_token_id is not None:
        writer.add_mask_token_id(head.mask_token_id)
    q8_0 = gguf.GGMLQuantizationType.Q8_0
    for name, tensor in head.tensors.items():
        values = tensor.contiguous().numpy()
        if tensor.ndim == 2 and tensor.shape[1] % _Q8_BLOCK == 0:
            writer.add_tensor(name, gguf.quantize(values, q8_0), raw_dtype=q8_0)
        else:
            writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
