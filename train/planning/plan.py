"""The plan: everything that follows from a recipe, and can be decided or refused before the target's weights load."""

from __future__ import annotations

import logging
import math
import sys
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from ...base.data.chat import encode
from ...base.errors import UnservableError, first_line
from ...base.models.architecture import first_layer_config
from ...base.models.opening import open_model
from ...base.models.source import ModelSource
from ...base.models.stored_weights import is_fp8
from ...heads.config import HeadConfig
from ...heads.modules import Head
from ...serve.evaluation import load_prompts
from ...serve.targets.families import check_supported, context_limit, is_fused
from ..data.corpus import Corpus
from ..data.excerpts import Excerpts
from ..data.stored_text import make_corpus, with_settings_of_text
from ..fitting.native_head import defaults_of_kind, suggest_native_head
from ..fitting.warm_start import plan_run_head
from ..recipe import Recipe
from ..teacher.narrow_weights import bytes_saved
from ..teacher.transformers_model import Sharding
from .hardware import Hardware
from .long_contexts import excerpts_for, read_long_rows, with_window_for
from .memory import GIB, Footprint, estimate_footprint
from .sizing import sized_defaults

logger = logging.getLogger(__name__)
HELD_OUT_PROMPTS = 24  # The evaluation takes this many held-out rows, unless eval.num_prompts or the time decides.
GATED_PROMPTS = 12  # Under a time budget, eval.min_gain is judged on this many prompts.
DISK_CACHE_GB = 16
TURN_TOKENS = 32  # A self-prompted example also has an opener, and the template's text before the reply.
# A head is exported with its outputs for this text. It ships with the head, so it must not come from the user's data.
PROBE_TEXT = (
    "Here is a simple way to make a cup of tea. First, fill the kettle with fresh water and bring it to a boil. Next, "
    "put one tea bag in a cup and pour the hot water over it. Wait for three minutes, and then take the tea bag out of "
    "the cup. If you would like it to be sweet, you can add a little sugar or honey. In the end, the most important "
    "thing is to find out what works best for you. Let me know if you have any other questions."
)


class StepLayout(NamedTuple):
    """How a step is run. This changes its result only by rounding."""

    micro_batches: int
    low_memory: bool  # whether activations are recomputed, and the optimizers' moments wait in the host's memory


@dataclass(frozen=True)
class Plan:
    recipe: Recipe
    source: ModelSource
    hardware: Hardware
    dtype: torch.dtype  # the target's
    sharding: Sharding
    too_large: bool  # whether the target is too large for one device
    why_not_servable: str | None  # It is None if the engine can run the target.
    max_length: int
    head_config: HeadConfig
    warm_start: Head | None
    corpus: Corpus  # If the time budget chooses the number of samples, this has only the first batch of them.
    time_chooses_samples: bool
    most_samples: int  # It limits that choice, if the data are known to have no more rows.
    evaluated_prompts: int

    @property
    def device(self) -> torch.device:
        return self.hardware.device

    @property
    def taps(self) -> list[int]:
        return self.head_config.taps_for(self.source.text_config.num_hidden_layers)

    @property
    def engine_generates(self) -> bool:
        return not self.why_not_servable and self.max_length <= context_limit(self.source.text_config)[0]

    @property
    def engine_gives_features(self) -> bool:
        """On a GPU the features come from transformers, whose matmuls are the faster ones there."""
        return self.engine_generates and self.device.type == "cpu" and self.dtype == torch.float32

    @property
    def probe_tokens(self) -> list[int]:
        return encode(self.source.tokenizer, PROBE_TEXT)[: self.max_length]

    def for_lengths(self, lengths: np.ndarray) -> Plan:
        """Return the plan for examples of these lengths. Until then, an automatic window is at its longest."""
        return replace(self, head_config=with_window_for(lengths, self.head_config, self.recipe, self.warm_start))

    @property
    def excerpts(self) -> Excerpts:
        return excerpts_for(self.head_config, self.recipe, self.sharding == "ranks")

    @property
    def longest_text(self) -> int:
        """An upper bound on the tokens of an example, which is known before any text is generated."""
        data = self.recipe.data
        if data.path is not None:
            return self.max_length
        tokens = len(self.corpus.encoder.user_prefix) + data.self_prompt_tokens + TURN_TOKENS + data.max_new_tokens
        return min(self.max_length, tokens)

    @property
    def longest_example(self) -> int:
        """An upper bound on the tokens that a step takes of an example."""
        return self.excerpts.most_rows(self.longest_text)

    @property
    def feature_bytes_per_token(self) -> int:
        return (len(self.taps) + 1) * self.head_config.feature_size * self.dtype.itemsize

    def feature_cache_bytes(self, on_disk: bool) -> int:
        """Return the feature cache's budget. The engine's features go to disk, and transformers' to device memory."""
        gigabytes = self.recipe.train.feature_cache_gb
        if gigabytes is None:
            gigabytes = DISK_CACHE_GB if on_disk else 0
        return int(gigabytes * GIB)

    @property
    def _may_hold_narrow_weights(self) -> bool:
        """A CPU takes its features from the engine, and would gain too little for the time that dequantizing takes."""
        return self.device.type != "cpu" and self.sharding is None

    @property
    def keeps_target_narrow(self) -> bool:
        """Whether transformers' copy of the target holds its matrices quantized."""
        is_quantized = self.recipe.quantization is not None or is_fp8(self.source.stored_quantization)
        return is_quantized and self._may_hold_narrow_weights

    @property
    def can_be_narrowed(self) -> bool:
        return not self.source.is_quantized and self._may_hold_narrow_weights

    def footprint(self, ranks: int = 1, low_memory: bool = False) -> Footprint:
        target_shards = {None: 1, "ranks": ranks, "devices": self.hardware.count}[self.sharding]
        footprint = estimate_footprint(
            self.recipe,
            self.head_config,
            first_layer_config(self.source.text_config),
            self.source.skeleton.num_parameters(),
            self.dtype,
            self.device,
            ranks=ranks,
            target_shards=target_shards,
            low_memory=low_memory,
        )
        saved = bytes_saved(self.source.skeleton, self.dtype.itemsize) if self.keeps_target_narrow else 0
        return replace(footprint, target=footprint.target - saved)

    def step_layout(self, ranks: int, length: int, free_bytes: int) -> StepLayout:
        """Choose the fastest way to run a step in which examples of `length` tokens fit in `free_bytes`."""
        train, low_memory = self.recipe.train, self.footprint(ranks).total(length) > free_bytes
        examples = math.ceil(train.batch_size / ranks)
        needed = self.footprint(ranks, low_memory).micro_batches(free_bytes, examples, length)
        return StepLayout(min(examples, max(train.gradient_accumulation_steps, needed)), low_memory)


def make_plan(recipe: Recipe, hardware: Hardware | None = None) -> Plan:
    """Plan a run on this machine, or on other `hardware`."""
    recipe = with_settings_of_text(recipe)
    source = open_model(recipe.target, recipe.trust_remote_code, recipe.quantization)
    hardware = hardware or Hardware.of_this_machine()
    if hardware.is_described:
        source.forgo_fingerprint()
    device, dtype = hardware.device, hardware.choose_dtype(recipe.dtype, source.config)
    given = recipe
    recipe = recipe.with_settings(sized_defaults(recipe, source, device, dtype))
    head_config, warm_start = plan_run_head(recipe, source)
    recipe = recipe.with_settings(defaults_of_kind(given, head_config))
    suggest_native_head(recipe, source)
    head_config.taps_for(source.text_config.num_hidden_layers)  # This refuses taps that the target does not have.
    eval_prompts = load_prompts(
        recipe.eval.prompts, num_prompts=recipe.eval.num_prompts, ignore_fields=recipe.data.ignore_fields
    )

    too_large, sharding = choose_sharding(recipe, source, dtype, hardware)

    # The key of stored text includes `max_length` and `generator`. Both must therefore keep depending on whether the
    # target is a plain Llama, even though the engine generates text for other families too.
    is_plain_llama = is_fused(source.config) and not (source.stored_quantization or sharding)
    max_length = _max_length(recipe.data.max_length, source.text_config, is_plain_llama)
    generator = f"{'engine' if is_plain_llama else 'transformers'} {dtype}"

    samples_are_open = recipe.time is not None and recipe.data.num_samples is None
    first_batch = min(recipe.data.max_num_seqs, recipe.data.shard_size)

    def with_limit(limit: int) -> Recipe:
        return recipe if limit == max_length else recipe.with_settings({"data.max_length": limit})

    def read_corpus(limit: int) -> Corpus:
        first_rows = {"data.num_samples": first_batch} if samples_are_open else {}
        return make_corpus(with_limit(limit).with_settings(first_rows), source, limit, generator)

    takes_long_rows = excerpts_for(head_config, recipe, sharding == "ranks").context is not None
    context = _max_length(context_limit(source.text_config)[0], source.text_config, is_plain_llama)
    corpus = read_long_rows(read_corpus, recipe, max_length, context if takes_long_rows else max_length)
    recipe, max_length = with_limit(corpus.encoder.max_length), corpus.encoder.max_length
    has_all_rows = not samples_are_open or corpus.size < first_batch
    if has_all_rows:
        warn_of_dropped_rows(corpus)

    why_not_servable = _why_not_servable(source, sharding)
    if why_not_servable:
        logger.warning(
            "note: %s\nReplies will come from transformers, and the report will give only teacher-forced acceptance. "
            "To use the head, run export-head and serve it in an engine that supports this target.",
            why_not_servable,
        )
    evaluated_prompts = len(eval_prompts)
    if recipe.data.path and not recipe.eval.prompts:
        evaluated_prompts = min(recipe.data.holdout, recipe.eval.num_prompts or HELD_OUT_PROMPTS)
    return Plan(
        recipe=recipe,
        source=source,
        hardware=hardware,
        dtype=dtype,
        sharding=sharding,
        too_large=too_large,
        why_not_servable=why_not_servable,
        max_length=max_length,
        head_config=head_config,
        warm_start=warm_start,
        corpus=corpus,
        time_chooses_samples=samples_are_open,
        most_samples=corpus.size if has_all_rows else sys.maxsize,
        evaluated_prompts=0 if why_not_servable else evaluated_prompts,
    )


def choose_sharding(
    recipe: Recipe, source: ModelSource, dtype: torch.dtype, hardware: Hardware
) -> tuple[bool, Sharding]:
    """Return whether the target is too large for one device, and what it is split over."""
    too_large = hardware.is_too_small_for(source.skeleton.num_parameters() * dtype.itemsize)
    if not (too_large or recipe.train.shard_target):
        return too_large, None
    return too_large, "ranks" if recipe.deepspeed.stage else "devices"


def warn_of_dropped_rows(corpus: Corpus) -> None:
    if corpus.dropped:
        logger.warning("Using %d rows. Dropped: %s", corpus.size, corpus.dropped)


def _max_length(requested: int, config: Any, is_plain_llama: bool) -> int:
    limit = context_limit(config)[0] if is_plain_llama else getattr(config, "max_position_embeddings", None)
    return min(requested, limit or requested)


def _why_not_servable(source: ModelSource, sharding: Sharding) -> str | None:
    try:
        check_supported(source)
    except UnservableError as error:
        return first_line(error)
    if sharding:
        return f"the engine serves from one device, and {source.name} will be sharded over several."
    return None
