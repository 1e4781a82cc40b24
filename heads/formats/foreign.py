"""Reading heads that other tools published, in the layouts of EAGLE, speculators, Medusa and vLLM's Medusa.

SpecForge, Model-Optimizer and AngelSlim write EAGLE's layout, each with keys of its own. Block heads are read
in foreign_blocks.py.
"""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from ...base.errors import UserError, first_line
from ..config import NORM_FLAGS, HeadConfig
from .foreign_blocks import check_block_kind, convert_block, is_block_layout
from .foreign_keys import EAGLE3_PARTS, TAPS_KEY, refuse_unknown_keys
from .foreign_parts import Tensors, convert_draft_vocabulary, foreign_target, layer_settings, rename_tensors

logger = logging.getLogger(__name__)
WHOLE_MODEL = "it is a whole model, not a head. Pass it as the target or as the draft model."

# Patterns of published tensor names and what they become, applied in order.
_EAGLE_NAMES = {
    r"^model\.": "",
    r"^(midlayer|layers\.0)\.(?=input_layernorm|hidden_norm)": "",
    r"^(midlayer|layers\.0)\.(self_attn\.|mlp\.)?": "layer.",
    r"^aux_norm_low\.": "fc_norm.0.",
    r"^aux_norm_mid\.": "fc_norm.1.",
    r"^aux_norm_high\.": "fc_norm.2.",
}
_MEDUSA_NAMES = {
    r"^medusa_heads?\.": "",
    r"^(\d+)\.(\d+)\.linear\.": r"blocks.\1.\2.",
    r"^(\d+)\.\d+\.weight$": r"lm_heads.\1.weight",
    r"\.layers\.": ".",
}


def check_foreign_kind(saved: dict[str, Any]) -> None:
    """Refuses what the config alone shows to be unsupported, before any weights are fetched."""
    with _config_errors():
        if is_block_layout(saved):
            check_block_kind(saved)
        elif (algorithm := saved.get("speculators_model_type", "eagle3")) != "eagle3":
            raise UserError(f"speculators_model_type {algorithm!r} is not supported, only eagle3, dflash and dspark.")


def convert_foreign(
    saved: dict[str, Any], tensors: Tensors, taps: Sequence[int] | None = None
) -> tuple[HeadConfig, Tensors]:
    """A published config and tensors, in drafthead's terms. Unknown names are left for the loader to refuse.

    `taps` are those that the user gave, if any.
    """
    with _config_errors():
        if is_block_layout(saved):
            return convert_block(saved, rename_tensors(tensors, {r"^model\.": ""}), taps)
        if "medusa_num_heads" in saved or saved.get("model_type") == "medusa":
            return _medusa(saved, rename_tensors(tensors, _MEDUSA_NAMES))
        if "model.embed_tokens.weight" in tensors and not {"fc.weight", "model.fc.weight"} & tensors.keys():
            raise UserError(WHOLE_MODEL)
        return _eagle(saved, rename_tensors(tensors, _EAGLE_NAMES), taps)


@contextmanager
def _config_errors() -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise UserError(f"it lacks {error.args[0]}, which its layout requires.") from error
    except UserError:
        raise
    except (TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        raise UserError(f"a value in config.json is not of the kind its layout has ({first_line(error)}).") from error


def _eagle(saved: dict[str, Any], tensors: Tensors, taps: Sequence[int] | None) -> tuple[HeadConfig, Tensors]:
    layer = saved.get("transformer_layer_config") or saved  # speculators nests the layer's config
    nested = saved.get("eagle_config") or {}
    is_eagle3 = "draft_vocab_size" in saved or "hidden_norm.weight" in tensors
    for section in (saved, layer, nested):
        refuse_unknown_keys(section, also_known=() if is_eagle3 else EAGLE3_PARTS)
    # A flag may sit in any of the three sections. The most specific one wins.
    flags = {key: value for section in (layer, saved, nested) for key, value in section.items() if value is not None}

    of_its_kind: dict[str, Any]
    if is_eagle3:
        of_its_kind = {
            "head_type": "eagle3",
            "fc_bias": "fc.bias" in tensors,
            "target_hidden_size": flags.get("target_hidden_size"),
            "taps": _taps(saved, flags) if taps is None else list(taps),
            "draft_vocab_size": convert_draft_vocabulary(tensors, flags.get("draft_vocab_size"), layer["vocab_size"]),
            **{flag: bool(flags.get(flag)) for flag in NORM_FLAGS},
        }
        of_its_kind["fc_norm"] |= bool(flags.get("use_aux_norm"))
    else:
        of_its_kind = {"head_type": "eagle", "fc_bias": saved.get("bias", True)}
    config = HeadConfig(
        **layer_settings(layer),
        target=foreign_target(saved),
        own_embedding="embed_tokens.weight" in tensors,
        **of_its_kind,
    )
    _note_sliding_window(layer)
    return config, tensors


def _taps(saved: dict[str, Any], flags: dict[str, Any]) -> list[int] | None:
    """The top-level list counts layers by their input, as we do, and the nested one by their output.

    top-level   nested      taps
    2, 8, 13                2, 8, 13
                1, 7, 12    2, 8, 13
    1, 7, 12    1, 7, 12    2, 8, 13    a copy of the nested list
    """
    by_input, by_output = saved.get(TAPS_KEY), (saved.get("eagle_config") or {}).get(TAPS_KEY)
    if by_output and (not by_input or by_input == by_output):
        by_input = [layer + 1 for layer in by_output]
    count = len(by_input) if by_input else 3
    if flags.get("num_aux_hidden_states", count) != count:
        raise UserError(
            f"num_aux_hidden_states is {flags['num_aux_hidden_states']}, but {TAPS_KEY} does not list that many "
            "layers. Give them with --taps."
        )
    return by_input or None


def _note_sliding_window(layer: dict[str, Any]) -> None:
    slides = "sliding_attention" in (layer.get("layer_types") or ()) or layer.get("use_sliding_window")
    if slides and (window := layer.get("sliding_window")):
        logger.warning(
            "note: this head was trained with a sliding window of %s tokens, and drafthead attends to the whole text. "
            "Beyond that length fewer drafts may be accepted. The output is unaffected.",
            window,
        )


def _medusa(saved: dict[str, Any], tensors: Tensors) -> tuple[HeadConfig, Tensors]:
    is_vllms = "medusa_num_heads" not in saved
    if is_vllms:  # the original's config may be a copy of its target's, so its other keys say nothing about the head
        refuse_unknown_keys(saved, also_known=("num_hidden_layers",))
    if saved.get("original_lm_head") and "lm_head.weight" not in tensors:
        tensors["lm_head.weight"] = tensors.pop("lm_heads.0.weight")
    outputs = [name for name in tensors if name.startswith("lm_head")]
    if is_vllms and not outputs:
        raise KeyError("lm_heads.0.weight")
    vocab_size = saved.get("vocab_size")
    if outputs:
        vocab_size = vocab_size or len(tensors[outputs[0]])
        _convert_token_map(tensors, outputs, saved.get("truncated_vocab_size") or vocab_size, vocab_size)
    # The original's config often miscounts its depths, so the tensors decide.
    depths = {name.split(".")[1] for name in tensors if name.startswith("blocks.")}
    config = HeadConfig(
        head_type="medusa",
        hidden_size=len(tensors["blocks.0.0.weight"]),
        vocab_size=vocab_size,
        draft_vocab_size=len(tensors["token_ids"]) if outputs else None,
        target=foreign_target(saved),
        medusa_depth=saved["num_heads"] if is_vllms else len(depths),
        medusa_layers=saved.get("num_hidden_layers" if is_vllms else "medusa_num_layers", 1),
        fc_bias=bool(saved.get("medusa_fc_bias")) or not is_vllms,
        shared_lm_head=not outputs or "lm_head.weight" in tensors,
    )
    return config, tensors


def _convert_token_map(tensors: Tensors, outputs: list[str], size: int, vocab_size: int) -> None:
    """Turns `token_map` in `tensors` into `token_ids`, and cuts whole output layers down to those rows."""
    ids = torch.arange(vocab_size)
    if size < vocab_size:
        ids = tensors["token_map"].long()
        if ids.shape != (size,) or ids.min() < 0 or ids.max() >= vocab_size:
            raise UserError(f"tensor token_map must hold {size} of the target's ids.")
        tensors.update({name: tensors[name][ids] for name in outputs if len(tensors[name]) == vocab_size})
    tensors.pop("token_map", None)
    tensors["token_ids"] = ids
