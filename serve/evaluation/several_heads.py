"""Reports on the same prompts, side by side."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from pathlib import Path

from ...base.files import write_json
from .display import Page
from .estimate import Difference, paired_difference
from .report import Report

UNKNOWN = "-"
SHOWN_CHARACTERS = 120  # of a question, in the table of prompts


@dataclass(frozen=True)
class HeadComparison:
    reports: list[Report]  # in the order of the heads; the first is the baseline

    @property
    def passed(self) -> bool:
        return all(report.passed for report in self.reports)

    @property
    def is_failure(self) -> bool:
        return any(report.is_failure for report in self.reports)

    @property
    def differences(self) -> list[Difference | None]:
        """Each head's acceptance length minus the first's, paired by prompt. The first's own is None."""
        baseline, *others = (report.acceptance for report in self.reports)
        return [None, *(paired_difference(other, baseline) if other and baseline else None for other in others)]

    @property
    def verdict(self) -> str:
        first, sentences = self.reports[0], []
        for report, difference in zip(self.reports[1:], self.differences[1:]):
            low, high = (difference and difference.interval) or (0, 0)
            if low > 0 or high < 0:
                sentences.append(f"{report.head} accepts {'more' if low > 0 else 'less'} than {first.head}.")
            else:
                sentences.append(f"These prompts do not tell {report.head} from {first.head}.")
        failed = [str(report.head) for report in self.reports if report.is_failure]
        return " ".join(sentences + ([f"FAILED: {', '.join(failed)}."] if failed else []))

    def save_json(self, path: str | Path) -> None:
        differences = [difference and difference._asdict() for difference in self.differences]
        reports = [asdict(report) for report in self.reports]
        write_json(Path(path), {"passed": self.passed, "differences": differences, "reports": reports})

    def save_html(self, path: str | Path) -> None:
        self.page().save(path)

    def page(self) -> Page:
        reports = self.reports
        lengths = [(str(report.head), _length(report), f"{_length(report):.2f}") for report in reports]
        speedups = [
            (str(report.head), report.speedup, f"{report.speedup:.2f}x") for report in reports if report.speedup
        ]
        return Page(
            target=", ".join(dict.fromkeys(report.target for report in reports)),
            head=f"{len(reports)} heads on {reports[0].prompt_source}",
            outcome="failed" if self.is_failure else "passed" if reports[0].is_compared else "unknown",
            verdict=self.verdict,
            plots={"Acceptance length": lengths, "Speed-up": speedups},
            grids={"Heads": self._heads(), "Acceptance length by prompt": self._prompts()},
            problems=self._findings(),
            settings=reports[0].settings,
        )

    def _heads(self) -> list[list[str]]:
        """Columns that are empty for every head are left out."""
        rows = [["Head", "Acceptance (95%)", "Against the first (95%)", "Speed-up", "Identical", "Shape"]]
        for report, difference in zip(self.reports, self.differences):
            interval = report.acceptance and report.acceptance.interval
            rows.append([
                str(report.head),
                f"{_length(report):.2f}" + (" ({:.2f} to {:.2f})".format(*interval) if interval else ""),
                str(difference or UNKNOWN),
                UNKNOWN if report.speedup is None else f"{report.speedup:.2f}x",
                f"{report.identical} of {report.num_prompts}" if report.is_compared else UNKNOWN,
                report.acceptance.shape if report.acceptance else "teacher-forced" * report.teacher_forced,
            ])  # fmt: skip
        filled = [column for column in zip(*rows) if set(column[1:]) != {UNKNOWN}]
        return [list(row) for row in zip(*filled)]

    def _prompts(self) -> list[list[str]]:
        rows: dict[int, list[str]] = {}
        for column, report in enumerate(self.reports, 2):
            for prompt in report.acceptance.prompts if report.acceptance else ():
                question = prompt.question[:SHOWN_CHARACTERS] + "…" * (len(prompt.question) > SHOWN_CHARACTERS)
                empty = [prompt.id, question, *[UNKNOWN] * len(self.reports)]
                rows.setdefault(prompt.prompt, empty)[column] = f"{prompt.length:.2f}"
        return [["Id", "Prompt", *(str(report.head) for report in self.reports)], *rows.values()]

    def _findings(self) -> list[str]:
        lines = []
        for report in self.reports:
            checks = [f"{name}: {report.checks[name]['summary']}" for name in report.failed_checks]
            own = report.findings() + checks + [report.verdict] * report.is_failure
            lines += [f"{report.head}: {line}" for line in own]
        return lines

    def __str__(self) -> str:
        rows = self._heads()
        widths = [max(map(len, column)) for column in zip(*rows)]
        table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join([f"Prompts: {self.reports[0].prompt_source}", *table, *self._findings(), self.verdict])


def _length(report: Report) -> float:
    return report.acceptance.mean if report.acceptance else report.mean_acceptance_length
