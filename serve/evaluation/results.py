"""The data of a report: its sections, and the verdict that follows from them.

Each step of an evaluation returns the section that it measured. display.py shows them, and report.py stores them.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from ...base.stats import Stats
from .estimate import Acceptance

IDENTICAL, NEAR_TIE, MISMATCH, NOT_COMPARED = "identical", "near-tie", "mismatch", "not compared"
SAME_WEIGHTS, OTHER_ROUNDING, OTHER_WEIGHTS = "same", "other rounding", "other weights"
# These are the checks that users set.
MINIMUMS = {"min_acceptance": "Minimum acceptance", "min_speedup": "Minimum speed-up", "min_gain": "Minimum gain"}


@dataclass(frozen=True)
class Setup:
    """What was evaluated, and how."""

    target: str
    head: str | None
    prompt_source: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    server: str | None = None  # the URL of the server, if one generated the replies
    teacher_forced: bool = False  # the engine could not run the target, so nothing was compared
    acceptance_only: bool = False  # the user asked that nothing be compared or timed
    cut_short: str | None = None  # how many prompts the time limit allowed, if it did not allow all


@dataclass(frozen=True)
class Divergence:
    """A position at which our token differs from the reference's."""

    prompt: int  # counted from 1
    turn: int  # counted from 1
    position: int  # within the reply, counted from 0
    reference_token: int
    token: int
    reference_text: str
    text: str
    reference_probability: float
    probability: float  # what the reference gives to our token
    gap: float  # the difference between the two tokens' logprobs
    near_tie: bool
    replay: str  # a command that shows this divergence again

    def __str__(self) -> str:
        return (
            f"{'near-tie' if self.near_tie else 'MISMATCH'} in prompt {self.prompt}, turn {self.turn}, "
            f"position {self.position}: "
            f"reference {self.reference_text!r} (id {self.reference_token}, p={self.reference_probability:.6f}), "
            f"ours {self.text!r} (id {self.token}, p={self.probability:.6f}), gap {self.gap:.2g}"
        )


@dataclass(frozen=True)
class Agreement:
    """How far the greedy replies agree with the reference's. The first five fields count prompts."""

    num_prompts: int = 0
    identical: int = 0
    near_ties: int = 0
    mismatches: int = 0
    identical_to_plain: int = 0
    compared_tokens: int = 0
    injections: int = 0
    largest_gap: float = 0.0
    divergences: list[Divergence] = field(default_factory=list)


@dataclass(frozen=True)
class Reply:
    """The reply to one turn of a prompt."""

    prompt: int
    turn: int
    category: str | None
    question: str
    status: str  # IDENTICAL, NEAR_TIE, MISMATCH or NOT_COMPARED
    pieces: list[str]  # the text of each token
    sources: list[str]  # where each token came from: head, lookup, target or server
    id: str | None  # the row's own id, or else the prompt's number
    acceptance_length: float | None
    seconds: float | None  # including the prefill


@dataclass(frozen=True)
class Performance:
    """The speed of decoding, and the replies and the acceptance of the run that was timed."""

    mean_acceptance_length: float = 1.0
    acceptance_by_position: list[float] = field(default_factory=list)
    by_category: dict[str, dict[str, Any]] = field(default_factory=dict)  # the two fields above, for each category
    replies: list[Reply] = field(default_factory=list)
    tokens_per_second: dict[str, float] = field(default_factory=dict)  # by decoding mode, at batch 1, with the prefill
    speedup: float | None = None  # over the engine's plain decoding
    batch_sweep: list[dict[str, float]] = field(default_factory=list)
    gain: float | None = None  # the speed with the head or draft model, over the speed with lookup alone
    gain_interval: list[float] | None = None  # the two ends of its 95% interval, which needs at least two prompts

    @staticmethod
    def from_rounds(rounds: Mapping[str | None, Counter[int]], depth: int, **others: Any) -> Performance:
        """Compute the acceptance fields. For each category, `rounds` counts rounds by the drafts they accepted."""

        def acceptance(counts: Counter[int]) -> dict[str, Any]:
            stats = Stats(counts, max_depth=depth)
            return {name: getattr(stats, name) for name in ("mean_acceptance_length", "acceptance_by_position")}

        by_category = {category: acceptance(counts) for category, counts in rounds.items() if category}
        return Performance(**acceptance(sum(rounds.values(), Counter())), by_category=by_category, **others)


@dataclass(frozen=True)
class Findings:
    """What needs attention. A failed check or a problem fails the report, and a warning does not."""

    checks: dict[str, dict[str, Any]] = field(default_factory=dict)  # each has the keys "passed" and "summary"
    problems: list[str] = field(default_factory=list)  # such as a prompt that could not run
    warnings: list[str] = field(default_factory=list)

    @property
    def failed_checks(self) -> list[str]:
        return [name for name, check in self.checks.items() if not check["passed"]]


@dataclass(frozen=True)
class CurvePoint:
    """The acceptance length at one step of training, on held-out rows and on training rows."""

    step: int
    held_out: float
    training: float


@dataclass(frozen=True)
class LearningCurve:
    points: list[CurvePoint]
    verdict: str  # whether more data or more steps would help, if the run was large enough to tell


@dataclass(frozen=True)
class RoundGroup:
    """The acceptance length of the rounds in one band of context lengths, or of one kind of row."""

    name: str
    mean: float
    interval: list[float] | None
    num_prompts: int
    rounds: int


@dataclass(frozen=True)
class Diagnosis:
    """Where the drafts of the headline acceptance were rejected, and how the head fared in training."""

    by_context: list[RoundGroup]
    by_kind: list[RoundGroup]
    # The rest describes a head, and is None where it is not known.
    draft_vocab_size: int | None = None  # None also if the head can draft every token
    misses: int | None = None  # the rounds in which the target rejected a draft
    vocabulary_miss_share: float | None = None  # the share of those whose right token the head cannot draft
    training_length: float | None = None  # the acceptance length on rows that the head trained on
    held_out_length: float | None = None
    target_weights: str | None = None  # SAME_WEIGHTS, OTHER_ROUNDING or OTHER_WEIGHTS, compared with training


@dataclass(frozen=True)
class Advice:
    cause: str  # the name of the rule in advice.py that gave it
    text: str


# The fields of these sections are also attributes of the report itself, and top-level keys of its JSON.
FLAT_SECTIONS: dict[str, Any] = {
    "setup": Setup,
    "agreement": Agreement,
    "performance": Performance,
    "findings": Findings,
}
SECTION_OF_FIELD = {item.name: section for section, kind in FLAT_SECTIONS.items() for item in fields(kind)}


@dataclass(frozen=True)
class Results:
    """The sections of one head's report. `report.identical` is short for `report.agreement.identical`, and so on."""

    setup: Setup
    acceptance: Acceptance | None = None  # the headline figure: at a fixed shape, or as a server counts it
    agreement: Agreement = field(default_factory=Agreement)
    performance: Performance = field(default_factory=Performance)
    findings: Findings = field(default_factory=Findings)
    engine_acceptance: Acceptance | None = None  # for a server: what our engine accepts at the same depth
    learning: LearningCurve | None = None  # only train-head has one
    diagnosis: Diagnosis | None = None  # only our own engine gives one
    advice: list[Advice] = field(default_factory=list)

    def __getattr__(self, name: str) -> Any:
        if name not in SECTION_OF_FIELD:
            raise AttributeError(f"a report has no attribute {name!r}")
        return getattr(getattr(self, SECTION_OF_FIELD[name]), name)

    @property
    def passed(self) -> bool:
        return not (self.agreement.mismatches or self.findings.problems or self.findings.failed_checks)

    @property
    def is_failure(self) -> bool:
        """Return whether the command should fail. A teacher-forced report never passes, but fails only by a minimum."""
        return bool(self.findings.failed_checks) if self.setup.teacher_forced else not self.passed

    @property
    def is_compared(self) -> bool:
        return not self.setup.teacher_forced and not self.setup.acceptance_only

    @property
    def verdict(self) -> str:
        """Return the outcome, and the head's gain over lookup alone if the output is unchanged."""
        setup, failed = self.setup, self.findings.failed_checks
        missed = [MINIMUMS[name].lower() for name in failed if name in MINIMUMS]
        has_problems = self.findings.problems and not setup.teacher_forced  # there, the one problem is the refusal
        has_fault = self.agreement.mismatches or has_problems or len(failed) > len(missed)
        if missed and not has_fault:
            gain = self._gain_in_words if "min_gain" in failed else ""
            return f"FAILED: below the {' and the '.join(missed)}.{gain}"
        if setup.teacher_forced and setup.acceptance_only:
            return "Not compared: the head has not been run in the engine. Acceptance is teacher-forced."
        if setup.teacher_forced:
            return "Not compared: the engine cannot run this target. Acceptance is teacher-forced."
        if setup.acceptance_only:
            return "Not compared: only acceptance was measured." if self.passed else "FAILED: not every prompt ran."
        if not self.passed:
            return "FAILED: the output is not proven unchanged."
        exceptions = ", near-ties aside" if self.agreement.near_ties else ""
        return f"Passed: the output is unchanged{exceptions}.{self._gain_in_words}"

    @property
    def _gain_in_words(self) -> str:
        gain, interval = self.performance.gain, self.performance.gain_interval
        if gain is None:
            return ""
        drafter = "head" if self.setup.head else "draft model"
        is_clear = interval is not None and not interval[0] <= 1 <= interval[1]
        doubt = "" if is_clear else ", but these prompts do not tell the two apart"
        return f" The {drafter} gives {gain:.2f}x the speed of lookup alone{doubt}."

    def metrics(self) -> dict[str, float]:
        """Return the figures that were measured, under the names that W&B and metrics.jsonl use.

        The acceptance is the headline one, which can compare heads. That of the timed run includes lookup.
        """
        acceptance, performance, names = self.acceptance, self.performance, []
        if not self.setup.teacher_forced:
            names += ["passed", "speedup", "gain"]
        if self.is_compared:
            names += ["num_prompts", "identical", "near_ties", "mismatches", "injections", "largest_gap"]
        values = {name: getattr(self, name) for name in names}
        if acceptance:
            values |= {"pinned_acceptance_length": acceptance.mean, "pinned_prompts": acceptance.num_prompts}
            values |= dict(zip(("pinned_acceptance_low", "pinned_acceptance_high"), acceptance.interval or ()))
            values["mean_acceptance_length"], by_position = acceptance.mean, acceptance.by_position
        elif self.setup.teacher_forced:
            values["mean_acceptance_length"] = performance.mean_acceptance_length
            by_position = performance.acceptance_by_position
        else:
            by_position = []
        if performance.speedup is not None:
            values["timed_acceptance_length"] = performance.mean_acceptance_length
        values |= {f"acceptance_{at}": rate for at, rate in enumerate(by_position)}
        values |= {f"tokens_per_second_{mode}": rate for mode, rate in performance.tokens_per_second.items()}
        return {f"eval/{name}": float(value) for name, value in values.items() if value is not None}
