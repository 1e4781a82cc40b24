"""The report as one self-contained HTML page, without scripts. Every string passes through `escape`."""

from __future__ import annotations

from collections.abc import Iterable
from html import escape
from importlib import resources
from string import Template

from .report import Reply, Report


def render_page(report: Report) -> str:
    plots = {
        "Speed at batch 1": report.speeds(),
        "Rounds that accepted at least": [
            (f"{at} draft{'s' * (at > 1)}", rate, f"{rate:.0%}")
            for at, rate in enumerate(report.acceptance_by_position, 1)
        ],
        "Acceptance length by category": [
            (name, item["mean_acceptance_length"], f"{item['mean_acceptance_length']:.2f}")
            for name, item in report.by_category.items()
        ],
        "Speed-up by batch size": [
            (str(row["batch_size"]), row["speedup"], f"{row['speedup']:.2f}x") for row in report.batch_sweep
        ],
    }
    findings = [f"<li>{escape(problem)}</li>" for problem in report.problems]
    findings += [f"<li>{escape(str(item))}<code>{escape(item.replay)}</code></li>" for item in report.divergences]
    legend = " ".join(f'<span class="{source}">{source}</span>' for source in ("head", "lookup", "target"))
    replies = "".join(map(_reply, report.replies))
    return Template((resources.files(__package__) / "report.html").read_text(encoding="utf-8")).substitute(
        target=escape(report.target),
        head=escape(report.head or "no head"),
        outcome="unknown" if report.teacher_forced else "passed" if report.passed else "failed",
        verdict=escape(report.verdict),
        summary=_table(report.summary()),
        plots="".join(_plot(title, bars) for title, bars in plots.items() if bars),
        findings=f"<h2>Divergences</h2><ul>{''.join(findings)}</ul>" if findings else "",
        replies=f"<h2>Replies</h2><p>Each token came from: {legend}</p>{replies}" if replies else "",
        settings=f"<h2>Settings, for every arm</h2>{_table(report.settings.items())}" if report.settings else "",
    )


def _table(rows: Iterable[tuple[str, object]]) -> str:
    return "<table>" + "".join(f"<tr><th>{escape(name)}<td>{escape(str(value))}" for name, value in rows) + "</table>"


def _plot(title: str, bars: list[tuple[str, float, str]]) -> str:
    top = max(1.0, *(value for _, value, _ in bars))
    rows = "".join(
        f'<span>{escape(label)}</span><div><i style="width:{100 * value / top:.1f}%"></i></div><b>{escape(text)}</b>'
        for label, value, text in bars
    )
    return f'<figure><figcaption>{escape(title)}</figcaption><div class="bars">{rows}</div></figure>'


def _reply(reply: Reply) -> str:
    tokens = "".join(
        f'<span class="{escape(source)}">{escape(piece)}</span>' for piece, source in zip(reply.pieces, reply.sources)
    )
    label = " · ".join(filter(None, (f"prompt {reply.prompt}, turn {reply.turn}", reply.category, reply.status)))
    return f"<article><small>{escape(label)}</small><h3>{escape(reply.question)}</h3><p>{tokens}</p></article>"
