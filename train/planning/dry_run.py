"""What a run will do, in words: for --dry-run, and for the start of a run."""

from __future__ import annotations

import itertools
import math
from typing import Any

import yaml

from ..data.examples import IGNORED, PROMPT, REPLY, Example
from ..durations import in_words
from ..fitting.vocabulary import TokenCounts, most_growth
from ..recipe import HeadRecipe
from .estimates import Timetable
from .memory import GIB, count_head_parameters
from .plan import Plan

LONG_RUN = 30 * 60  # seconds


def describe(plan: Plan) -> str:
    timetable = plan.timetable()
    return "\n".join([
        yaml.safe_dump(_resolved_recipe(plan), sort_keys=False, allow_unicode=True),
        f"One example; ⟦replies⟧ have weight 1, ⟨prompts⟩ {plan.recipe.train.prompt_weight}, and the rest none:\n",
        _bracketed(plan, plan.first_examples[0]),
        *_warm_start(plan),
        f"\nEstimates for {timetable.samples} rows on one rank, if every text is as long as allowed:",
        *(f"  {name:<38}{size / GIB:8.2f} GiB" for name, size in _sizes(plan, timetable.samples).items()),
        f"\n{how_long(plan, timetable)}",
    ])  # fmt: skip


def how_long(plan: Plan, timetable: Timetable) -> str:
    recipe, work = plan.recipe, plan.workload
    parts = (
        f"{in_words(timetable.writing + timetable.features)} for {timetable.samples} samples, "
        f"{in_words(timetable.training)} for about {timetable.steps} steps, "
        f"and {in_words(timetable.evaluation)} to evaluate."
    )
    text = f"Expected time: about {in_words(timetable.seconds)}. That is {parts}"
    if recipe.time is not None:
        at_most = " If the data have fewer rows, the steps get the time." if plan.chooses_samples else ""
        return text + (at_most if recipe.data.path else "")
    if plan.corpus.generates:
        text += f" It assumes {work.reply_tokens:.0f} tokens of reply a sample"
        text += ", and a server as fast as this machine." if recipe.data.endpoint else "."
    return text + ("\nFor a shorter run, give it a budget such as --time 20m." if timetable.seconds > LONG_RUN else "")


def _resolved_recipe(plan: Plan) -> dict[str, Any]:
    """A warm start's own architecture replaces the recipe's, and the time decides what it decides."""
    resolved: dict[str, Any] = plan.recipe.model_dump(mode="json") | {"output": str(plan.recipe.folder)}
    if plan.warm_start is not None:
        config = plan.head_config
        own = {key: getattr(config, key) for key in HeadRecipe.model_fields if hasattr(config, key)}
        start = {key: resolved["head"][key] for key in ("init_from", "extend_vocab")}
        resolved["head"] = {"type": config.head_type, **start, **own}
    if plan.is_for_a_pilot:
        resolved["data"]["num_samples"] = None
    resolved["data"]["regenerate"] = plan.corpus.generates
    return resolved


def _warm_start(plan: Plan) -> list[str]:
    head, recipe = plan.warm_start, plan.recipe.head
    if head is None:
        return []
    start = f"\nWarm start: the weights and the architecture are those of {recipe.init_from}."
    if head.token_ids is None or len(head.token_ids) >= plan.target_config.vocab_size:
        return [f"{start} It drafts from the whole vocabulary."]
    size = len(head.token_ids)
    if plan.corpus.generates:
        covered = f"How much of the replies its {size} draft tokens cover shows once those are written."
    else:
        coverage = TokenCounts.in_examples(plan.first_examples, plan.target_config.vocab_size).coverage(head.token_ids)
        covered = (
            f"Its {size} draft tokens cover {coverage:.1%} of the first {len(plan.first_examples)} examples' replies."
        )
    grows = f"It will gain those that it lacks, up to {most_growth(size)}, and keep its trained rows."
    return [f"{start}\n{covered} {grows if recipe.extend_vocab else 'It will gain none.'}"]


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
    kept_in = "disk" if plan.engine_gives_features else "memory"
    checkpoint = 16  # bytes a parameter: the latest and the best weights, and two moments
    return {
        "memory: target": footprint.target,
        "memory: head and optimizer": footprint.head,
        "memory: activations of one example": footprint.example(length),
        f"memory: activations of {micro_batch} at once": footprint.example(length) * micro_batch,
        f"{kept_in}: kept features": min(all_tokens * plan.feature_bytes_a_token, plan.kept_feature_bytes),
        "disk: text": all_tokens * 5,  # an int32 id and an int8 mark
        "disk: head and two checkpoints": count_head_parameters(plan.head_config) * (4 + 2 * checkpoint),
    }
