"""Does this head fit this target? The target corrects bad drafts, so the output would never tell."""

from __future__ import annotations

from ..base.errors import UserError
from ..base.models.source import ModelSource
from .config import HeadConfig

MAX_PADDING = 1024  # rows by which models of one family pad the same tokenizer's vocabulary


def check_fit(name: str, head: HeadConfig, source: ModelSource) -> None:
    """What can be told without loading any weights."""
    if problem := _misfit(head, source):
        raise UserError(f"{name} {problem}.\nTrain one for it: train-head {source.as_flags}")


def _misfit(head: HeadConfig, source: ModelSource) -> str | None:
    target = source.text_config
    trained_for = f" ({head.target})" if head.target else ""
    deepest_tap = max(head.taps_for(target.num_hidden_layers))
    if head.feature_size != target.hidden_size:
        return f"was trained for hidden size {head.feature_size}{trained_for}, but the target has {target.hidden_size}"
    if head.hidden_size != target.hidden_size and not (head.own_embedding and head.draft_vocab_size):
        return f"has width {head.hidden_size} and no embedding or output layer of its own to match"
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
    if head.is_block and not head.own_embedding and (head.mask_token_id or 0) >= target.vocab_size:
        return f"masks with token {head.mask_token_id}{trained_for}, but the target has {target.vocab_size} tokens"
    return None
