"""Starts W&B runs and logs reports to them, for both eval-head and train-head."""

from __future__ import annotations

import os
from collections import defaultdict
from typing import Any

from ...base.errors import UserError, first_line
from .estimate import PromptAcceptance
from .report import Report
from .results import Reply

LOCAL_MODES = ("offline", "dryrun", "disabled")
COLUMNS = [
    "prompt", "id", "category", "question", "pinned_acceptance_length",
    "turn", "reply", "status", "acceptance_length", "seconds",
]  # fmt: skip


def start_wandb_run(mode: str = "auto", **arguments: Any) -> Any:
    """Call `wandb.init` with these arguments. It never prompts for a login.

    The mode "auto" follows the user's own W&B settings, and stays offline if nobody is logged in.
    """
    import wandb

    try:
        if mode == "auto":
            mode = _configured_mode()
        if mode not in LOCAL_MODES and not wandb.login(prompt=False, verify=False):
            mode = "offline"
        if mode in LOCAL_MODES:
            os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # crash reports would be sent even when offline
            arguments["mode"] = mode
        elif "id" in arguments:
            arguments["resume"] = "allow"  # offline runs do not need this: parts with one id are joined when synced
        return wandb.init(settings={"silent": True, "console": "off"}, **arguments)
    except Exception as error:  # W&B raises its own errors, and also those of the library that checks its settings
        raise UserError(
            f"W&B did not start ({first_line(error)}). Set WANDB_MODE=offline, or wandb.mode=disabled in a recipe."
        ) from error


def _configured_mode() -> str:
    from wandb.sdk import wandb_setup

    # wandb.setup() has the same settings, but it starts W&B's service before crash reports can be turned off.
    settings = wandb_setup.singleton().settings
    # `wandb offline` writes to a file under WANDB_DIR if that is set, and `settings.mode` overlooks that file.
    return os.environ.get("WANDB_MODE") or settings.read_system_settings().all().get("mode") or settings.mode


def log_in_new_run(project: str, report: Report) -> None:
    """Log the report as a W&B run of its own."""
    setup = report.setup
    config = {"target": setup.target, "head": setup.head, "prompts": setup.prompt_source, **setup.settings}
    with start_wandb_run(project=project, job_type="evaluation", config=config) as run:
        run.log(report.metrics(), commit=False)
        log_report(run, report)


def log_report(run: Any, report: Report) -> None:
    """Log the report's page and its table of prompts. They join the run's current step, and close it."""
    import wandb

    page = wandb.Html(report.to_html(), inject=False, data_is_not_path=True)
    run.log({"eval/report": page, "eval/prompts": wandb.Table(columns=list(COLUMNS), data=prompt_rows(report))})


def prompt_rows(report: Report) -> list[list[Any]]:
    """Return one row per reply. If the time limit left a prompt untimed, its row has only its acceptance."""
    measured = {prompt.prompt: prompt for prompt in report.acceptance.prompts} if report.acceptance else {}
    replies: dict[int, list[Reply]] = defaultdict(list)
    for reply in report.performance.replies:
        replies[reply.prompt].append(reply)

    def prompt_cells(item: Reply | PromptAcceptance) -> list[Any]:
        length = measured[item.prompt].length if item.prompt in measured else None
        return [item.prompt, item.id, item.category, item.question, length]

    rows = []
    for number in sorted(measured.keys() | replies.keys()):
        for reply in replies[number]:
            text = "".join(reply.pieces)
            rows.append([*prompt_cells(reply), reply.turn, text, reply.status, reply.acceptance_length, reply.seconds])
        if not replies[number]:
            rows.append([*prompt_cells(measured[number]), None, None, None, None, None])
    return rows
