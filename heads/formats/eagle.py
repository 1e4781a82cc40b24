"""The EAGLE layout, in which vLLM and SGLang load EAGLE-1 and EAGLE-3 heads.

It is a Llama config, usually with one layer. The original EAGLE code, SpecForge, Model-Optimizer, AngelSlim, TorchSpec
and DeepSpec all write it, and each adds keys of its own.
"""

from __future__ import annotations

import logging
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

import torch.nn.functional as F
from torch import Tensor

from ...base.errors import UnavailableError, UserError
from ..eagle import NORM_FLAGS, Eagle3Config, EagleConfig, default_taps
from . import published
from .export_target import ExportTarget
from .published import TAPS_KEY, ExportedHead, Tensors, cannot_express
from .shapes import count_modules

logger = logging.getLogger(__name__)
_Config = TypeVar("_Config", bound=EagleConfig)

# Model-Optimizer turns these on for EAGLE-3 and off for EAGLE-1.
_EAGLE3_PARTS = ("use_aux_hidden_state", "use_input_layernorm_in_first_layer", "use_last_layernorm")
# These replacements, applied in order, turn published tensor names into ours.
_OUR_NAMES = {
    r"^(midlayer|layers\.0)\.(?=input_layernorm|hidden_norm)": "",
    r"^(midlayer|layers\.0)\.(self_attn\.|mlp\.)?": "layer.",
    r"^aux_norm_low\.": "fc_norm.0.",
    r"^aux_norm_mid\.": "fc_norm.1.",
    r"^aux_norm_high\.": "fc_norm.2.",
    r"^(layers\.\d+)\.(self_attn|mlp)\.": r"\1.",
}
_UNUSED_NORM = re.compile(r"later_layers\.\d+\.hidden_norm\.weight")  # vLLM builds one in every layer


def matches(saved: dict[str, Any]) -> bool:
    """Return whether the config shows an EAGLE head. That of an EAGLE-1 head may look like any Llama's."""
    names = " ".join(map(str, [saved.get("model_type"), *(saved.get("architectures") or ())]))
    # NVIDIA's Eagle2 and Eagle3 are vision models, which have a config for their vision tower.
    is_named_eagle = "eagle" in names.lower() and "vision_config" not in saved
    return is_named_eagle or bool(saved.keys() & {"draft_vocab_size", "target_vocab_size", "eagle_config", TAPS_KEY})


def read(
    saved: dict[str, Any], tensors: Tensors, taps: Sequence[int] | None, layer: dict[str, Any] | None = None
) -> tuple[EagleConfig, Tensors]:
    """Convert a published config and its tensors to ours. `layer` is the layer's config, if it is kept apart."""
    published.refuse_whole_model(tensors)
    tensors = published.with_our_names(tensors, _OUR_NAMES)
    tensors = _renumbered(tensors, "layers", "later_layers", -1)  # the first layer has been renamed
    tensors = {name: tensor for name, tensor in tensors.items() if not _UNUSED_NORM.fullmatch(name)}
    num_layers = 1 + count_modules(tensors, "later_layers")
    layer, nested = layer or saved, saved.get("eagle_config") or {}
    is_eagle3 = bool(tensors.keys() & {"hidden_norm.weight", "d2t"})
    if num_layers > 1 and not is_eagle3:
        raise UserError(f"it has {num_layers} layers, and drafthead implements EAGLE-1 heads with one.")
    for section in (saved, layer, nested):
        published.refuse_unknown_keys(section, also_known=() if is_eagle3 else _EAGLE3_PARTS)
    layer_types = (layer.get("layer_types") or [])[:num_layers]  # the config may list all of the target's layers
    shared: dict[str, Any] = published.read_layer_config(layer | {"layer_types": layer_types}, tensors) | {
        "target": published.read_target(saved),
        "qkv_bias": published.has_qkv_bias(tensors),
        "fc_bias": "fc.bias" in tensors,
        "sliding_window": _read_window(layer, layer_types),
    }
    if not is_eagle3:
        return EagleConfig(**shared), tensors

    # A flag may be in any of the three sections, and the most specific section wins.
    flags = {key: value for section in (layer, saved, nested) for key, value in section.items() if value is not None}
    config = Eagle3Config(
        **shared,
        num_layers=num_layers,
        fc_norm="fc_norm.0.weight" in tensors,
        norm_before_fc="input_norm.weight" in tensors,
        qk_norm="layer.q_norm.weight" in tensors,
        norm_output=published.read_switch(flags, "norm_output"),
        norm_before_residual=published.read_switch(flags, "norm_before_residual"),
        target_hidden_size=flags.get("target_hidden_size"),
        taps=_read_taps(saved, flags) if taps is None else list(taps),
        draft_vocab_size=published.read_draft_vocabulary(tensors, flags.get("draft_vocab_size"), shared["vocab_size"]),
    )
    published.check_tap_count(config, config.num_taps, tensors)
    return config, tensors


def _renumbered(tensors: Tensors, old_list: str, new_list: str, shift: int) -> Tensors:
    """Rename a list of modules, and add `shift` to each one's number."""
    pattern = re.compile(rf"^{old_list}\.(\d+)")
    return {pattern.sub(lambda found: f"{new_list}.{int(found[1]) + shift}", name): x for name, x in tensors.items()}


def _read_window(layer: dict[str, Any], layer_types: list[str]) -> int | None:
    """Return the sliding window. Qwen's configs state one even if they do not use it."""
    if len(set(layer_types)) > 1:
        raise UserError(
            "only some of its layers have a sliding window, which drafthead does not implement for EAGLE-3. Give them "
            "all the same layer_types in config.json."
        )
    slides = "sliding_attention" in layer_types if layer_types else layer.get("use_sliding_window", True)
    return (layer.get("sliding_window") or None) if slides else None


def _read_taps(saved: dict[str, Any], flags: dict[str, Any]) -> list[int] | None:
    """Return the taps that the config lists, or None if it lists none.

    The top-level list names the layers whose input is read, as we do. The list in `eagle_config` names the layers
    whose output is read:

    top-level   nested      taps
    2, 8, 13                2, 8, 13
                1, 7, 12    2, 8, 13
    1, 7, 12    1, 7, 12    2, 8, 13    here the top-level list is a copy of the nested one

    DeepSpec's `target_layer_ids` and TorchSpec's top-level list also name layers by their output.
    """
    by_input, by_output = saved.get(TAPS_KEY), (saved.get("eagle_config") or {}).get(TAPS_KEY)
    by_output = by_output or saved.get("target_layer_ids") or (by_input if "_torchspec_version" in saved else None)
    if by_output and (not by_input or by_input == by_output):
        by_input = [layer + 1 for layer in by_output]
    count = len(by_input) if by_input else 3
    if flags.get("num_aux_hidden_states", count) != count:
        raise UserError(
            f"num_aux_hidden_states is {flags['num_aux_hidden_states']}, but {TAPS_KEY} does not list that many "
            "layers. Give them with --taps."
        )
    return by_input or None


def llama_config(config: EagleConfig, format: str, target: ExportTarget) -> dict[str, Any]:
    """Return the config of the head's layers. vLLM applies a window only to the layers that `layer_types` names."""
    keys: dict[str, Any] = {"model_type": "llama", "num_hidden_layers": config.num_layers}
    if config.sliding_window:
        keys["layer_types"] = ["sliding_attention"] * config.num_layers
        keys |= {"sliding_window": config.sliding_window, "use_sliding_window": True}
    return published.write_layer_config(config, format, keys, target)


def write_eagle(config: EagleConfig, tensors: Tensors, format: str, target: ExportTarget) -> ExportedHead:
    if config.fc_bias and format != "sglang":
        raise cannot_express(format, "fc_bias. Use --format sglang")
    _check_layer(config, format)
    config, tensors = pad_attention_heads(config, tensors)
    layer = llama_config(config, format, target)
    tensors = with_llama_names(tensors, "layers.0")
    if format == "vllm":
        layer = _with_target_layer_count(layer, config, target) if config.sliding_window else layer
        return ExportedHead(config, {"architectures": ["LlamaForCausalLM"], **layer, "bias": False}, tensors)
    note_ignored_window(config, "SGLang")
    # SGLang's `fc` always has a bias. The "bias" key is left out, since Llama layers read it as an attention bias.
    tensors.setdefault("fc.bias", tensors["fc.weight"].new_zeros(config.hidden_size))
    return ExportedHead(config, {"architectures": ["LlamaForCausalLMEagle"], **layer}, tensors)


def _with_target_layer_count(layer: dict[str, Any], config: EagleConfig, target: ExportTarget) -> dict[str, Any]:
    """vLLM numbers a head's layers after the target's, and needs that offset to read an EAGLE-1 head's window."""
    try:
        return layer | {"target_layer_count": target.num_layers}
    except UnavailableError:
        logger.warning(
            "note: the head's sliding window is left out, since vLLM needs the target's number of layers for it. "
            "Export again when %s can be reached.",
            target.model,
        )
        return llama_config(replace(config, sliding_window=None), "vllm", target)


def write_eagle3(config: Eagle3Config, tensors: Tensors, format: str, target: ExportTarget) -> ExportedHead:
    check_eagle3(config, format)
    config, tensors = pad_attention_heads(config, tensors)
    layer = llama_config(config, format, target)
    saved = {"architectures": ["LlamaForCausalLMEagle3"], **layer, **eagle3_keys(config)}
    if format == "sglang" and config.taps is not None and config.taps != default_taps(target.num_layers):
        saved["eagle_config"] = {TAPS_KEY: [tap - 1 for tap in config.taps]}  # it names layers by their output
    if format == "sglang" and config.num_layers > 1:
        logger.warning("note: older releases of SGLang refuse an EAGLE-3 head with more than one layer.")
    tensors = with_llama_names(tensors, "midlayer" if config.num_layers == 1 else "layers.0")
    tensors = published.write_draft_vocabulary(tensors, config.vocab_size, always_mapped=format == "sglang")
    return ExportedHead(config, saved, tensors)


def note_ignored_window(config: EagleConfig, engine: str) -> None:
    """Say that this engine lets the head attend to the whole text, if the head has a sliding window."""
    if config.sliding_window:
        logger.warning(
            "note: %s has no sliding window for this kind of head, so the head's window of %d tokens is not applied "
            "there. On longer texts fewer drafts may be accepted. The output is unaffected.",
            engine, config.sliding_window,
        )  # fmt: skip


def _check_layer(config: EagleConfig, format: str) -> None:
    if config.qkv_bias:
        raise cannot_express(format, "qkv_bias")
    if config.qk_norm:
        raise cannot_express(format, "qk_norm in a Llama layer. Use --format drafthead, or the head's original files")
    if format == "sglang" and config.own_embedding and config.hidden_size != config.feature_size:
        raise cannot_express(
            format, "a head that is not as wide as its target, since SGLang uses the target's embedding"
        )


def check_eagle3(config: Eagle3Config, format: str) -> None:
    """Refuse an EAGLE-3 head that the format's loader could not run."""
    if config.fc_bias:
        raise cannot_express(format, "fc_bias")
    _check_layer(config, format)
    if config.num_taps != 3:
        raise cannot_express(format, f"{config.num_taps} taps; it takes 3")
    if format == "sglang" and config.norm_before_residual:
        raise cannot_express(
            format, "norm_before_residual. Use --format vllm, or train with head.norm_before_residual=false"
        )
    # SGLang's releases disagree on whether to add 1 to listed layer ids, unless the first id is 1 (our tap 2).
    if format == "sglang" and config.taps is not None and config.taps[0] != 2:
        raise cannot_express(format, f"taps {config.taps} reliably; its first tap must be 2. Use --format vllm")


def eagle3_keys(config: Eagle3Config) -> dict[str, Any]:
    """Return the config keys that are particular to EAGLE-3. Every flag is included, since tools' defaults differ."""
    keys: dict[str, Any] = {flag: getattr(config, flag) for flag in NORM_FLAGS}
    keys |= {"draft_vocab_size": config.draft_vocab_size, "target_hidden_size": config.feature_size}
    return keys if config.taps is None else keys | {TAPS_KEY: config.taps}


def pad_attention_heads(config: _Config, tensors: Tensors) -> tuple[_Config, Tensors]:
    """Add attention heads of zeros until their number divides the hidden size, as `LlamaConfig` requires.

    Such heads add nothing to the result. For example, at a hidden size of 5120, 4 KV heads with 6 query heads each
    become 4 KV heads with 8 query heads each.
    """
    kv_heads, group = config.num_kv_heads, config.num_q_heads // config.num_kv_heads
    choices = [
        (wider_kv, wider_group)
        for wider_kv in range(kv_heads, 2 * kv_heads + 1)
        for wider_group in range(group, 2 * group + 1)
        if config.hidden_size % (wider_kv * wider_group) == 0
    ]
    if not choices:
        return config, tensors  # LlamaConfig will refuse it
    wider_kv, wider_group = min(choices, key=lambda choice: choice[0] * choice[1])

    def pad(rows: Tensor, heads_per_kv: int, extra_per_kv: int) -> Tensor:
        by_head = rows.unflatten(0, (kv_heads, heads_per_kv, config.head_dim))
        return F.pad(by_head, (0, 0, 0, 0, 0, extra_per_kv, 0, wider_kv - kv_heads)).flatten(0, 2)

    padded: Tensors = {}
    for layer in ("layer", *(f"later_layers.{index}" for index in range(config.num_layers - 1))):
        q, k, v, o = (f"{layer}.{letter}_proj.weight" for letter in "qkvo")
        padded |= {k: pad(tensors[k], 1, 0), v: pad(tensors[v], 1, 0)}
        padded |= {q: pad(tensors[q], group, wider_group - group), o: pad(tensors[o].T, group, wider_group - group).T}
    return replace(config, num_q_heads=wider_kv * wider_group, num_kv_heads=wider_kv), tensors | padded


def with_llama_names(tensors: Tensors, layer: str) -> Tensors:
    """Rename our tensors as Llama does, with `layer` as the name of the first layer."""
    replacements = {
        r"\.(?=[qkvo]_proj)": ".self_attn.",
        r"\.(?=(gate|up|down)_proj)": ".mlp.",
        r"^(layer\.|(?=input_layernorm|hidden_norm))": f"{layer}.",
    }
    return published.rename_tensors(_renumbered(tensors, "later_layers", "layers", 1), replacements)
