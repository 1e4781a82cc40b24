"""From names and options to a runner with its KV pool. Everything that can be refused is refused first."""

from __future__ import annotations

import logging
import os
from pathlib import Path
from typing import Any

import torch

from ..base.errors import UserError
from ..base.source import ModelSource
from ..heads.formats.checkpoint import load_head, recorded_target
from ..heads.modules import Head, MedusaHead
from ..kernels.backends import kernels_for
from ..kernels.rows import CausalRows
from .batch import Layout
from .decoder import Decoder, check_supported, context_limit
from .drafters.draft_model import DraftModelDrafter
from .drafters.heads import EagleDrafter, MedusaDrafter
from .drafters.protocol import Drafter
from .graphs import EagerRounds
from .hardware import choose_device, choose_dtype, free_memory
from .options import MAX_DEPTH, MAX_NODES, EngineOptions
from .policy import Policy
from .runner import Runner
from .selfcheck import check_fit, self_check

logger = logging.getLogger(__name__)
Name = str | Path


class Models:
    """A target and what drafts for it. Engines that share one `Models` share the weights' memory."""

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
        self.target = self._load(self.source)
        self.draft_model = None if draft_source is None else self._load(draft_source)

    @staticmethod
    def _open(name: Name, options: EngineOptions) -> ModelSource:
        source = ModelSource(name, options.trust_remote_code)
        check_supported(source.name, source.config)
        return source

    def _load(self, source: ModelSource) -> Decoder:
        _ = source.tokenizer  # a missing one should fail before the weights load
        positions = self.max_model_len + MAX_DEPTH + 1  # drafts may run past the limit before they are cut
        try:
            weights, kernels = source.weights(self.dtype), self.kernels
            return Decoder(source.name, source.config, weights, kernels, self.dtype, self.device, positions)
        except torch.OutOfMemoryError:
            raise UserError(f"{source.name} does not fit on {self.device}, and the engine uses one device.") from None

    def build_runner(self, options: EngineOptions, with_model: bool) -> Runner:
        """A runner with KV caches of its own. `with_model=False` leaves the head or draft model out."""
        target, page_size = self.target.sharing_weights(), options.block_size
        drafter = Drafter()
        if with_model and self.draft_model is not None:
            drafter = DraftModelDrafter(self.draft_model.sharing_weights(), target.vocab_size, page_size)
        elif with_model and self.head is not None:
            kind = MedusaDrafter if isinstance(self.head, MedusaHead) else EagleDrafter
            if self.head.probe is not None:  # before rounding, which would hide small faults
                unrounded = Runner(target, kind(self.head, target, page_size, rounded=False), page_size, 1)
                self_check(self.head_name, unrounded, self.head.config, self.head.probe, self.source)
            drafter = kind(self.head, target, page_size, rounded=True)
        return Runner(target, drafter, page_size, options.max_num_seqs)


def measure_capacity(runner: Runner, policies: list[Policy], options: EngineOptions, max_model_len: int) -> int:
    """How many tokens of KV fit in the memory that is free."""
    device, page_size = runner.target.device, runner.page_size
    token_bytes = sum(cache.nbytes for cache in runner.allocate(1)) // page_size
    if device.type == "cuda":
        budget = free_memory(device, options.gpu_memory_utilization) - 2 * _working_memory(
            runner, policies, options, max_model_len
        )
    else:
        budget = free_memory(device) // 4
    capacity = min(budget // token_bytes - MAX_NODES - 2 * page_size, options.max_num_seqs * max_model_len)
    if capacity < min(max_model_len, 256):
        raise UserError(
            "no memory is left for the KV cache. Raise --gpu-memory-utilization, or lower --max-num-seqs or "
            "--max-model-len."
        )
    if capacity < max_model_len:
        logger.warning("warning: free memory holds %d tokens of KV, so longer requests will be refused.", capacity)
    return capacity


def _working_memory(runner: Runner, policies: list[Policy], options: EngineOptions, max_model_len: int) -> int:
    """The peak of the largest prefill and round, run on the scratch page. Graphs need as much again for their pool."""
    device, pages = runner.target.device, max(max_model_len, options.max_num_batched_tokens) // runner.page_size + 10
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    counts = [min(options.max_num_batched_tokens, max_model_len)] * -(-options.max_num_batched_tokens // max_model_len)
    tables = torch.zeros(len(counts), pages, dtype=torch.long, device=device)
    rows = CausalRows.build(tables, [0] * len(counts), counts, runner.page_size)
    runner.target(torch.zeros_like(rows.positions), rows, runner.drafter.taps)
    shape = max((policy.shapes_for(options.max_num_seqs)[-1] for policy in policies), key=lambda s: s.drafts)
    EagerRounds(runner).run(Layout(options.max_num_seqs, pages, shape, adjusts=True, logprobs=True), [], [])
    peak = torch.cuda.max_memory_allocated(device) - before
    torch.cuda.empty_cache()
    return peak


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
