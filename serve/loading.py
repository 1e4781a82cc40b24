"""From names and options to loaded models. Everything that can be refused is refused before any weights load."""

from __future__ import annotations

import logging
import os
from pathlib import Path
from typing import Any

import torch

from ..base.errors import UserError, is_out_of_memory
from ..base.source import ModelSource
from ..heads.fit import check_fit
from ..heads.formats.checkpoint import load_head, recorded_target
from ..heads.modules import Head
from ..kernels.backends import kernels_for, reference_kernels
from .drafting.draft_model import SmallerModel
from .drafting.heads import serve_head
from .drafting.models import DraftModel
from .drafting.selfcheck import self_check
from .execution.kernel_check import check_kernels
from .hardware import activated, choose_device, choose_dtype, release_memory
from .options import MAX_DEPTH, EngineOptions
from .targets.families import check_supported, context_limit
from .targets.llama import LlamaTarget
from .targets.protocol import Target
from .targets.weights import WeightLoader

logger = logging.getLogger(__name__)
Name = str | Path


class Models:
    """A target and what drafts for it. The weights load on first use, and engines on one `Models` share them."""

    def __init__(
        self, target: Name | None, head: Name | Head | None, draft_model: Name | None, options: EngineOptions
    ) -> None:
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
        if isinstance(head, str | Path):
            head = load_head(head, taps=options.taps, rope_theta=options.rope_theta)
        self.head, self.source = head, self._open(target, options)
        self.dtype = choose_dtype(options.dtype, self.device, self.source.config)
        self.kernels = kernels_for(self.device, self.dtype, options.kernels)
        if options.chat_template is not None:
            self.source.tokenizer.chat_template = _read_template(options.chat_template)
        limit, key = context_limit(self.source.config)
        self.max_model_len = options.max_model_len or limit
        if self.max_model_len > limit:
            raise UserError(
                f"max_model_len is {self.max_model_len}, but the {key} of {target} allows {limit}. Lower it."
            )
        if head is not None:
            check_fit(self.head_name, head.config, self.source)
        draft_source = None if draft_model is None else self._open(draft_model, options)
        if draft_source is not None and not _same_vocabulary(draft_source.tokenizer, self.source.tokenizer):
            raise UserError(
                f"{draft_model} and {target} have different vocabularies. Pick a draft model of the target's family."
            )
        self._draft_source = draft_source
        self._loaded: tuple[Target, Target | None] | None = None
        self.exact = False  # whether a request's logits always have the same bits; known once the weights are loaded

    @staticmethod
    def _open(name: Name, options: EngineOptions) -> ModelSource:
        source = ModelSource(name, options.trust_remote_code)
        check_supported(source.name, source.config)
        _ = source.tokenizer  # a missing one should fail before the weights load
        return source

    @property
    def target(self) -> Target:
        return self._load()[0]

    def fall_back(self, cause: str) -> None:
        """Give up the compiled kernels. The weights load again, in the twins' layout."""
        logger.warning("warning: %s. Running the slower PyTorch kernels instead.", cause)
        self.kernels, self._loaded, self.exact = reference_kernels(), None, False

    def _load(self) -> tuple[Target, Target | None]:
        """The target and the draft model, once their kernels have passed the start-up check."""
        while self._loaded is None:
            with torch.no_grad(), activated(self.device):
                self._loaded = self._load_checked()
            if self._loaded is None:
                release_memory()
        return self._loaded

    def _load_checked(self) -> tuple[Target, Target | None] | None:
        target = self._load_model(self.source)
        if self.kernels.exact:
            verdict = check_kernels(target)
            if verdict.fault:
                self.fall_back(verdict.fault)
                return None
            self.exact = not verdict.inexact
            if verdict.inexact:
                logger.warning("warning: %s, so equal bits are not promised.", verdict.inexact)
        if self.head is not None:
            self_check(self.head_name, self.head, target, self.source)
        return target, None if self._draft_source is None else self._load_model(self._draft_source)

    def _load_model(self, source: ModelSource) -> LlamaTarget:
        positions = self.max_model_len + MAX_DEPTH + 1  # drafts may run past the limit before they are cut
        tensors = source.weights(self.dtype)
        try:
            weights = WeightLoader(source.name, source.config, tensors, self.kernels, self.dtype, self.device).load()
            return LlamaTarget(source.config, weights, self.kernels, positions)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise UserError(f"{source.name} does not fit on {self.device}, and the engine uses one device.") from None

    def draft_model(self, page_size: int, requests: int) -> DraftModel | None:
        """The head or the smaller model, with state of its own for that many request indices."""
        target, smaller = self._load()
        if smaller is not None:
            return SmallerModel(smaller, target.vocab_size, page_size)
        return None if self.head is None else serve_head(self.head, target, page_size, requests, rounded=True)

    @property
    def has_draft_model(self) -> bool:
        return self.head is not None or self._draft_source is not None


def _same_vocabulary(first: Any, second: Any) -> bool:
    """Special tokens that only one of them appended do not count."""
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
