"""evaluate(): transformers against our plain decoding against our speculative decoding, or against a server."""

from __future__ import annotations

import logging
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, overload

from ...base.errors import UnservableError, UserError, first_line
from ...base.hardware import release_memory
from ...base.models.opening import open_model
from ...heads.formats.checkpoint import recorded_target
from ...heads.modules import Head
from .. import startup
from ..loading import Models, Name
from ..options import EngineOptions
from ..params import check_number
from .in_engine import compare_in_engine, measure_acceptance_only
from .job import Trial
from .prompts import PromptSource, describe_source, load_prompts, template_kwargs_of_run
from .reference import AnsweredDialogue
from .report import Report
from .several_heads import HeadComparison
from .teacher_forced import teacher_forced_acceptance
from .time_limit import Deadline

# Each mode, and what it cannot be combined with.
CONFLICTS = {
    "acceptance_only": ("min_speedup", "reference", "stress", "batch_sizes", "server"),
    "server": ("min_speedup", "stress", "batch_sizes", "time_limit", "several heads"),
    "time_limit": ("stress", "batch_sizes", "several heads"),
}


@overload
def evaluate(target: Name | None = ..., head: Name | Head | None = ..., *args: Any, **options: Any) -> Report: ...
@overload
def evaluate(target: Name | None, head: list[Any] | tuple[Any, ...], *args: Any, **options: Any) -> HeadComparison: ...
def evaluate(  # type: ignore[misc]
    target: Name | None = None,
    head: Name | Head | list[Any] | tuple[Any, ...] | None = None,
    prompts: PromptSource = None,
    max_tokens: int = 128,
    reference: Name | None = None,
    *,
    draft_model: Name | None = None,
    num_prompts: int | None = None,
    max_turns: int | None = None,
    column: str | None = None,
    split: str = "train",
    subset: str | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    temperature: float = 0.0,
    tolerance: float | None = None,
    injection: bool | None = None,
    batch_sizes: Sequence[int] = (),
    stress: bool = False,
    acceptance_only: bool = False,
    min_acceptance: float | None = None,
    min_speedup: float | None = None,
    server: str | None = None,
    server_model: str | None = None,
    time_limit: float | None = None,
    progress: bool = False,
    prompt_source: str | None = None,
    **engine_options: Any,
) -> Report | HeadComparison:
    """Decode `prompts` in every arm and compare the tokens. docs/evaluation.md explains the arguments.

    A list of heads gives a `HeadComparison`, which holds a report for each.
    """
    check_number("time_limit", time_limit, 0)
    limit = Deadline(math.inf if time_limit is None else time_limit)
    options = EngineOptions.parse(engine_options)
    for name, value in (("max_tokens", max_tokens), ("num_prompts", num_prompts), ("max_turns", max_turns)):
        check_number(name, value, 1, whole=True)
    for size in batch_sizes:
        check_number("a batch size", size, 1, 4096, whole=True)
    check_number("temperature", temperature, 0, 100)
    check_number("min_acceptance", min_acceptance, 1, 100)
    check_number("min_speedup", min_speedup, 0, 100)
    if server_model is not None and server is None:
        raise UserError("server_model names a model of a server. Give the server's URL too.")
    heads = list(head) if isinstance(head, list | tuple) else [head]
    if not heads:
        raise UserError("the list of heads is empty. Name one, or pass None to evaluate lookup alone.")
    valued = {"min_speedup": min_speedup, "reference": reference, "server": server, "time_limit": time_limit}
    switches = {"acceptance_only": acceptance_only, "stress": stress, "batch_sizes": len(batch_sizes)}
    asked = {name for name, value in valued.items() if value is not None} | set(filter(switches.get, switches))
    _refuse_conflicts(asked | ({"several heads"} if len(heads) > 1 else set()))

    tolerance, injection = _from_environment(tolerance, injection)
    if chat_template_kwargs is None:
        chat_template_kwargs = template_kwargs_of_run(heads[0])
    trial = Trial(
        dialogues=load_prompts(
            prompts, column, num_prompts, split=split, subset=subset, chat_template_kwargs=chat_template_kwargs
        ),
        max_turns=max_turns,
        max_tokens=max_tokens,
        temperature=temperature or 0.0,
        reference=None if reference is None else open_model(reference, options.trust_remote_code),
        tolerance=tolerance,
        injection=injection,
        options=options,
        flags={"draft_model": draft_model, **engine_options},
        limit=limit,
        progress=progress,
    )
    with _each_note_once():
        if server is None:
            reports = _EngineEvaluation(trial, acceptance_only, batch_sizes, stress).run(target, heads)
        else:
            reports = [_evaluate_server(server, server_model, target, heads[0], trial)]
    for report in reports:
        report.prompt_source = prompt_source or describe_source(prompts, len(trial.dialogues))
        report.conclude(min_acceptance, min_speedup)
    return HeadComparison(reports) if isinstance(head, list | tuple) else reports[0]


@dataclass(frozen=True)
class _EngineEvaluation:
    trial: Trial
    acceptance_only: bool
    batch_sizes: Sequence[int]
    stress: bool

    def run(self, target: Name | None, heads: list[Any]) -> list[Report]:
        """Every head is opened first, so that a bad one is refused at once. Then one target at a time is loaded."""
        draft_model, options = self.trial.flags["draft_model"], self.trial.options
        by_target: dict[str, dict[int, Models]] = {}
        for place, head in enumerate(heads):
            models = Models(target, head, draft_model, options, refuse_early=head is None)
            if isinstance(head, Head) and len(heads) > 1:
                models.head_name = f"head {place + 1}"
            by_target.setdefault(models.source.name, {})[place] = models
        reports: dict[int, Report] = {}
        for name in list(by_target):
            reports |= self._on_one_target(by_target.pop(name), heads)
        return [reports[place] for place in range(len(heads))]

    def _on_one_target(self, opened: dict[int, Models], heads: list[Any]) -> dict[int, Report]:
        """These heads share the reference's replies and the engine's copy of the target."""
        trial, first = self.trial, next(iter(opened.values()))
        answered = [] if self.acceptance_only else trial.ask_reference(first)
        if cause := _why_not_servable(first):
            answered = answered or trial.ask_reference(first)
            return {place: self._teacher_forced(models, answered, cause) for place, models in opened.items()}
        reports = {}
        for place, own in opened.items():
            head = heads[place]
            models = first if own is first else first.with_head(head, trial.options)
            reports[place] = report = Report(first.source.name, None if head is None else own.head_name)
            if self.acceptance_only:
                measure_acceptance_only(report, models, trial)
            else:
                argument = str(head) if isinstance(head, str | Path) else None
                compare_in_engine(report, models, trial, answered, argument, self.batch_sizes, self.stress)
            if len(heads) > 1 and models.device.type != "cpu":  # the next head's pool needs the room
                release_memory()
        return reports

    def _teacher_forced(self, models: Models, answered: list[AnsweredDialogue], cause: str) -> Report:
        stats = teacher_forced_acceptance(models, [turn for dialogue in answered for turn in dialogue.turns])
        report = Report.teacher_forced_only(models.source.name, models.head_name, stats, cause)
        if self.trial.temperature:
            report.warnings.append("teacher-forced acceptance is greedy, whatever the temperature.")
        if len(answered) < len(self.trial.dialogues):
            report.cut_short = f"{len(answered)} of {len(self.trial.dialogues)} prompts"
        return report


def _evaluate_server(url: str, name: str | None, target: Name | None, head: Name | Head | None, trial: Trial) -> Report:
    """The target is the one that is named, or that the head records, or else the one that the server says it has."""
    from .remote import compare_server, served_model  # a host without httpx can do all the rest

    if target is None and head is not None:
        target = head.config.target if isinstance(head, Head) else recorded_target(head)
    served_name, loaded = served_model(url, name)
    try:
        models = Models(target or loaded, head, trial.flags["draft_model"], trial.options, refuse_early=False)
    except UserError as error:
        if target is not None:
            raise
        raise UserError(
            f"{error}\nThat is the model that the server names. Give its copy here with --target."
        ) from None
    report = Report(models.source.name, None if head is None else models.head_name)
    compare_server(report, models, trial, url, served_name)
    return report


def _refuse_conflicts(asked: set[str]) -> None:
    for mode, others in CONFLICTS.items():
        for other in others:
            if {mode, other} <= asked:
                raise UserError(f"{mode} cannot be combined with {other}. Leave one out, or evaluate twice.")


@contextmanager
def _each_note_once() -> Iterator[None]:
    """An evaluation starts several engines, and each would repeat the notes of the first."""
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


def _why_not_servable(models: Models) -> str | None:
    """Loads the engine's target. Without a head there would be nothing left to measure, so that is an error."""
    try:
        _ = models.target
        return None
    except UnservableError as error:
        if models.head is None:
            raise
        cause = first_line(error)
    release_memory()
    return cause


def _from_environment(tolerance: float | None, injection: bool | None) -> tuple[float | None, bool]:
    if tolerance is None and (text := os.environ.get("DRAFTHEAD_TOLERANCE")):
        try:
            tolerance = float(text)
        except ValueError:
            raise UserError(f"DRAFTHEAD_TOLERANCE must be a number, not {text!r}.") from None
    check_number("tolerance", tolerance, 0, 100)
    if injection is None:
        text = os.environ.get("DRAFTHEAD_INJECTION", "").lower()
        if text not in ("", "1", "true", "on", "0", "false", "off"):
            raise UserError(f"DRAFTHEAD_INJECTION must be 1 or 0, not {text!r}.")
        injection = text not in ("0", "false", "off")
    return tolerance, injection
