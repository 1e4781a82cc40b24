"""The end of a run: the exported head, and its report."""

from __future__ import annotations

import time
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..base.data.chat import encode
from ..heads.config import HeadConfig
from ..heads.formats.checkpoint import assemble, save_head
from ..serve.evaluation.estimate import counted
from ..serve.evaluation.prompts import PromptSource
from ..serve.evaluation.report import Report
from ..serve.evaluation.run import evaluate
from .data.batches import Batches
from .data.examples import PROMPT, REPLY
from .fitting.curve import learning_curve
from .fitting.probe import PROBE_TOKENS, make_probe
from .objectives import build_objective
from .planning.plan import EVALUATED_PROMPTS, Plan
from .progress import stage
from .ranks import on_main
from .state.run_folder import Progress, RunFolder
from .tracking import Tracker

PROBE_TEXT = (
    "Here is a simple way to make a cup of tea. First, fill the kettle with fresh water and bring it to a boil. Next, "
    "put one tea bag in a cup and pour the hot water over it. Wait for three minutes, and then take the tea bag out of "
    "the cup. If you would like it to be sweet, you can add a little sugar or honey. In the end, the most important "
    "thing is to find out what works best for you. Let me know if you have any other questions."
)


class Trained(NamedTuple):
    """What the report needs of training. It holds no model."""

    plan: Plan
    progress: Progress
    held_out: list[list[int]]  # prompts
    deadline: float | None


def export(
    plan: Plan,
    accelerator: Any,
    batches: Batches,
    config: HeadConfig,
    weights: dict[str, Tensor] | None,
    progress: Progress,
    path: Path,
) -> None:
    """Save the head with its probe. Every rank must call this, since the teacher may be sharded."""
    teacher = batches.teacher
    probe_ids = encode(plan.source.tokenizer, PROBE_TEXT)[: min(PROBE_TOKENS, plan.max_length)]
    tokens = torch.tensor(probe_ids, device=teacher.device)
    features, _ = teacher.features(tokens[None], plan.taps)

    def save() -> None:
        assert weights is not None
        acceptance = round(progress.best_stats.mean_acceptance_length, 3)
        final = replace(config, target_fingerprint=plan.source.fingerprint, acceptance_length=acceptance)
        head = assemble(final, weights).to(teacher.device)
        head.probe = make_probe(build_objective(head, teacher, plan.recipe.train), tokens, features[0], len(plan.taps))
        head.facts = _facts(plan, batches, progress)
        save_head(head, path)

    on_main(accelerator, save)


def _facts(plan: Plan, batches: Batches, progress: Progress) -> dict[str, str]:
    """For the model card, which travels: they name no file, and hold none of the user's text."""
    recipe, train = plan.recipe, plan.recipe.train
    if recipe.data.path is None:
        text = "prompts and replies that the target wrote"
    elif plan.corpus.generates:
        text = "the user's prompts, with replies that the target wrote"
    else:
        text = "the user's prompts and replies"
    return {
        "Text": text,
        "Examples": f"{len(batches.training)}, of {batches.lengths[batches.training].sum()} tokens in all",
        "Held-out examples": str(len(batches.held_out)),
        "Steps": f"{progress.step} of {train.batch_size} examples; these weights are from step {progress.best_step}",
        "Start": "random weights" if plan.warm_start is None else "another head",
        "Optimizer": "Muon and AdamW" if recipe.uses_muon else "AdamW",
        "Loss": train.loss,
        "Seed": str(recipe.seed),
    }


def held_out_prompts(batches: Batches) -> list[list[int]]:
    """Each held-out example up to its last reply, or half of a plain text. None if training saw the only example."""
    if batches.held_out[0] in batches.training:
        return []
    rows, prompts = batches.dataset[batches.held_out.tolist()], []
    for tokens, marks in zip(rows["tokens"], rows["marks"]):
        reply_starts = [at for at in range(1, len(marks)) if marks[at] == REPLY != marks[at - 1]]
        prompts.append(tokens[: reply_starts[-1] if reply_starts and PROMPT in marks else len(tokens) // 2])
    return prompts


def write_report(trained: Trained, folder: RunFolder, tracker: Tracker) -> Report:
    plan, progress = trained.plan, trained.progress
    if plan.not_servable:
        report = Report.teacher_forced_only(plan.source.name, str(folder.head), progress.best_stats, plan.not_servable)
    else:
        with stage("Evaluating"):
            report = _evaluate(trained, folder.head)
    report = replace(report, learning=learning_curve(progress.curve))
    tracker.log_report(progress.step, report)
    tracker.upload(folder.head)
    report.save_html(folder.path / "report.html")
    report.save_json(folder.path / "report.json")  # last, because it marks the run as finished
    return report


def _evaluate(trained: Trained, head: Path) -> Report:
    recipe = trained.plan.recipe
    prompts: PromptSource = recipe.eval.prompts
    source = None
    if recipe.data.path and not prompts and trained.held_out:
        held_out = trained.held_out[: recipe.eval.num_prompts or (None if trained.deadline else EVALUATED_PROMPTS)]
        prompts, source = held_out, f"{counted(len(held_out), 'held-out row')} of {Path(recipe.data.path).name}"
    report = evaluate(
        recipe.target,
        head,
        prompts,
        recipe.eval.max_tokens,
        num_prompts=recipe.eval.num_prompts,
        chat_template_kwargs=recipe.data.chat_template_kwargs,
        prompt_source=source,
        time_limit=trained.deadline and max(1.0, trained.deadline - time.monotonic()),
        **recipe.model_dump(include={"dtype", "quantization", "trust_remote_code"}),
    )
    return report
