"""The layout of the speculators library, for EAGLE-3, DFlash and DSpark heads. vLLM loads it too.

It differs from the EAGLE and DFlash layouts mainly in that it keeps the layers' config in a section of its own,
`transformer_layer_config`, and names the target in `speculators_config`.
"""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ...base.errors import UserError
from ..block import DFlashConfig, DSparkConfig
from ..config import HeadConfig
from ..eagle import Eagle3Config
from . import dflash, eagle
from .engines import drafts_per_round
from .export_target import EMBEDDING, ExportTarget
from .published import ExportedHead, Tensors, cannot_express, write_draft_vocabulary

logger = logging.getLogger(__name__)

# speculators uses these values for keys that a config leaves out.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "dflash": {"block_size": 8},
    "dspark": {"block_size": 8, "markov_rank": 256, "enable_confidence_head": True},
}


def matches(saved: dict[str, Any]) -> bool:
    return "speculators_model_type" in saved or "transformer_layer_config" in saved


def check_supported(saved: dict[str, Any]) -> None:
    algorithm = saved.get("speculators_model_type", "eagle3")
    if dflash.matches(saved):
        dflash.check_supported(saved, _DEFAULTS.get(algorithm))
    elif algorithm != "eagle3":
        raise UserError(f"speculators_model_type {algorithm!r} is not supported, only eagle3, dflash and dspark.")


def read(saved: dict[str, Any], tensors: Tensors, taps: Sequence[int] | None) -> tuple[HeadConfig, Tensors]:
    """Convert a published config and its tensors to ours."""
    if not dflash.matches(saved):
        return eagle.read(saved, tensors, taps, layer=saved.get("transformer_layer_config"))
    config, tensors = dflash.read(saved, tensors, taps, _DEFAULTS.get(saved.get("speculators_model_type", "")))
    return replace(config, window_from_anchor=config.has_sliding_layers), tensors


def write_eagle3(config: Eagle3Config, tensors: Tensors, format: str, target: ExportTarget) -> ExportedHead:
    if config.draft_vocab_size is None:
        raise cannot_express(format, "a head without an output layer of its own")
    eagle.check_eagle3(config, format)
    config, tensors = eagle.pad_attention_heads(config, tensors)
    layer = eagle.llama_config(config, format, target)
    saved = _shared_keys("Eagle3Speculator", config, layer, target) | eagle.eagle3_keys(config)
    tensors = write_draft_vocabulary(eagle.with_llama_names(tensors, "layers.0"), config.vocab_size)
    if EMBEDDING not in tensors:  # with transformers 5.19, speculators silently leaves a missing embedding random
        tensors[EMBEDDING] = target.read_embedding().to(tensors["fc.weight"].dtype)
    return ExportedHead(config, saved | {"embed_requires_grad": False}, tensors)


def write_block(config: DFlashConfig, tensors: Tensors, format: str, target: ExportTarget) -> ExportedHead:
    if config.causal and "full_attention" in config.layer_types:
        raise cannot_express(format, "full layers that are causal within the block. Use --format vllm")
    config, tensors = dflash.prepare(config, tensors, format, target)
    is_dspark, is_causal = isinstance(config, DSparkConfig), [mask.causal for mask in config.layer_masks]
    if not is_dspark and any(is_causal) and not all(is_causal):
        logger.warning("note: vLLM makes this layout's full layers causal too. To serve it, use --format vllm.")
    architecture = "DSparkSpeculator" if is_dspark else "DFlashSpeculator"
    saved = _shared_keys(architecture, config, dflash.qwen3_config(config, format, target), target) | {
        "draft_vocab_size": config.draft_vocab_size or config.vocab_size,
        "block_size": config.block_size,
        "aux_hidden_state_layer_ids": config.taps,
        "mask_token_id": config.mask_token_id,
        "sample_from_anchor": config.sample_from_anchor,
        # vLLM takes false to mean that every layer is causal, so this must be true even if no layer slides.
        "sliding_window_non_causal": not any(is_causal),
        **dflash.dspark_keys(config),
    }
    return ExportedHead(config, saved, tensors)


def _shared_keys(architecture: str, config: HeadConfig, layer: dict[str, Any], target: ExportTarget) -> dict[str, Any]:
    greedy = {
        "proposal_type": "greedy",
        "speculative_tokens": drafts_per_round(config),
        "verifier_accept_k": 1,
        "accept_tolerance": 0.0,
    }
    return {
        "architectures": [architecture],
        "speculators_model_type": config.head_type,
        "transformer_layer_config": layer,
        "tie_word_embeddings": False,
        "speculators_config": {
            "algorithm": config.head_type,
            "default_proposal_method": "greedy",
            "proposal_methods": [greedy],
            "verifier": {"name_or_path": target.model, "architectures": target.architectures},
        },
    }
