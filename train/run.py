"""A training run from start to finish: text, teacher, training, export, evaluation."""

from __future__ import annotations

import functools
import gc
import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from ..base.chat import encode
from ..base.errors import UserError
from ..heads.formats.checkpoint import assemble, save_head
from ..heads.modules import Head
from ..serve.evaluation.report import Report
from ..serve.evaluation.run import evaluate
from ..serve.scheduling.stats import Stats
from .data.batches import Batches
from .data.corpus import open_corpus
from .data.generation import Writer, engine_writer, transformers_writer
from .heldout import PROBE_TOKENS, make_probe
from .loop import Trainer
from .new_head import new_head
from .objective import Objective
from .plan import Plan
from .ranks import on_main, start_accelerator
from .recipe import Recipe, load_recipe
from .run_folder import RunFolder
from .teacher import Teacher
from .tracking import Tracker

logger = logging.getLogger(__name__)
PROBE_TEXT = (
    "Here is a simple way to make a cup of tea. First, fill the kettle with fresh water and bring it to a boil. Next, "
    "put one tea bag in a cup and pour the hot water over it. Wait for three minutes, and then take the tea bag out of "
    "the cup. If you would like it to be sweet, you can add a little sugar or honey. In the end, the most important "
    "thing is to find out what works best for you. Let me know if you have any other questions."
)


@dataclass(frozen=True)
class Run:
    head_path: Path
    report: Report | None  # None on ranks but the first


def train(recipe: str | Path | None = None, *, resume: bool = False, **overrides: Any) -> Run:
    """As train-head. Overrides are recipe keys: `target=...`, `max_steps=100`, `train={"loss": "lk"}`."""
    return run_recipe(load_recipe(recipe, overrides), resume)


def run_recipe(recipe: Recipe, resume: bool) -> Run:
    folder = RunFolder(recipe.folder)
    folder.check_free(resume)
    plan = make_plan(recipe)
    accelerator = start_accelerator(recipe, plan.dtype)
    if plan.too_large and accelerator.num_processes > 1 and recipe.deepspeed.stage != 3:
        raise UserError(
            f"{recipe.target} does not fit on one device. Set deepspeed.stage=3 to shard it over the ranks."
        )
    accelerator.wait_for_everyone()  # so that no rank mistakes the first one's new files for an older run
    try:
        run_id = on_main(accelerator, lambda: folder.claim(recipe, plan.corpus.key, accelerator.num_processes))
        if on_main(accelerator, (folder.path / "report.json").exists) and folder.head.exists():
            logger.info("%s is finished; this is its report.", folder.path)
            return Run(folder.head, Report.load(folder.path / "report.json") if accelerator.is_main_process else None)
        tracker = Tracker(accelerator, recipe, run_id)
        try:
            return _complete(plan, accelerator, folder, tracker)
        finally:
            tracker.finish()
    finally:
        folder.release()


def make_plan(recipe: Recipe) -> Plan:
    plan = Plan(recipe)
    if plan.corpus.dropped:
        logger.warning("Using %d rows. Dropped: %s", plan.corpus.size, plan.corpus.dropped)
    if plan.not_servable:
        logger.warning(
            "note: %s\nReplies will come from transformers, the report will give teacher-forced acceptance only, and "
            "the head is for another engine: see export-head.",
            plan.not_servable,
        )
    return plan


def _complete(plan: Plan, accelerator: Any, folder: RunFolder, tracker: Tracker) -> Run:
    recipe = plan.recipe
    steps, held_out = _distil(plan, accelerator, folder, tracker)
    accelerator.free_memory()
    if not accelerator.is_main_process:
        return Run(folder.head, None)
    if plan.not_servable:
        report = Report.teacher_forced_only(plan.source.name, str(folder.head), held_out)
    else:
        settings: dict[str, Any] = {"dtype": recipe.dtype, "trust_remote_code": recipe.trust_remote_code}
        report = evaluate(
            recipe.target,
            folder.head,
            recipe.eval.prompts,
            recipe.eval.max_tokens,
            num_prompts=recipe.eval.num_prompts,
            progress=True,
            **settings,
        )
    tracker.log(steps, report.metrics())
    tracker.upload(folder.head)
    report.save_html(folder.path / "report.html")
    report.save_json(folder.path / "report.json")  # last, because it marks the run as finished
    return Run(folder.head, report)


def _distil(plan: Plan, accelerator: Any, folder: RunFolder, tracker: Tracker) -> tuple[int, Stats]:
    """Train and export the head. Returns the steps taken and the exported head's held-out acceptance."""
    recipe, device = plan.recipe, accelerator.device
    sharded = recipe.train.shard_target or plan.too_large
    shard = None if not sharded else "zero" if recipe.deepspeed.stage == 3 else "devices"
    get_teacher = functools.cache(lambda: Teacher.load(plan.source, plan.dtype, device, shard))

    def make_writer() -> Writer:
        if plan.not_servable:
            return transformers_writer(get_teacher(), plan.source.eos_token_ids)
        return engine_writer(recipe, device, plan.max_length)

    missing, is_main = on_main(accelerator, plan.corpus.missing), accelerator.is_main_process
    if shard == "zero":  # every rank holds a part of the target, so they all write the same text together
        plan.corpus.write(missing, make_writer, is_main, save=is_main)
    else:
        plan.corpus.write(missing[accelerator.process_index :: accelerator.num_processes], make_writer, is_main)
    gc.collect()
    torch.cuda.empty_cache()
    accelerator.wait_for_everyone()
    on_main(accelerator, plan.corpus.write_manifest)

    dataset, teacher = open_corpus(plan.corpus.folder), get_teacher()
    taps = plan.head_config.taps_for(plan.source.config.get_text_config().num_hidden_layers)
    batches = Batches(dataset, teacher, taps, recipe.data.holdout, recipe.train.batch_size, recipe.seed)
    torch.manual_seed(recipe.seed)
    head = new_head(plan.head_config, plan.warm_start, recipe.head, teacher, dataset)
    trainer = Trainer(accelerator, recipe, Objective(head, teacher, recipe.train), batches)
    worth_keeping = (
        trainer.steps > batches.steps_per_epoch and accelerator.num_processes == 1 and not folder.head.exists()
    )
    if worth_keeping and batches.feature_bytes() <= recipe.train.feature_cache_gb * 2**30:
        batches.keep_features()
    weights, stats = trainer.fit(folder, tracker)

    tokens = torch.tensor(
        encode(plan.source.tokenizer, PROBE_TEXT)[: min(PROBE_TOKENS, plan.max_length)], device=device
    )
    features, _ = teacher.features(tokens[None], taps)  # on every rank, since the teacher may be sharded

    def export() -> None:
        assert weights is not None
        config = replace(
            plan.head_config,
            target_fingerprint=plan.source.fingerprint,
            acceptance_length=round(stats.mean_acceptance_length, 3),
        )
        best: Head = assemble(config, weights).to(device)
        best.probe = make_probe(Objective(best, teacher, recipe.train), tokens, features[0], len(taps))
        save_head(best, folder.head)

    on_main(accelerator, export)
    return trainer.steps, stats
