"""The end of a run: the exported head, and the report on it."""

from __future__ import annotations

import logging
import time
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..heads.config import HeadConfig, LayeredConfig
from ..heads.formats.checkpoint import assemble, load_head, save_head
from ..heads.modules import Head, build_head
from ..serve.evaluation import Advice, LearningCurve, Report, TrainingRecord, check_gain, evaluate
from .advice import FEW_STEPS, Learning
from .data.batches import Batches
from .data.shards import example_lengths
from .fitting.held_out import measure_acceptance
from .fitting.probe import PROBE_TOKENS, make_probe
from .objectives import OBJECTIVES, build_objective
from .planning.plan import GATED_PROMPTS, HELD_OUT_PROMPTS, Plan
from .progress import stage
from .ranks import on_main
from .recipe import Recipe
from .state.run_folder import Progress, RunFolder, Schedule
from .teacher.transformers_model import TeacherModel
from .tracking import Tracker

logger = logging.getLogger(__name__)
NO_TIME_TO_EVALUATE = "The time budget went to training. eval-head checks the output and measures the speed."


class TrainedHead(NamedTuple):
    """The result of training. It holds nothing on the device, so that the evaluation can have all the memory."""

    config: HeadConfig
    weights: dict[str, Tensor] | None  # They are on the CPU, and only the first rank has them.
    progress: Progress
    batches: Batches
    extended_at: int | None = None  # the step from which the run was last extended


def no_worse_than_start(trained: TrainedHead, plan: Plan, model: TeacherModel) -> TrainedHead:
    """Return the head that a warm start began with, if that is better on the held-out examples than the trained one.

    The training loop compares each step with step 0. But step 0 may already have more draft tokens or another
    embedding, and the checkpoints of earlier releases did not keep it.
    """
    assert plan.warm_start is not None
    config, progress = plan.head_config, trained.progress
    if isinstance(config, LayeredConfig):
        config = replace(config, own_embedding=plan.warm_start.config.own_embedding)
    best = progress.best_stats.mean_acceptance_length
    if not progress.step or (config == trained.config and all(point.held_out <= best for point in progress.curve)):
        return trained
    start = build_head(config)
    start.load_state_dict(plan.warm_start.state_dict())
    return _better_head(trained, start, 0, plan, model)


def no_worse_than_earlier(trained: TrainedHead, earlier: Path, plan: Plan, model: TeacherModel) -> TrainedHead:
    """Return the head that the run had before it was extended, if that is better on today's held-out examples."""
    head = load_head(earlier).float()
    return _better_head(trained, head, int(earlier.parent.name.removeprefix("step-")), plan, model)


def _better_head(trained: TrainedHead, other: Head, step: int, plan: Plan, model: TeacherModel) -> TrainedHead:
    """Measure the weights that the run had at `step`, and return them if they beat the trained ones."""
    weights = dict(other.state_dict())
    objective = build_objective(other.to(model.device), model, plan.recipe.train)
    held_out = measure_acceptance(objective, objective, trained.batches)
    if held_out.mean_acceptance_length <= trained.progress.best_stats.mean_acceptance_length:
        return trained
    trained.progress.set_best(step, held_out)
    return trained._replace(config=other.config, weights=weights)


def save_trained_head(plan: Plan, trained: TrainedHead, model: TeacherModel, accelerator: Any, path: Path) -> None:
    """Save the head with its probe. Every rank must call this, because the target may be split over them."""
    tokens = torch.tensor(plan.probe_tokens[:PROBE_TOKENS], device=model.device)
    features, _ = model.features(tokens[None], plan.taps)

    def save() -> None:
        assert trained.weights is not None
        acceptance = round(trained.progress.best_stats.mean_acceptance_length, 3)
        config = replace(trained.config, target_fingerprint=plan.source.fingerprint, acceptance_length=acceptance)
        if not trained.batches.has_held_out:  # The figure would be one of training text.
            config = replace(config, acceptance_length=None)
        head = assemble(config, trained.weights).to(model.device)
        head.probe = make_probe(build_objective(head, model, plan.recipe.train), tokens, features[0], len(plan.taps))
        head.facts = _training_facts(plan, trained.batches, trained.progress)
        save_head(head, path)

    on_main(accelerator, save)


def _training_facts(plan: Plan, batches: Batches, progress: Progress) -> dict[str, str]:
    """Describe the training for the model card. The card may be published, so it names no file and quotes no text."""
    recipe, train = plan.recipe, plan.recipe.train
    return {
        "Text": plan.corpus.origin,
        "Examples": f"{len(batches.training)}, with {batches.training_tokens} tokens in all",
        **_training_record(plan, batches, progress).to_facts(),
        "Steps": f"{progress.step}, with {train.batch_size} examples each; weights from step {progress.best_step}",
        "Start": "another head" if plan.warm_start else recipe.head.start or "random weights",
        "Optimizer": "Muon and AdamW" if recipe.uses_muon else "AdamW",
        "Loss": train.loss,
        "Seed": str(recipe.seed),
    }


def _training_record(plan: Plan, batches: Batches, progress: Progress) -> TrainingRecord:
    """Return what a later evaluation needs to know of this run for its diagnosis."""
    depth = OBJECTIVES[plan.head_config.head_type].trained_depth(plan.head_config, plan.recipe.train)
    until_best = [point for point in progress.curve if point.step <= progress.best_step]
    if not batches.has_held_out or len(until_best) < 2:
        return TrainingRecord(len(batches.held_out) * batches.has_held_out)
    learning = Learning(until_best, batches.steps_per_epoch, len(batches.held_out), progress.best_margin)
    long_example = int(np.percentile(example_lengths(batches.dataset)[batches.training], 90))
    return TrainingRecord(len(batches.held_out), until_best[-1].training, learning.is_overfitted, depth, long_example)


def write_report(plan: Plan, schedule: Schedule, trained: TrainedHead, folder: RunFolder, tracker: Tracker) -> Report:
    """Evaluate the exported head, and save the report together with the learning curve."""
    progress = trained.progress
    if cause := plan.why_not_servable or (NO_TIME_TO_EVALUATE if schedule.skips_evaluation else None):
        report = Report.teacher_forced_only(plan.source.name, str(folder.head), progress.best_stats, cause)
        report = replace(report, setup=replace(report.setup, acceptance_only=not plan.why_not_servable))
    else:
        with stage("Evaluating", phase="evaluation"):
            report = _evaluate(plan, schedule, trained.batches, folder.head)
    learning, warning = _learning_curve(plan, schedule, trained), _training_warning(plan, trained)
    if warning:
        learning = learning and replace(learning, verdict=_advice_after_warning(trained))
        report = replace(report, findings=replace(report.findings, warnings=[warning, *report.findings.warnings]))
        logger.warning("warning: %s", warning)
    report = replace(report, learning=learning, advice=_advice_beside_curve(plan, report))
    report = _gated(plan.recipe, report)
    tracker.log_report(progress.step, report)
    tracker.upload(folder.head)
    report.save_html(folder.path / "report.html")
    report.save_json(folder.path / "report.json")  # This comes last, because it marks the run as finished.
    return report


def stored_report(recipe: Recipe, folder: RunFolder) -> Report:
    """Return a finished run's report, judged by the eval.min_gain that is set now."""
    return _gated(recipe, Report.load(folder.path / "report.json"))


def _gated(recipe: Recipe, report: Report) -> Report:
    """Apply eval.min_gain. A gain on the built-in prompts says nothing about the user's data, so it does not count."""
    checks = {name: check for name, check in report.findings.checks.items() if name != "min_gain"}
    if recipe.eval.min_gain is not None:
        checks["min_gain"] = check_gain(report.performance, recipe.eval.min_gain)
        if recipe.data.path and "built-in prompt" in (report.setup.prompt_source or ""):
            checks["min_gain"] = {"passed": False, "summary": "no row could be held out, so give more data"}
    return replace(report, findings=replace(report.findings, checks=checks))


def _training_warning(plan: Plan, trained: TrainedHead) -> str | None:
    if not trained.batches.has_held_out:
        return "the data are a single prompt or conversation, so the held-out figures are those of training text."
    if trained.extended_at and trained.progress.best_step <= trained.extended_at:
        return (
            f"the extension did not improve on step {trained.progress.best_step}, whose held-out acceptance length is "
            f"{trained.progress.best_stats.mean_acceptance_length:.2f}, so that step's weights were kept."
        )
    if trained.progress.step and not trained.progress.best_step:
        return (
            f"training did not improve on {plan.recipe.head.start}, whose held-out acceptance length is "
            f"{trained.progress.best_stats.mean_acceptance_length:.2f}, so its weights were kept."
        )
    return None


def _advice_after_warning(trained: TrainedHead) -> str:
    if not trained.batches.has_held_out:
        return "More data would help most: no row could be held out."
    if trained.progress.step < FEW_STEPS:
        return "This run is too small to tell what would help: no step was better than the head that it began with."
    return (
        "More data or a lower train.learning_rate may help: no step was better than the head that the run began with."
    )


def _evaluate(plan: Plan, schedule: Schedule, batches: Batches, head: Path) -> Report:
    recipe, time_limit = plan.recipe, None
    num_prompts = recipe.eval.num_prompts
    if schedule.seconds is not None and recipe.eval.min_gain is not None:
        num_prompts = num_prompts or GATED_PROMPTS  # The one or two prompts that a budget may allow prove no gain.
    elif schedule.seconds is not None:
        deadline = schedule.deadline  # A resumed run has none, and gives the evaluation its planned share.
        time_limit = max(1.0, schedule.evaluation_seconds if deadline is None else deadline - time.monotonic())
    prompts: Any = recipe.eval.prompts
    prompt_source = None
    if recipe.data.path and not prompts and (held_out := batches.held_out_prompts()):
        prompts = held_out[: num_prompts or (None if time_limit else HELD_OUT_PROMPTS)]
        rows = "row" if len(prompts) == 1 else "rows"
        prompt_source = f"{len(prompts)} held-out {rows} of {Path(recipe.data.path).name}"
    return evaluate(
        recipe.target,
        head,
        prompts,
        recipe.eval.max_tokens,
        num_prompts=num_prompts,
        chat_template_kwargs=recipe.data.chat_template_kwargs,
        ignore_fields=recipe.data.ignore_fields,
        prompt_source=prompt_source,
        time_limit=time_limit,
        **recipe.model_dump(include={"dtype", "quantization", "trust_remote_code"}),
    )


def _learning_curve(plan: Plan, schedule: Schedule, trained: TrainedHead) -> LearningCurve | None:
    progress, batches = trained.progress, trained.batches
    if len(progress.curve) < 2:
        return None
    learning = Learning(progress.curve, batches.steps_per_epoch, len(batches.held_out), progress.best_margin)
    return LearningCurve(list(progress.curve), learning.verdict(plan.recipe, schedule.num_samples))


def _advice_beside_curve(plan: Plan, report: Report) -> list[Advice]:
    """Leave out what the learning curve says. Held-out rows are like the training text, whatever they accept."""
    left_out = {"overfitting", "untrained"} | (set() if plan.recipe.eval.prompts else {"prompts"})
    return [advice for advice in report.advice if advice.cause not in left_out]
