"""The Medusa layouts. We read vLLM's layout and both versions of the original one, and we write vLLM's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...base.errors import UserError
from ..medusa import MedusaConfig
from .export_target import ExportTarget
from .published import (
    ExportedHead,
    Tensors,
    cannot_express,
    read_target,
    refuse_unknown_keys,
    rename_tensors,
    with_our_names,
)
from .shapes import count_modules

# These replacements, applied in order, turn published tensor names into ours.
_OUR_NAMES = {
    r"^medusa_heads?\.": "",
    r"^(\d+)\.(\d+)\.linear\.": r"blocks.\1.\2.",
    r"^(\d+)\.\d+\.weight$": r"lm_heads.\1.weight",
    r"\.layers\.": ".",
}


def matches(saved: dict[str, Any]) -> bool:
    return "medusa_num_heads" in saved or saved.get("model_type") == "medusa"


def read(saved: dict[str, Any], tensors: Tensors, taps: Sequence[int] | None) -> tuple[MedusaConfig, Tensors]:
    """Convert a published config and its tensors to ours."""
    tensors = with_our_names(tensors, _OUR_NAMES)
    is_vllm_layout = "medusa_num_heads" not in saved
    if is_vllm_layout:  # an original config may be a copy of the target's, whose keys say nothing about the head
        refuse_unknown_keys(saved)
    if saved.get("original_lm_head") and "lm_head.weight" not in tensors:
        tensors["lm_head.weight"] = tensors.pop("lm_heads.0.weight")
    outputs = [name for name in tensors if name.startswith("lm_head")]
    if is_vllm_layout and not outputs:
        raise KeyError("lm_heads.0.weight")
    vocab_size = saved.get("vocab_size")
    if outputs:
        vocab_size = vocab_size or len(tensors[outputs[0]])
        _read_token_map(tensors, outputs, saved.get("truncated_vocab_size") or vocab_size, vocab_size)
    # An original config often gives the wrong number of depths, so the tensors decide.
    config = MedusaConfig(
        hidden_size=len(tensors["blocks.0.0.weight"]),
        vocab_size=vocab_size,
        draft_vocab_size=len(tensors["token_ids"]) if outputs else None,
        target=read_target(saved),
        medusa_depth=count_modules(tensors, "blocks"),
        medusa_layers=count_modules(tensors, "blocks.0"),
        fc_bias="blocks.0.0.bias" in tensors,
        shared_lm_head=not outputs or "lm_head.weight" in tensors,
    )
    return config, tensors


def _read_token_map(tensors: Tensors, outputs: list[str], size: int, vocab_size: int) -> None:
    """Replace `token_map` in `tensors` by `token_ids`, and cut any full-size output layer down to those rows."""
    ids = torch.arange(vocab_size)
    if size < vocab_size:
        ids = tensors["token_map"].long()
        if ids.shape != (size,) or ids.min() < 0 or ids.max() >= vocab_size:
            raise UserError(f"tensor token_map must hold {size} of the target's ids.")
        tensors.update({name: tensors[name][ids] for name in outputs if len(tensors[name]) == vocab_size})
    tensors.pop("token_map", None)
    tensors["token_ids"] = ids


def write(config: MedusaConfig, tensors: Tensors, format: str, target: ExportTarget) -> ExportedHead:
    if config.draft_vocab_size is None:
        raise cannot_express(format, "a head without an output layer of its own")
    tensors = rename_tensors(tensors, {r"^(blocks\.\d+)": r"\1.layers"})
    ids = tensors.pop("token_ids")
    outputs = [name for name in tensors if name.startswith("lm_head")]
    tensors |= {name: _over_whole_vocabulary(tensors[name], ids, config.vocab_size or 0) for name in outputs}
    # Add no other key that contains "num" and "heads" or "layers": vLLM would mistake it for one of these two.
    saved = {
        "architectures": ["MedusaModel"],
        "model_type": "medusa",
        "hidden_size": config.hidden_size,
        "vocab_size": config.vocab_size,
        "num_heads": config.medusa_depth,
        "num_hidden_layers": config.medusa_layers,
        "medusa_fc_bias": config.fc_bias,
        "original_lm_head": config.shared_lm_head,
    }
    return ExportedHead(config, saved, tensors)


def _over_whole_vocabulary(rows: Tensor, ids: Tensor, vocab_size: int) -> Tensor:
    """Extend an output layer from the draft vocabulary to the whole one, since vLLM 0.32 cannot load a `token_map`.

    The added tokens get the mean of the rows, so their logit is the mean of the logits. vLLM drafts only the token
    with the largest logit, so it never drafts them.
    """
    return rows.mean(0).expand(vocab_size, -1).index_copy(0, ids, rows)
