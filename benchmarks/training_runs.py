"""Training several heads on one text for equal time, without writing it or reading its features again."""

from __future__ import annotations

import time
from pathlib import Path
from typing import Any

import torch

from drafthead.base.models.architecture import FINAL
from drafthead.train.data.batches import Batches
from drafthead.train.data.shards import open_corpus
from drafthead.train.fitting.loop import Trainer
from drafthead.train.fitting.new_head import new_head
from drafthead.train.objectives import build_objective
from drafthead.train.planning.plan import Plan
from drafthead.train.ranks import free_memory_per_rank, start_accelerator
from drafthead.train.recipe import load_recipe
from drafthead.train.teacher.features import EngineFeatures
from drafthead.train.teacher.running_target import RunningTarget


class FinalOnly(EngineFeatures):
    """For a head that reads the final state alone, from features that were kept with more taps."""

    def of(self, texts: Any) -> tuple[torch.Tensor, torch.Tensor]:
        _, final = super().of(texts)
        return final, final


class Workshop:
    """On a CPU. `cache` holds the text, and may be the `data` folder of a finished demo."""

    def __init__(self, cache: str) -> None:
        Path(cache).mkdir(parents=True, exist_ok=True)
        self.shared = {"output": cache, "data.cache_dir": cache, "wandb.mode": "disabled"}
        plan = self.plan("demo")
        self.accelerator = start_accelerator(plan.recipe, plan.dtype)
        self.target = RunningTarget(plan, self.accelerator, free_memory_per_rank(self.accelerator))

    def plan(self, recipe: str, **overrides: Any) -> Plan:
        return Plan(load_recipe(recipe, self.shared | overrides))

    def batches(self, plan: Plan) -> Batches:
        corpus, recipe, features = plan.corpus, plan.recipe, self.target.features
        if features is None or plan.taps not in (features.head_taps, [FINAL]):
            raise SystemExit("this needs the engine's features on a CPU, and the demo's taps.")
        corpus.write(corpus.missing(), self.target.writer, False)
        corpus.write_manifest()
        if plan.taps == [FINAL]:
            features = FinalOnly(features.target, features.head_taps, features.kept)
        sizes = (recipe.data.holdout, recipe.train.batch_size)
        batches = Batches(open_corpus(corpus.folder), self.target.teacher, plan.taps, *sizes, recipe.seed, features)
        self.target.prefill_features(batches.dataset)
        return batches

    def train(self, plan: Plan, seconds: float) -> Trainer:
        batches, recipe, teacher = self.batches(plan), plan.recipe, self.target.teacher
        torch.manual_seed(recipe.seed)
        head = new_head(plan.head_config, None, recipe.head, teacher, batches.dataset)
        trainer = Trainer(self.accelerator, recipe, build_objective(head, teacher, recipe.train), batches)
        started, step = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - started) < seconds:
            trainer.steps = max(step + 1, int(step * seconds / elapsed) if step else 100)  # so the decay ends on time
            trainer.step(step)
            step += 1
        trainer.steps = step
        return trainer
