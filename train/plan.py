"""Everything that can be decided or refused before the target's weights load."""

from __future__ import annotations

from typing import Any

import torch
import yaml

from ..base.conversations import Dialogue, Dropped
from ..base.errors import UserError, first_line
from ..base.source import ModelSource
from ..heads.modules import build_head
from ..serve.evaluation.prompts import load_prompts
from ..serve.hardware import choose_device, choose_dtype, total_memory
from ..serve.targets.families import check_supported, context_limit
from .data.corpus import Corpus
from .data.examples import IGNORED, PROMPT, REPLY, Example
from .new_head import plan_head
from .recipe import Recipe


class Plan:
    def __init__(self, recipe: Recipe) -> None:
        self.recipe, self.source = recipe, ModelSource(recipe.target, recipe.trust_remote_code)
        device, config = choose_device("auto"), self.source.config
        self.dtype = choose_dtype(recipe.dtype, device, config)
        self.head_config, self.warm_start = plan_head(recipe.head, self.source)
        self.target_parameters = _count_parameters(self.source)
        self.too_large = self.target_parameters * self.dtype.itemsize > 0.85 * total_memory(device)
        self.not_servable = self._why_not_servable()  # None if the engine can run the target
        limit = (
            getattr(config.get_text_config(), "max_position_embeddings", None)
            if self.not_servable
            else context_limit(config)[0]
        )
        self.max_length = min(recipe.data.max_length, limit or recipe.data.max_length)
        self.eval_prompts = load_prompts(recipe.eval.prompts)[: recipe.eval.num_prompts]
        generator = f"{'transformers' if self.not_servable else 'engine'} {self.dtype}"
        self.corpus = Corpus(recipe, self.source, self.max_length, generator)

    def _why_not_servable(self) -> str | None:
        try:
            check_supported(self.source.name, self.source.config)
        except UserError as error:
            return first_line(error)
        if self.too_large or self.recipe.train.shard_target:
            return f"the engine serves from one device, and {self.source.name} is to be sharded over several."
        return None

    def describe(self) -> str:
        """What --dry-run prints."""
        recipe, example = self.recipe, self._example()
        resolved = recipe.model_dump(mode="json") | {"output": str(recipe.folder)}
        brackets = {IGNORED: "{}", PROMPT: "⟨{}⟩" if recipe.train.prompt_weight else "{}", REPLY: "⟦{}⟧"}
        starts = [at for at, mark in enumerate(example.marks) if not at or mark != example.marks[at - 1]]
        spans = [
            brackets[example.marks[start]].format(self.source.tokenizer.decode(example.tokens[start:end]))
            for start, end in zip(starts, [*starts[1:], None])
        ]
        return "\n".join([
            yaml.safe_dump(resolved, sort_keys=False, allow_unicode=True),
            f"One example; ⟦replies⟧ have weight 1, ⟨prompts⟩ {recipe.train.prompt_weight}, and the rest none:\n",
            "".join(spans),
            f"\nEstimates for {self.corpus.size} rows, if every text is as long as allowed:",
            *(f"  {name:<34}{size / 2**30:8.2f} GiB" for name, size in self._estimates().items()),
        ])  # fmt: skip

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
        recipe, head, size = self.recipe, self.head_config, self.dtype.itemsize
        with torch.device("meta"):
            parameters = sum(parameter.numel() for parameter in build_head(head).parameters())
        length = self.max_length
        if recipe.data.path is None:
            length = min(
                length,
                len(self.corpus.encoder.user_prefix) + recipe.data.self_prompt_tokens + recipe.data.max_new_tokens,
            )
        tokens = recipe.train.batch_size * length / recipe.train.gradient_accumulation_steps
        depth, layers = (
            head.medusa_depth or recipe.train.unroll_steps,
            self.source.config.get_text_config().num_hidden_layers,
        )
        a_token = (layers + 1) * head.feature_size * size + depth * (
            60 * head.hidden_size + 4 * size * head.intermediate_size
        )
        features = self.corpus.size * length * (len(head.taps_for(layers)) + 1) * head.feature_size * size
        return {
            "memory: target": self.target_parameters * size,
            "memory: head and optimizer": parameters * 16,
            "memory: activations, on one rank": tokens * a_token,
            "memory: kept features": min(features, recipe.train.feature_cache_gb * 2**30),
            "disk: text": self.corpus.size * length * 5,
            "disk: head and two checkpoints": parameters * (4 + 2 * 16),
        }


def _count_parameters(source: ModelSource) -> int:
    from transformers import AutoModelForCausalLM

    try:
        with torch.device("meta"):
            model: Any = AutoModelForCausalLM.from_config(source.config, trust_remote_code=source.trust_remote_code)
    except ValueError:
        raise UserError(f"{source.name} is a {source.config.model_type} model, not a causal language model.") from None
    return model.num_parameters()
