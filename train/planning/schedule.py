"""Measures how long a run's work takes, by doing a little of it, and fits the samples into a time budget.

The target generates the first few samples, and a throwaway head takes a few real steps on them. Without a time budget
these timings only give the user an estimate. With one they decide the number of samples, and `Pacer` later decides the
number of steps.
"""

from __future__ import annotations

import functools
import itertools
import logging
import math
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from ...base.data.rows import Dropped
from ...base.hardware import release_memory, synchronize
from ...base.models.architecture import FINAL
from ...heads.modules import build_head
from ..data.batches import Batches
from ..data.examples import Example
from ..data.generation import Journal
from ..data.shards import as_dataset
from ..fitting.loop import Trainer, count_steps, explaining_out_of_memory
from ..objectives import build_objective
from ..progress import duration_in_words, expect, stage
from ..ranks import on_main, set_micro_batches
from ..state.run_folder import RunFolder, Schedule
from ..teacher.teacher import Teacher
from .plan import SHORT_RUN_SECONDS, Plan

logger = logging.getLogger(__name__)
SECONDS_TO_EXIT = 2  # It takes this long to write the report, close W&B and end Python.
MIN_SAMPLES_TO_ESTIMATE = 64  # In a smaller run, the timing would be a large part of the work.
FIRST_TIMED_SAMPLES = 4
TIMING_SECONDS = 30  # Generation is timed for about this long...
TIMING_SHARE = 0.2  # ...or for this share of a time budget. The samples are kept, so little of the time is lost.
REPEAT_SECONDS = 2  # A measurement is repeated, up to three times, until it has taken this long.
EVALUATION_SHARE = 0.1  # of a time budget
MAX_TEXT_SHARE = 0.5  # Making the text gets at most this share of what the evaluation leaves, and training the rest.
CURVE_OVERHEAD = 1.1  # Measuring the learning curve adds about a tenth to training.
# transformers generates each evaluated reply once. The engine's several faster passes together take about as long.
EVALUATION_PASSES = 2


class Timings(NamedTuple):
    """The measured seconds for each unit of work."""

    sample: float  # generating one sample, and computing its features if they are cached
    step: float
    loading: float  # loading the target
    evaluated_prompt: float
    examples_per_sample: float
    samples_made: int  # how many samples the timing has already generated

    def evaluation(self, prompts: int) -> float:
        return EVALUATION_PASSES * self.loading + prompts * self.evaluated_prompt


def measure_schedule(plan: Plan, teacher: Teacher, accelerator: Any, folder: RunFolder, started: float) -> Schedule:
    """Decide how many samples the run takes, and say how long it should take. `started` is when the command began."""
    budget, corpus = plan.recipe.time, plan.corpus
    if budget is None:
        is_new = on_main(accelerator, lambda: not folder.has_weights() and not any(corpus.folder.glob("*")))
        if is_new and corpus.size >= MIN_SAMPLES_TO_ESTIMATE:
            _announce_estimate(plan, measure_timings(plan, teacher, accelerator, TIMING_SECONDS), accelerator)
        return Schedule(corpus.size)

    deadline = started + budget - SECONDS_TO_EXIT
    expect({}, deadline)
    timings = measure_timings(plan, teacher, accelerator, TIMING_SHARE * budget)

    def decide() -> Schedule:
        schedule = _fit_into_budget(plan, timings, accelerator.num_processes, deadline)
        folder.save_schedule(schedule)
        return schedule

    return on_main(accelerator, decide)


def _fit_into_budget(plan: Plan, timings: Timings, ranks: int, deadline: float) -> Schedule:
    """Take as many samples as can be generated and then learned from train.epochs times."""
    recipe = plan.recipe
    assert recipe.time is not None
    one_prompt, all_prompts = timings.evaluation(1), timings.evaluation(plan.evaluated_prompts)
    evaluation_seconds = min(all_prompts, max(one_prompt, EVALUATION_SHARE * recipe.time))
    seconds = deadline - time.monotonic() - evaluation_seconds + timings.samples_made * timings.sample

    samples, seconds_per_sample = plan.corpus.size, timings.sample
    if plan.time_chooses_samples:
        seconds_per_sample /= _generating_ranks(plan, ranks, MAX_TEXT_SHARE * seconds / max(timings.sample, 1e-9))
        steps_per_sample = recipe.train.epochs * timings.examples_per_sample / recipe.train.batch_size
        training_per_sample = steps_per_sample * timings.step * CURVE_OVERHEAD
        total_per_sample = max(seconds_per_sample + training_per_sample, seconds_per_sample / MAX_TEXT_SHARE)
        samples = max(FIRST_TIMED_SAMPLES, timings.samples_made, int(seconds / total_per_sample))
    training_seconds = max(0.0, seconds - samples * seconds_per_sample)
    if plan.time_chooses_samples:
        steps = max(1, round(training_seconds / (timings.step * CURVE_OVERHEAD)))
        shares = _describe(samples, samples * seconds_per_sample, steps, training_seconds, evaluation_seconds)
        fewer_rows = " If the data have fewer rows, the steps get the time." if recipe.data.path else ""
        logger.info("Time budget: %s%s", shares, fewer_rows)
    return Schedule(samples, recipe.time, training_seconds, evaluation_seconds, deadline=deadline)


def _announce_estimate(plan: Plan, timings: Timings, accelerator: Any) -> None:
    samples = plan.corpus.size
    steps_per_epoch = math.ceil(samples * timings.examples_per_sample / plan.recipe.train.batch_size)
    steps = count_steps(plan.recipe, steps_per_epoch)
    ranks = _generating_ranks(plan, accelerator.num_processes, samples)
    text = (samples - timings.samples_made) * timings.sample / ranks
    training, evaluation = steps * timings.step * CURVE_OVERHEAD, timings.evaluation(plan.evaluated_prompts)
    expect({"text": text, "training": training, "evaluation": evaluation})
    if accelerator.is_main_process:
        total = text + training + evaluation
        in_place = "" if plan.recipe.train.max_steps is None else " in place of --max-steps"
        shorter = f"\nFor a shorter run, start one in another --output with a budget such as --time 20m{in_place}."
        advice = shorter if total > SHORT_RUN_SECONDS else ""
        shares = _describe(samples, text, steps, training, evaluation)
        logger.info("Expected time: about %s. That is %s%s", duration_in_words(total), shares, advice)


def _describe(samples: int, text_seconds: float, steps: int, training_seconds: float, evaluation_seconds: float) -> str:
    return (
        f"{duration_in_words(text_seconds)} for {samples} samples, "
        f"{duration_in_words(training_seconds)} for about {steps} steps, "
        f"and {duration_in_words(evaluation_seconds)} to evaluate."
    )


def _generating_ranks(plan: Plan, ranks: int, samples: float) -> int:
    """Return how many ranks generate at once. Each takes whole shards, unless the target is split over them."""
    return 1 if plan.sharding == "ranks" else max(1, min(ranks, math.ceil(samples / plan.recipe.data.shard_size)))


def measure_timings(plan: Plan, teacher: Teacher, accelerator: Any, allowed_seconds: float) -> Timings:
    """Time each kind of work. Every rank does the same work, because the target may be split over them."""
    if plan.recipe.time is not None and not plan.time_chooses_samples:
        # The number of samples is fixed and the steps fill the time, so only the evaluation needs an estimate.
        loading, evaluated_prompt = _time_evaluation(plan, teacher, accelerator)
        return Timings(0.0, 0.0, loading, evaluated_prompt, examples_per_sample=1, samples_made=0)

    examples, samples, sample_seconds = _time_samples(plan, teacher, accelerator, allowed_seconds)
    teacher.stop_generating()
    with stage("Timing a training step"):
        loading, evaluated_prompt = _time_evaluation(plan, teacher, accelerator)
        mean_length = statistics.fmean(len(example.tokens) for example in examples)
        typical = min(examples, key=lambda example: abs(len(example.tokens) - mean_length))
        examples_per_sample, length_ratio = len(examples) / samples, mean_length / len(typical.tokens)
        cache = teacher.cache
        if cache.store.room and typical.tokens not in cache:  # Its features are computed once, before training.
            feature_seconds = _seconds(lambda: cache.features_of([typical.tokens]), accelerator, repeats=1)
            sample_seconds += feature_seconds * length_ratio * examples_per_sample
        step_seconds = _time_step(plan, teacher, accelerator, typical) * length_ratio
        accelerator.free_memory()
        release_memory()
    samples_made = samples if plan.corpus.generates else 0
    return Timings(sample_seconds, step_seconds, loading, evaluated_prompt, examples_per_sample, samples_made)


def _time_samples(
    plan: Plan, teacher: Teacher, accelerator: Any, allowed_seconds: float
) -> tuple[list[Example], int, float]:
    """Make the first samples, and return their examples, their number and the seconds per sample.

    Larger batches generate faster, so the batch grows for as long as the time allows, and the last one counts.
    """
    corpus, data, generator = plan.corpus, plan.recipe.data, None
    if corpus.generates:
        generator = teacher.generator()
        generator = _timing_journal(plan, teacher, accelerator).around(generator)
    available = min(corpus.size, data.shard_size)
    dialogues, examples = corpus.dialogues(Dropped()), list[Example]()
    made, size, end = 0, min(FIRST_TIMED_SAMPLES, available), time.monotonic() + allowed_seconds
    with stage("Timing the target", unit="text") as progress:
        while True:
            started = time.monotonic()
            rows = list(itertools.islice(dialogues, size))
            examples += corpus.examples(range(made, made + size), rows, generator, progress.update)
            made, seconds_per_sample = made + size, (time.monotonic() - started) / size
            affordable = (end - time.monotonic()) / max(seconds_per_sample, 1e-9)
            next_size = on_main(
                accelerator, functools.partial(min, int(affordable), available - made, data.max_num_seqs)
            )
            if next_size < 2 * size:
                return examples, made, seconds_per_sample
            size = next_size


def _timing_journal(plan: Plan, teacher: Teacher, accelerator: Any) -> Journal:
    """Return the journal that keeps the timed replies for the first shard, so that they are not generated twice."""
    if plan.time_chooses_samples:  # The shard's folder is not known until the number of samples is.
        on_main(accelerator, lambda: waiting_replies(plan).remove())  # Old replies would seem to take no time.
        return waiting_replies(plan, writable=accelerator.is_main_process)
    # Without a time budget a recipe always gives the same text, so replies from smaller batches may have to be dropped.
    return Journal(plan.corpus.shard(0), writable=accelerator.is_main_process and not teacher.replies_depend_on_batch)


def waiting_replies(plan: Plan, writable: bool = True) -> Journal:
    """Return the journal in which timed replies wait until the number of samples has been chosen."""
    return Journal(plan.recipe.folder / "timing", writable)


def _time_step(plan: Plan, teacher: Teacher, accelerator: Any, example: Example) -> float:
    """Time a step of a throwaway head, on a whole batch of copies of one example."""
    recipe = plan.recipe
    batches = Batches(as_dataset([example]), teacher, 1, recipe.train.batch_size, recipe.seed)
    micro_batches = plan.micro_batches(accelerator.num_processes, len(example.tokens), teacher.free_bytes)
    set_micro_batches(accelerator, micro_batches)
    objective = build_objective(build_head(plan.head_config).to(teacher.device), teacher.model, recipe.train)
    trainer = Trainer(accelerator, recipe, objective, batches)
    with explaining_out_of_memory(accelerator, recipe):
        return _seconds(lambda: trainer.update([0] * recipe.train.batch_size, 0.0), accelerator)


def _time_evaluation(plan: Plan, teacher: Teacher, accelerator: Any) -> tuple[float, float]:
    """Return the seconds to load the target, and to evaluate one prompt, judging by one token in transformers."""
    loading = _seconds(lambda: teacher.model, accelerator, repeats=1)
    token_seconds = _seconds(lambda: teacher.model.compute_features([[0]], [FINAL]), accelerator)
    return loading, EVALUATION_PASSES * plan.recipe.eval.max_tokens * token_seconds


def _seconds(work: Callable[[], Any], accelerator: Any, repeats: int = 3) -> float:
    """Return the shortest time of a few calls, since the first includes one-off costs. Slow work runs only once."""
    times: list[float] = []
    while len(times) < repeats and (not times or on_main(accelerator, lambda: sum(times) < REPEAT_SECONDS)):
        started = time.monotonic()
        work()
        synchronize(accelerator.device)
        times.append(time.monotonic() - started)
    return min(times)
