"""The report as one self-contained HTML page, without scripts. Every string passes through `escape`."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from html import escape
from importlib import resources
from pathlib import Path
from string import Template
from typing import NamedTuple

from ...base.files import atomic

Bar = tuple[str, float, str]  # its label, its length, and that in words
Grid = Sequence[Sequence[str]]  # a table; its first row names the columns
LEFT, RIGHT, TOP, BOTTOM = 40, 580, 10, 190  # of a chart's plotting area, in the SVG's units


class Headline(NamedTuple):
    name: str
    figure: str
    basis: str


class Chart(NamedTuple):
    title: str
    caption: str
    steps: Sequence[int]
    lines: Mapping[str, Sequence[float]]  # by label, with a value for each step


class ShownReply(NamedTuple):
    label: str
    question: str
    pieces: Sequence[str]
    sources: Sequence[str]


@dataclass(frozen=True)
class Page:
    target: str
    head: str
    outcome: str  # passed, failed or unknown
    verdict: str
    warnings: Sequence[str] = ()
    headlines: Sequence[Headline] = ()
    summary: Sequence[tuple[str, str]] = ()
    chart: Chart | None = None
    plots: dict[str, list[Bar]] = field(default_factory=dict)
    grids: dict[str, Grid] = field(default_factory=dict)
    problems: Sequence[str] = ()
    divergences: Sequence[tuple[str, str]] = ()  # each with the command that replays it
    replies: Sequence[ShownReply] = ()
    settings: dict[str, object] = field(default_factory=dict)

    def save(self, path: str | Path) -> None:
        with atomic(Path(path)) as partial:
            partial.write_text(self.render(), encoding="utf-8")

    def render(self) -> str:
        findings = [f"<li>{escape(problem)}</li>" for problem in self.problems]
        findings += [f"<li>{escape(text)}<code>{escape(command)}</code></li>" for text, command in self.divergences]
        legend = " ".join(f'<span class="{source}">{source}</span>' for source in ("head", "lookup", "target"))
        shows_sources = any(source != "server" for reply in self.replies for source in reply.sources)
        replies = f"<p>Each token came from: {legend}</p>" * shows_sources + "".join(map(_reply, self.replies))
        return Template((resources.files(__package__) / "report.html").read_text(encoding="utf-8")).substitute(
            target=escape(self.target),
            head=escape(self.head),
            outcome=escape(self.outcome),
            verdict=escape(self.verdict),
            warnings="".join(f'<p class="warning">Warning: {escape(warning)}</p>' for warning in self.warnings),
            headlines="".join(map(_headline, self.headlines)),
            summary=_table(self.summary),
            chart=_chart(self.chart) if self.chart else "",
            plots="".join(_plot(title, bars) for title, bars in self.plots.items() if bars),
            grids="".join(_grid(title, rows) for title, rows in self.grids.items()),
            findings=f"<h2>Divergences</h2><ul>{''.join(findings)}</ul>" if findings else "",
            replies=f"<h2>Replies</h2>{replies}" if replies else "",
            settings=f"<h2>Settings</h2>{_table(self.settings.items())}" if self.settings else "",
        )


def _headline(line: Headline) -> str:
    return f"<div>{escape(line.name)}<strong>{escape(line.figure)}</strong><small>{escape(line.basis)}</small></div>"


def _grid(title: str, rows: Grid) -> str:
    names = "".join(f"<th>{escape(name)}" for name in rows[0])
    body = "".join("<tr>" + "".join(f"<td>{escape(cell)}" for cell in row) for row in rows[1:])
    return f'<h2>{escape(title)}</h2><table class="grid"><tr>{names}{body}</table>'


def _chart(chart: Chart) -> str:
    """Steps run from 0, and values from 1, which is no gain."""
    last_step = max([1, *chart.steps])
    highest = max([1.1, *(value for values in chart.lines.values() for value in values if math.isfinite(value))])
    tick = next(tick for tick in (0.1, 0.2, 0.5, 1, 2, math.ceil(highest)) if highest - 1 <= 6 * tick)
    levels = [1 + tick * count for count in range(math.ceil((highest - 1) / tick) + 1)]

    def x(step: int) -> str:
        return f"{LEFT + (RIGHT - LEFT) * step / last_step:.1f}"

    def y(value: float) -> str:
        return f"{BOTTOM - (BOTTOM - TOP) * (value - 1) / (levels[-1] - 1):.1f}"

    marks = [
        f'<path d="M{LEFT} {y(level)}H{RIGHT}"/><text x="{LEFT - 16}" y="{y(level)}" dy="4">{level:.1f}</text>'
        for level in levels
    ]
    marks += [
        f'<text x="{x(step)}" y="{BOTTOM + 18}">{step or "step 0"}</text>' for step in (0, last_step // 2, last_step)
    ]
    legend = []
    for index, (label, values) in enumerate(chart.lines.items()):
        points = [(step, value) for step, value in zip(chart.steps, values) if math.isfinite(value)]
        path = " ".join(f"{x(step)},{y(value)}" for step, value in points)
        dots = "".join(
            f'<circle cx="{x(step)}" cy="{y(value)}" r="3"><title>step {step}: {value:.2f}</title></circle>'
            for step, value in points
        )
        marks.append(f'<g class="line{index}"><polyline points="{path}"/>{dots}</g>')
        legend.append(f'<span class="line{index}">● {escape(label)}</span>')
    svg = f'<svg viewBox="0 0 {RIGHT + 20} {BOTTOM + 24}" role="img" aria-label="{escape(chart.title)}">'
    return (
        f'<figure class="chart"><figcaption>{escape(chart.title)}</figcaption><p>{escape(chart.caption)}</p>'
        f"{svg}{''.join(marks)}</svg><div>{' '.join(legend)}</div></figure>"
    )


def _table(rows: Iterable[tuple[str, object]]) -> str:
    return "<table>" + "".join(f"<tr><th>{escape(name)}<td>{escape(str(value))}" for name, value in rows) + "</table>"


def _plot(title: str, bars: list[Bar]) -> str:
    top = max(1.0, *(value for _, value, _ in bars))
    rows = "".join(
        f'<span>{escape(label)}</span><div><i style="width:{100 * value / top:.1f}%"></i></div><b>{escape(text)}</b>'
        for label, value, text in bars
    )
    return f'<figure><figcaption>{escape(title)}</figcaption><div class="bars">{rows}</div></figure>'


def _reply(reply: ShownReply) -> str:
    tokens = "".join(
        f'<span class="{escape(source)}">{escape(piece)}</span>' for piece, source in zip(reply.pieces, reply.sources)
    )
    return f"<article><small>{escape(reply.label)}</small><h3>{escape(reply.question)}</h3><p>{tokens}</p></article>"
