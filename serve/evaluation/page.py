"""The report as one self-contained HTML page, without scripts. Every string passes through `escape`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from html import escape
from importlib import resources
from string import Template
from typing import NamedTuple

Bar = tuple[str, float, str]  # its label, its length, and that in words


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
    summary: list[tuple[str, str]]
    plots: dict[str, list[Bar]]
    problems: list[str]
    divergences: list[tuple[str, str]]  # each with the command that replays it
    replies: list[ShownReply]
    settings: dict[str, object]

    def render(self) -> str:
        findings = [f"<li>{escape(problem)}</li>" for problem in self.problems]
        findings += [f"<li>{escape(text)}<code>{escape(command)}</code></li>" for text, command in self.divergences]
        legend = " ".join(f'<span class="{source}">{source}</span>' for source in ("head", "lookup", "target"))
        replies = "".join(map(_reply, self.replies))
        return Template((resources.files(__package__) / "report.html").read_text(encoding="utf-8")).substitute(
            target=escape(self.target),
            head=escape(self.head),
            outcome=escape(self.outcome),
            verdict=escape(self.verdict),
            summary=_table(self.summary),
            plots="".join(_plot(title, bars) for title, bars in self.plots.items() if bars),
            findings=f"<h2>Divergences</h2><ul>{''.join(findings)}</ul>" if findings else "",
            replies=f"<h2>Replies</h2><p>Each token came from: {legend}</p>{replies}" if replies else "",
            settings=f"<h2>Settings, for every arm</h2>{_table(self.settings.items())}" if self.settings else "",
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
