"""Checks that a head is intact and fits its target.

The target corrects every bad draft, so a wrong head never shows in the output. It only makes decoding slow.
"""

from __future__ import annotations

from ..base.errors import UserError
from ..base.models.source import ModelSource
from .config import HeadConfig
from .modules import Head

MAX_PADDING = 1024  # models that share a tokenizer may pad its vocabulary with up to this many rows


def check_finite(name: str, head: Head) -> None:
    """Refuse a head whose weights hold NaN or infinity."""
    for key, tensor in head.state_dict().items():
        if not tensor.isfinite().all():
            raise UserError(f"{name} is damaged: tensor {key} holds NaN or infinity. Get a fresh copy, or train again.")


def check_fit(name: str, head: HeadConfig, source: ModelSource) -> None:
    """Refuse a head whose config does not match the target's config or tokenizer. This loads no weights."""
    if problem := _misfit(head, source):
        raise UserError(f"{name} {problem}.\nTrain one for it: train-head {source.as_flags}")


def _misfit(head: HeadConfig, source: ModelSource) -> str | None:
    target = source.text_config
    trained_for = f" ({head.target})" if head.target else ""
    deepest_tap = max(head.taps_for(target.num_hidden_layers))
    if head.feature_size != target.hidden_size:
        return f"was trained for hidden size {head.feature_size}{trained_for}, but the target has {target.hidden_size}"
    if head.hidden_size != target.hidden_size and not (head.own_embedding and head.draft_vocab_size):
        return f"has width {head.hidden_size} but lacks its own embedding or output layer of that width"
    if deepest_tap > target.num_hidden_layers:
        return f"taps layer {deepest_tap}{trained_for}, but the target has {target.num_hidden_layers} layers"
    if not source.has_tokenizer:
        only_padding_differs = False
    elif head.tokenizer_fingerprint not in (None, source.tokenizer_fingerprint):
        return f"was trained with another tokenizer{trained_for}"
    else:
        only_padding_differs = 0 <= (head.vocab_size or 0) - len(source.tokenizer) <= MAX_PADDING
    if head.vocab_size not in (None, target.vocab_size) and not only_padding_differs:
        return f"was trained for {head.vocab_size} tokens{trained_for}, but the target has {target.vocab_size}"
    return head.misfit(target)
