"""DFlash and DSpark in the layouts that vLLM, SGLang and speculators load. All use our own tensor names."""

from __future__ import annotations

import logging
from dataclasses import replace
from typing import Any

import torch

from ...base.errors import UserError
from ..config import HeadConfig
from .export_target import EMBEDDING, OUTPUT_LAYER, ExportTarget
from .foreign_parts import Tensors
from .layout_parts import HeadLayout, layer_config, speculators_config, with_vocabulary_maps

logger = logging.getLogger(__name__)
_EMPTY_MARKOV_RANK = 32
_LOADERS = {"sglang": "SGLang", "speculators": "speculators"}


def to_block_layout(config: HeadConfig, tensors: Tensors, format: str, target: ExportTarget) -> HeadLayout:
    if problem := _inexpressible(config, format, target):
        raise UserError(f"the {format} layout cannot express {problem}.")
    config, tensors = _as_a_published_kind(config, tensors)
    tensors = with_vocabulary_maps(tensors, config.vocab_size)
    if (config.draft_vocab_size or config.vocab_size) == config.vocab_size:  # the loaders then have no place for maps
        tensors = {name: tensor for name, tensor in tensors.items() if name not in ("d2t", "t2d")}
    if format != "vllm":
        tensors = _without_copies_of_the_target(tensors, format, target)
    _note_differences(config, format)
    saved = _nested(config, target) if format == "speculators" else _flat(config, format, target)
    return HeadLayout(config, saved, tensors)


def _inexpressible(config: HeadConfig, format: str, target: ExportTarget) -> str | None:
    taps = config.taps or []
    if taps != sorted(set(taps)):
        return f"taps {taps}, since other engines read each layer once, from shallow to deep"
    if format != "vllm" and config.hidden_size != config.feature_size:
        return "a head that is not as wide as its target. Use --format vllm"
    if format == "speculators" and config.causal and "full_attention" in config.layer_types:
        return "full layers that are causal within the block. Use --format vllm"
    if format != "sglang":
        return None
    if config.draft_vocab_size not in (None, config.vocab_size):
        return (
            f"a draft vocabulary of {config.draft_vocab_size} tokens, since SGLang drafts blocks with the target's "
            "output layer. Use --format vllm, or train with head.draft_vocab_size=null"
        )
    if taps[0] == 0 or taps[-1] == target.num_layers:
        return f"taps {taps}; they must be from 1 to {target.num_layers - 1}. Use --format vllm"
    return None


def _as_a_published_kind(config: HeadConfig, tensors: Tensors) -> tuple[HeadConfig, Tensors]:
    """Engines draft from the anchor's row only for DSpark, which needs a Markov head. One of zeros adds nothing."""
    if config.markov_rank or (config.head_type == "dflash" and not config.sample_from_anchor):
        return config, tensors
    vocab_size, like = config.vocab_size or 0, tensors["fc.weight"]
    zeros = {
        "markov_head.markov_w1.weight": like.new_zeros(vocab_size, _EMPTY_MARKOV_RANK),
        "markov_head.markov_w2.weight": like.new_zeros(config.draft_vocab_size or vocab_size, _EMPTY_MARKOV_RANK),
    }
    return replace(config, head_type="dspark", markov_rank=_EMPTY_MARKOV_RANK), tensors | zeros


def _without_copies_of_the_target(tensors: Tensors, format: str, target: ExportTarget) -> Tensors:
    """These loaders put the target's embedding and whole output layer in place of a head's own, in silence.

    DeepSpec's heads hold copies of both, which can go. Any others are refused.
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


def _note_differences(config: HeadConfig, format: str) -> None:
    if "sliding_attention" not in config.layer_types:
        return
    if config.window_from_anchor != (format == "speculators"):
        logger.warning(
            "note: %s counts a sliding window from another row of the block than this head does. Beyond %s tokens its "
            "drafts may differ a little. The output is unaffected.",
            format, config.sliding_window,
        )  # fmt: skip
    is_mixed = len({view.causal for view in config.block_views}) > 1
    if format == "speculators" and config.head_type == "dflash" and is_mixed:
        logger.warning("note: vLLM makes this layout's full layers causal too. To serve it, use --format vllm.")


def _qwen3_config(config: HeadConfig, format: str, target: ExportTarget) -> dict[str, Any]:
    slides = "sliding_attention" in config.layer_types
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
    return layer_config(config, format, target, keys)


def _dspark_keys(config: HeadConfig) -> dict[str, Any]:
    if config.head_type != "dspark":
        return {}
    return {
        "markov_rank": config.markov_rank,
        "markov_head_type": "vanilla",
        "enable_confidence_head": config.confidence_head,
        "confidence_head_with_markov": config.confidence_head_with_markov,
    }


def _flat(config: HeadConfig, format: str, target: ExportTarget) -> dict[str, Any]:
    """z-lab's layout for DFlash and DeepSpec's for DSpark. Releases look for some keys in either place."""
    in_both_places = {
        "mask_token_id": config.mask_token_id,
        "target_layer_ids": [tap - 1 for tap in config.taps or ()],  # they count layers by their output
    }
    saved = {
        "architectures": ["Qwen3DSparkModel" if config.head_type == "dspark" else "DFlashDraftModel"],
        **_qwen3_config(config, format, target),
        "block_size": config.block_size,
        "sample_from_anchor": config.sample_from_anchor,
        **in_both_places,
        "dflash_config": in_both_places | ({} if config.causal is None else {"causal": config.causal}),
        **_dspark_keys(config),
    }
    if target.family is not None or format == "sglang":  # only SGLang reads it, so vLLM's target may be out of reach
        saved["num_target_layers"] = target.num_layers
    if config.draft_vocab_size is not None and format == "vllm":
        saved["draft_vocab_size"] = config.draft_vocab_size
    if config.target_hidden_size is not None:
        saved["target_hidden_size"] = config.target_hidden_size
    return saved


def _nested(config: HeadConfig, target: ExportTarget) -> dict[str, Any]:
    name = "DSparkSpeculator" if config.head_type == "dspark" else "DFlashSpeculator"
    return speculators_config(name, config, _qwen3_config(config, "speculators", target), target) | {
        "draft_vocab_size": config.draft_vocab_size or config.vocab_size,
        "block_size": config.block_size,
        "aux_hidden_state_layer_ids": config.taps,
        "mask_token_id": config.mask_token_id,
        "sample_from_anchor": config.sample_from_anchor,
        # vLLM takes false to mean that every layer is causal, so it is true where no layer slides.
        "sliding_window_non_causal": not any(view.causal for view in config.block_views),
        **_dspark_keys(config),
    }
