"""Loading the target and its drafter. Whatever can be checked without the weights is checked before they load."""

from __future__ import annotations

import copy
import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..base.errors import UnservableError, UserError, is_out_of_memory
from ..base.hardware import choose_device, choose_dtype, release_memory, trim_heap
from ..base.models.opening import open_model
from ..base.models.overrides import Overrides
from ..base.models.source import ModelSource
from ..heads.fit import check_finite, check_fit
from ..heads.formats.checkpoint import load_head, recorded_target
from ..heads.formats.mtp import has_mtp_layer
from ..heads.modules import Head
from ..kernels.backends import activated, kernels_for, reference_kernels
from ..kernels.rows import CausalRows
from .drafting.models.heads import serve_head
from .drafting.models.protocol import DraftModel
from .drafting.models.self_check import self_check
from .drafting.models.smaller_model import SmallerModel
from .execution.kernel_check import check_target
from .model_defaults import ModelDefaults
from .options import MAX_DEPTH, EngineOptions
from .targets.families import check_supported, context_limit, is_fused
from .targets.general.target import FusionError, GeneralTarget
from .targets.llama import LlamaTarget
from .targets.precision import Precision, check_kv_cache_dtype
from .targets.protocol import Target, run_from_start
from .targets.weights import WeightLoader

logger = logging.getLogger(__name__)
Name = str | Path
_NO_OPTIONS = EngineOptions()


class Models:
    """A target, and the head or draft model that drafts for it.

    The weights load on first use, and all engines that are given the same object share them.
    """

    def __init__(
        self,
        target: Name | None,
        head: Name | Head | None,
        draft_model: Name | None,
        options: EngineOptions,
        refuse_early: bool = True,
    ) -> None:
        """Open and check the models. Without `refuse_early`, an unsupported target is refused only when it loads."""
        if head is not None and draft_model is not None:
            raise UserError("give a head or a draft model, not both.")
        if not isinstance(head, str | Path) and (options.taps is not None or options.rope_theta is not None):
            raise UserError("taps and rope_theta apply to a head that is loaded by name.")
        self.device = choose_device(options.device)
        self.head_name = "the head" if isinstance(head, Head) else str(head)
        if target is None:
            target = head.config.target if isinstance(head, Head) else head and recorded_target(head)
        if target is None:
            raise UserError("name a target: the model to run.")
        overrides = Overrides(options.hf_overrides, options.generation_config, options.override_generation_config)
        self.source = open_model(target, options.trust_remote_code, options.quantization, overrides)
        self.head = head = self._open_head(head, options) if isinstance(head, str | Path) else head
        self.head_warning: str | None = None  # from the head's self-check, once the weights are loaded
        self._may_fuse = options.model_impl == "auto"
        if refuse_early:
            check_supported(self.source)
            ModelDefaults(self.source)
        _ = self.source.tokenizer  # a missing tokenizer should fail before the weights load
        self.dtype = choose_dtype(options.dtype, self.device, self.source.config)
        self.kernels = kernels_for(self.device, self.dtype, options.kernels)
        check_kv_cache_dtype(options.kv_cache_dtype, self.dtype, self.device)
        self._kv_cache_dtype = options.kv_cache_dtype
        if options.chat_template is not None:
            self.source.tokenizer.chat_template = _read_template(options.chat_template)
        limit, key = context_limit(self.source.text_config)
        self.max_model_len = options.max_model_len or limit
        if self.max_model_len > limit:
            raise UserError(
                f"max_model_len is {self.max_model_len}, but the {key} of {target} allows {limit}. Lower it."
            )
        if head is not None:
            check_fit(self.head_name, head.config, self.source)
        self._draft_source = None if draft_model is None else self._open_draft_model(draft_model)
        self._loaded: tuple[Target, Target | None] | None = None
        self.exact = False  # whether a request's logits always have the same bits; known once the weights are loaded

    def with_head(self, head: Name | Head, options: EngineOptions = _NO_OPTIONS) -> Models:
        """Return models that share this target and draft with `head`. Raise `UserError` if the head fails a check."""
        name = "the head" if isinstance(head, Head) else str(head)
        if not isinstance(head, Head):
            head = self._open_head(head, options)
        check_fit(name, head.config, self.source)
        check_finite(name, head)
        target = self.target
        with torch.no_grad(), activated(self.device):
            warning = self_check(name, head, target, self.source)
        other = copy.copy(self)
        other.head_warning = warning
        other.head, other.head_name, other._draft_source, other._loaded = head, name, None, (target, None)
        return other

    def suggest_mtp_layer(self, how: str) -> None:
        """Say `how` to use the target's MTP layer, if it has one and nothing else drafts for it."""
        if not self.has_draft_model and has_mtp_layer(self.source):
            logger.warning(
                "note: %s ships with a trained MTP layer, which is a better start than a new head. %s",
                self.source.name, how,
            )  # fmt: skip

    def _open_head(self, name: Name, options: EngineOptions) -> Head:
        return load_head(name, taps=options.taps, rope_theta=options.rope_theta, target=self.source)

    def _open_draft_model(self, name: Name) -> ModelSource:
        source = open_model(name, self.source.trust_remote_code)
        check_supported(source)
        if not _same_vocabulary(source.tokenizer, self.source.tokenizer):
            raise UserError(
                f"{name} and {self.source.name} have different vocabularies. Pick a draft model of the target's family."
            )
        return source

    @property
    def target(self) -> Target:
        return self._load()[0]

    @property
    def precision(self) -> Precision:
        """Return the target's precision, which is known before the weights load."""
        return self._precision_of(self.source)

    def _precision_of(self, source: ModelSource) -> Precision:
        return Precision.choose(self.dtype, self._kv_cache_dtype, self.kernels, source.uses_schemes)

    @torch.no_grad()
    def features(self, tokens: Sequence[int], taps: Sequence[int]) -> Tensor:
        """Run the target on one text, without an engine, and return its features [T, taps * H]."""
        ids = torch.tensor(tokens, device=self.device)
        rows = CausalRows.build(ids.new_zeros(1, 1), [0], [len(ids)], page_size=len(ids))
        _, features = run_from_start(self.target, ids, rows, taps)
        assert features is not None
        return features

    def fall_back(self, cause: str) -> None:
        """Switch to the reference kernels. The weights will load again, in the layout that those kernels use."""
        logger.warning("warning: %s. Running the slower PyTorch kernels instead.", cause)
        self.kernels, self._loaded, self.exact = reference_kernels(), None, False

    def _load(self) -> tuple[Target, Target | None]:
        """Return the target and the draft model, loading them if needed, on kernels that passed the start-up check."""
        while self._loaded is None:
            try:
                with torch.no_grad(), activated(self.device):
                    self._loaded = self._load_checked()
            except FusionError as error:
                logger.warning("warning: %s. Loading it again without that, which runs slower.", str(error))
                self._may_fuse = False
            if self._loaded is None:
                release_memory()
            trim_heap()
        return self._loaded

    def _load_checked(self) -> tuple[Target, Target | None] | None:
        """Load and check the models. Return None if a kernel was faulty, in which case they have to load again."""
        ModelDefaults(self.source)
        target = self._load_model(self.source)
        verdict = check_target(target, self.kernels.exact)
        if verdict.fault:
            self.fall_back(verdict.fault)
            return None
        self.exact = self.kernels.exact and not verdict.inexact
        if verdict.inexact:
            logger.warning("warning: %s, so equal bits are not promised.", verdict.inexact)
        if self.head is not None:
            self.head_warning = self_check(self.head_name, self.head, target, self.source)
        return target, None if self._draft_source is None else self._load_draft_model(self._draft_source, target)

    def _load_draft_model(self, source: ModelSource, target: Target) -> Target:
        smaller = self._load_model(source)
        if smaller.recurrent_shape:
            raise UserError(
                f"{source.name} has recurrent layers, which a draft model may not have. Train a head instead."
            )
        smaller.check()
        if not smaller.kernels.capturable:  # it runs inside the target's rounds, so those cannot be captured either
            target.kernels = replace(target.kernels, capturable=False)
        return smaller

    def _load_model(self, source: ModelSource) -> Target:
        check_supported(source)
        kernels, precision, device = self.kernels, self._precision_of(source), self.device
        if note := source.describe_dequantizing(self.dtype, keeps_schemes=kernels.rounds_inputs):
            logger.warning("note: %s", note)
        positions = self.max_model_len + MAX_DEPTH + 1  # drafts may run past the limit before they are cut
        try:
            if not (self._may_fuse and is_fused(source.config)):
                return GeneralTarget.load(source, kernels, precision, device, positions, self._may_fuse)
            tensors = source.weights(self.dtype, device)
            loader = WeightLoader(source.name, source.config, tensors, kernels, precision, device)
            return LlamaTarget(source.config, loader.load(), kernels, precision, positions)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise UnservableError(f"{source.name} does not fit on {device}, and the engine uses one device.") from None

    def draft_model(self, page_size: int, requests: int) -> DraftModel | None:
        """Return the head or the smaller model, ready to draft, with its own state for that many request indices."""
        target, smaller = self._load()
        if smaller is not None:
            return SmallerModel(smaller, target.vocab_size, page_size)
        return None if self.head is None else serve_head(self.head, target, page_size, requests, rounded=True)

    @property
    def has_draft_model(self) -> bool:
        return self.head is not None or self._draft_source is not None


def _same_vocabulary(first: Any, second: Any) -> bool:
    """Compare two tokenizers' vocabularies, ignoring special tokens that only one of them appended."""
    one, other = first.get_vocab(), second.get_vocab()
    shared = min(len(one), len(other))
    differing = one.items() ^ other.items()
    added = first.get_added_vocab().keys() | second.get_added_vocab().keys()
    return all(index >= shared and token in added for token, index in differing)


def _read_template(template: str) -> str:
    if os.path.isfile(template):
        return Path(template).read_text(encoding="utf-8-sig")
    if "{" not in template:
        raise UserError(f"chat_template {template!r} is neither a file nor a Jinja template.")
    return template
