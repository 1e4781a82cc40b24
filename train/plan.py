"""Everything that can be decided or refused before the target's weights load."""

from __future__ import annotations

import itertools
import math

import torch
import yaml

from ..base.architecture import first_layer_config
from ..base.conversations import Dialogue, Dropped
from ..base.errors import UnservableError, first_line
from ..base.source import ModelSource
from ..serve.evaluation.prompts import load_prompts
from ..serve.hardware import choose_device, choose_dtype, exceeds
from ..serve.targets.families import check_supported, context_limit, is_fused, window_of
from .data.corpus import Corpus
from .data.examples import IGNORED, PROMPT, REPLY, Example
from .memory import GIB, Footprint, count_head_parameters, estimate_footprint
from .new_head import plan_head
from .recipe import Recipe
from .run_folder import RunFolder
from .teacher import Sharding


class Plan:
    def __init__(self, recipe: Recipe) -> None:
        self.recipe, self.source = recipe, ModelSource(recipe.target, recipe.trust_remote_code, recipe.quantization)
        self.device = choose_device("auto")
        self.dtype = choose_dtype(recipe.dtype, self.device, self.source.config)
        self.target_config = self.source.text_config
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

    def describe(self) -> str:
        """What --dry-run prints."""
        recipe = self.recipe
        resolved = recipe.model_dump(mode="json") | {"output": str(recipe.folder)}
        return "\n".join([
            yaml.safe_dump(resolved, sort_keys=False, allow_unicode=True),
            f"One example; ⟦replies⟧ have weight 1, ⟨prompts⟩ {recipe.train.prompt_weight}, and the rest none:\n",
            self._bracketed(self._example()),
            f"\nEstimates for {self.corpus.size} rows on one rank, if every text is as long as allowed:",
            *(f"  {name:<38}{size / GIB:8.2f} GiB" for name, size in self._estimates().items()),
        ])  # fmt: skip

    def _bracketed(self, example: Example) -> str:
        brackets = {IGNORED: "{}", PROMPT: "⟨{}⟩" if self.recipe.train.prompt_weight else "{}", REPLY: "⟦{}⟧"}
        spans = []
        for mark, span in itertools.groupby(zip(example.marks, example.tokens), key=lambda pair: pair[0]):
            text = self.source.tokenizer.decode([token for _, token in span])
            spans.append(brackets[mark].format(text))
        return "".join(spans)

    def _example(self) -> Example:
        corpus, data = self.corpus, self.recipe.data
        placeholder = Dialogue([{"role": "user", "content": "(a prompt by the target)"}, None])
        dialogue = next(corpus.dialogues(Dropped())) if data.path else placeholder
        if not data.regenerate:
            return corpus.encoder.with_given_replies(dialogue)[0]
        reply = (
            self.source.tokenizer.encode("(the target's reply)", add_special_tokens=False)
            + sorted(self.source.eos_token_ids)[:1]
        )
        return corpus.encoder.with_new_replies([dialogue], [0], data.max_new_tokens, lambda *_: [reply])[0]

    def _estimates(self) -> dict[str, float]:
        train, footprint, length = self.recipe.train, self.footprint(), self.longest_example
        micro_batch = math.ceil(train.batch_size / train.gradient_accumulation_steps)
        all_tokens = self.corpus.size * length
        features = all_tokens * (len(self.taps) + 1) * self.head_config.feature_size * self.dtype.itemsize
        checkpoint = 16  # bytes a parameter: the latest and the best weights, and two moments
        return {
            "memory: target": footprint.target,
            "memory: head and optimizer": footprint.head,
            "memory: activations of one example": footprint.per_token * length,
            f"memory: activations of {micro_batch} at once": footprint.per_token * length * micro_batch,
            "memory: kept features": min(features, (train.feature_cache_gb or 0) * GIB),
            "disk: text": all_tokens * 5,  # an int32 id and an int8 mark
            "disk: head and two checkpoints": count_head_parameters(self.head_config) * (4 + 2 * checkpoint),
        }
