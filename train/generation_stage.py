"""The first stage of a run, in which the ranks make the text that is missing. --generate-only runs it alone."""

from __future__ import annotations

import contextlib
import logging
import os
import shlex
import time
from pathlib import Path
from typing import Any

from ..base.errors import UserError
from ..base.hardware import without_cudnn_attention
from .data.corpus import Corpus
from .data.generation import ReplyOrder, WholeBatches
from .data.stored_text import StoredText
from .data.text_folders import check_output, publish, start_index
from .planning.hardware import Hardware
from .planning.plan import Plan, make_plan
from .planning.unused_keys import check_unused_keys
from .progress import showing_progress
from .ranks import free_memory_per_rank, on_main, start_accelerator
from .recipe import Recipe
from .recipe_reader import load_recipe
from .state.privacy import make_private_folder
from .teacher.teacher import Teacher

logger = logging.getLogger(__name__)
INTERRUPTED = "interrupted. The replies so far are kept. To go on, run the same command again."


def generate(recipe: str | Path | None = None, **overrides: Any) -> Path:
    """Do what train-head --generate-only does, and return the folder of the finished text."""
    return generate_only(load_recipe(recipe, overrides), time.monotonic())


def generate_only(recipe: Recipe, started: float) -> Path:
    """Generate the text into the recipe's output, together with any other jobs, and return once all of it exists."""
    is_first_rank = os.environ.get("RANK", "0") == "0"
    with showing_progress(started) if is_first_rank else contextlib.nullcontext(), without_cudnn_attention():
        plan = plan_generation(recipe)
        check_unused_keys(plan)
        corpus, accelerator = plan.corpus, start_accelerator(plan.recipe, plan.dtype)
        corpus.agree(lambda action: on_main(accelerator, action))
        if recipe.data.path is not None:
            on_main(accelerator, lambda: make_private_folder(recipe.folder))
        on_main(accelerator, lambda: start_index(recipe.folder))
        on_main(accelerator, lambda: log_stored_text(corpus))
        with contextlib.closing(Teacher(plan, accelerator, free_memory_per_rank(accelerator))) as teacher:
            complete_text(corpus, teacher, accelerator)
        on_main(accelerator, lambda: publish(corpus.folder, is_private=recipe.data.path is not None))
    if accelerator.is_main_process:
        folder = shlex.quote(str(recipe.folder))
        logger.info("%s holds %d samples. To train on them, use --data %s.", recipe.folder, corpus.size, folder)
    return recipe.folder


def plan_generation(recipe: Recipe, hardware: Hardware | None = None) -> Plan:
    """Plan a run that stores its text in its output folder, and needs no features."""
    if "output" not in recipe.typed_keys or recipe.output is None:
        raise UserError("--generate-only needs a folder for the text. Add --output TEXT.")
    check_output(recipe.folder)
    if recipe.time is not None and ("time" in recipe.typed_keys or recipe.data.num_samples is None):
        raise UserError("a time budget plans a whole run. With --generate-only, give --num-samples N and no --time.")
    changes: dict[str, Any] = {"data.cache_dir": str(recipe.folder), "train.feature_cache_gb": 0.0}
    if "WORLD_SIZE" not in os.environ and not (hardware and hardware.is_described):
        changes["deepspeed.stage"] = 0  # A recipe for training on several ranks also serves a job with one process.
    plan = make_plan(recipe.with_settings(changes), hardware)
    if isinstance(plan.corpus, StoredText):
        raise UserError(f"{recipe.data.path} already holds generated text. Train on it, without --generate-only.")
    if recipe.data.cache_dir is not None:
        plan.corpus.caches.append(Path(recipe.data.cache_dir).expanduser())
    return plan


def log_stored_text(corpus: Corpus) -> None:
    for note in corpus.notes_on_stored_text():
        logger.log(logging.WARNING if note.startswith(("warning:", "note:")) else logging.INFO, "%s", note)


def complete_text(corpus: Corpus, teacher: Teacher, accelerator: Any) -> None:
    """Have the ranks create the shards that are missing, and then write the manifest."""
    missing, ranks = on_main(accelerator, corpus.missing), accelerator.num_processes
    if not corpus.generates:
        corpus.write(missing[accelerator.process_index :: ranks], teacher.generator)
    elif teacher.plan.sharding == "ranks" and not corpus.data.endpoint and ranks > 1:
        _generate_with_split_target(corpus, missing, teacher, accelerator)
    else:
        corpus.write(missing, teacher.generator, ranks)
    teacher.stop_generating()
    accelerator.wait_for_everyone()
    on_main(accelerator, corpus.write_manifest)


def _generate_with_split_target(corpus: Corpus, missing: list[int], teacher: Teacher, accelerator: Any) -> None:
    """The ranks are one job, as each holds a part of the target. The first sends the others each batch, then None."""
    if accelerator.is_main_process:
        leading = WholeBatches(teacher.generator, announce=lambda orders: on_main(accelerator, lambda: orders))
        on_main(accelerator, lambda: corpus.write(missing, lambda: leading))
        return
    following = WholeBatches(teacher.generator)
    while orders := on_main(accelerator, list[ReplyOrder]):
        for order in orders:
            following.add(order, corpus.encoder.own_request(order), lambda _: None)
        following.advance()
