"""What an evaluation found, as data, as a terminal table and as JSON."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ...base.errors import UserError
from ...base.files import read_json, write_json
from ...base.stats import Stats
from .display import Bar, Chart, Headline, Page, ShownReply
from .estimate import Acceptance, counted
from .results import Divergence, Reply

ARMS = {
    "transformers": "transformers",
    "plain": "plain decoding",
    "lookup": "lookup alone",
    "speculative": "speculative",
    "server": "the server",
}
GATES = {"min_acceptance": "Minimum acceptance", "min_speedup": "Minimum speed-up"}  # among the checks
SHOWN_DIVERGENCES = 10


@dataclass(frozen=True)
class CurvePoint:
    step: int
    held_out: float  # acceptance lengths
    training: float


@dataclass(frozen=True)
class LearningCurve:
    points: list[CurvePoint]
    verdict: str  # one sentence: more data, more steps, or enough


@dataclass
class Report:
    target: str
    head: str | None
    passed: bool = False
    teacher_forced: bool = False  # the engine could not run the target, so nothing was compared
    num_prompts: int = 0  # compared with the reference
    identical: int = 0  # prompts, speculative against the reference
    near_ties: int = 0
    mismatches: int = 0
    identical_to_plain: int = 0
    compared_tokens: int = 0
    injections: int = 0
    largest_gap: float = 0.0
    mean_acceptance_length: float = 1.0  # of the arm that wrote `replies`, like the next two
    acceptance_by_position: list[float] = field(default_factory=list)
    by_category: dict[str, dict[str, Any]] = field(default_factory=dict)
    tokens_per_second: dict[str, float] = field(default_factory=dict)  # by arm, at batch 1, prefill included
    speedup: float | None = None  # over our plain decoding
    batch_sweep: list[dict[str, float]] = field(default_factory=list)
    checks: dict[str, dict[str, Any]] = field(default_factory=dict)  # sampling, stress and GATES: passed, and a summary
    problems: list[str] = field(default_factory=list)  # comparisons that were cut short or could not run
    settings: dict[str, Any] = field(default_factory=dict)
    divergences: list[Divergence] = field(default_factory=list)
    replies: list[Reply] = field(default_factory=list)
    # The first release's reports lack the rest.
    acceptance: Acceptance | None = None  # the headline: at a pinned shape, or a server's own
    acceptance_only: bool = False  # nothing was compared or timed
    server: str | None = None  # its URL, if a server wrote the replies
    engine_acceptance: Acceptance | None = None  # ours, at that server's depth
    prompt_source: str | None = None
    cut_short: str | None = None  # how many of the prompts the time limit allowed, if not all
    learning: LearningCurve | None = None
    warnings: list[str] = field(default_factory=list)  # they do not affect `passed`

    @staticmethod
    def teacher_forced_only(target: str, head: str, stats: Stats, cause: str) -> Report:
        acceptance: Any = acceptance_fields(stats)
        return Report(target, head, teacher_forced=True, problems=[cause], **acceptance)

    @staticmethod
    def load(path: str | Path) -> Report:
        """What `save_json` wrote, in this release or an earlier one."""
        saved = read_json(Path(path).expanduser())
        if "reports" in saved:
            raise UserError(f'{path} compares several heads. Read it as JSON: each head\'s report is under "reports".')
        try:
            for name, kind in (("divergences", Divergence), ("replies", Reply)):
                saved[name] = [kind(**item) for item in saved[name]]
            for name in ("acceptance", "engine_acceptance"):
                saved[name] = saved.get(name) and Acceptance.from_json(saved[name])
            if curve := saved.get("learning"):
                saved["learning"] = LearningCurve([CurvePoint(**point) for point in curve["points"]], curve["verdict"])
            return Report(**saved)
        except (KeyError, TypeError) as error:
            raise UserError(f"{path} is not a whole report ({error}). Delete it, and it will be made again.") from error

    def save_json(self, path: str | Path) -> None:
        write_json(Path(path), asdict(self))

    def save_html(self, path: str | Path) -> None:
        self.page().save(path)

    def conclude(self, min_acceptance: float | None = None, min_speedup: float | None = None) -> None:
        """Apply the gates, and set `passed`. A figure that was not measured fails its gate."""
        acceptance = self.acceptance.mean if self.acceptance else None
        if self.teacher_forced:
            acceptance = self.mean_acceptance_length
        for name, least, value in zip(GATES, (min_acceptance, min_speedup), (acceptance, self.speedup)):
            if least is not None:
                found = "not measured" if value is None else f"{value:.3f}"
                is_met = value is not None and value >= least
                self.checks[name] = {"passed": is_met, "summary": f"{found}, where at least {least:g} is asked for"}
        self.passed = not self.mismatches and not self.problems and not self.failed_checks

    @property
    def failed_checks(self) -> list[str]:
        return [name for name, check in self.checks.items() if not check["passed"]]

    @property
    def is_failure(self) -> bool:
        """A teacher-forced report never passes, but only a gate can fail it."""
        return bool(self.failed_checks) if self.teacher_forced else not self.passed

    @property
    def is_compared(self) -> bool:
        return not self.teacher_forced and not self.acceptance_only

    def metrics(self) -> dict[str, float]:
        """The headline numbers, for W&B."""
        names = [] if self.server and not self.acceptance else ["mean_acceptance_length"]
        if not self.teacher_forced:
            names += ["passed", "speedup"]
        if self.is_compared:
            names += ["num_prompts", "identical", "near_ties", "mismatches", "injections", "largest_gap"]
        values = {name: getattr(self, name) for name in names}
        if pinned := self.acceptance:
            values |= {"pinned_acceptance_length": pinned.mean, "pinned_prompts": pinned.num_prompts}
            values |= dict(zip(("pinned_acceptance_low", "pinned_acceptance_high"), pinned.interval or ()))
        values |= {f"acceptance_{at}": rate for at, rate in enumerate(self.acceptance_by_position)}
        values |= {f"tokens_per_second_{arm}": rate for arm, rate in self.tokens_per_second.items()}
        return {f"eval/{name}": float(value) for name, value in values.items() if value is not None}

    @property
    def verdict(self) -> str:
        missed = [GATES[name].lower() for name in self.failed_checks if name in GATES]
        has_fault = self.mismatches or (self.problems and not self.teacher_forced) or set(self.failed_checks) - {*GATES}
        if missed and not has_fault:
            return f"FAILED: below the {' and the '.join(missed)}."
        if self.teacher_forced:
            return "Not compared: the engine cannot run this target. Acceptance is teacher-forced."
        if self.acceptance_only:
            return "Not compared: only acceptance was measured." if self.passed else "FAILED: not every prompt ran."
        if not self.passed:
            return "FAILED: the output is not proven unchanged."
        return "Passed: the output is unchanged" + (", near-ties aside." if self.near_ties else ".")

    def _headlines(self) -> list[Headline]:
        """Acceptance, and the speed-up. Reports without a pinned shape have only the arm's own acceptance."""
        lines = []
        if self.acceptance:
            lines.append(Headline("Acceptance length", f"{self.acceptance.mean:.2f}", self.acceptance.basis))
        elif not self.server:
            basis = "teacher-forced" if self.teacher_forced else "at the engine's settings"
            lines.append(Headline("Mean acceptance length", f"{self.mean_acceptance_length:.2f}", basis))
        if ours := self.engine_acceptance:
            lines.append(Headline("In drafthead's engine", f"{ours.mean:.2f}", ours.basis))
        if self.speedup is not None:
            prompts = counted(len({reply.prompt for reply in self.replies}), "prompt")
            timed = f"{prompts}, {counted(sum(len(reply.pieces) for reply in self.replies), 'token')}"
            shape = self.settings.get("draft_shape", "the engine's settings")
            basis = (
                f"over plain decoding, at batch 1; {timed}; {shape}; {self.mean_acceptance_length:.2f} tokens a round"
            )
            lines.append(Headline("Speed-up", f"{self.speedup:.2f}x", basis))
        return lines

    @property
    def _by_position(self) -> list[float]:
        return self.acceptance.by_position if self.acceptance else self.acceptance_by_position

    @property
    def _length_by_category(self) -> dict[str, float]:
        if self.acceptance:
            return self.acceptance.by_category
        return {name: item["mean_acceptance_length"] for name, item in self.by_category.items()}

    def summary(self) -> list[tuple[str, str]]:
        rows = [("Prompts", self.prompt_source)] if self.prompt_source else []
        if self.cut_short:
            rows.append(("The time allowed", self.cut_short))
        if self.acceptance or not self.server:
            rows.append(("Acceptance by position", "  ".join(f"{at:.0%}" for at in self._by_position) or "no drafts"))
        if self.is_compared:
            exceptions = f"near-ties {self.near_ties}, mismatches {self.mismatches}"
            rows.append(("Identical to transformers", f"{self.identical} of {self.num_prompts} ({exceptions})"))
            if not self.server:
                rows.append(("Identical to plain decoding", f"{self.identical_to_plain} of {self.num_prompts}"))
            gaps = f"injections {self.injections}, largest gap {self.largest_gap:.2g}"
            rows.append(("Tokens compared", f"{self.compared_tokens} ({gaps})"))
        for name, check in self.checks.items():
            outcome = f"{'' if check['passed'] else 'FAILED: '}{check['summary']}"
            rows.append((GATES.get(name, f"{name.capitalize()} check"), outcome))
        return rows

    def speeds(self) -> list[Bar]:
        """Each arm's label, tok/s, and that over plain decoding's in words."""
        rates, labels = self.tokens_per_second, ARMS | ({"speculative": "with the head"} if self.head else {})
        return [
            (labels[arm], rate, f"{rate:.1f} tok/s" + (f"  {rate / rates['plain']:.2f}x" if "plain" in rates else ""))
            for arm, rate in rates.items()
        ]

    def page(self) -> Page:
        by_position, by_category = enumerate(self._by_position, 1), self._length_by_category.items()
        by_batch_size = [(str(row["batch_size"]), row["speedup"]) for row in self.batch_sweep]
        plots = {
            "Speed at batch 1": self.speeds(),
            "Rounds that accepted at least": [(counted(at, "draft"), rate, f"{rate:.0%}") for at, rate in by_position],
            "Acceptance length by category": [(name, length, f"{length:.2f}") for name, length in by_category],
            "Speed-up by batch size": [(size, speedup, f"{speedup:.2f}x") for size, speedup in by_batch_size],
        }
        return Page(
            target=self.target,
            head=" · ".join(filter(None, (self.server, self.head))) or "no head",
            outcome="failed" if self.is_failure else "passed" if self.is_compared else "unknown",
            verdict=self.verdict,
            warnings=self.warnings,
            headlines=self._headlines(),
            summary=self.summary(),
            chart=_chart(self.learning) if self.learning else None,
            plots=plots,
            problems=self.problems,
            divergences=[(str(divergence), divergence.replay) for divergence in self.divergences],
            replies=[ShownReply(reply.label, reply.question, reply.pieces, reply.sources) for reply in self.replies],
            settings=self.settings,
        )

    def findings(self) -> list[str]:
        """The problems, the worst divergences and the warnings, for a terminal."""
        mismatches = [divergence for divergence in self.divergences if not divergence.near_tie]
        largest_near_tie = sorted(self.divergences, key=lambda divergence: divergence.gap)[-1:]
        shown = mismatches[:SHOWN_DIVERGENCES] or largest_near_tie  # with 8-bit inputs, near-ties are routine
        lines = self.problems + [f"{each}\n  replay: {each.replay}" for each in shown]
        if len(self.divergences) > len(shown):
            lines.append(f"{len(self.divergences) - len(shown)} more divergences are in the JSON and HTML reports.")
        return lines + [f"warning: {warning}" for warning in self.warnings]

    def __str__(self) -> str:
        rows = [(line.name, f"{line.figure}  ({line.basis})") for line in self._headlines()]
        if self.learning:
            rows.append(("Learning curve", self.learning.verdict))
        rows += self.summary() + [(f"Speed, {label}", text) for label, _, text in self.speeds()]
        if len(by_category := self._length_by_category) > 1:
            rows += [(f"Acceptance, {name!r:.30}", f"{length:.2f}") for name, length in by_category.items()]
        for row in self.batch_sweep:
            rates = f"{row['plain']:.1f} tok/s plain, {row['speculative']:.1f} speculative"
            rows.append((f"Batch {row['batch_size']}", f"{rates}  {row['speedup']:.2f}x"))
        if self.settings:
            rows.append(("Settings", "; ".join(f"{name} {value}" for name, value in self.settings.items())))
        width = max(len(name) for name, _ in rows) + 2
        return "\n".join([*(f"{name:<{width}}{value}" for name, value in rows), *self.findings(), self.verdict])


def _chart(curve: LearningCurve) -> Chart:
    lines = {
        "held-out rows": [point.held_out for point in curve.points],
        "training rows": [point.training for point in curve.points],
    }
    return Chart("Acceptance length while training", curve.verdict, [point.step for point in curve.points], lines)


def acceptance_fields(stats: Stats) -> dict[str, Any]:
    return {
        "mean_acceptance_length": stats.mean_acceptance_length,
        "acceptance_by_position": stats.acceptance_by_position,
    }
