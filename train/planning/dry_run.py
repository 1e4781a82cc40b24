"""What --dry-run prints. It loads none of the target's weights, so it works for a target of any size."""

from __future__ import annotations

import functools
import itertools
import math
from typing import Any

import yaml

from ...base.data.conversations import Dialogue
from ...base.data.rows import Dropped
from ...heads.kinds import unused_recipe_keys
from ...heads.modules import count_head_parameters
from ..data.examples import IGNORED, PROMPT, REPLY, Example
from ..fitting.loop import count_steps
from ..fitting.vocabulary import TokenCounts, most_growth
from ..progress import duration_in_words
from ..recipe import HeadRecipe
from .other_hardware import describe_generation, describe_run, size_rows
from .plan import Plan
from .projection import MeanSample
from .unused_keys import check_unused_keys

SAMPLED_ROWS = 64
ILLUSTRATIVE_ROWS = 1000  # Sizes are shown for this many rows when the time budget has yet to choose their number.


def describe(plan: Plan, generate_only: bool = False) -> str:
    check_unused_keys(plan)
    examples, corpus = _first_examples(plan), plan.corpus
    trusts_name = plan.hardware.is_described and corpus.generates and corpus.go_by_target_name()
    stored = corpus.stored_samples()
    return "\n".join([
        yaml.safe_dump(_resolved_recipe(plan), sort_keys=False, allow_unicode=True),
        f"One example; ⟦replies⟧ have weight 1, ⟨prompts⟩ {plan.recipe.train.prompt_weight}, and the rest none:\n",
        _bracketed(plan, examples[0]),
        *_describe_warm_start(plan, examples),
        *_describe_stored_text(plan, stored, trusts_name),
        *_describe_needs(plan, examples, stored, generate_only),
    ])  # fmt: skip


def _describe_needs(plan: Plan, examples: list[Example], stored: int, generate_only: bool) -> list[str]:
    if plan.hardware.is_described:
        on_hardware = describe_generation if generate_only else describe_run
        return on_hardware(plan, _mean_sample(plan, examples), stored, functools.partial(_disk_sizes, plan))
    rows = min(ILLUSTRATIVE_ROWS, plan.most_samples) if plan.time_chooses_samples else plan.corpus.size
    return [
        f"\nEstimates for {rows} rows on one rank, if every text is as long as allowed:",
        *size_rows(_sizes(plan, rows)),
        f"\n{_describe_work(plan)}",
    ]


def _describe_work(plan: Plan) -> str:
    recipe, samples = plan.recipe, plan.corpus.size
    if recipe.time is not None:
        chosen = "samples and steps" if plan.time_chooses_samples else f"steps on its {samples} samples"
        return (
            f"The run will take about {duration_in_words(recipe.time)}. Once it starts, it measures this machine's "
            f"speed and chooses the number of {chosen}."
        )
    steps = count_steps(recipe, math.ceil(samples / recipe.train.batch_size))
    in_place = "" if recipe.train.max_steps is None else " in place of --max-steps"
    return (
        f"The run will use {samples} samples and train for about {steps} steps. Its time is measured once it starts.\n"
        f"To choose the time instead, give it a budget such as --time 20m{in_place}."
    )


def _first_examples(plan: Plan) -> list[Example]:
    """Return the first few examples, with a placeholder for each text that the target would generate."""
    corpus, data = plan.corpus, plan.recipe.data
    placeholder = Dialogue([{"role": "user", "content": "(a prompt by the target)"}, None])
    dialogues = list(itertools.islice(corpus.dialogues(Dropped()), SAMPLED_ROWS)) if data.path else [placeholder]
    if not corpus.generates:
        return corpus.examples(range(len(dialogues)), dialogues, None)
    reply = plan.source.tokenizer.encode("(the target's reply)", add_special_tokens=False)
    reply += sorted(plan.source.eos_token_ids)[:1]
    return [example for dialogue in dialogues for example in corpus.encoder.with_fixed_reply(dialogue, reply)]


def _describe_stored_text(plan: Plan, stored: int, trusts_name: bool) -> list[str]:
    corpus = plan.corpus
    unchecked = " That assumes that the target's weights have not changed." if trusts_name else ""
    samples = f"the first {corpus.size}" if plan.time_chooses_samples else corpus.size
    rest = f", and {corpus.size - stored} are left to generate" if corpus.generates else ""
    summary = f"\nStored text: {stored} of {samples} samples exist already{rest}.{unchecked}"
    return [summary, *corpus.notes_on_stored_text()]


def _mean_sample(plan: Plan, examples: list[Example]) -> MeanSample:
    """Size a sample by the first ones, with every reply that is yet to be generated as long as allowed."""
    data = plan.recipe.data
    if data.path is None:
        length = plan.longest_text
        return MeanSample(1, length, min(length, data.self_prompt_tokens + data.max_new_tokens))
    tokens = generated = 0
    for example in examples:
        replies = sum(mark == REPLY for mark, _ in itertools.groupby(example.marks)) if plan.corpus.generates else 0
        given = len(example.marks) - (example.marks.count(REPLY) if replies else 0)
        new = max(0, min(replies * data.max_new_tokens, plan.max_length - given))
        tokens, generated = tokens + given + new, generated + new
    rows = min(SAMPLED_ROWS, plan.corpus.size)
    return MeanSample(len(examples) / rows, tokens / len(examples), generated / rows)


def _resolved_recipe(plan: Plan) -> dict[str, Any]:
    """Return the recipe as it will run. A warm start's own architecture replaces the recipe's."""
    resolved: dict[str, Any] = plan.recipe.model_dump(mode="json") | {"output": str(plan.recipe.folder)}
    if plan.warm_start is not None:
        config = plan.head_config
        own = {key: getattr(config, key) for key in HeadRecipe.model_fields if hasattr(config, key)}
        start = {key: resolved["head"][key] for key in ("init_from", "extend_vocab")}
        resolved["head"] = {"type": config.head_type, **start, **own}
    for key in unused_recipe_keys(plan.head_config.head_type):
        section, name = key.split(".")
        resolved[section].pop(name, None)
    resolved["data"]["regenerate"] = plan.corpus.generates
    return resolved


def _describe_warm_start(plan: Plan, examples: list[Example]) -> list[str]:
    head, recipe, vocab_size = plan.warm_start, plan.recipe.head, plan.source.text_config.vocab_size
    if head is None:
        return []
    start = f"\nWarm start: the weights and the architecture are those of {recipe.init_from}."
    if head.token_ids is None or len(head.token_ids) >= vocab_size:
        return [f"{start} It drafts from the whole vocabulary."]
    size = len(head.token_ids)
    if plan.corpus.generates:
        covered = f"The run will say how much of the generated replies its {size} draft tokens cover."
    else:
        coverage = TokenCounts.in_examples(examples, vocab_size).coverage(head.token_ids)
        covered = f"Its {size} draft tokens cover {coverage:.1%} of the first {len(examples)} examples' replies."
    grows = f"It will gain the tokens that it lacks, up to {most_growth(size)}, and keep its trained rows."
    return [f"{start}\n{covered} {grows if recipe.extend_vocab else 'It will gain no tokens.'}"]


def _bracketed(plan: Plan, example: Example) -> str:
    brackets = {IGNORED: "{}", PROMPT: "⟨{}⟩" if plan.recipe.train.prompt_weight else "{}", REPLY: "⟦{}⟧"}
    spans = []
    for mark, span in itertools.groupby(zip(example.marks, example.tokens), key=lambda pair: pair[0]):
        text = plan.source.tokenizer.decode([token for _, token in span])
        spans.append(brackets[mark].format(text))
    return "".join(spans)


def _sizes(plan: Plan, samples: int) -> dict[str, float]:
    train, footprint, length = plan.recipe.train, plan.footprint(), plan.longest_example
    micro_batch = math.ceil(train.batch_size / train.gradient_accumulation_steps)
    all_tokens = samples * length
    on_disk = plan.engine_gives_features
    cached_features = min(all_tokens * plan.feature_bytes_per_token, plan.feature_cache_bytes(on_disk))
    return {
        "memory: target": footprint.target,
        "memory: head and optimizer": footprint.head,
        "memory: one example at a time, in all": footprint.total(length),
        f"memory: {micro_batch} at once, in all": footprint.total(length, micro_batch),
        "memory: the least that it can run in": plan.footprint(low_memory=True).total(length),
        f"{'disk' if on_disk else 'memory'}: cached features": cached_features,
        **{f"disk: {name}": size for name, size in _disk_sizes(plan, samples).items()},
    }


def _disk_sizes(plan: Plan, samples: int) -> dict[str, float]:
    checkpoint = 16  # bytes per parameter: the latest weights, the best weights and two moments
    return {
        "text": samples * plan.longest_text * 5,  # Each token has an int32 id and an int8 mark.
        "head and two checkpoints": count_head_parameters(plan.head_config) * (4 + 2 * checkpoint),
    }
