"""Records a training run's metrics in its metrics.jsonl, and passes them on to its W&B run."""

from __future__ import annotations

import json
import logging
from pathlib import Path
from typing import Any

from ..base.errors import UserError, first_line
from ..base.files import atomic
from ..serve.evaluation import Report, log_report, start_wandb_run
from .recipe import Recipe

logger = logging.getLogger(__name__)


class Tracker:
    """Logs metrics on the first rank, and does nothing on the others."""

    def __init__(self, accelerator: Any, recipe: Recipe, run_id: str) -> None:
        self.file = recipe.folder / "metrics.jsonl"
        self._is_first_rank, self._uploads_head = accelerator.is_main_process, recipe.wandb.artifact
        self._run = None
        if self._is_first_rank and recipe.wandb.mode != "disabled":
            self._run = start_wandb_run(
                **recipe.wandb.model_dump(include={"mode", "project", "name", "entity"}),
                id=run_id,
                dir=str(recipe.folder),
                config=recipe.model_dump(mode="json"),
            )

    def rewind(self, step: int) -> None:
        """Drop the lines of metrics.jsonl that come after the checkpoint at `step`, and any that a crash damaged."""
        if not self._is_first_rank or not self.file.exists():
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
        if not self._is_first_rank:
            return
        try:
            with self.file.open("a") as file:
                file.write(json.dumps({"step": step, **metrics}) + "\n")
        except OSError as error:
            raise UserError(
                f"{self.file} could not be written ({first_line(error)}). The disk may be full. "
                "Earlier checkpoints are intact: free some space and add --resume."
            ) from error
        if self._run:
            self._run.log(metrics, step=step)

    def log_report(self, step: int, report: Report) -> None:
        self.log(step, report.metrics())  # this comes first, because logging the page closes W&B's step
        if self._run:
            log_report(self._run, report)

    def upload(self, head: Path) -> None:
        """Store the head as a W&B artifact, if the recipe asks for that."""
        if self._run and self._uploads_head:
            self._run.log_artifact(str(head), name="head", type="model")

    def finish(self) -> None:
        if self._run:
            self._run.finish()
