"""Reading published DFlash and DSpark heads. Their tensors have our names; their configs come in four layouts.

                taps                                        the block's and DSpark's keys
z-lab           dflash_config.target_layer_ids + 1          at the top level or in dflash_config
SpecForge       the same                                    the same
DeepSpec        target_layer_ids + 1                        at the top level
speculators     aux_hidden_state_layer_ids                  at the top level, the layers' in transformer_layer_config
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from ...base.errors import UserError
from ..config import HeadConfig, default_block_taps
from .foreign_keys import refuse_unknown_keys
from .foreign_parts import Tensors, convert_draft_vocabulary, foreign_target, layer_settings

_ARCHITECTURES = ("DFlashDraftModel", "DFlashSpeculator", "DSparkDraftModel", "DSparkSpeculator", "Qwen3DSparkModel")
# Relatives that are not implemented, and the names and keys that give them away. LiLiCorr may have DFlash2's keys.
_RELATIVES = {"LiLiCorr": r"lilicorr", "DFlash2": r"dflash2|^conv_kernel_size$|^selector_rank$", "Domino": r"domino"}
_KEYS = (
    "dflash_config", "num_hidden_layers", "block_size", "target_layer_ids", "aux_hidden_state_layer_ids",
    "sample_from_anchor", "dspark_bonus_anchor", "is_causal", "causal", "sliding_window_non_causal", "use_swa",
    "swa_window_size", "projector_type", "markov_rank", "markov_head_type", "enable_confidence_head",
    "confidence_head_with_markov",
)  # fmt: skip
_FOR_TRAINING = ("num_anchors", "max_anchors", "confidence_head_alpha", "loss_decay_gamma", "mask_token")
_FIXED = {"is_neox_style": True, "rope_is_neox_style": True, "input_embedding_scale": 1.0, "output_multiplier": 1.0}
_SPECULATORS_DEFAULTS: dict[str, dict[str, Any]] = {
    "dflash": {"block_size": 8},
    "dspark": {"block_size": 8, "markov_rank": 256, "enable_confidence_head": True},
}


def is_block_layout(saved: dict[str, Any]) -> bool:
    has_block_keys = "dflash_config" in saved or {"block_size", "num_target_layers"} <= saved.keys()
    return has_block_keys or any(re.search("dflash|dspark|lilicorr", name, re.I) for name in _names(saved))


def check_block_kind(saved: dict[str, Any]) -> None:
    """Refuses, by name, the kinds that are not implemented."""
    settings = _settings(saved)
    signs = [*_names(saved), str(settings.get("projector_type")), *(key for key, value in settings.items() if value)]
    for name, pattern in _RELATIVES.items():
        if any(re.search(pattern, sign, re.I) for sign in signs):
            raise UserError(f"it is a {name} head, which drafthead does not implement. Use a DFlash or DSpark head.")
    if settings.get("markov_rank") and (kind := str(settings.get("markov_head_type", "vanilla")).lower()) != "vanilla":
        raise UserError(f"its Markov head is of type {kind!r}, and drafthead implements only vanilla.")
    allowed = {
        "speculators_model_type": (None, "dflash", "dspark"),
        "projector_type": (None, "dflash", "dspark"),
        "architectures": (None, [], *([name] for name in _ARCHITECTURES)),
    }
    for key, values in allowed.items():
        if settings.get(key) not in values:
            raise UserError(f"{key} {settings[key]!r} is not supported. Use a DFlash or DSpark head of Qwen3 layers.")


def convert_block(saved: dict[str, Any], tensors: Tensors, taps: Sequence[int] | None) -> tuple[HeadConfig, Tensors]:
    for section in _sections(saved):
        refuse_unknown_keys(section, also_known=(*_KEYS, *_FOR_TRAINING), also_fixed=_FIXED)
    settings = _settings(saved)
    layer_types = _layer_types(settings)
    slides = "sliding_attention" in layer_types
    markov_rank = settings.get("markov_rank", 0)
    has_confidence = settings.get("enable_confidence_head", "confidence_head.proj.weight" in tensors)
    # DeepSpec's "DFlash" is a DSpark without those two heads, and like it drafts from the anchor's row.
    is_named_dspark = any("dspark" in name.lower() for name in [*_names(saved), settings.get("projector_type", "")])
    from_anchor = is_named_dspark and not settings.get("dspark_bonus_anchor")
    config = HeadConfig(
        head_type="dspark" if markov_rank or has_confidence else "dflash",
        **layer_settings(settings),
        draft_vocab_size=convert_draft_vocabulary(tensors, settings.get("draft_vocab_size"), settings["vocab_size"]),
        target_hidden_size=settings.get("target_hidden_size"),
        target=foreign_target(saved),
        taps=_taps(settings) if taps is None else list(taps),
        own_embedding="embed_tokens.weight" in tensors,
        layer_types=layer_types,
        sliding_window=settings.get("swa_window_size", settings.get("sliding_window")) if slides else None,
        window_from_anchor=slides and "speculators_model_type" in saved,
        causal=_causal(settings, slides),
        block_size=settings["block_size"],
        mask_token_id=settings["mask_token_id"],
        sample_from_anchor=settings.get("sample_from_anchor", from_anchor),
        markov_rank=markov_rank,
        confidence_head=has_confidence,
        confidence_head_with_markov=has_confidence and settings.get("confidence_head_with_markov", markov_rank > 0),
    )
    return config, tensors


def _names(saved: dict[str, Any]) -> list[str]:
    return [str(name) for name in (*(saved.get("architectures") or ()), saved.get("speculators_model_type")) if name]


def _sections(saved: dict[str, Any]) -> list[dict[str, Any]]:
    return [saved.get("transformer_layer_config") or {}, saved, saved.get("dflash_config") or {}]


def _settings(saved: dict[str, Any]) -> dict[str, Any]:
    """All keys that have a value, in one place. The most specific section wins."""
    given = {key: value for section in _sections(saved) for key, value in section.items() if value is not None}
    defaults = _SPECULATORS_DEFAULTS.get(saved.get("speculators_model_type") or "", {})
    return defaults | given | {"architectures": saved.get("architectures")}  # the layers' are the target's


def _taps(settings: dict[str, Any]) -> list[int]:
    if by_input := settings.get("aux_hidden_state_layer_ids"):
        return by_input
    if by_output := settings.get("target_layer_ids"):
        return [layer + 1 for layer in by_output]
    if "num_target_layers" not in settings:
        raise UserError("config.json does not say which of the target's layers it reads. Give them with --taps.")
    return default_block_taps(settings["num_target_layers"], settings["num_hidden_layers"])


def _layer_types(settings: dict[str, Any]) -> list[Any]:
    count, listed = settings["num_hidden_layers"], settings.get("layer_types")
    if not 0 < count <= 256 or (listed and len(listed) != count):
        raise UserError(f"num_hidden_layers is {count}. It must be from 1 to 256, and layer_types must list as many.")
    if settings.get("use_swa") and "sliding_attention" not in (listed or ()):
        return ["sliding_attention"] * count
    first_sliding = settings.get("max_window_layers", count) if settings.get("use_sliding_window") else count
    return listed or ["full_attention" if index < first_sliding else "sliding_attention" for index in range(count)]


def _causal(settings: dict[str, Any], slides: bool) -> bool | None:
    """None leaves it to each layer's type."""
    stated = settings.get("is_causal", settings.get("causal"))
    swa_by_flag_alone = settings.get("use_swa") and "sliding_attention" not in settings.get("layer_types", ())
    if stated is None and slides and (settings.get("sliding_window_non_causal") or swa_by_flag_alone):
        return False
    return stated
