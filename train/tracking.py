"""Metrics go to metrics.jsonl and, through accelerate's tracker, to W&B."""

from __future__ import annotations

import json
import logging
from pathlib import Path
from typing import Any

from ..base.errors import UserError, first_line
from ..base.files import atomic
from ..base.wandb_login import wandb_arguments
from ..serve.evaluation.report import Report
from ..serve.evaluation.tracking import log_report
from .recipe import Recipe

logger = logging.getLogger(__name__)


class Tracker:
    """Does nothing on ranks but the first."""

    def __init__(self, accelerator: Any, recipe: Recipe, run_id: str) -> None:
        self.accelerator, self.recipe, self.file = accelerator, recipe, recipe.folder / "metrics.jsonl"
        wandb = recipe.wandb
        if wandb.mode != "disabled" and accelerator.is_main_process:
            run = {
                "id": run_id,
                "name": wandb.name,
                "entity": wandb.entity,
                "dir": str(recipe.folder),
            } | wandb_arguments(wandb.mode)
            if "mode" not in run:  # it may go online
                run["resume"] = "allow"  # offline parts with one id are joined when they are synced
            try:
                accelerator.init_trackers(wandb.project, recipe.model_dump(mode="json"), {"wandb": run})
            except Exception as error:  # the client's own errors, and its settings library's
                raise UserError(
                    f"W&B did not start ({first_line(error)}). Set wandb.mode=offline or disabled."
                ) from error

    def rewind(self, step: int) -> None:
        """Forget local metrics from after the checkpoint that the run resumes from, and any that a crash damaged."""
        if not self.accelerator.is_main_process or not self.file.exists():
            return
        kept, damaged = [], 0
        for line in self.file.read_bytes().splitlines():
            line = line.strip(b"\0")  # after a power cut, unwritten blocks read as zeros
            try:
                if json.loads(line)["step"] <= step:
                    kept.append(line + b"\n")
            except (ValueError, TypeError, KeyError, RecursionError):
                damaged += 1
        if damaged:
            logger.warning("warning: dropped %d damaged lines of %s.", damaged, self.file)
        with atomic(self.file) as path:
            path.write_bytes(b"".join(kept))

    def log(self, step: int, metrics: dict[str, float]) -> None:
        if self.accelerator.is_main_process:
            try:
                with self.file.open("a") as file:
                    file.write(json.dumps({"step": step, **metrics}) + "\n")
            except OSError as error:
                raise UserError(
                    f"{self.file} could not be written ({first_line(error)}). The disk may be full. "
                    "Earlier checkpoints are intact: free some space and add --resume."
                ) from error
            self.accelerator.log(metrics, step=step)

    def log_report(self, step: int, report: Report) -> None:
        self.log(step, report.metrics())  # first, since the page and the table close the step
        if self.accelerator.trackers:
            log_report(self.accelerator.get_tracker("wandb", unwrap=True), report)

    def upload(self, head: Path) -> None:
        if self.recipe.wandb.artifact and self.accelerator.trackers:
            self.accelerator.get_tracker("wandb", unwrap=True).log_artifact(str(head), name="head", type="model")

    def finish(self) -> None:
        for tracker in self.accelerator.trackers:
            tracker.finish()
