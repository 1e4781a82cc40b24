"""Metrics go to metrics.jsonl and, through accelerate's tracker, to W&B."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from ..base.errors import UserError, first_line
from ..base.files import atomic
from ..base.wandb_login import wandb_arguments
from .recipe import Recipe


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
            if run["mode"] == "online":
                run["resume"] = "allow"  # offline parts with one id are joined when they are synced
            try:
                accelerator.init_trackers(wandb.project, recipe.model_dump(mode="json"), {"wandb": run})
            except Exception as error:  # the client's own errors, and its settings library's
                raise UserError(
                    f"W&B did not start ({first_line(error)}). Set wandb.mode=offline or disabled."
                ) from error

    def rewind(self, step: int) -> None:
        """Forget local metrics from after the checkpoint that the run resumes from."""
        if self.accelerator.is_main_process and self.file.exists():
            lines = self.file.read_text().splitlines(keepends=True)
            with atomic(self.file) as path:
                path.write_text(
                    "".join(line for line in lines if line.endswith("}\n") and json.loads(line)["step"] <= step)
                )

    def log(self, step: int, metrics: dict[str, float]) -> None:
        if self.accelerator.is_main_process:
            with self.file.open("a") as file:
                file.write(json.dumps({"step": step, **metrics}) + "\n")
            self.accelerator.log(metrics, step=step)

    def upload(self, head: Path) -> None:
        if self.recipe.wandb.artifact and self.accelerator.trackers:
            self.accelerator.get_tracker("wandb", unwrap=True).log_artifact(str(head), name="head", type="model")

    def finish(self) -> None:
        for tracker in self.accelerator.trackers:
            tracker.finish()
