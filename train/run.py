"""A training run from start to finish. `run_recipe` lists its steps."""

from __future__ import annotations

import contextlib
import logging
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..base.errors import UserError
from ..base.hardware import release_memory, without_cudnn_attention
from ..heads.eagle import Eagle3Head
from ..serve.evaluation import Report
from .data.batches import Batches
from .data.corpus import Corpus
from .data.shards import Selection, example_lengths
from .data.split import conversation_hashes
from .export import (
    TrainedHead,
    no_worse_than_earlier,
    no_worse_than_start,
    save_trained_head,
    stored_report,
    write_report,
)
from .fitting.copying import start_copying
from .fitting.loop import Pacer, Trainer, count_steps, explaining_out_of_memory
from .fitting.native_head import native_start
from .fitting.warm_start import keep_warm_start, starting_head
from .generation_stage import complete_text, log_stored_text
from .objectives import build_objective
from .planning.idle_ranks import warn_of_idle_ranks
from .planning.memory import GIB
from .planning.plan import Plan, make_plan, warn_of_dropped_rows
from .planning.schedule import measure_schedule, review_text
from .planning.smaller_settings import ways_to_save_memory
from .planning.unused_keys import check_unused_keys
from .progress import describe_spending, seconds_spent, showing_progress, spending
from .ranks import free_memory_per_rank, on_main, set_micro_batches, start_accelerator
from .recipe import Recipe
from .recipe_reader import build_recipe, load_recipe, read_settings, validate_settings
from .state.extension import Extension, TextGrowth
from .state.resuming import StoredRun
from .state.run_folder import RunFolder, Schedule
from .state.zero_checkpoints import convert_if_ranks_changed
from .teacher.teacher import Teacher
from .tracking import Tracker

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    head_path: Path
    report: Report | None  # Only the first rank has it.


def train(recipe: str | Path | None = None, *, resume: bool = False, **overrides: Any) -> Run:
    """Do what train-head does. Overrides are recipe keys, such as `max_steps=100` or `train={"loss": "lk"}`."""
    started = time.monotonic()
    return run_recipe((recipe_to_resume if resume else load_recipe)(recipe, overrides), resume, started)


def run_recipe(recipe: Recipe, resume: bool, started: float) -> Run:
    """Generate text with the target, train a head on it, then export and evaluate the head.

    `started` is when the command began, by `time.monotonic`. A time budget counts from then.
    """
    with open_run_folder(recipe, resume, started) as folder:
        plan = make_plan(recipe)
        check_unused_keys(plan)
        accelerator = start_accelerator(recipe, plan.dtype)
        free_bytes = check_memory(plan, accelerator, folder)
        stored = claim(folder, plan.recipe, plan.corpus, accelerator)
        if on_main(accelerator, folder.is_finished):
            logger.info("%s is finished; this is its report.", folder.path)
            return Run(folder.head, stored_report(recipe, folder) if accelerator.is_main_process else None)
        on_main(accelerator, lambda: keep_warm_start(plan.warm_start, folder))
        if accelerator.is_main_process:
            warn_of_idle_ranks(plan.recipe.train, accelerator.num_processes, plan.most_samples)
        if not plan.time_chooses_samples:  # Otherwise the text's folder is not known yet.
            on_main(accelerator, plan.corpus.protect_folder)
        on_main(accelerator, lambda: log_stored_text(plan.corpus))

        with Tracker(accelerator, plan.recipe, stored.id) as tracker, spending("other"):
            with open_teacher(plan, accelerator, free_bytes) as teacher:
                stored_schedule = on_main(accelerator, lambda: folder.stored_schedule(recipe.time))
                if stored.extension:  # It takes the samples and steps that it was asked for, whatever time they need.
                    stored_schedule = Schedule(plan.corpus.size)
                schedule = stored_schedule or measure_schedule(plan, teacher, accelerator, folder, started)
                with spending("text"):
                    dataset = generate_text(plan, schedule, teacher, accelerator, folder)
                trained = fit_head(plan, schedule, teacher, dataset, accelerator, folder, tracker, stored.extension)
                save_trained_head(plan, trained, teacher.model, accelerator, folder.head)
            if not accelerator.is_main_process:
                return Run(folder.head, None)
            with spending("evaluation"):
                report = write_report(plan, schedule, trained, folder, tracker)
        record_time_spent(folder)
        return Run(folder.head, report)


def record_time_spent(folder: RunFolder) -> None:
    spent = seconds_spent()
    logger.info("%s", describe_spending(spent))
    folder.save_time_spent({activity.replace(" ", "_"): round(seconds, 2) for activity, seconds in spent.items()})


def recipe_to_resume(name: str | Path | None, overrides: dict[str, Any]) -> Recipe:
    """Return the recipe that the output folder has stored, with only the user's own settings applied to it."""
    shipped, typed = read_settings(name, overrides)
    naming_the_folder = {
        key: value for key, value in (shipped | typed).items() if key in ("target", "output", "head.type")
    }
    folder = RunFolder(validate_settings({"target": ""}, naming_the_folder).folder)
    run = folder.stored_run()
    if run is None:
        return build_recipe(shipped, typed)
    return run.resumed_recipe(typed | {"output": str(folder.path)}, folder.has_weights(), is_shipped=bool(shipped))


@contextlib.contextmanager
def open_run_folder(recipe: Recipe, resume: bool, started: float) -> Iterator[RunFolder]:
    """Show the run's progress on the first rank, and unlock the folder when the run ends."""
    folder = RunFolder(recipe.folder)
    folder.check_free(resume)
    is_first_rank = os.environ.get("RANK", "0") == "0"
    try:
        with showing_progress(started) if is_first_rank else contextlib.nullcontext():
            yield folder
    except UserError as error:
        if folder.is_claimed and not resume and not any(flag in str(error) for flag in ("--resume", "--output")):
            error.args = (f"{error}\n{folder.path} now holds this run, so add --resume when you try again.",)
        raise
    except KeyboardInterrupt as interrupt:
        interrupt.args = (folder.describe_interruption(),)
        raise
    finally:
        folder.release()


@contextlib.contextmanager
def open_teacher(plan: Plan, accelerator: Any, free_bytes: int) -> Iterator[Teacher]:
    """Afterwards free the target, the head and the optimizers, because the evaluation loads its own models."""
    with without_cudnn_attention(), contextlib.closing(Teacher(plan, accelerator, free_bytes)) as teacher:
        yield teacher
    accelerator.free_memory()
    release_memory()  # accelerate's autocast wrapper leaves the target and the head in a reference cycle.


def check_memory(plan: Plan, accelerator: Any, folder: RunFolder) -> int:
    """Refuse a run that cannot fit, and return the bytes that each rank has free before anything is loaded."""
    recipe, ranks = plan.recipe, accelerator.num_processes
    if plan.too_large and ranks > 1 and not recipe.deepspeed.stage:
        raise UserError(
            f"{recipe.target} does not fit on one device. Set deepspeed.stage=3 to shard it over the ranks."
        )
    free_bytes = free_memory_per_rank(accelerator)
    footprint, length = plan.footprint(ranks, low_memory=True), plan.longest_example
    if not on_main(accelerator, folder.is_finished) and footprint.total(length) > free_bytes:
        remedy = ways_to_save_memory(plan, ranks, free_bytes, folder.has_weights())
        footprint.check_fits(free_bytes, length, plan.source.name, remedy)
    return free_bytes


def claim(folder: RunFolder, recipe: Recipe, corpus: Corpus, accelerator: Any) -> StoredRun:
    """Store the recipe and the key of its text in the folder, as a run that begins, goes on or is extended."""
    accelerator.wait_for_everyone()  # Otherwise a slower rank could mistake the new files for an older run.
    corpus.agree(lambda action: on_main(accelerator, action))

    def growth_since(run: StoredRun) -> TextGrowth | None:
        earlier = corpus.earlier_size(run)
        return TextGrowth(*earlier, corpus.size) if earlier else None

    return on_main(
        accelerator, lambda: folder.claim(recipe, corpus.key, text_rules=corpus.text_rules, growth_since=growth_since)
    )


def generate_text(plan: Plan, schedule: Schedule, teacher: Teacher, accelerator: Any, folder: RunFolder) -> Any:
    """Create the shards that are missing, and return the whole text as a dataset."""
    corpus = plan.corpus
    if plan.time_chooses_samples:
        if schedule.num_samples < plan.most_samples:
            corpus = corpus.with_size(schedule.num_samples)
            if plan.most_samples > plan.corpus.size:  # Otherwise all rows were read, and reported, at the start.
                warn_of_dropped_rows(corpus)
            claim(folder, corpus.recipe, corpus, accelerator)
        on_main(accelerator, corpus.protect_folder)
    complete_text(corpus, teacher, accelerator)
    return corpus.open()


def fit_head(
    plan: Plan,
    schedule: Schedule,
    teacher: Teacher,
    dataset: Any,
    accelerator: Any,
    folder: RunFolder,
    tracker: Tracker,
    extension: Extension | None,
) -> TrainedHead:
    """Train a new or warm-started head, from the latest checkpoint if there is one."""
    first_examples = extension.first_examples if extension else None  # Later ones must not change the head's shape.
    plan = plan.for_lengths(example_lengths(dataset)[:first_examples])
    recipe, ranks = plan.recipe, accelerator.num_processes
    by_conversation = on_main(accelerator, folder.splits_by_conversation)
    conversations = conversation_hashes(dataset, plan.corpus.encoder) if by_conversation else None
    batches = Batches(
        dataset, teacher, recipe.data.holdout, recipe.train.batch_size, recipe.seed, conversations, plan.excerpts
    )
    if first_examples and not by_conversation:
        batches.hold_out_among_first(first_examples, recipe.data.holdout)
    is_timed = schedule.seconds is not None
    steps = schedule.steps[-1][1] if schedule.steps else count_steps(recipe, batches.steps_per_epoch, extension)
    if folder.saved_step() < steps:  # Otherwise the head only has to be exported, which needs no features.
        review_text(plan, schedule, teacher, accelerator, dataset)
        examples_repeat = is_timed or steps > batches.steps_per_epoch
        with spending("text"):
            teacher.prepare_features(dataset, plan.excerpts, fill_cache=examples_repeat and ranks == 1)

    micro_batches, low_memory = plan.step_layout(ranks, int(batches.lengths.max()), teacher.free_bytes)
    if micro_batches > recipe.train.gradient_accumulation_steps or low_memory:
        mode, free = ", in low-memory mode" if low_memory else "", teacher.free_bytes / GIB
        logger.info("To fit in %.1f GiB, each step runs as %d micro-batches%s.", free, micro_batches, mode)
    set_micro_batches(accelerator, micro_batches)

    model = teacher.model  # It is loaded before seeding, because loading may draw random numbers.
    torch.manual_seed(recipe.seed)
    # The draft vocabulary is learned too, so held-out examples do not count towards it.
    text = Selection(dataset, np.sort(batches.training)) if by_conversation else dataset
    is_new = not on_main(accelerator, folder.latest_checkpoint)
    start = plan.warm_start or native_start(plan.head_config, plan.source)
    head = starting_head(plan.head_config, start, recipe.head, model, text, folder)
    if start is None and isinstance(head, Eagle3Head) and recipe.head.attention_init == "copying" and is_new:
        start_copying(head, model.embedding, batches)
    del start
    convert_if_ranks_changed(on_main(accelerator, folder.latest_checkpoint), accelerator)
    objective = build_objective(head, model, recipe.train, low_memory, text)
    trainer = Trainer(accelerator, recipe, objective, batches, extension)
    pacer = Pacer(schedule, folder, accelerator, recipe.train.warmup_steps) if is_timed else None
    with explaining_out_of_memory(accelerator, recipe):
        weights, progress = trainer.fit(folder, tracker, pacer)
        trained = TrainedHead(head.config, weights, progress, batches, extension.step if extension else None)
        if extension and (earlier_head := on_main(accelerator, folder.earlier_head)):
            trained = no_worse_than_earlier(trained, earlier_head, plan, model)
        return trained if plan.warm_start is None else no_worse_than_start(trained, plan, model)
