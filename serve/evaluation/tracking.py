"""A report in W&B."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from .estimate import PromptAcceptance
from .report import Report
from .results import Reply

COLUMNS = [
    "prompt", "id", "category", "question", "pinned_acceptance_length",
    "turn", "reply", "status", "acceptance_length", "seconds",
]  # fmt: skip


def log_report(run: Any, report: Report) -> None:
    """Give a W&B run the report's page and its table of prompts. They join the run's current step."""
    import wandb

    page = wandb.Html(report.page().render(), inject=False, data_is_not_path=True)
    run.log({"eval/report": page, "eval/prompts": wandb.Table(columns=list(COLUMNS), data=prompt_rows(report))})


def prompt_rows(report: Report) -> list[list[Any]]:
    """A row for each reply, and one for each prompt that a time limit left with its acceptance alone."""
    pinned = {prompt.prompt: prompt for prompt in report.acceptance.prompts} if report.acceptance else {}
    replies: dict[int, list[Reply]] = defaultdict(list)
    for reply in report.replies:
        replies[reply.prompt].append(reply)

    def about(item: Reply | PromptAcceptance) -> list[Any]:
        length = pinned[item.prompt].length if item.prompt in pinned else None
        return [item.prompt, item.id, item.category, item.question, length]

    rows = []
    for number in sorted(pinned.keys() | replies.keys()):
        rows += [
            [*about(reply), reply.turn, "".join(reply.pieces), reply.status, reply.acceptance_length, reply.seconds]
            for reply in replies[number]
        ] or [[*about(pinned[number]), None, None, None, None, None]]
    return rows
