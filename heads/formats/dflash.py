"""The DFlash layout, in which vLLM and SGLang load DFlash and DSpark heads.

It is a Qwen3 config with further keys, and most of its tensors have our names. Each trainer has its own variant:

    trainer         taps                                    where the keys of the block and of DSpark are
    z-lab           dflash_config.target_layer_ids + 1      at the top level or in dflash_config
    SpecForge       dflash_config.target_layer_ids + 1      at the top level or in dflash_config
    AngelSlim       dflash_config.target_layer_ids + 1      at the top level
    Model-Optimizer dflash_config.target_layer_ids + 1      at the top level or in dflash_config
    TorchSpec       target_layer_ids + 1                    at the top level
    DeepSpec        target_layer_ids + 1                    at the top level
    speculators     aux_hidden_state_layer_ids              at the top level; see speculators.py
"""

from __future__ import annotations

import logging
import re
from collections.abc import Sequence
from typing import Any

import torch

from ...base.errors import UserError
from ..block import DFlashConfig, DSparkConfig, default_block_taps
from . import published
from .export_target import EMBEDDING, OUTPUT_LAYER, ExportTarget
from .published import ExportedHead, Tensors, cannot_express
from .shapes import agreed_size, count_modules, size_of

logger = logging.getLogger(__name__)

# This matches the classes with Qwen3's layers, such as DFlashDraftModel, QwenDFlashDraftModel and Qwen3DSparkModel.
_ARCHITECTURE = re.compile(r"(Qwen3?)?(DFlash|DSpark)(DraftModel|Model|Speculator)")
# These replacements turn TorchSpec's and Model-Optimizer's tensor names into ours.
_OUR_NAMES = {
    r"^context_proj\.": "fc.",
    r"^context_norm\.": "hidden_norm.",
    r"^final_norm\.": "norm.",
    r"^(?=markov_w[12]\.)": "markov_head.",
    r"^confidence_proj\.": "confidence_head.proj.",
}
# These related methods are not implemented. Each pattern matches the architecture names and the keys that identify
# one. LiLiCorr comes first, since it may have DFlash2's keys too.
_RELATIVES = {
    "LiLiCorr": r"lilicorr",
    "DFlash2": r"dflash2|^conv_kernel_size$|^selector_rank$",
    "Domino": r"domino",
    "DFlare": r"dflare",
}
# These keys are accepted in addition to those that every layout accepts.
_KEYS = (
    "dflash_config", "block_size", "aux_hidden_state_layer_ids",
    "sample_from_anchor", "dspark_bonus_anchor", "is_causal", "causal", "sliding_window_non_causal", "use_swa",
    "swa_window_size", "projector_type", "markov_rank", "markov_head_type", "enable_confidence_head",
    "confidence_head_with_markov", "use_confidence_head", "confidence_head_bias", "attention_mode", "attention_modes",
)  # fmt: skip
_FOR_TRAINING = (
    "num_anchors", "max_anchors", "confidence_head_alpha", "loss_decay_gamma", "mask_token", "training_mode",
    "prefix_weight_base",
)  # fmt: skip
_FIXED = {
    "is_neox_style": True, "rope_is_neox_style": True, "input_embedding_scale": 1.0, "output_multiplier": 1.0,
    "confidence_head_input": "post_norm",
}  # fmt: skip
_EMPTY_MARKOV_RANK = 32
_LOADERS = {"sglang": "SGLang", "speculators": "speculators"}


def matches(saved: dict[str, Any]) -> bool:
    names_taps = saved.keys() & {"num_target_layers", "target_layer_ids"}
    has_block_keys = "dflash_config" in saved or ("block_size" in saved and bool(names_taps))
    return has_block_keys or any(re.search("dflash|dspark|dflare|lilicorr", name, re.I) for name in _names(saved))


def check_supported(saved: dict[str, Any], defaults: dict[str, Any] | None = None) -> None:
    """Refuse the variants that are not implemented. This needs only the config, so it runs before weights download."""
    settings = (defaults or {}) | _settings(saved)
    clues = [*_names(saved), str(settings.get("projector_type")), *(key for key, value in settings.items() if value)]
    for name, pattern in _RELATIVES.items():
        if any(re.search(pattern, clue, re.I) for clue in clues):
            raise UserError(f"it is a {name} head, which drafthead does not implement. Use a DFlash or DSpark head.")
    if settings.get("markov_rank") and (kind := str(settings.get("markov_head_type", "vanilla")).lower()) != "vanilla":
        raise UserError(f"its Markov head is of type {kind!r}, and drafthead implements only vanilla.")
    allowed = {
        "speculators_model_type": (None, "dflash", "dspark"),
        "projector_type": (None, "dflash", "dspark"),
    }
    unsupported = [(key, settings[key]) for key, values in allowed.items() if settings.get(key) not in values]
    classes = settings["architectures"] or ()
    unsupported += [("architecture", name) for name in classes if not _ARCHITECTURE.fullmatch(name)]
    # These two modes only restate whether there are fewer KV heads than query heads.
    modes = settings.get("attention_modes") or [settings.get("attention_mode", "gqa")]
    unsupported += [("attention_mode", mode) for mode in modes if mode.lower() not in ("gqa", "mha")]
    for key, value in unsupported:
        raise UserError(f"{key} {value!r} is not supported. Use a DFlash or DSpark head of Qwen3 layers.")


def read(
    saved: dict[str, Any], tensors: Tensors, taps: Sequence[int] | None, defaults: dict[str, Any] | None = None
) -> tuple[DFlashConfig, Tensors]:
    """Convert a published config and its tensors to ours. `defaults` stand in for keys that the config lacks."""
    settings = (defaults or {}) | _settings(saved)
    tensors = published.with_our_names(tensors, _OUR_NAMES)
    markov_places = [("markov_w1.weight", 1), ("markov_w2.weight", 1)]
    markov_rank = agreed_size(tensors, *markov_places, stated=settings.get("markov_rank")) or 0
    # DeepSpec's "DFlash" is a DSpark head without the Markov and confidence heads, so it drafts from the anchor too.
    # TorchSpec's DSpark may be named DFlash.
    names = [*_names(saved), settings.get("projector_type", "")]
    is_dspark = markov_rank > 0 or any("dspark" in name.lower() for name in names)
    known = (*_KEYS, *_FOR_TRAINING, *(["shift_label"] if is_dspark else []))
    for section in _sections(saved):
        published.refuse_unknown_keys(section, also_known=known, also_fixed=_FIXED)
    if published.has_qkv_bias(tensors):
        raise UserError("a DFlash or DSpark head cannot have qkv_bias.")
    if "block_size" not in settings:
        raise UserError('config.json lacks block_size. Add the one that it was trained with, as in "block_size": 16.')
    layer_types = _layer_types(settings, count_modules(tensors, "layers"))
    slides = "sliding_attention" in layer_types
    layer = published.read_layer_config(settings | {"layer_types": layer_types}, tensors)
    feature_size = settings.get("target_hidden_size", layer["hidden_size"])
    num_taps = (size_of(tensors, "fc.weight", 1) or 0) // feature_size or len(layer_types)
    config = DFlashConfig(
        **layer,
        draft_vocab_size=published.read_draft_vocabulary(
            tensors, settings.get("draft_vocab_size"), layer["vocab_size"]
        ),
        target_hidden_size=settings.get("target_hidden_size"),
        target=published.read_target(saved),
        taps=_read_taps(settings, num_taps) if taps is None else list(taps),
        layer_types=layer_types,
        sliding_window=settings.get("swa_window_size", settings.get("sliding_window")) if slides else None,
        causal=_causal(settings, slides),
        block_size=settings["block_size"],
        mask_token_id=settings["mask_token_id"],
        sample_from_anchor=settings.get("sample_from_anchor", is_dspark and not settings.get("dspark_bonus_anchor")),
    )
    published.check_tap_count(config, len(config.taps or ()), tensors)
    confidence_inputs = size_of(tensors, "confidence_head.proj.weight", 1) or 0
    if confidence_inputs and settings.get("confidence_head_bias") is False:
        tensors.setdefault("confidence_head.proj.bias", tensors["confidence_head.proj.weight"].new_zeros(1))
    if markov_rank or confidence_inputs:
        config = DSparkConfig(
            **vars(config),
            markov_rank=markov_rank,
            confidence_head=confidence_inputs > 0,
            confidence_head_with_markov=markov_rank > 0 and confidence_inputs > config.hidden_size,
        )
    return config, tensors


def _names(saved: dict[str, Any]) -> list[str]:
    names = (*(saved.get("architectures") or ()), saved.get("speculators_model_type"), saved.get("model_type"))
    return [str(name) for name in names if name]


def _sections(saved: dict[str, Any]) -> list[dict[str, Any]]:
    return [saved.get("transformer_layer_config") or {}, saved, saved.get("dflash_config") or {}]


def _settings(saved: dict[str, Any]) -> dict[str, Any]:
    """Merge the keys that have a value into one dictionary. The most specific section wins."""
    given = {key: value for section in _sections(saved) for key, value in section.items() if value is not None}
    return given | {"architectures": saved.get("architectures")}  # the layers' section gives the target's class


def _read_taps(settings: dict[str, Any], count: int) -> list[int]:
    if by_input := settings.get("aux_hidden_state_layer_ids"):
        return by_input
    if by_output := settings.get("target_layer_ids"):
        return [layer + 1 for layer in by_output]
    # TorchSpec has the first of these keys, and uses the second for the number of taps.
    num_layers = settings.get("target_num_hidden_layers", settings.get("num_target_layers"))
    if num_layers is None:
        raise UserError("config.json does not say which of the target's layers it reads. Give them with --taps.")
    return default_block_taps(num_layers, count)


def _layer_types(settings: dict[str, Any], count: int) -> list[Any]:
    """Return the types of the head's `count` layers. The config may list more, if the list is its target's."""
    listed = (settings.get("layer_types") or [])[:count]
    if not count:
        raise UserError("its weights have no tensor of layers.0. Copy or download it again.")
    if listed and len(listed) < count:
        raise UserError(f"it has {count} layers, but layer_types lists {len(listed)}. List one type per layer.")
    if settings.get("use_swa") and "sliding_attention" not in listed:
        return ["sliding_attention"] * count
    first_sliding = settings.get("max_window_layers", count) if settings.get("use_sliding_window") else count
    return listed or ["full_attention" if index < first_sliding else "sliding_attention" for index in range(count)]


def _causal(settings: dict[str, Any], slides: bool) -> bool | None:
    """Return whether attention within the block is causal, or None if that depends on the type of each layer."""
    stated = settings.get("is_causal", settings.get("causal"))
    swa_by_flag_alone = settings.get("use_swa") and "sliding_attention" not in settings.get("layer_types", ())
    if stated is None and slides and (settings.get("sliding_window_non_causal") or swa_by_flag_alone):
        return False
    return stated


def write(config: DFlashConfig, tensors: Tensors, format: str, target: ExportTarget) -> ExportedHead:
    """Write z-lab's variant for DFlash and DeepSpec's for DSpark."""
    if format == "sglang":
        _check_for_sglang(config, target)
    config, tensors = prepare(config, tensors, format, target)
    in_both_places = {  # some releases look for these at the top level, and others in dflash_config
        "mask_token_id": config.mask_token_id,
        "target_layer_ids": [tap - 1 for tap in config.taps or ()],  # these ids name layers by their output
    }
    saved = {
        "architectures": ["Qwen3DSparkModel" if isinstance(config, DSparkConfig) else "DFlashDraftModel"],
        **qwen3_config(config, format, target),
        "block_size": config.block_size,
        "sample_from_anchor": config.sample_from_anchor,
        **in_both_places,
        "dflash_config": in_both_places | ({} if config.causal is None else {"causal": config.causal}),
        **dspark_keys(config),
    }
    # Only SGLang needs this key, so an export for vLLM works even if the target is unavailable.
    if target.family is not None or format == "sglang":
        saved["num_target_layers"] = target.num_layers
    if config.draft_vocab_size is not None and format == "vllm":
        saved["draft_vocab_size"] = config.draft_vocab_size
    if config.target_hidden_size is not None:
        saved["target_hidden_size"] = config.target_hidden_size
    return ExportedHead(config, saved, tensors)


def _check_for_sglang(config: DFlashConfig, target: ExportTarget) -> None:
    if config.draft_vocab_size not in (None, config.vocab_size):
        raise cannot_express(
            "sglang",
            f"a draft vocabulary of {config.draft_vocab_size} tokens, since SGLang drafts blocks with the target's "
            "output layer. Use --format vllm, or train with head.draft_vocab_size=null",
        )
    taps, last = config.taps or [], target.num_layers - 1
    if taps[0] == 0 or taps[-1] == target.num_layers:
        raise cannot_express("sglang", f"taps {taps}; they must be from 1 to {last}. Use --format vllm")


def prepare(config: DFlashConfig, tensors: Tensors, format: str, target: ExportTarget) -> tuple[DFlashConfig, Tensors]:
    """Return the head as the format's loader needs it, or refuse it. The speculators layout shares this step."""
    taps = config.taps or []
    if taps != sorted(set(taps)):
        raise cannot_express(format, f"taps {taps}, since other engines read each layer once, from shallow to deep")
    if format != "vllm" and config.hidden_size != config.feature_size:
        raise cannot_express(format, "a head that is not as wide as its target. Use --format vllm")
    is_plain_dflash = not isinstance(config, DSparkConfig) and not config.sample_from_anchor
    if not is_plain_dflash and not config.markov_rank:
        config, tensors = with_empty_markov_head(config, tensors)
    tensors = published.write_draft_vocabulary(tensors, config.vocab_size)
    if format != "vllm":
        tensors = _without_copies_of_the_target(tensors, format, target)
    note_other_window(config, format)
    return config, tensors


def note_other_window(config: DFlashConfig, format: str) -> None:
    """Say so if the format's engine starts a sliding window at another row than the head was trained with."""
    if config.has_sliding_layers and config.window_from_anchor != (format == "speculators"):
        logger.warning(
            "note: %s counts a sliding window from another row of the block than this head does. Beyond %s tokens its "
            "drafts may differ a little. The output is unaffected.",
            format, config.sliding_window,
        )  # fmt: skip


def with_empty_markov_head(config: DFlashConfig, tensors: Tensors) -> tuple[DSparkConfig, Tensors]:
    """Turn the head into a DSpark head whose Markov head is all zeros, and so changes no logit.

    Other engines draft from the anchor's row only for DSpark, and their DSpark always has a Markov head.
    """
    vocab_size, like = config.vocab_size or 0, tensors["fc.weight"]
    zeros = {
        "markov_head.markov_w1.weight": like.new_zeros(vocab_size, _EMPTY_MARKOV_RANK),
        "markov_head.markov_w2.weight": like.new_zeros(config.draft_vocab_size or vocab_size, _EMPTY_MARKOV_RANK),
    }
    settings: dict[str, Any] = vars(config) | {"markov_rank": _EMPTY_MARKOV_RANK}
    return DSparkConfig(**settings), tensors | zeros


def _without_copies_of_the_target(tensors: Tensors, format: str, target: ExportTarget) -> Tensors:
    """Drop the head's embedding and full-size output layer if they equal the target's, and otherwise refuse them.

    SGLang and speculators silently use the target's in their place. DeepSpec's heads hold copies of both.
    """
    replaced = {EMBEDDING: target.read_embedding}
    if "d2t" not in tensors:
        replaced[OUTPUT_LAYER] = target.read_output_layer
    for name, read_targets in replaced.items():
        if name in tensors and not torch.equal(tensors[name].bfloat16(), read_targets().bfloat16()):
            raise UserError(
                f"the head has its own {name}, and {_LOADERS[format]} would use the target's. Use --format vllm."
            )
    return {name: tensor for name, tensor in tensors.items() if name not in replaced}


def qwen3_config(config: DFlashConfig, format: str, target: ExportTarget) -> dict[str, Any]:
    slides = config.has_sliding_layers
    keys: dict[str, Any] = {
        "model_type": "qwen3",
        "num_hidden_layers": len(config.layer_types),
        "layer_types": config.layer_types,
        "use_sliding_window": slides,  # without it, Qwen3Config drops the window
        "sliding_window": config.sliding_window if slides else None,
        "attention_bias": False,
    }
    if config.causal is not None:
        keys["is_causal"] = config.causal
    return published.write_layer_config(config, format, keys, target)


def dspark_keys(config: DFlashConfig) -> dict[str, Any]:
    if not isinstance(config, DSparkConfig):
        return {}
    return {
        "markov_rank": config.markov_rank,
        "markov_head_type": "vanilla",
        "enable_confidence_head": config.confidence_head,
        "confidence_head_with_markov": config.confidence_head_with_markov,
    }
