"""Starts W&B runs and logs reports to them, for both eval-head and train-head.

W&B uploads whatever a run holds as soon as its user is logged in. So it gets figures, and text only on request.
"""

from __future__ import annotations

import os
from collections import defaultdict
from pathlib import Path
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
TEXT_COLUMNS = {"id", "category", "question", "reply"}
# With "create_new", a run that the caller has open is neither returned nor finished.
SETTINGS = {"silent": True, "console": "off", "reinit": "create_new"}
# By itself, W&B also records the command line, the script or notebook, and the uncommitted changes of a git checkout.
WITHOUT_TEXT = {"x_disable_meta": True, "save_code": False, "disable_code": True, "disable_git": True}


def start_wandb_run(mode: str, with_text: bool, way_out: str, **arguments: Any) -> Any:
    """Call `wandb.init` with these arguments. It never prompts for a login.

    The mode "auto" follows the user's own W&B settings, and stays offline if nobody is logged in. `way_out` tells the
    user how to go on without W&B, should it not start.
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
        return wandb.init(settings=SETTINGS | ({} if with_text else WITHOUT_TEXT), **arguments)
    except Exception as error:  # W&B raises its own errors, and also those of the library that checks its settings
        raise UserError(f"W&B did not start ({first_line(error)}). Correct that, or {way_out}.") from error


def _configured_mode() -> str:
    from wandb.sdk import wandb_setup

    # wandb.setup() has the same settings, but it starts W&B's service before crash reports can be turned off.
    settings = wandb_setup.singleton().settings
    # `wandb offline` writes to a file under WANDB_DIR if that is set, and `settings.mode` overlooks that file.
    return os.environ.get("WANDB_MODE") or settings.read_system_settings().all().get("mode") or settings.mode


def log_in_new_run(project: str, report: Report, with_text: bool) -> None:
    """Log the report as a W&B run of its own, which fails if the report does."""
    setup = report.setup
    config = {"target": setup.target, "head": setup.head, **setup.settings}
    if with_text:
        config["prompts"] = setup.prompt_source
    run = start_wandb_run("auto", with_text, "leave out --wandb", project=project, job_type="evaluation", config=config)
    has_failed = True
    try:
        run.log(report.metrics() | report_media(run, report, with_text))
        has_failed = report.is_failure
    finally:
        run.finish(exit_code=int(has_failed))


def report_media(run: Any, report: Report, with_text: bool) -> dict[str, Any]:
    """Return the table of prompts for `run` to log. Only `with_text` adds the columns of text and the report's page."""
    import wandb

    columns = [name for name in COLUMNS if with_text or name not in TEXT_COLUMNS]
    rows = [[row[COLUMNS.index(name)] for name in columns] for row in prompt_rows(report)]
    media: dict[str, Any] = {"eval/prompts": wandb.Table(columns=list(columns), data=rows)}
    if with_text:
        if not run.disabled:
            Path(run.dir).parent.chmod(0o700)  # W&B keeps a copy of all that it is given in this folder
        media["eval/report"] = wandb.Html(report.to_html(), inject=False, data_is_not_path=True)
    return media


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
