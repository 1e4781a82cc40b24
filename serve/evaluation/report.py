"""What `evaluate` returns: a report on one head, or a comparison of heads or targets, which can be printed."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any, ClassVar

from ...base.errors import UserError
from ...base.files import atomic, read_json
from ...base.migrations import REPORT_VERSION, migrate_report
from ...base.stats import Stats
from . import display
from .estimate import Acceptance, Difference, PromptAcceptance, paired_difference
from .refresh_advice import RefreshAdvice
from .results import (
    FLAT_SECTIONS,
    Advice,
    CurvePoint,
    Diagnosis,
    Divergence,
    Findings,
    LearningCurve,
    Performance,
    Reply,
    Results,
    RoundGroup,
    Setup,
)


@dataclass(frozen=True)
class Report(Results):
    """The results of evaluating one head. `print(report)` shows them as a table."""

    @staticmethod
    def teacher_forced_only(target: str, head: str, stats: Stats, cause: str) -> Report:
        """Make the report for a target that the engine cannot run. `cause` says why it cannot."""
        performance = Performance.from_rounds({None: stats.rounds_by_accepted}, stats.max_depth)
        setup = Setup(target, head, teacher_forced=True)
        return Report(setup, performance=performance, findings=Findings(problems=[cause]))

    @staticmethod
    def load(path: str | Path) -> Report:
        """Load a file that `save_json` wrote, in this release or an earlier one."""
        saved = read_json(Path(path).expanduser())
        if "reports" in saved:
            raise UserError(f'{path} compares several heads or targets. Read it as JSON, under "reports".')
        try:
            return _parse_report(migrate_report(saved, str(path)))
        except (KeyError, TypeError) as error:
            raise UserError(
                f"{path} is not a whole report ({error}). Delete it, and make it again with the command that made it: "
                "eval-head, or train-head with --resume."
            ) from error

    def to_json(self) -> dict[str, Any]:
        saved: dict[str, Any] = {"format_version": REPORT_VERSION, "passed": self.passed, "verdict": self.verdict}
        for name, section in asdict(self).items():
            saved |= section if name in FLAT_SECTIONS else {name: section}
        return saved

    def to_html(self) -> str:
        return display.report_page(self)

    def save_json(self, path: str | Path) -> None:
        _write_privately(path, json.dumps(self.to_json(), indent=2) + "\n")

    def save_html(self, path: str | Path) -> None:
        _write_privately(path, self.to_html())

    def __str__(self) -> str:
        return display.report_text(self)


@dataclass(frozen=True)
class ReportComparison:
    """Reports on the same prompts that differ in one thing. The first is the baseline."""

    reports: list[Report]
    varied: ClassVar[str]  # the field of `Setup` that they differ in

    @property
    def passed(self) -> bool:
        return all(report.passed for report in self.reports)

    @property
    def is_failure(self) -> bool:
        return any(report.is_failure for report in self.reports)

    @property
    def differences(self) -> list[Difference | None]:
        """Return each acceptance length minus the first one, paired by prompt. The first entry is None."""
        baseline, *others = (report.acceptance for report in self.reports)
        return [None, *(paired_difference(other, baseline) if other and baseline else None for other in others)]

    @property
    def names(self) -> list[str]:
        return [str(getattr(report.setup, self.varied)) for report in self.reports]

    @property
    def verdict(self) -> str:
        """Say which reports differ from the first by more than chance, and which failed."""
        (baseline, *others), sentences = self.names, []
        for name, difference in zip(others, self.differences[1:]):
            low, high = (difference and difference.interval) or (0, 0)
            if low > 0 or high < 0:
                sentences.append(f"{name} accepts {'more' if low > 0 else 'less'} than {baseline}.")
            else:
                sentences.append(f"These prompts do not tell {name} from {baseline}.")
        if failed := [name for name, report in zip(self.names, self.reports) if report.is_failure]:
            sentences.append(f"FAILED: {', '.join(failed)}.")
        return " ".join(sentences)

    def to_json(self) -> dict[str, Any]:
        return {
            "format_version": REPORT_VERSION,
            "passed": self.passed,
            "verdict": self.verdict,
            "differences": [difference and difference._asdict() for difference in self.differences],
            "reports": [report.to_json() for report in self.reports],
        }

    def save_json(self, path: str | Path) -> None:
        _write_privately(path, json.dumps(self.to_json(), indent=2) + "\n")

    def save_html(self, path: str | Path) -> None:
        _write_privately(path, display.comparison_page(self._shown()))

    def __str__(self) -> str:
        return display.comparison_text(self._shown())

    def _shown(self) -> display.Compared:
        return display.Compared(self.varied, self.names, self.reports, self.differences, self.verdict)


class HeadComparison(ReportComparison):
    """The reports of several heads."""

    varied = "head"


@dataclass(frozen=True)
class TargetComparison(ReportComparison):
    """The reports of one head on several targets."""

    advice: list[RefreshAdvice]  # one for each target after the first, if there is a head
    varied = "target"

    def to_json(self) -> dict[str, Any]:
        return super().to_json() | {"advice": [advice._asdict() for advice in self.advice]}

    def _shown(self) -> display.Compared:
        return super()._shown()._replace(advice=[advice.text for advice in self.advice])


def _write_privately(path: str | Path, text: str) -> None:
    """Write a file that only its owner can read, since a report quotes its prompts and replies."""
    path = Path(path).expanduser()
    if path.is_file():  # the new file takes over the permissions of the one that it replaces
        path.chmod(path.stat().st_mode & 0o700)
    with atomic(path) as partial:
        partial.touch(0o600)
        partial.write_text(text, encoding="utf-8")


def _parse_report(saved: dict[str, Any]) -> Report:
    values = saved | {
        "divergences": [Divergence(**item) for item in saved["divergences"]],
        "replies": [Reply(**item) for item in saved["replies"]],
    }
    sections = {
        name: section(**{item.name: values[item.name] for item in fields(section)})
        for name, section in FLAT_SECTIONS.items()
    }
    curve = saved["learning"]
    return Report(
        **sections,
        acceptance=_parse_acceptance(saved["acceptance"]),
        engine_acceptance=_parse_acceptance(saved["engine_acceptance"]),
        learning=curve and LearningCurve([CurvePoint(**point) for point in curve["points"]], curve["verdict"]),
        diagnosis=_parse_diagnosis(saved["diagnosis"]),
        advice=[Advice(**item) for item in saved["advice"]],
    )


def _parse_diagnosis(saved: dict[str, Any] | None) -> Diagnosis | None:
    if saved is None:
        return None
    groups: dict[str, Any] = {
        name: [RoundGroup(**group) for group in saved[name]] for name in ("by_context", "by_kind")
    }
    return Diagnosis(**saved | groups)


def _parse_acceptance(saved: dict[str, Any] | None) -> Acceptance | None:
    if saved is None:
        return None
    return replace(Acceptance(**saved), prompts=[PromptAcceptance(**prompt) for prompt in saved["prompts"]])
