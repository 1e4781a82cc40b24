"""What an evaluation found, as data, as a terminal table and as JSON."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ...base.errors import UserError
from ...base.files import atomic, read_json, write_json
from ..scheduling.stats import Stats
from .page import Page, ShownReply

ARMS = {
    "transformers": "transformers",
    "plain": "plain decoding",
    "lookup": "lookup alone",
    "speculative": "speculative",
}
SHOWN_DIVERGENCES = 10


@dataclass(frozen=True)
class Divergence:
    prompt: int  # counted from 1, like `turn`
    turn: int
    position: int  # in the reply, from 0
    reference_token: int
    token: int
    reference_text: str
    text: str
    reference_probability: float  # both under the reference
    probability: float
    gap: float  # in logprob
    near_tie: bool
    replay: str

    def __str__(self) -> str:
        return (
            f"{'near-tie' if self.near_tie else 'MISMATCH'} in prompt {self.prompt}, turn {self.turn}, "
            f"position {self.position}: "
            f"reference {self.reference_text!r} (id {self.reference_token}, p={self.reference_probability:.6f}), "
            f"ours {self.text!r} (id {self.token}, p={self.probability:.6f}), gap {self.gap:.2g}"
        )


@dataclass(frozen=True)
class Reply:
    prompt: int
    turn: int
    category: str | None
    question: str
    status: str  # identical, near-tie or mismatch
    pieces: list[str]
    sources: list[str]

    @property
    def label(self) -> str:
        return " · ".join(filter(None, (f"prompt {self.prompt}, turn {self.turn}", self.category, self.status)))


@dataclass
class Report:
    target: str
    head: str | None
    passed: bool = False
    teacher_forced: bool = False  # the engine could not run the target, so nothing was compared
    num_prompts: int = 0
    identical: int = 0  # prompts, speculative against the reference
    near_ties: int = 0
    mismatches: int = 0
    identical_to_plain: int = 0
    compared_tokens: int = 0
    injections: int = 0
    largest_gap: float = 0.0
    mean_acceptance_length: float = 1.0
    acceptance_by_position: list[float] = field(default_factory=list)
    by_category: dict[str, dict[str, Any]] = field(default_factory=dict)
    tokens_per_second: dict[str, float] = field(default_factory=dict)  # by arm, at batch 1, prefill included
    speedup: float | None = None  # over our plain decoding
    batch_sweep: list[dict[str, float]] = field(default_factory=list)
    checks: dict[str, dict[str, Any]] = field(default_factory=dict)  # sampling and stress: passed, and a summary
    problems: list[str] = field(default_factory=list)  # comparisons that were cut short or could not run
    settings: dict[str, Any] = field(default_factory=dict)
    divergences: list[Divergence] = field(default_factory=list)
    replies: list[Reply] = field(default_factory=list)

    @staticmethod
    def teacher_forced_only(target: str, head: str, stats: Stats, cause: str) -> Report:
        acceptance: Any = acceptance_fields(stats)
        return Report(target, head, teacher_forced=True, problems=[cause], **acceptance)

    @staticmethod
    def load(path: Path) -> Report:
        saved = read_json(path)
        try:
            for name, kind in (("divergences", Divergence), ("replies", Reply)):
                saved[name] = [kind(**item) for item in saved[name]]
            return Report(**saved)
        except (KeyError, TypeError) as error:
            raise UserError(f"{path} is not a whole report ({error}). Delete it, and it will be made again.") from error

    def save_json(self, path: str | Path) -> None:
        write_json(Path(path), asdict(self))

    def save_html(self, path: str | Path) -> None:
        with atomic(Path(path)) as partial:
            partial.write_text(self._page().render(), encoding="utf-8")

    def _page(self) -> Page:
        by_position = enumerate(self.acceptance_by_position, 1)
        by_category = {name: item["mean_acceptance_length"] for name, item in self.by_category.items()}
        by_batch_size = [(str(row["batch_size"]), row["speedup"]) for row in self.batch_sweep]
        plots = {
            "Speed at batch 1": self.speeds(),
            "Rounds that accepted at least": [
                (f"{drafts} draft{'s' * (drafts > 1)}", rate, f"{rate:.0%}") for drafts, rate in by_position
            ],
            "Acceptance length by category": [(name, length, f"{length:.2f}") for name, length in by_category.items()],
            "Speed-up by batch size": [(size, speedup, f"{speedup:.2f}x") for size, speedup in by_batch_size],
        }
        return Page(
            target=self.target,
            head=self.head or "no head",
            outcome="unknown" if self.teacher_forced else "passed" if self.passed else "failed",
            verdict=self.verdict,
            summary=self.summary(),
            plots=plots,
            problems=self.problems,
            divergences=[(str(divergence), divergence.replay) for divergence in self.divergences],
            replies=[ShownReply(reply.label, reply.question, reply.pieces, reply.sources) for reply in self.replies],
            settings=self.settings,
        )

    def metrics(self) -> dict[str, float]:
        """The headline numbers, for W&B."""
        names = [
            "passed",
            "num_prompts",
            "identical",
            "near_ties",
            "mismatches",
            "injections",
            "largest_gap",
            "speedup",
        ]
        values = {
            name: getattr(self, name) for name in ["mean_acceptance_length", *([] if self.teacher_forced else names)]
        }
        values |= {f"acceptance_{at}": rate for at, rate in enumerate(self.acceptance_by_position)}
        values |= {f"tokens_per_second_{arm}": rate for arm, rate in self.tokens_per_second.items()}
        return {f"eval/{name}": float(value) for name, value in values.items() if value is not None}

    @property
    def verdict(self) -> str:
        if self.teacher_forced:
            return "Not compared: the engine cannot run this target. Acceptance is teacher-forced."
        if not self.passed:
            return "FAILED: the output is not proven unchanged."
        return "Passed: the output is unchanged" + (", near-ties aside." if self.near_ties else ".")

    def summary(self) -> list[tuple[str, str]]:
        rows = [
            ("Mean acceptance length", f"{self.mean_acceptance_length:.2f}"),
            ("Acceptance by position", "  ".join(f"{rate:.0%}" for rate in self.acceptance_by_position) or "no drafts"),
        ]
        if self.teacher_forced:
            return rows
        return [
            (
                "Identical to transformers",
                f"{self.identical} of {self.num_prompts} (near-ties {self.near_ties}, mismatches {self.mismatches})",
            ),
            ("Identical to plain decoding", f"{self.identical_to_plain} of {self.num_prompts}"),
            (
                "Tokens compared",
                f"{self.compared_tokens} (injections {self.injections}, largest gap {self.largest_gap:.2g})",
            ),
            *(
                (f"{name.capitalize()} check", f"{'' if check['passed'] else 'FAILED: '}{check['summary']}")
                for name, check in self.checks.items()
            ),
            *rows,
        ]

    def speeds(self) -> list[tuple[str, float, str]]:
        """Each arm's label, tok/s, and that over plain decoding's in words."""
        rates, labels = self.tokens_per_second, ARMS | ({"speculative": "with the head"} if self.head else {})
        return [(labels[arm], rate, f"{rate:.1f} tok/s  {rate / rates['plain']:.2f}x") for arm, rate in rates.items()]

    def __str__(self) -> str:
        rows = self.summary() + [(f"Speed, {label}", text) for label, _, text in self.speeds()]
        if len(self.by_category) > 1:
            rows += [
                (f"Acceptance, {name!r:.30}", f"{item['mean_acceptance_length']:.2f}")
                for name, item in self.by_category.items()
            ]
        rows += [
            (
                f"Batch {row['batch_size']}",
                f"{row['plain']:.1f} tok/s plain, {row['speculative']:.1f} speculative  {row['speedup']:.2f}x",
            )
            for row in self.batch_sweep
        ]
        if self.settings:
            rows.append(
                ("Settings, for every arm", ", ".join(f"{name} {value}" for name, value in self.settings.items()))
            )
        width = max(len(name) for name, _ in rows) + 2
        lines = [f"{name:<{width}}{value}" for name, value in rows] + self.problems
        worst = sorted(self.divergences, key=lambda divergence: divergence.near_tie)
        lines += [f"{divergence}\n  replay: {divergence.replay}" for divergence in worst[:SHOWN_DIVERGENCES]]
        if len(worst) > SHOWN_DIVERGENCES:
            lines.append(f"{len(worst) - SHOWN_DIVERGENCES} more divergences are in the JSON and HTML reports.")
        return "\n".join([*lines, self.verdict])


def acceptance_fields(stats: Stats) -> dict[str, Any]:
    return {
        "mean_acceptance_length": stats.mean_acceptance_length,
        "acceptance_by_position": stats.acceptance_by_position,
    }
