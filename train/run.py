"""A training run from start to finish: text, teacher, training, export, evaluation."""

from __future__ import annotations

import functools
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..base.chat import encode
from ..base.errors import UnservableError, UserError, first_line, is_out_of_memory
from ..heads.formats.checkpoint import assemble, save_head
from ..serve.evaluation.report import Report
from ..serve.evaluation.run import evaluate
from ..serve.hardware import release_memory, without_cudnn_attention
from ..serve.scheduling.stats import Stats
from .data.batches import Batches
from .data.corpus import open_corpus
from .data.generation import Writer, engine_writer, transformers_writer
from .heldout import PROBE_TOKENS, make_probe
from .loop import Trainer, count_steps
from .memory import GIB
from .new_head import new_head
from .objectives import build_objective
from .plan import Plan
from .ranks import free_memory_per_rank, on_main, set_micro_batches, start_accelerator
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
    if plan.too_large and accelerator.num_processes > 1 and not recipe.deepspeed.stage:
        raise UserError(
            f"{recipe.target} does not fit on one device. Set deepspeed.stage=3 to shard it over the ranks."
        )
    free_bytes = free_memory_per_rank(accelerator)  # while nothing of this run is loaded
    if not on_main(accelerator, lambda: _is_finished(folder)):
        plan.footprint(accelerator.num_processes).check_fits(free_bytes, plan.longest_example, plan.source.name)
    accelerator.wait_for_everyone()  # so that no rank mistakes the first one's new files for an older run
    try:
        run_id = on_main(accelerator, lambda: folder.claim(recipe, plan.corpus.key, accelerator.num_processes))
        if on_main(accelerator, lambda: _is_finished(folder)):
            logger.info("%s is finished; this is its report.", folder.path)
            return Run(folder.head, Report.load(folder.path / "report.json") if accelerator.is_main_process else None)
        tracker = Tracker(accelerator, recipe, run_id)
        try:
            with without_cudnn_attention():
                steps, held_out = _distil(plan, accelerator, folder, tracker, free_bytes)
            accelerator.free_memory()
            release_memory()  # accelerate's autocast wrapper leaves the teacher and the head in a reference cycle
            report = _report(plan, folder, tracker, steps, held_out) if accelerator.is_main_process else None
            return Run(folder.head, report)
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
            "the head is of use only in an engine that runs this target with such heads: see export-head.",
            plan.not_servable,
        )
    return plan


def _is_finished(folder: RunFolder) -> bool:
    return (folder.path / "report.json").exists() and folder.head.exists()


def _report(plan: Plan, folder: RunFolder, tracker: Tracker, steps: int, held_out: Stats) -> Report:
    recipe = plan.recipe
    if plan.not_servable:
        report = Report.teacher_forced_only(plan.source.name, str(folder.head), held_out, plan.not_servable)
    else:
        settings = recipe.model_dump(include={"dtype", "quantization", "trust_remote_code"})
        report = evaluate(
            recipe.target,
            folder.head,
            recipe.eval.prompts,
            recipe.eval.max_tokens,
            num_prompts=recipe.eval.num_prompts,
            chat_template_kwargs=recipe.data.chat_template_kwargs,
            progress=True,
            **settings,
        )
    tracker.log(steps, report.metrics())
    tracker.upload(folder.head)
    report.save_html(folder.path / "report.html")
    report.save_json(folder.path / "report.json")  # last, because it marks the run as finished
    return report


def _distil(plan: Plan, accelerator: Any, folder: RunFolder, tracker: Tracker, free_bytes: int) -> tuple[int, Stats]:
    """Train and export the head. Returns the steps taken and the exported head's held-out acceptance."""
    recipe = plan.recipe
    get_teacher = functools.cache(lambda: Teacher.load(plan.source, plan.dtype, accelerator.device, plan.sharding))
    _write_corpus(plan, accelerator, get_teacher)
    dataset, teacher = open_corpus(plan.corpus.folder), get_teacher()
    batches = Batches(dataset, teacher, plan.taps, recipe.data.holdout, recipe.train.batch_size, recipe.seed)

    if not folder.head.exists() and _should_keep_features(plan, accelerator, batches, free_bytes):
        batches.keep_features()
        free_bytes -= batches.feature_bytes()
    set_micro_batches(accelerator, _choose_micro_batches(plan, accelerator.num_processes, batches, free_bytes))

    torch.manual_seed(recipe.seed)
    head = new_head(plan.head_config, plan.warm_start, recipe.head, teacher, dataset)
    trainer = Trainer(accelerator, recipe, build_objective(head, teacher, recipe.train), batches)
    try:
        weights, stats = trainer.fit(folder, tracker)
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise UserError(
            f"training ran out of memory ({first_line(error)}). Earlier checkpoints are intact: add --resume, with "
            f"train.gradient_accumulation_steps above {accelerator.gradient_accumulation_steps}."
        ) from None
    _export(plan, accelerator, teacher, weights, stats, folder.head)
    return trainer.steps, stats


def _write_corpus(plan: Plan, accelerator: Any, get_teacher: Callable[[], Teacher]) -> None:
    def make_writer() -> Writer:
        if plan.engine_writes:
            try:
                return engine_writer(plan.recipe, accelerator.device, plan.max_length)
            except UnservableError as error:  # some families show their fault only once they have loaded
                logger.warning("note: %s\nReplies will come from transformers.", first_line(error))
            release_memory()
        return transformers_writer(get_teacher(), plan.source.eos_token_ids)

    missing, is_main = on_main(accelerator, plan.corpus.missing), accelerator.is_main_process
    if plan.sharding == "ranks":  # every rank holds a part of the target, so they all write the same text together
        plan.corpus.write(missing, make_writer, is_main, save=is_main)
    else:
        plan.corpus.write(missing[accelerator.process_index :: accelerator.num_processes], make_writer, is_main)
    release_memory()
    accelerator.wait_for_everyone()
    on_main(accelerator, plan.corpus.write_manifest)


def _should_keep_features(plan: Plan, accelerator: Any, batches: Batches, free_bytes: int) -> bool:
    if accelerator.num_processes > 1 or count_steps(plan.recipe, batches) <= batches.steps_per_epoch:
        return False
    spare_bytes = free_bytes - plan.footprint().total(int(batches.lengths.max()))
    return batches.feature_bytes() <= min(spare_bytes, (plan.recipe.train.feature_cache_gb or 0) * GIB)


def _choose_micro_batches(plan: Plan, ranks: int, batches: Batches, free_bytes: int) -> int:
    """The recipe's gradient accumulation steps, or more if a batch of the longest examples would not fit."""
    asked = plan.recipe.train.gradient_accumulation_steps
    examples = math.ceil(plan.recipe.train.batch_size / ranks)
    needed = plan.footprint(ranks).micro_batches(free_bytes, examples, int(batches.lengths.max()))
    if needed > asked:
        logger.info("To fit in %.1f GiB, each step runs as %d micro-batches.", free_bytes / GIB, needed)
    return max(asked, needed)


def _export(
    plan: Plan, accelerator: Any, teacher: Teacher, weights: dict[str, Tensor] | None, stats: Stats, path: Path
) -> None:
    """Save the head with its probe. Every rank must call this, since the teacher may be sharded."""
    probe_ids = encode(plan.source.tokenizer, PROBE_TEXT)[: min(PROBE_TOKENS, plan.max_length)]
    tokens = torch.tensor(probe_ids, device=teacher.device)
    features, _ = teacher.features(tokens[None], plan.taps)

    def save() -> None:
        assert weights is not None
        config = replace(
            plan.head_config,
            target_fingerprint=plan.source.fingerprint,
            acceptance_length=round(stats.mean_acceptance_length, 3),
        )
        head = assemble(config, weights).to(teacher.device)
        head.probe = make_probe(build_objective(head, teacher, plan.recipe.train), tokens, features[0], len(plan.taps))
        save_head(head, path)

    on_main(accelerator, save)
