"""Records a training run's metrics in its metrics.jsonl, and passes them on to its W&B run."""

from __future__ import annotations

import contextlib
import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from ..base.errors import UserError, first_line
from ..base.files import atomic
from ..serve.evaluation import Report, report_media, start_wandb_run
from .recipe import Recipe

logger = logging.getLogger(__name__)
# The strings under these keys name a model or one of our choices. Any other string may be the user's own text.
NAMES = ("target", "dtype", "quantization", "head", "train")
STEP = "train/step"  # In a run that the caller owns, this is the x-axis of our charts.
INTERRUPTED = 255  # W&B shows a run with this exit code as killed.


class Tracker:
    """Logs metrics on the first rank, and does nothing on the others.

    If the caller has a W&B run open, as in a sweep, the metrics go there, and the caller finishes it. Otherwise the
    tracker starts a run, and finishes it when its `with` block ends.
    """

    def __init__(self, accelerator: Any, recipe: Recipe, run_id: str) -> None:
        self.file = recipe.folder / "metrics.jsonl"
        self._is_first_rank, self._settings = accelerator.is_main_process, recipe.wandb
        self._run: Any = None
        self._owns_run = self._report_failed = False
        if self._is_first_rank and recipe.wandb.mode != "disabled":
            self._open_run(recipe, run_id)

    def _open_run(self, recipe: Recipe, run_id: str) -> None:
        import wandb

        settings = recipe.wandb
        config = recipe.model_dump(mode="json", exclude={"data": {"endpoint"}})  # A URL may hold a password.
        if not settings.text:
            config = _without_text(config) | {key: config[key] for key in NAMES}
        if wandb.run is not None and (settings.mode != "offline" or wandb.run.offline):
            self._run = wandb.run
            self._run.config.update({"drafthead": config}, allow_val_change=True)
            for charts in ("train/*", "heldout/*", "eval/*"):
                self._run.define_metric(charts, step_metric=STEP)
            return
        arguments = settings.model_dump(include={"project", "name", "entity"})
        arguments |= {"id": run_id, "dir": str(recipe.folder), "config": config}
        self._run = start_wandb_run(settings.mode, settings.text, "set wandb.mode=disabled", **arguments)
        self._owns_run = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        if self._owns_run:
            has_failed = error is not None or self._report_failed
            with self._outliving_wandb():
                self._run.finish(exit_code=INTERRUPTED if isinstance(error, KeyboardInterrupt) else int(has_failed))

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
        self._send(step, metrics)

    def log_report(self, step: int, report: Report) -> None:
        self.log(step, report.metrics())
        self._report_failed = report.is_failure
        if self._run:
            self._send(step, report_media(self._run, report, self._settings.text))

    def _send(self, step: int, values: dict[str, Any]) -> None:
        with self._outliving_wandb():
            if self._owns_run:
                self._run.log(values, step=step)
            elif self._run:  # W&B drops values whose step lies behind the run's own, which the caller may advance.
                self._run.log({**values, STEP: step})

    @contextlib.contextmanager
    def _outliving_wandb(self) -> Iterator[None]:
        """Go on without W&B if its process has ended. Slurm sends it SIGTERM too, before the run saves a checkpoint."""
        try:
            yield
        except ConnectionError:
            logger.warning("warning: W&B's process has ended, so further metrics go only to %s.", self.file)
            self._run, self._owns_run = None, False

    def upload(self, head: Path) -> None:
        """Store the head as a W&B artifact, if the recipe asks for that."""
        if self._run and self._settings.artifact:
            self._run.log_artifact(str(head), name="head", type="model")


def _without_text(settings: dict[str, Any]) -> dict[str, Any]:
    """Keep the numbers and switches of a recipe's sections. That drops all options of the chat template."""

    def figures(values: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in values.items() if isinstance(value, int | float)}

    sections = {name: figures(section) for name, section in settings.items() if isinstance(section, dict)}
    return figures(settings) | sections
