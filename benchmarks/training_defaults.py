"""Acceptance of recipe variants for equal training time, on replies to prompts that none of them trained on.

python benchmarks/training_defaults.py --prompts FILE [--seconds 75] ["key=value key=value" ...]
"""

from __future__ import annotations

import argparse
import functools
import time
from typing import Any

import numpy as np
import torch
import yaml

from drafthead.train.data.batches import Batches
from drafthead.train.data.corpus import open_corpus
from drafthead.train.data.generation import engine_writer
from drafthead.train.heldout import measure_acceptance
from drafthead.train.loop import Trainer
from drafthead.train.new_head import new_head
from drafthead.train.objectives import build_objective
from drafthead.train.plan import Plan
from drafthead.train.ranks import start_accelerator
from drafthead.train.recipe import load_recipe
from drafthead.train.teacher import Teacher

VARIANTS = [
    "",
    "train.optimizer=adamw train.learning_rate=0.002",
    "head.output_init=random",
    "head.fc_norm=false",
    "head.norm_output=true",
    "train.loss=lk",
]
_kept: dict[tuple[Any, ...], Batches] = {}


def batches_for(plan: Plan, teacher: Teacher) -> Batches:
    recipe, corpus = plan.recipe, plan.corpus
    taps = plan.taps
    corpus.write(corpus.missing(), functools.partial(engine_writer, recipe, teacher.device, plan.max_length), False)
    corpus.write_manifest()
    batches = Batches(
        open_corpus(corpus.folder), teacher, taps, recipe.data.holdout, recipe.train.batch_size, recipe.seed
    )
    if (corpus.key, *taps) in _kept:
        batches.kept = _kept[corpus.key, *taps].kept
    else:
        batches.keep_features()
        _kept[corpus.key, *taps] = batches
    return batches


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("variants", nargs="*", default=VARIANTS)
    parser.add_argument("--prompts", required=True)
    parser.add_argument("--seconds", type=float, default=75)
    parser.add_argument("--cache", default="runs/benchmark-data")
    args = parser.parse_intermixed_args()
    teacher = None
    for variant in args.variants:
        overrides = {key: yaml.safe_load(value) for key, _, value in (word.partition("=") for word in variant.split())}
        overrides |= {"data.cache_dir": args.cache, "wandb.mode": "disabled"}
        plan = Plan(load_recipe("demo", overrides))
        accelerator = start_accelerator(plan.recipe, plan.dtype)
        teacher = teacher or Teacher.load(plan.source, plan.dtype, accelerator.device)
        batches = batches_for(plan, teacher)
        unseen = batches_for(Plan(load_recipe("demo", overrides | {"data": args.prompts, "num_samples": 64})), teacher)
        unseen.held_out = np.arange(len(unseen.lengths))
        torch.manual_seed(plan.recipe.seed)
        head = new_head(plan.head_config, None, plan.recipe.head, teacher, batches.dataset)
        trainer = Trainer(accelerator, plan.recipe, build_objective(head, teacher, plan.recipe.train), batches)
        started, step = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - started) < args.seconds:
            # The schedule must end when the time does.
            trainer.steps = max(step + 1, int(step * args.seconds / elapsed) if step else 100)
            trainer.step(step)
            step += 1
        held_out, other = (measure_acceptance(trainer.model, trainer.objective, x) for x in (batches, unseen))
        print(
            f"{variant or 'demo recipe':<64} {step:4} steps  held out {held_out.mean_acceptance_length:.3f}  "
            f"prompts {other.mean_acceptance_length:.3f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
