"""One head's evaluation in our own engine: acceptance at the pinned shape, then the arms."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

from tqdm import tqdm

from ...base.hardware import release_memory
from ..loading import Models
from .acceptance import DecodedDialogue, PinnedRun, describe_shape, pinned_options
from .comparison import Comparison, record_rounds, shown_reply
from .job import Trial
from .judge import NOT_COMPARED
from .modes import Arms
from .reference import AnsweredDialogue
from .report import Report
from .time_limit import Deadline

PINNED_SHARE = 0.5  # of the time that is left for decoding; the arms get the rest
ARMS_STARTUP = 4  # against the pinned engine's: there are several, and they time their shapes


def measure_acceptance_only(report: Report, models: Models, trial: Trial) -> None:
    pinned = PinnedRun(models, pinned_options(models, trial), trial)
    pinned.measure(trial.limit)
    report.acceptance, report.acceptance_only = pinned.acceptance(), True
    report.problems += pinned.problems or ([] if report.acceptance else ["nothing was measured."])
    report.settings = trial.settings(models) | {"kernels": models.kernels.name, "draft_shape": pinned.shape}
    rounds: dict[str | None, Counter[int]] = defaultdict(Counter)
    for dialogue in pinned.dialogues:
        rounds[dialogue.category] += dialogue.rounds
        for number, turn in enumerate(dialogue.turns, 1):
            report.replies.append(shown_reply(dialogue.number, number, dialogue, NOT_COMPARED, turn.reply))
    record_rounds(report, rounds, pinned.engine.max_depth)
    if len(pinned.dialogues) < len(trial.dialogues):
        report.cut_short = f"{len(pinned.dialogues)} of {len(trial.dialogues)} prompts"


def compare_in_engine(
    report: Report,
    models: Models,
    trial: Trial,
    answered: list[AnsweredDialogue],
    head_argument: str | None,
    batch_sizes: Sequence[int],
    stress: bool,
) -> None:
    """`head_argument` names the head in the commands that replay a divergence."""
    clock = Deadline()
    pinned = PinnedRun(models, pinned_options(models, trial), trial)
    pinned.measure(Deadline(PINNED_SHARE * (trial.limit.left - ARMS_STARTUP * clock.spent)))
    report.acceptance = pinned.acceptance()
    if models.device.type != "cpu":  # there, its pool took the free memory
        release_memory()

    arms = _start_arms(models, trial, answered, pinned.dialogues, batch_sizes)
    report.settings = trial.settings(models) | {
        "kernels": models.kernels.name,
        "exact": arms.exact,
        "draft_shape": describe_shape(trial.options, models.has_draft_model),
    }
    tolerance = trial.tolerance_for(models.precision)
    comparison = Comparison(
        report,
        arms,
        tolerance,
        trial.injection,
        replay=lambda prompt: trial.replay_command(models, head_argument, prompt, tolerance=tolerance),
    )
    seconds_each = _compare(comparison, answered, trial)
    if comparison.cases:
        report.checks["sampling"] = arms.sampling_check(comparison.cases)
        if stress:
            report.checks["stress"] = arms.stress_check(comparison.cases)
        sizes = tqdm(batch_sizes, "Sweeping batch sizes", disable=not (trial.progress and batch_sizes))
        report.batch_sweep = [arms.sweep(comparison.cases, size, trial.measured(0)) for size in sizes]
    if trial.temperature:
        comparison.restart_timing()
        _time_uncompared(comparison, pinned.dialogues, trial)
    elif trial.limit.fitting(seconds_each):
        _time_uncompared(comparison, pinned.dialogues[report.num_prompts :], trial)
    comparison.finish()
    report.problems = list(dict.fromkeys(report.problems + pinned.problems))
    measured, asked = len(pinned.dialogues), len(trial.dialogues)
    if min(measured, report.num_prompts) < asked:
        report.cut_short = f"{measured} of {asked} prompts for acceptance, and {report.num_prompts} for transformers"


def _start_arms(
    models: Models,
    trial: Trial,
    answered: list[AnsweredDialogue],
    decoded: list[DecodedDialogue],
    batch_sizes: Sequence[int],
) -> Arms:
    """Warmed up, with pools no larger than these prompts need, since they stand side by side."""
    options, batch = trial.options, max([4, *batch_sizes])
    prompts = [turn.prompt for dialogue in answered for turn in dialogue.turns]
    prompts += [turn.prompt for dialogue in decoded for turn in dialogue.turns]
    longest = max(map(len, prompts), default=0) + trial.max_tokens + 1
    room = options.kv_cache_tokens or min(longest, models.max_model_len) * batch
    options = replace(options, kv_cache_tokens=room, max_num_seqs=max(batch, options.max_num_seqs))
    arms = Arms(models, options, trial.greedy, hurried=len(answered) < len(trial.dialogues))
    arms.warm_up(prompts[:1])
    return arms


def _compare(comparison: Comparison, answered: list[AnsweredDialogue], trial: Trial) -> float:
    """As many as fit, and at least one. Returns the seconds that a prompt took."""
    clock, seconds_each = Deadline(), 0.0
    with trial.bar(answered, "Evaluating") as bar:
        for count, dialogue in enumerate(bar, 1):
            comparison.add(dialogue)
            seconds_each = clock.spent / count
            if not trial.limit.fitting(seconds_each):
                break
    return seconds_each


def _time_uncompared(comparison: Comparison, dialogues: list[DecodedDialogue], trial: Trial) -> None:
    """As many as fit, and at least one."""
    if not dialogues:
        return
    clock = Deadline()
    with trial.bar(dialogues, "Timing") as bar:
        for count, dialogue in enumerate(bar, 1):
            comparison.add_uncompared(dialogue, trial.measured(dialogue.number))
            if not trial.limit.fitting(clock.spent / count):
                break
