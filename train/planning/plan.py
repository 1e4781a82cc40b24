"""Everything that can be decided or refused before the target's weights load."""

from __future__ import annotations

import itertools
import math
from functools import cached_property

import torch

from ...base.data.conversations import Dialogue
from ...base.data.dropped import Dropped
from ...base.errors import UnservableError, first_line
from ...base.hardware import choose_device, choose_dtype, exceeds
from ...base.models.architecture import first_layer_config
from ...base.models.opening import open_model
from ...serve.evaluation.prompts import load_prompts
from ...serve.targets.families import check_supported, context_limit, is_fused, window_of
from ..data.corpus import Corpus
from ..data.examples import REPLY, Example
from ..fitting.new_head import plan_head
from ..objectives import OBJECTIVES
from ..ranks import matmul_dtype
from ..recipe import Recipe
from ..state.resuming import with_keys
from ..state.run_folder import RunFolder
from ..teacher.features import DEFAULT_BUDGET
from ..teacher.transformers_model import Sharding
from .estimates import Estimator, Timetable, Workload, active_parameters, usual_reply
from .memory import GIB, Footprint, count_head_parameters, estimate_footprint
from .time_limit_defaults import with_short_run_defaults

SAMPLED_ROWS = 64  # for estimates
EVALUATED_PROMPTS = 24  # of the held-out ones, unless eval.num_prompts or the time decides


class Plan:
    def __init__(self, recipe: Recipe) -> None:
        """If the time is to decide the samples, this plan has only enough of them for a pilot."""
        pilot_size = min(recipe.data.max_num_seqs, recipe.data.shard_size)
        self.is_for_a_pilot = recipe.time is not None and recipe.data.num_samples is None
        recipe = with_keys(recipe, {"data.num_samples": pilot_size}) if self.is_for_a_pilot else recipe
        self.recipe, self.source = recipe, open_model(recipe.target, recipe.trust_remote_code, recipe.quantization)
        self.device = choose_device("auto")
        self.dtype = choose_dtype(recipe.dtype, self.device, self.source.config)
        self.target_config = self.source.text_config
        self.recipe = recipe = with_short_run_defaults(recipe, self.device, self.target_config.hidden_size)
        self.head_config, self.warm_start = plan_head(recipe.head, self.source)
        self.taps = self.head_config.taps_for(self.target_config.num_hidden_layers)
        self.target_parameters = self.source.skeleton.num_parameters()
        self.too_large = exceeds(self.target_parameters * self.dtype.itemsize, self.device)
        self.sharding: Sharding = None
        if self.too_large or recipe.train.shard_target:
            self.sharding = "ranks" if recipe.deepspeed.stage else "devices"
        self.not_servable = self._why_not_servable()  # None if the engine can run the target
        # The key of stored text holds this label and max_length. Both stay as they are, whichever program writes.
        self._is_plain_llama = is_fused(self.source.config) and not (self.source.stored_quantization or self.sharding)
        self.max_length = min(recipe.data.max_length, self._context_limit() or recipe.data.max_length)
        self.engine_writes = not self.not_servable and self.max_length <= context_limit(self.target_config)[0]
        self.eval_prompts = load_prompts(recipe.eval.prompts, num_prompts=recipe.eval.num_prompts)
        generator = f"{'engine' if self._is_plain_llama else 'transformers'} {self.dtype}"
        self.corpus = Corpus(recipe, self.source, self.max_length, generator)
        self.chooses_samples = self.is_for_a_pilot and self.corpus.size == pilot_size  # or else there are no more
        # On a GPU, transformers' matmuls are the faster ones.
        self.engine_gives_features = self.engine_writes and self.device.type == "cpu" and self.dtype == torch.float32

    def _why_not_servable(self) -> str | None:
        try:
            check_supported(self.source)
        except UnservableError as error:
            return first_line(error)
        if self.sharding:
            return f"the engine serves from one device, and {self.source.name} is to be sharded over several."
        return None

    def _context_limit(self) -> int | None:
        config = self.target_config
        if not self._is_plain_llama:
            return getattr(config, "max_position_embeddings", None)
        limits = [context_limit(config)[0]]
        if RunFolder(self.recipe.folder).first_rules_key(self.recipe):  # under those rules, text ends with the window
            limits += filter(None, (window_of(config, layer) for layer in range(config.num_hidden_layers)))
        return min(limits)

    @property
    def longest_example(self) -> int:
        """A bound on the tokens of an example, before any is written."""
        data = self.recipe.data
        if data.path is not None:
            return self.max_length
        written = len(self.corpus.encoder.user_prefix) + data.self_prompt_tokens + data.max_new_tokens
        return min(self.max_length, written)

    def footprint(self, ranks: int = 1) -> Footprint:
        target_shards = {None: 1, "ranks": ranks, "devices": max(1, torch.cuda.device_count())}[self.sharding]
        return estimate_footprint(
            self.recipe,
            self.head_config,
            first_layer_config(self.target_config),
            self.target_parameters,
            self.dtype,
            self.device,
            ranks=ranks,
            target_shards=target_shards,
        )

    @cached_property
    def first_examples(self) -> list[Example]:
        """A few, without the target: a placeholder stands for whatever it is to write."""
        corpus, data = self.corpus, self.recipe.data
        placeholder = Dialogue([{"role": "user", "content": "(a prompt by the target)"}, None])
        dialogues = list(itertools.islice(corpus.dialogues(Dropped()), SAMPLED_ROWS)) if data.path else [placeholder]
        if not corpus.generates:
            return corpus.examples(range(len(dialogues)), dialogues, None, lambda: None, lambda _: None)
        reply = self.source.tokenizer.encode("(the target's reply)", add_special_tokens=False)
        reply += sorted(self.source.eos_token_ids)[:1]
        seeds = [0] * len(dialogues)
        return corpus.encoder.with_new_replies(
            dialogues, seeds, data.max_new_tokens, lambda asked, *_: [reply] * len(asked)
        )

    @cached_property
    def workload(self) -> Workload:
        recipe, data, head = self.recipe, self.recipe.data, self.head_config
        rows = min(self.corpus.size, SAMPLED_ROWS) if data.path else 1
        marks = [mark for example in self.first_examples for mark in example.marks]
        reply_tokens, written_tokens = marks.count(REPLY) / rows, 0.0
        prompt_tokens = len(marks) / rows - reply_tokens
        if self.corpus.generates:
            replies = sum(mark == REPLY for mark, _ in itertools.groupby(marks)) / rows
            own_prompt = 0 if data.path else usual_reply(data.self_prompt_tokens)
            prompt_tokens += own_prompt
            reply_tokens = max(1, min(replies * usual_reply(data.max_new_tokens), self.max_length - prompt_tokens))
            written_tokens = reply_tokens + own_prompt
        skeleton, output_parameters = self.source.skeleton, self.target_config.vocab_size * head.feature_size
        looked_up = (head.own_embedding * head.hidden_size + head.markov_rank) * (head.vocab_size or 0)
        borrowed = 0 if head.draft_vocab_size else output_parameters // 2  # the target's layer takes no gradient
        return Workload(
            device=self.device,
            target_dtype=self.dtype,
            head_dtype=matmul_dtype(recipe, self.device, self.dtype, head.hidden_size),
            target_parameters=active_parameters(skeleton),
            output_parameters=output_parameters,
            target_layers=self.target_config.num_hidden_layers,
            head_parameters=count_head_parameters(head) - looked_up + borrowed,
            depth=OBJECTIVES[head.head_type].trained_depth(head, recipe.train),
            anchors=recipe.train.num_anchors if head.is_block else None,
            prompt_tokens=prompt_tokens,
            reply_tokens=reply_tokens,
            written_tokens=written_tokens,
            engine_writes=self.engine_writes,
            engine_gives_features=self.engine_gives_features,
            writing_batch=min(data.max_num_seqs, data.shard_size),
            batch_size=recipe.train.batch_size,
            integer_arithmetic=self.source.uses_schemes and self.device.type == "cpu",
        )

    def timetable(self, ranks: int = 1) -> Timetable:
        """The recipe's own, or the one that fills its time."""
        recipe, train = self.recipe, self.recipe.train
        prompts = len(self.eval_prompts) if recipe.eval.prompts or not recipe.data.path else recipe.data.holdout
        estimator = Estimator(
            self.workload,
            ranks,
            kept_tokens=self.kept_feature_bytes // self.feature_bytes_a_token,
            evaluated_prompts=0 if self.not_servable else min(prompts, recipe.eval.num_prompts or EVALUATED_PROMPTS),
            evaluated_tokens=recipe.eval.max_tokens,
        )
        if recipe.time is None:
            steps = train.epochs * math.ceil(self.corpus.size / train.batch_size)
            return estimator.of(self.corpus.size, steps if train.max_steps is None else train.max_steps)
        if self.chooses_samples:
            return estimator.filling(recipe.time, estimator.samples_for(recipe.time, train.epochs))
        return estimator.filling(recipe.time, self.corpus.size)

    @property
    def feature_bytes_a_token(self) -> int:
        return (len(self.taps) + 1) * self.head_config.feature_size * self.dtype.itemsize

    @property
    def kept_feature_bytes(self) -> int:
        """The budget: on disk for the engine's features, and in the device's memory for the teacher's."""
        gigabytes, default = self.recipe.train.feature_cache_gb, DEFAULT_BUDGET if self.engine_gives_features else 0
        return int((default if gigabytes is None else gigabytes) * GIB)


make_plan = Plan  # TEMPORARY
