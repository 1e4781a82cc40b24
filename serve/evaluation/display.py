"""Shows results as a table for the terminal, and as a self-contained web page without scripts.

report.html is the page's Jinja template. It escapes every value, so that users' text is never read as markup.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from importlib import resources
from typing import Any, NamedTuple

import jinja2

from .estimate import Difference, counted
from .results import MINIMUMS, OTHER_ROUNDING, OTHER_WEIGHTS, SAME_WEIGHTS, Advice, LearningCurve, Results, RoundGroup

MODE_LABELS = {
    "transformers": "transformers",
    "plain": "plain decoding",
    "lookup": "lookup alone",
    "speculative": "speculative",
    "server": "the server",
}
TARGET_LABELS = {
    SAME_WEIGHTS: "unchanged",
    OTHER_ROUNDING: "changed: the same weights, but quantized differently",
    OTHER_WEIGHTS: "changed: other weights",
    None: "unknown, since the head or the target has no fingerprint",
}
SHOWN_DIVERGENCES = 10  # in the terminal
SHOWN_CHARACTERS = 120  # of each question in the table of a comparison
UNKNOWN = "-"


class Headline(NamedTuple):
    name: str
    figure: str
    basis: str  # how the figure was measured


class Bar(NamedTuple):
    label: str
    value: float
    text: str


class Compared(NamedTuple):
    """What a comparison shows."""

    varied: str  # "head" or "target"
    names: Sequence[str]  # of each report's head or target
    reports: Sequence[Results]
    differences: Sequence[Difference | None]
    verdict: str
    advice: Sequence[str] = ()  # that which follows from the comparison itself

    @property
    def named(self) -> list[tuple[str, Results]]:
        return list(zip(self.names, self.reports))

    @property
    def all_advice(self) -> list[Advice]:
        """Name the report that each item comes from, except for advice that a head gets on every target."""
        items = []
        for name, report in self.named:
            for item in report.advice:
                is_common = self.varied == "target" and all(item in other.advice for other in self.reports)
                items.append(item if is_common else replace(item, text=f"{name}: {item.text}"))
        return list(dict.fromkeys([*items, *(Advice("target", text) for text in self.advice)]))


def report_text(report: Results) -> str:
    rows = [(line.name, f"{line.figure}  ({line.basis})") for line in _headlines(report)]
    if report.learning:
        rows.append(("Learning curve", report.learning.verdict))
    rows += _summary(report)
    rows += [(f"Speed, {bar.label}", bar.text) for bar in _speeds(report)]
    rows += [(f"Acceptance, context {bar.label}", bar.text) for bar in _contexts(report)]
    rows += [(f"Acceptance, {bar.label!r:.30}", bar.text) for bar in _kinds(report)]
    rows += _causes(report)
    for batch in report.performance.batch_sweep:
        rates = f"{batch['plain']:.1f} tok/s plain, {batch['speculative']:.1f} speculative"
        rows.append((f"Batch {batch['batch_size']}", f"{rates}  {batch['speedup']:.2f}x"))
    if settings := report.setup.settings:
        rows.append(("Settings", "; ".join(f"{name} {value}" for name, value in settings.items())))
    return "\n".join([*aligned(rows), *_findings(report), *_advice(report), report.verdict])


def report_page(report: Results) -> str:
    setup, performance = report.setup, report.performance
    positions = [Bar(counted(at, "draft"), rate, f"{rate:.0%}") for at, rate in enumerate(_by_position(report), 1)]
    batches = [Bar(str(row["batch_size"]), row["speedup"], f"{row['speedup']:.2f}x") for row in performance.batch_sweep]
    return _render(
        [report],
        subtitle=" · ".join(filter(None, (setup.server, setup.head))) or "no head",
        verdict=report.verdict,
        warnings=report.findings.warnings,
        headlines=_headlines(report),
        advice=report.advice,
        summary=_summary(report) + _causes(report),
        chart=report.learning and _chart(report.learning),
        plots={
            "Speed at batch 1": _speeds(report),
            "Rounds that accepted at least": positions,
            "Acceptance length by tokens of context": _contexts(report),
            "Acceptance length by kind of row": _kinds(report),
            "Speed-up by batch size": batches,
        },
        problems=report.findings.problems,
        divergences=report.agreement.divergences,
        replies=performance.replies,
        shows_sources=not setup.server,  # a server does not say which tokens it drafted
    )


def comparison_text(compared: Compared) -> str:
    setup = compared.reports[0].setup
    head = [f"Head: {setup.head}"] if compared.varied == "target" and setup.head else []
    lines = [*head, f"Prompts: {setup.prompt_source}", *aligned(_table_of_reports(compared)), *_own_findings(compared)]
    return "\n".join([*lines, *(f"advice: {item.text}" for item in compared.all_advice), compared.verdict])


def comparison_page(compared: Compared) -> str:
    lengths, speedups, setup = [], [], compared.reports[0].setup
    for name, report in compared.named:
        lengths.append(Bar(name, _length(report), f"{_length(report):.2f}"))
        if speedup := report.performance.speedup:
            speedups.append(Bar(name, speedup, f"{speedup:.2f}x"))
    head = f"{setup.head} with " if compared.varied == "target" and setup.head else ""
    return _render(
        compared.reports,
        subtitle=f"{head}{len(compared.reports)} {compared.varied}s on {setup.prompt_source}",
        verdict=compared.verdict,
        advice=compared.all_advice,
        plots={"Acceptance length": lengths, "Speed-up": speedups},
        tables={
            f"{compared.varied.capitalize()}s": _table_of_reports(compared),
            "Acceptance length by prompt": _table_of_prompts(compared),
        },
        problems=_own_findings(compared),
    )


def _render(reports: Sequence[Results], **parts: Any) -> str:
    """Fill in the template, which leaves out any part that is not given."""
    source = (resources.files(__package__) / "report.html").read_text(encoding="utf-8")
    template = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True).from_string(source)
    has_failed = any(report.is_failure for report in reports)
    return template.render(
        title=", ".join(dict.fromkeys(report.setup.target for report in reports)),
        outcome="failed" if has_failed else "passed" if reports[0].is_compared else "unknown",
        settings=reports[0].setup.settings,
        **parts,
    )


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _length(report: Results) -> float:
    """Return the headline acceptance length, or that of the timed run for a report without one."""
    return report.acceptance.mean if report.acceptance else report.performance.mean_acceptance_length


def _by_position(report: Results) -> list[float]:
    return report.acceptance.by_position if report.acceptance else report.performance.acceptance_by_position


def _group_bars(groups: Sequence[RoundGroup]) -> list[Bar]:
    return [Bar(each.name, each.mean, f"{each.mean:.2f}  ({counted(each.num_prompts, 'prompt')})") for each in groups]


def _contexts(report: Results) -> list[Bar]:
    return _group_bars(report.diagnosis.by_context) if report.diagnosis else []


def _kinds(report: Results) -> list[Bar]:
    if report.diagnosis:
        return _group_bars(report.diagnosis.by_kind)
    if report.acceptance:
        lengths = report.acceptance.by_category
    else:
        lengths = {name: item["mean_acceptance_length"] for name, item in report.performance.by_category.items()}
    return [Bar(name, length, f"{length:.2f}") for name, length in lengths.items()]


def _causes(report: Results) -> list[tuple[str, str]]:
    """Return the rows of the diagnosis that describe the head."""
    found = report.diagnosis
    if found is None or found.misses is None:
        return []
    if found.draft_vocab_size is None:
        vocabulary = "none, since the head can draft every token"
    else:
        share = found.vocabulary_miss_share or 0
        vocabulary = f"{share:.0%} of {found.misses}  (the draft vocabulary has {found.draft_vocab_size} tokens)"
    lengths = {"training rows": found.training_length, "held-out rows": found.held_out_length}
    in_training = ", ".join(f"{length:.2f} on {rows}" for rows, length in lengths.items() if length is not None)
    if found.training_length is not None and found.held_out_length is not None:
        in_training += f"  (a gap of {found.training_length - found.held_out_length:+.2f})"
    return [
        ("Misses due to the vocabulary", vocabulary),
        ("Acceptance in training", in_training or "not recorded"),
        ("Target since training", TARGET_LABELS[found.target_weights]),
    ]


def _advice(report: Results) -> list[str]:
    return [f"advice: {advice.text}" for advice in report.advice]


def _headlines(report: Results) -> list[Headline]:
    setup, performance, lines = report.setup, report.performance, []
    if report.acceptance:
        lines.append(Headline("Acceptance length", f"{report.acceptance.mean:.2f}", report.acceptance.basis))
    elif not setup.server:
        basis = "teacher-forced" if setup.teacher_forced else "at the engine's settings"
        lines.append(Headline("Mean acceptance length", f"{performance.mean_acceptance_length:.2f}", basis))
    if ours := report.engine_acceptance:
        lines.append(Headline("In drafthead's engine", f"{ours.mean:.2f}", ours.basis))
    if performance.speedup is not None:
        prompts = counted(len({reply.prompt for reply in performance.replies}), "prompt")
        tokens = counted(sum(len(reply.pieces) for reply in performance.replies), "token")
        shape = setup.settings.get("draft_shape", "the engine's settings")
        per_round = f"{performance.mean_acceptance_length:.2f} tokens per round"
        basis = f"over plain decoding, at batch 1; {prompts}, {tokens}; {shape}; {per_round}"
        lines.append(Headline("Speed-up", f"{performance.speedup:.2f}x", basis))
    if performance.gain is not None:
        interval = performance.gain_interval
        spread = "95% interval {:.2f} to {:.2f}".format(*interval) if interval else "no interval"
        lines.append(
            Headline("Gain over lookup", f"{performance.gain:.2f}x", f"over lookup alone, at batch 1; {spread}")
        )
    return lines


def _summary(report: Results) -> list[tuple[str, str]]:
    setup, agreement = report.setup, report.agreement
    rows = [("Prompts", setup.prompt_source)] if setup.prompt_source else []
    if setup.cut_short:
        rows.append(("The time allowed", setup.cut_short))
    if _by_position(report) or not setup.server:  # a server may not count by position
        rates = "  ".join(f"{rate:.0%}" for rate in _by_position(report))
        rows.append(("Acceptance by position", rates or "no drafts"))
    if report.is_compared:
        exceptions = f"near-ties {agreement.near_ties}, mismatches {agreement.mismatches}"
        rows.append(("Identical to transformers", f"{agreement.identical} of {agreement.num_prompts} ({exceptions})"))
        if not setup.server:
            rows.append(("Identical to plain decoding", f"{agreement.identical_to_plain} of {agreement.num_prompts}"))
        gaps = f"injections {agreement.injections}, largest gap {agreement.largest_gap:.2g}"
        rows.append(("Tokens compared", f"{agreement.compared_tokens} ({gaps})"))
    for name, check in report.findings.checks.items():
        outcome = check["summary"] if check["passed"] else f"FAILED: {check['summary']}"
        rows.append((MINIMUMS.get(name, f"{name.capitalize()} check"), outcome))
    return rows


def _speeds(report: Results) -> list[Bar]:
    rates, bars = report.performance.tokens_per_second, []
    for mode, rate in rates.items():
        label = "with the head" if mode == "speculative" and report.setup.head else MODE_LABELS[mode]
        over_plain = f"  {rate / rates['plain']:.2f}x" if "plain" in rates else ""
        bars.append(Bar(label, rate, f"{rate:.1f} tok/s{over_plain}"))
    return bars


def _findings(report: Results) -> list[str]:
    """List the problems, the worst divergences and the warnings."""
    divergences = report.agreement.divergences
    mismatches = [divergence for divergence in divergences if not divergence.near_tie]
    largest_near_tie = sorted(divergences, key=lambda divergence: divergence.gap)[-1:]
    shown = mismatches[:SHOWN_DIVERGENCES] or largest_near_tie  # with 8-bit inputs, near-ties are routine
    lines = report.findings.problems + [f"{each}\n  replay: {each.replay}" for each in shown]
    if len(divergences) > len(shown):
        lines.append(f"{len(divergences) - len(shown)} more divergences are in the reports of --json and --html.")
    return lines + [f"warning: {warning}" for warning in report.findings.warnings]


def _chart(curve: LearningCurve) -> dict[str, Any]:
    """Choose the axes of the learning curve. Steps start at 0, and acceptance lengths at 1, which means no gain."""
    lines = {
        label: [(point.step, value) for point in curve.points if math.isfinite(value := getattr(point, name))]
        for label, name in (("held-out rows", "held_out"), ("training rows", "training"))
    }
    highest = max([1.1, *(value for points in lines.values() for _, value in points)])
    tick = next(tick for tick in (0.1, 0.2, 0.5, 1, 2, math.ceil(highest)) if highest - 1 <= 6 * tick)
    levels = [1 + tick * count for count in range(math.ceil((highest - 1) / tick) + 1)]
    last_step = max([1, *(point.step for point in curve.points)])
    return {"caption": curve.verdict, "lines": lines, "levels": levels, "last_step": last_step}


def _table_of_reports(compared: Compared) -> list[Sequence[str]]:
    """Return a header row and one row per report, without the columns that are empty for every report."""
    figures = ["Acceptance (95%)", "Against the first (95%)", "Speed-up", "Over lookup", "Identical", "Shape"]
    rows = [[compared.varied.capitalize(), *figures]]
    for name, report, difference in zip(compared.names, compared.reports, compared.differences):
        interval, speedup = report.acceptance and report.acceptance.interval, report.performance.speedup
        rows.append([
            name,
            f"{_length(report):.2f}" + (" ({:.2f} to {:.2f})".format(*interval) if interval else ""),
            str(difference or UNKNOWN),
            UNKNOWN if speedup is None else f"{speedup:.2f}x",
            UNKNOWN if report.performance.gain is None else f"{report.performance.gain:.2f}x",
            f"{report.agreement.identical} of {report.agreement.num_prompts}" if report.is_compared else UNKNOWN,
            report.acceptance.shape if report.acceptance else "teacher-forced" if report.setup.teacher_forced else "",
        ])  # fmt: skip
    filled_columns = [column for column in zip(*rows) if set(column[1:]) != {UNKNOWN}]
    return list(zip(*filled_columns))


def _table_of_prompts(compared: Compared) -> list[list[str]]:
    """Return a header row and one row per prompt, with each report's acceptance length on it."""
    rows: dict[int, list[str]] = {}
    for column, report in enumerate(compared.reports, 2):
        for prompt in report.acceptance.prompts if report.acceptance else ():
            question = prompt.question[:SHOWN_CHARACTERS] + "…" * (len(prompt.question) > SHOWN_CHARACTERS)
            empty = [prompt.id, question, *[UNKNOWN] * len(compared.reports)]
            rows.setdefault(prompt.prompt, empty)[column] = f"{prompt.length:.2f}"
    return [["Id", "Prompt", *compared.names], *rows.values()]


def _own_findings(compared: Compared) -> list[str]:
    lines = []
    for label, report in compared.named:
        own = _findings(report)
        own += [f"{name}: {report.findings.checks[name]['summary']}" for name in report.findings.failed_checks]
        own += [report.verdict] if report.is_failure else []
        lines += [f"{label}: {line}" for line in own]
    return lines
