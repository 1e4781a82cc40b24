"""`evaluate`, and the steps that it takes for each head."""

from __future__ import annotations

import functools
import itertools
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, overload

from ...base.errors import UnservableError, UserError, first_line
from ...base.hardware import release_memory
from ...base.stats import STANDARD_DEPTH
from ...heads.modules import Head
from .. import startup
from ..loading import Models, Name
from ..options import EngineOptions
from .acceptance import FixedShapeRun, describe_shape, measure_acceptance, teacher_forced_acceptance
from .advice import Observations, advise, warm_start_command
from .comparison import compare_modes
from .diagnosis import diagnose
from .job import EvalJob
from .modes import release_caches
from .prompts import PromptSource
from .reference import Answers, ask_reference
from .refresh_advice import advise_on_refresh
from .report import HeadComparison, Report, TargetComparison
from .results import Findings, Performance, Setup


@overload
def evaluate(target: Name | None = ..., head: Name | Head | None = ..., *args: Any, **options: Any) -> Report: ...
@overload
def evaluate(target: Name | None, head: list[Any] | tuple[Any, ...], *args: Any, **options: Any) -> HeadComparison: ...
@overload
def evaluate(target: list[Any] | tuple[Any, ...], *args: Any, **options: Any) -> TargetComparison: ...
def evaluate(  # type: ignore[misc]
    target: Name | list[Any] | tuple[Any, ...] | None = None,
    head: Name | Head | list[Any] | tuple[Any, ...] | None = None,
    prompts: PromptSource = None,
    max_tokens: int = 128,
    reference: Name | None = None,
    *,
    draft_model: Name | None = None,
    **options: Any,
) -> Report | HeadComparison | TargetComparison:
    """Check that drafting leaves the target's output unchanged, and measure acceptance and speed.

    transformers answers the prompts first. The engine then decodes them with and without drafts, and its tokens are
    compared with those of transformers. `options` are the fields of `EvalSettings` and of `EngineOptions`, which
    docs/evaluation.md explains. A list of heads gives a `HeadComparison`, with one report per head, and a list of
    targets gives a `TargetComparison`.
    """
    heads, targets = _as_list(head), _as_list(target)
    if not targets:
        raise UserError("the list of targets is empty. Name one, or pass None for the one that the head records.")
    options |= {"max_tokens": max_tokens, "reference": reference}
    job = EvalJob.prepare(heads, prompts, draft_model, len(targets), **options)
    reports: dict[int, Report] = {}
    with each_note_once():
        if job.settings.server is not None:
            from .remote import evaluate_server  # imported late, because everything else works without httpx

            reports[0] = evaluate_server(job, targets[0], heads[0])
        else:
            groups = _open_heads(job, targets, heads)
            while groups:  # popping a group frees its target before the next one loads
                reports |= _evaluate_on_one_target(job, groups.pop(0))
                if groups:
                    release_memory()
    in_order = [reports[place] for place in sorted(reports)]
    if isinstance(target, list | tuple) and len(heads) == 1:
        return _compare_targets(job, heads[0], in_order)
    return HeadComparison(in_order) if isinstance(head, list | tuple) else in_order[0]


def _as_list(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [given]


class OpenedHead(NamedTuple):
    place: int  # in the list of reports
    given: Any  # as the user gave it: a name, a `Head` or None
    name: str | None  # as the report shows it
    models: Models  # checked, but with no weights loaded yet


def _open_heads(job: EvalJob, targets: list[Any], heads: list[Any]) -> list[list[OpenedHead]]:
    """Open every head for every target, so that a bad one is refused before any slow step. Group them by target."""
    by_target: dict[str | int, list[OpenedHead]] = {}
    for place, (target, head) in enumerate(itertools.product(targets, heads)):
        try:
            models = Models(target, head, job.draft_model, job.options, refuse_early=head is None)
        except UserError as error:
            if place and len(heads) > 1 and target is not None:  # `--target BASE TUNED` names a second head
                error.args = (f"{error}\nIf this was meant as a second target, give it a --target of its own.",)
            raise
        group = place if len(targets) > 1 else models.source.name
        if group not in by_target:
            job.check_requests(models)
        if len(heads) == 1:
            models.suggest_mtp_layer("To measure it, name mtp as the head.")
        if isinstance(head, Head) and len(heads) > 1:
            models.head_name = f"head {place + 1}"
        opened = OpenedHead(place, head, None if head is None else models.head_name, models)
        by_target.setdefault(group, []).append(opened)
    return list(by_target.values())


def _compare_targets(job: EvalJob, head: Any, reports: list[Report]) -> TargetComparison:
    """Add the advice on a refresh. It replaces that of each report, which had no other target to go by."""
    if head is None or len(reports) == 1:
        return TargetComparison(reports, [])
    command_for = functools.partial(warm_start_command, head=_name_in_commands(head), options=job.options)
    advice = [advise_on_refresh(reports[0], other, command_for) for other in reports[1:]]
    reports = [replace(each, advice=[item for item in each.advice if item.cause != "target"]) for each in reports]
    return TargetComparison(reports, advice)


def _name_in_commands(head: Any) -> str:
    return "HEAD" if isinstance(head, Head) else str(head)


def _evaluate_on_one_target(job: EvalJob, heads: list[OpenedHead]) -> dict[int, Report]:
    """Evaluate heads that share the reference's replies, and the engine's copy of the target."""
    shared = heads[0].models
    answers = None if job.settings.acceptance_only else ask_reference(job, shared)
    if cause := _load_target(shared):
        answers = answers or ask_reference(job, shared)
        return {head.place: _teacher_forced_report(job, head, answers, cause) for head in heads}
    reports = {}
    for head in heads:
        if head.models is not shared:
            head = head._replace(models=shared.with_head(head.given, job.options))
        reports[head.place] = _full_report(job, head, answers) if answers else _acceptance_report(job, head)
        if len(heads) > 1:
            release_caches(shared)
    return reports


def _full_report(job: EvalJob, head: OpenedHead, answers: Answers) -> Report:
    """Compare and time the decoding modes, and then measure the acceptance length at a fixed shape."""
    models, compared, asked = head.models, len(answers.exchanges), len(job.prompts)
    job = job.with_tolerance_for(models.precision)
    comparison = compare_modes(job, models, answers, str(head.given) if isinstance(head.given, str | Path) else None)
    release_caches(models)
    measured = measure_acceptance(job, models, at_least=compared)

    shape = describe_shape(job.options, models.has_draft_model)
    engine_settings = {"kernels": models.kernels.name, "exact": comparison.exact, "draft_shape": shape}
    counts = f"{measured.num_prompts} of {asked} prompts for acceptance, and {compared} for transformers"
    setup = _setup(
        job,
        head,
        settings=job.settings_for_report(models) | engine_settings,
        cut_short=counts if compared < asked else None,
    )
    minimums = job.check_minimums(measured.length, comparison.performance)
    problems = list(dict.fromkeys(comparison.findings.problems + measured.problems))  # both steps may find the same
    findings = Findings(comparison.findings.checks | minimums, problems, _warnings(models))
    report = Report(setup, measured.acceptance, comparison.agreement, comparison.performance, findings)
    return _diagnosed(report, job, head, measured)


def _acceptance_report(job: EvalJob, head: OpenedHead) -> Report:
    measured = measure_acceptance(job, head.models)
    settings = job.with_settings(tolerance=None, injection=None).settings_for_report(head.models)
    settings |= {"kernels": head.models.kernels.name, "draft_shape": measured.shape}
    setup = _setup(job, head, settings=settings, acceptance_only=True, cut_short=_cut_short(job, measured.num_prompts))
    minimums = job.check_minimums(measured.length, None)
    problems = measured.problems or ([] if measured.acceptance else ["nothing was measured."])
    findings = Findings(minimums, problems, _warnings(head.models))
    report = Report(setup, measured.acceptance, performance=measured.performance, findings=findings)
    return _diagnosed(report, job, head, measured)


def _diagnosed(report: Report, job: EvalJob, head: OpenedHead, measured: FixedShapeRun) -> Report:
    """Add the diagnosis, and for a head the advice that follows from it."""
    models = head.models
    if not measured.rounds:
        return report
    report = replace(report, diagnosis=diagnose(measured.rounds, models.head, models.source.fingerprint))
    if models.head is None:
        return report
    depth = min(STANDARD_DEPTH, models.head.config.max_depth or STANDARD_DEPTH)
    standard_shape = describe_shape(EngineOptions(num_speculative_tokens=depth, lookup=False), has_draft_model=True)
    seen = Observations(
        rounds=measured.rounds,
        head=models.head,
        head_name=_name_in_commands(head.given),
        target=models.source.name,
        target_fingerprint=models.source.fingerprint,
        options=job.options,
        fails_self_check=models.head_warning is not None,
        is_standard_shape=measured.shape == standard_shape,
        has_own_prompts=job.has_own_prompts,
        performance=report.performance,
    )
    return replace(report, advice=advise(seen))


def _teacher_forced_report(job: EvalJob, head: OpenedHead, answers: Answers, cause: str) -> Report:
    stats = teacher_forced_acceptance(head.models, answers)
    is_sampled = any(turn.is_sampled for turn, _ in answers.turns)
    warnings = ["teacher-forced acceptance is greedy, whatever the temperature."] if is_sampled else []
    return Report(
        _setup(job, head, teacher_forced=True, cut_short=_cut_short(job, len(answers.exchanges))),
        performance=Performance.from_rounds({None: stats.rounds_by_accepted}, stats.max_depth),
        findings=Findings(job.check_minimums(stats.mean_acceptance_length, None), [cause], warnings),
    )


def _warnings(models: Models) -> list[str]:
    return [models.head_warning] if models.head_warning else []


def _setup(job: EvalJob, head: OpenedHead, **others: Any) -> Setup:
    return Setup(head.models.source.name, head.name, job.prompt_source, **others)


def _cut_short(job: EvalJob, num_prompts: int) -> str | None:
    return f"{num_prompts} of {len(job.prompts)} prompts" if num_prompts < len(job.prompts) else None


def _load_target(models: Models) -> str | None:
    """Load the engine's target, or return the reason why the engine cannot run it.

    Without a head, that would leave nothing to measure, so the error is raised instead.
    """
    try:
        _ = models.target
        return None
    except UnservableError as error:
        if models.head is None:
            raise
        cause = first_line(error)
    release_memory()
    return cause


@contextmanager
def each_note_once() -> Iterator[None]:
    """Drop repeated start-up messages, since an evaluation starts several engines on the same models."""
    seen: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        was_seen = record.getMessage() in seen
        seen.add(record.getMessage())
        return not was_seen

    logger = logging.getLogger(startup.__name__)
    logger.addFilter(is_new)
    try:
        yield
    finally:
        logger.removeFilter(is_new)
