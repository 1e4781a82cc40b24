"""Turns the measured timings into an estimate for the user, or fits the samples into a time budget.

A budget goes first to training, then to what every run must do, and only then to more text. `Pacer` later decides the
number of steps.
"""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable
from typing import Any

from ..data.corpus import Corpus
from ..data.examples import Example
from ..data.split import HELD_OUT_SHARE
from ..data.stored_text import StoredText
from ..fitting.loop import CURVE_POINTS, CURVE_SHARE, count_steps
from ..progress import Phase, duration_in_words, expect, expect_evaluation, spending, stage
from ..ranks import on_main
from ..recipe import Recipe
from ..state.run_folder import RunFolder, Schedule
from ..teacher.teacher import Teacher
from .payoff import warn_if_head_cannot_pay
from .plan import GATED_PROMPTS, Plan
from .sizing import SHORT_RUN_SECONDS, SIZE_KEYS
from .timing import FirstSamples, HeadTimes, TargetTimes, time_first_samples, time_head, time_target

logger = logging.getLogger(__name__)
SECONDS_TO_EXIT = 2  # It takes this long to write the report, close W&B and end Python.
MIN_SAMPLES_TO_ESTIMATE = 64  # In a smaller run, the timing would be a large part of the work.
ESTIMATE_SAMPLES, ESTIMATE_SECONDS = 16, 25  # An estimate rests on at least these samples, or as many as this affords.
FEWEST_SAMPLES = 4  # A run with a time budget makes these, however short it is.
# These are shares of a time budget.
TRAINING_SHARE = 0.55  # Training gets at least this of a short budget, so that its optimizer steps take over half.
# Beyond this many seconds of training, more text is worth more than more passes over it, and the share falls to this.
ENOUGH_TRAINING_SECONDS, LONG_TRAINING_SHARE = 340, 0.4
SPARE_SHARE, MOST_SPARE_SECONDS = 0.07, 10  # A short budget is harder to plan, so training gets this much more.
LEAST_TRAINING_SHARE = 0.56  # An evaluation that would leave training less than this is left out...
ALWAYS_EVALUATED_SECONDS = 15  # ...unless it takes no more seconds than this.
EVALUATION_SHARE, USUAL_EVALUATION_SECONDS = 0.1, 40  # The evaluation gets the smaller of these, or 3% if that is more.
LEAST_EVALUATION_SHARE = 0.03
FEWEST_USEFUL_STEPS = 100
TIMING_SHARE = 0.2  # Generation is timed for at most this. The samples are kept, so little of the time is lost.
UNTIMED_TEXT_SHARE = 0.15  # If no more is left for text, training can surely use it all, and no step is timed.


def measure_schedule(plan: Plan, teacher: Teacher, accelerator: Any, folder: RunFolder, started: float) -> Schedule:
    """Decide how many samples the run takes, and say how long it should take. `started` is when the command began."""
    corpus = plan.corpus
    with spending("planning"):
        if plan.recipe.time is not None:
            schedule = _fit_into_budget(plan, teacher, accelerator, started + plan.recipe.time - SECONDS_TO_EXIT)
            on_main(accelerator, lambda: folder.save_schedule(schedule))
            return schedule
        is_new = on_main(accelerator, lambda: not folder.has_weights() and not _has_begun(corpus))
        if is_new and corpus.size >= MIN_SAMPLES_TO_ESTIMATE:
            _announce_estimate(plan, teacher, accelerator, started)
    return Schedule(corpus.size)


def _has_begun(corpus: Corpus) -> bool:
    """Return whether some of the text is stored, which an estimate would otherwise generate again."""
    if isinstance(corpus, StoredText):
        return False
    return any(corpus.folder.glob("*")) or corpus.stored_samples(among_first=corpus.data.shard_size) > 0


def review_text(plan: Plan, schedule: Schedule, teacher: Teacher, accelerator: Any, dataset: Any) -> None:
    """Once the text exists, do what `measure_schedule` leaves out for a small or a resumed run."""
    if schedule.seconds is not None:
        expect_evaluation(schedule.evaluation_seconds)
        return
    rows = dataset[:MIN_SAMPLES_TO_ESTIMATE]
    examples = list(map(Example, rows["tokens"], rows["marks"]))
    if plan.corpus.size < MIN_SAMPLES_TO_ESTIMATE and plan.recipe.data.path is not None:
        if accelerator.is_main_process:
            warn_if_head_cannot_pay(plan, teacher, examples)
        if "engine" in teacher.loading_seconds:
            teacher.stop_generating()
    if examples and plan.evaluated_prompts:
        with spending("planning"):
            target = time_target(plan, teacher, accelerator, FirstSamples(examples, len(examples), 0.0, False))
        expect_evaluation(target.evaluation(plan.evaluated_prompts))


def _first_samples(
    plan: Plan, teacher: Teacher, accelerator: Any, first_size: int, allowed_seconds: Callable[[], float]
) -> FirstSamples:
    """Make and time the first samples, and warn if they show that a head cannot pay."""
    first = time_first_samples(plan, teacher, accelerator, first_size, allowed_seconds)
    if accelerator.is_main_process:
        warn_if_head_cannot_pay(plan, teacher, first.examples)
    teacher.stop_generating()
    return first


def _fit_into_budget(plan: Plan, teacher: Teacher, accelerator: Any, deadline: float) -> Schedule:
    """Take as many samples as training leaves time for, and at most as many as it can learn from train.epochs times."""
    recipe, budget = plan.recipe, plan.recipe.time
    assert budget is not None
    expect({}, deadline)

    def seconds_for_text(evaluation_seconds: float) -> float:
        return deadline - time.monotonic() - _least_training_seconds(budget) - evaluation_seconds

    def seconds_for_timing() -> float:
        loading = sum(teacher.loading_seconds.values())  # The target will load three more times.
        seconds = min(
            TIMING_SHARE * budget, seconds_for_text(max(_evaluation_allowance(budget), 2 * loading)) - loading
        )
        return seconds if plan.time_chooses_samples else 0.0

    first = _first_samples(plan, teacher, accelerator, FEWEST_SAMPLES, seconds_for_timing)
    head = None
    with stage("Planning the time"):
        target = time_target(plan, teacher, accelerator, first)
        evaluation_seconds = on_main(accelerator, lambda: _evaluation_seconds(plan, target, budget, deadline))
        has_choice = on_main(accelerator, lambda: seconds_for_text(evaluation_seconds) > UNTIMED_TEXT_SHARE * budget)
        if (plan.time_chooses_samples and has_choice) or _own_size_keys(recipe):
            head = time_head(plan, teacher, accelerator, first)

    def decide() -> Schedule:
        samples, made = plan.corpus.size, first.size if first.are_kept else 0
        per_sample = first.seconds_each + _features_seconds_per_sample(plan, teacher, first, target)
        seconds = deadline - time.monotonic() - evaluation_seconds  # for the rest of the text, and for training
        if plan.time_chooses_samples:
            text_seconds = max(0.0, seconds_for_text(evaluation_seconds))
            per_sample /= _generating_ranks(plan, accelerator.num_processes, text_seconds / max(per_sample, 1e-9))
            affordable = made + text_seconds / max(per_sample, 1e-9)
            if head is not None:
                steps_per_sample = recipe.train.epochs * first.examples_per_sample / recipe.train.batch_size
                training_per_sample = steps_per_sample * head.step * (1 + CURVE_SHARE)
                affordable = min(affordable, (seconds + made * per_sample) / (per_sample + training_per_sample))
            samples = min(max(FEWEST_SAMPLES, made, int(affordable)), plan.most_samples)
        text_seconds = (samples - made) * per_sample
        training_seconds = max(0.0, seconds - text_seconds)
        if plan.time_chooses_samples:
            _announce_budget(plan, samples, text_seconds, training_seconds, evaluation_seconds)
        else:  # The first batch was too small to tell how long the rest takes.
            training_seconds = max(training_seconds, min(seconds, _least_training_seconds(budget)))
        if head is not None:
            _warn_of_few_steps(recipe, training_seconds, head.step)
        return Schedule(samples, budget, training_seconds, evaluation_seconds, deadline=deadline)

    return on_main(accelerator, decide)


def _least_training_seconds(budget: float) -> float:
    over_half = TRAINING_SHARE * budget + min(SPARE_SHARE * budget, MOST_SPARE_SECONDS)
    return min(over_half, max(ENOUGH_TRAINING_SECONDS, LONG_TRAINING_SHARE * budget))


def _evaluation_allowance(budget: float) -> float:
    return max(LEAST_EVALUATION_SHARE * budget, min(EVALUATION_SHARE * budget, USUAL_EVALUATION_SECONDS))


def _own_size_keys(recipe: Recipe) -> list[str]:
    return sorted(recipe.typed_keys & SIZE_KEYS)


def _warn_of_few_steps(recipe: Recipe, training_seconds: float, step_seconds: float) -> None:
    steps = int(training_seconds / max(step_seconds, 1e-9))
    if steps >= FEWEST_USEFUL_STEPS or recipe.head.start is not None:
        return
    minutes = math.ceil(FEWEST_USEFUL_STEPS * step_seconds / LONG_TRAINING_SHARE / 60)
    keys = ", ".join(_own_size_keys(recipe))
    smaller = f", or leave out {keys} so that the head is sized for the budget" if keys else ""
    logger.warning(
        "warning: a step takes %.1f s, so this budget leaves only about %d steps, and a new head learns little in "
        "fewer than %d. Start again with --time %dm or more%s.",
        step_seconds, steps, FEWEST_USEFUL_STEPS, minutes, smaller,
    )  # fmt: skip


def _evaluation_seconds(plan: Plan, target: TargetTimes, budget: float, deadline: float) -> float:
    """Return the evaluation's time, or 0 if even the shortest one would take the time that training needs."""
    if not plan.evaluated_prompts:
        return 0.0
    if plan.recipe.eval.min_gain is not None:  # It runs in full, even if that overruns the budget.
        prompts = plan.recipe.eval.num_prompts or min(plan.evaluated_prompts, GATED_PROMPTS)
        return min(target.evaluation(prompts), (1 - LEAST_TRAINING_SHARE) * budget)
    shortest = target.shortest_evaluation
    if shortest > ALWAYS_EVALUATED_SECONDS and deadline - time.monotonic() - shortest < LEAST_TRAINING_SHARE * budget:
        logger.warning(
            "note: an evaluation in the engine would take at least %s, which this budget needs for training. The "
            "report will give only the acceptance on held-out text, so run eval-head afterwards.",
            duration_in_words(shortest),
        )
        return 0.0
    return min(target.evaluation(plan.evaluated_prompts), max(shortest, _evaluation_allowance(budget)))


def _features_seconds_per_sample(plan: Plan, teacher: Teacher, first: FirstSamples, target: TargetTimes) -> float:
    """Return the time to fill the cache ahead of training. The engine caches the features of its own replies."""
    come_with_replies = plan.corpus.generates and not plan.recipe.data.endpoint
    return target.features * first.examples_per_sample if teacher.cache.store.room and not come_with_replies else 0.0


def _announce_budget(plan: Plan, samples: int, text: float, training: float, evaluation: float) -> None:
    more_text = f"{duration_in_words(text)} more for {samples} samples" if text else f"no more than {samples} samples"
    evaluating = f"{duration_in_words(evaluation)} to evaluate" if evaluation else "no evaluation"
    may_have_fewer = plan.recipe.data.path is not None and samples > plan.corpus.size
    fewer_rows = " If the data have fewer rows, the steps get the time." if may_have_fewer else ""
    shares = f"{more_text}, {duration_in_words(training)} to train, and {evaluating}"
    logger.info("Time budget: %s.%s", shares, fewer_rows)


def _announce_estimate(plan: Plan, teacher: Teacher, accelerator: Any, started: float) -> None:
    first = _first_samples(plan, teacher, accelerator, ESTIMATE_SAMPLES, lambda: ESTIMATE_SECONDS)
    with stage("Timing a training step"):
        target, head = time_target(plan, teacher, accelerator, first), time_head(plan, teacher, accelerator, first)

    samples, made = plan.corpus.size, first.size if first.are_kept else 0
    ranks = _generating_ranks(plan, accelerator.num_processes, samples)
    steps, training = _training_estimate(plan, teacher, first, target, head)
    expected: dict[Phase, float] = {
        "text": (samples - made) * first.seconds_each / ranks,
        "training": training,
        "evaluation": target.evaluation(plan.evaluated_prompts),
    }
    per_sample = _features_seconds_per_sample(plan, teacher, first, target)
    if steps * plan.recipe.train.batch_size > samples * first.examples_per_sample:
        expected["features"] = per_sample * samples * _cached_share(plan, teacher, first)
    else:  # Within a single epoch, each step computes its own.
        expected["training"] += per_sample / first.examples_per_sample * steps * plan.recipe.train.batch_size
    if accelerator.is_main_process:
        _log_estimate(plan, steps, expected, time.monotonic() - started)
    expect(expected, text_head_start=made * first.seconds_each)


def _training_estimate(
    plan: Plan, teacher: Teacher, first: FirstSamples, target: TargetTimes, head: HeadTimes
) -> tuple[int, float]:
    """Return the steps, and the seconds for them and for the learning curve."""
    train, examples = plan.recipe.train, plan.corpus.size * first.examples_per_sample
    held_out = examples * HELD_OUT_SHARE
    steps = count_steps(plan.recipe, math.ceil((examples - held_out) / train.batch_size))
    points = 1 + min(steps, max(CURVE_POINTS, steps // train.eval_every))
    measured_examples = points * 2 * min(plan.recipe.data.holdout, math.ceil(held_out))
    # The timed step found its features in the cache, if there is one.
    recomputing = (1 - _cached_share(plan, teacher, first)) * target.features if teacher.cache.store.room else 0.0
    step_seconds = head.step + recomputing * train.batch_size
    return steps, steps * step_seconds + measured_examples * (head.measured_example + recomputing)


def _cached_share(plan: Plan, teacher: Teacher, first: FirstSamples) -> float:
    tokens = plan.corpus.size * first.examples_per_sample * first.mean_length
    return min(1.0, teacher.cache.store.room / (tokens * plan.feature_bytes_per_token))


def _log_estimate(plan: Plan, steps: int, expected: dict[Phase, float], elapsed: float) -> None:
    total = elapsed + sum(expected.values())
    in_place = "" if plan.recipe.train.max_steps is None else " in place of --max-steps"
    shorter = f"\nFor a shorter run, start one in another --output with a budget such as --time 20m{in_place}."
    logger.info(
        "Expected time: about %s. That is %s so far, %s for %d samples, %s for about %d steps, and %s to evaluate.%s",
        duration_in_words(total), duration_in_words(elapsed),
        duration_in_words(expected["text"] + expected.get("features", 0)), plan.corpus.size,
        duration_in_words(expected["training"]), steps, duration_in_words(expected["evaluation"]),
        shorter if total > SHORT_RUN_SECONDS else "",
    )  # fmt: skip


def _generating_ranks(plan: Plan, ranks: int, samples: float) -> int:
    """Return how many ranks get a full batch. They divide the rows, unless the target is split over them."""
    return 1 if plan.sharding == "ranks" else max(1, min(ranks, math.ceil(samples / plan.recipe.data.max_num_seqs)))
