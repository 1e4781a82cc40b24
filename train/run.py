"""A training run from start to finish: text, teacher, training, export, evaluation."""

from __future__ import annotations

import contextlib
import functools
import logging
import math
import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ..base.data.chat import encode
from ..base.errors import UserError, first_line, is_out_of_memory
from ..base.hardware import release_memory, without_cudnn_attention
from ..serve.evaluation.report import Report
from .data.batches import Batches
from .data.shards import open_corpus
from .export import PROBE_TEXT, Trained, export, held_out_prompts, write_report
from .fitting.loop import Trainer, count_steps
from .fitting.new_head import new_head
from .objectives import build_objective
from .planning.dry_run import how_long
from .planning.memory import GIB
from .planning.plan import Plan
from .planning.schedule import Pacer, TimePlan, hand_over_pilot, plan_time
from .progress import expect, showing_progress
from .ranks import free_memory_per_rank, on_main, set_micro_batches, start_accelerator
from .recipe import SHORTCUTS, Recipe, flatten, load_recipe
from .state.resuming import as_started, with_keys
from .state.run_folder import RunFolder
from .teacher.teacher import RunningTarget
from .tracking import Tracker

logger = logging.getLogger(__name__)
SECONDS_TO_EXIT = 2  # writing the report, closing W&B and ending Python


@dataclass(frozen=True)
class Run:
    head_path: Path
    report: Report | None  # None on ranks but the first


def train(recipe: str | Path | None = None, *, resume: bool = False, **overrides: Any) -> Run:
    """As train-head. Overrides are recipe keys: `target=...`, `max_steps=100`, `train={"loss": "lk"}`."""
    started, loaded = time.monotonic(), load_recipe(recipe, overrides)
    return run_recipe(recipe_to_resume(loaded, recipe, overrides) if resume else loaded, resume, started)


def recipe_to_resume(recipe: Recipe, name: str | Path | None, overrides: dict[str, Any]) -> Recipe:
    """With what the run in its folder has settled, if there is one: its release's defaults, and its time's samples."""
    folder = RunFolder(recipe.folder)
    if folder.has_weights() and (saved := folder.saved_settings()):
        is_shipped = name is not None and not Path(name).is_file()
        recipe = as_started(recipe, saved, is_shipped, {SHORTCUTS.get(key, key) for key in flatten(overrides)})
    timed = TimePlan.load(folder.path)
    if timed and timed.seconds == recipe.time and recipe.data.num_samples is None:
        recipe = with_keys(recipe, {"data.num_samples": timed.num_samples})
    return recipe


def run_recipe(recipe: Recipe, resume: bool, started: float) -> Run:
    """`started` is when the user began to wait, by `time.monotonic`."""
    folder = RunFolder(recipe.folder)
    folder.check_free(resume)
    is_first_rank = os.environ.get("RANK", "0") == "0"
    with showing_progress(started) if is_first_rank else contextlib.nullcontext(), contextlib.ExitStack() as cleanup:
        plan = make_plan(recipe)
        accelerator = start_accelerator(recipe, plan.dtype)
        free_bytes = _check_room(plan, accelerator, folder)
        cleanup.callback(folder.release)
        run_id = _claim(plan, accelerator, folder)
        if on_main(accelerator, folder.is_finished):
            logger.info("%s is finished; this is its report.", folder.path)
            return Run(folder.head, Report.load(folder.path / "report.json") if accelerator.is_main_process else None)
        tracker = Tracker(accelerator, plan.recipe, run_id)
        cleanup.callback(tracker.finish)

        deadline = None if recipe.time is None else started + recipe.time - SECONDS_TO_EXIT
        with without_cudnn_attention(), contextlib.closing(RunningTarget(plan, accelerator, free_bytes)) as target:
            trained = _distil(target, accelerator, folder, tracker, free_bytes, deadline)
        accelerator.free_memory()
        release_memory()  # accelerate's autocast wrapper leaves the teacher and the head in a reference cycle
        return Run(folder.head, write_report(trained, folder, tracker) if accelerator.is_main_process else None)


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


def _check_room(plan: Plan, accelerator: Any, folder: RunFolder) -> int:
    """Returns the bytes that each rank has free, while nothing of this run is loaded."""
    recipe, ranks = plan.recipe, accelerator.num_processes
    if plan.too_large and ranks > 1 and not recipe.deepspeed.stage:
        raise UserError(
            f"{recipe.target} does not fit on one device. Set deepspeed.stage=3 to shard it over the ranks."
        )
    free_bytes = free_memory_per_rank(accelerator)
    if not on_main(accelerator, folder.is_finished):
        plan.footprint(ranks).check_fits(free_bytes, plan.longest_example, plan.source.name)
    accelerator.wait_for_everyone()  # so that no rank mistakes the first one's new files for an older run
    return free_bytes


def _claim(plan: Plan, accelerator: Any, folder: RunFolder) -> str:
    plan.corpus.agree(lambda action: on_main(accelerator, action))
    return on_main(accelerator, lambda: folder.claim(plan.recipe, plan.corpus.key, accelerator.num_processes))


def _distil(
    target: RunningTarget,
    accelerator: Any,
    folder: RunFolder,
    tracker: Tracker,
    free_bytes: int,
    deadline: float | None,
) -> Trained:
    """Train and export the head."""
    timed = None
    if deadline is not None:
        timed, is_new = _settle_time(target, accelerator, folder, deadline)
        deadline = deadline if is_new else None  # a resumed run follows its plan, however long that takes
    plan, recipe = target.plan, target.plan.recipe
    timetable = plan.timetable(accelerator.num_processes)
    if accelerator.is_main_process and not folder.has_weights():
        logger.info("%s", how_long(plan, timetable))

    expect(timetable.writing, timetable.features + timetable.training + timetable.evaluation)
    _write_corpus(target, accelerator)
    expect(timetable.features, timetable.training + timetable.evaluation)
    batches, free_bytes = _open_batches(target, accelerator, folder, free_bytes)
    set_micro_batches(accelerator, _choose_micro_batches(plan, accelerator.num_processes, batches, free_bytes))

    torch.manual_seed(recipe.seed)
    head = new_head(plan.head_config, plan.warm_start, recipe.head, target.teacher, batches.dataset)
    trainer = Trainer(accelerator, recipe, build_objective(head, target.teacher, recipe.train), batches)
    pacer = None
    if timed:
        pacer = Pacer(
            timed, folder.path, accelerator, deadline and deadline - timed.evaluation_seconds, timetable.steps
        )
    expect(timetable.training, timetable.evaluation)
    try:
        weights, progress = trainer.fit(folder, tracker, pacer)
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise UserError(
            f"training ran out of memory ({first_line(error)}). Earlier checkpoints are intact: add --resume, with "
            f"train.gradient_accumulation_steps above {accelerator.gradient_accumulation_steps}."
        ) from None

    expect(timetable.evaluation, 0)
    export(plan, accelerator, batches, head.config, weights, progress, folder.head)
    if timed and deadline is None:
        deadline = time.monotonic() + timed.evaluation_seconds
    return Trained(plan, progress, held_out_prompts(batches), deadline)


def _settle_time(target: RunningTarget, accelerator: Any, folder: RunFolder, deadline: float) -> tuple[TimePlan, bool]:
    """The stored plan, or else a new one, and which it is. `target.plan` then has that plan's samples."""
    plan, timed = target.plan, on_main(accelerator, lambda: TimePlan.load(folder.path))
    is_new = timed is None or timed.seconds != plan.recipe.time
    if timed is None or is_new:
        timed = plan_time(plan, target, accelerator, deadline)
        if plan.is_for_a_pilot:
            target.plan = make_plan(with_keys(plan.recipe, {"data.num_samples": timed.num_samples}))
            _claim(target.plan, accelerator, folder)
        on_main(accelerator, functools.partial(timed.save, folder.path))
    on_main(accelerator, lambda: hand_over_pilot(target.plan))
    return timed, is_new


def _write_corpus(target: RunningTarget, accelerator: Any) -> None:
    plan = target.plan
    missing, is_main = on_main(accelerator, plan.corpus.missing), accelerator.is_main_process
    if plan.sharding == "ranks":  # every rank holds a part of the target, so they all write the same text together
        plan.corpus.write(missing, target.writer, is_main, save=is_main)
    else:
        plan.corpus.write(missing[accelerator.process_index :: accelerator.num_processes], target.writer, is_main)
    target.stop_writing()
    accelerator.wait_for_everyone()
    on_main(accelerator, plan.corpus.write_manifest)


def _open_batches(target: RunningTarget, accelerator: Any, folder: RunFolder, free_bytes: int) -> tuple[Batches, int]:
    """With the features kept, where that pays and they fit. Also returns the bytes that are then left for a step."""
    plan, recipe = target.plan, target.plan.recipe
    features = target.checked_features(encode(plan.source.tokenizer, PROBE_TEXT)[: min(32, plan.max_length)])
    dataset, holdout, batch_size = open_corpus(plan.corpus.folder), recipe.data.holdout, recipe.train.batch_size
    batches = Batches(dataset, target.teacher, plan.taps, holdout, batch_size, recipe.seed, features)
    repeats = recipe.time is not None or count_steps(recipe, batches) > batches.steps_per_epoch
    should_keep = repeats and accelerator.num_processes == 1 and not folder.head.exists()
    if features is not None:
        if should_keep:
            target.prefill_features(dataset)
        return batches, free_bytes - plan.footprint().target  # the engine's copy, at most
    spare_bytes = free_bytes - plan.footprint().total(int(batches.lengths.max()))
    if should_keep and batches.feature_bytes() <= min(spare_bytes, (recipe.train.feature_cache_gb or 0) * GIB):
        batches.keep_features()
        free_bytes -= batches.feature_bytes()
    return batches, free_bytes


def _choose_micro_batches(plan: Plan, ranks: int, batches: Batches, free_bytes: int) -> int:
    """The recipe's gradient accumulation steps, or more if a batch of the longest examples would not fit."""
    asked = plan.recipe.train.gradient_accumulation_steps
    examples = math.ceil(plan.recipe.train.batch_size / ranks)
    needed = plan.footprint(ranks).micro_batches(free_bytes, examples, int(batches.lengths.max()))
    if needed > asked:
        logger.info("To fit in %.1f GiB, each step runs as %d micro-batches.", free_bytes / GIB, needed)
    return max(asked, needed)
