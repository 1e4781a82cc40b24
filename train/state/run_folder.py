"""A run's folder: who may write there, and its checkpoints."""

from __future__ import annotations

import fcntl
import re
import secrets
from collections import Counter
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import IO, Any

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from ...base.errors import UserError, first_line
from ...base.files import commit, partial_path, read_json, read_tensors, remove, write_json
from ...base.stats import Stats
from ...serve.evaluation.report import CurvePoint
from ..ranks import on_main
from ..recipe import Recipe
from .resuming import DATA_KEY, first_change, run_settings

FORMAT_VERSION = 1
_CHECKPOINT = re.compile(r"step-\d{9}|\.step-\d{9}\..+")  # whole or half written; anything else there is the user's
TEXT_RULES = 2  # how rows become text. A run goes on under the rules it started with: see data/first_rules.py


@dataclass
class Progress:
    step: int = 0
    best_step: int = 0
    best_rounds: list[int] = field(default_factory=list)  # held-out rounds at the best step, by drafts accepted
    curve: list[CurvePoint] = field(default_factory=list)

    @property
    def best_stats(self) -> Stats:
        return Stats(Counter(dict(enumerate(self.best_rounds))), max_depth=len(self.best_rounds) - 1)


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.head, self.checkpoints = path, path / "head", path / "checkpoints"
        self._lock: IO[str] | None = None

    def check_free(self, resume: bool) -> None:
        if (self.path / "run.json").exists():
            if not resume:
                raise UserError(
                    f"{self.path} already holds a run. Add --resume to go on with it, or choose another --output."
                )
        elif self.path.is_file() or any(not item.name.startswith(".") for item in self.path.glob("*")):
            raise UserError(f"{self.path} exists and is not a training run. Choose another --output.")

    def claim(self, recipe: Recipe, data_key: str, ranks: int) -> str:
        """Lock the folder, make sure that any work in it is this recipe's, and return the run's id."""
        self._take_lock()
        settings, saved = run_settings(recipe, data_key, ranks), self._saved_run()
        if saved and self.has_weights() and (change := first_change(saved["settings"], settings)):
            raise UserError(
                f"{self.path} cannot resume, because {change}. Change it back, "
                f"or start from its head in another --output with head.init_from={self.head}"
            )
        run = {
            "format_version": FORMAT_VERSION,
            "id": saved["id"] if saved else secrets.token_hex(4),
            "text_rules": 1 if self.first_rules_key(recipe) == data_key else TEXT_RULES,
            "settings": settings,
        }
        write_json(self.path / "run.json", run)
        return str(run["id"])

    def saved_settings(self) -> dict[str, Any] | None:
        saved = self._saved_run()
        return saved and saved["settings"]

    def is_finished(self) -> bool:
        return (self.path / "report.json").exists() and self.head.exists()

    def has_weights(self) -> bool:
        return self.latest_checkpoint() is not None or self.head.exists()

    def first_rules_key(self, recipe: Recipe) -> str | None:
        """The key of the run's text, if that was made under the first rules and `recipe` asks for the same split."""
        saved = self._saved_run()
        if saved is None or saved.get("text_rules", 1) != 1:
            return None
        settings = saved["settings"]
        same_split = (settings.get("data.split"), settings.get("data.subset")) == (
            recipe.data.split,
            recipe.data.subset,
        )
        return settings.get(DATA_KEY) if same_split else None

    def _saved_run(self) -> dict[str, Any] | None:
        path = self.path / "run.json"
        if not path.exists():
            return None
        saved = read_versioned(path)
        if "id" not in saved or not isinstance(saved.get("settings"), dict):
            raise UserError(f"{path} is damaged: it lacks the run's id or settings. Restore it.")
        return saved

    def _take_lock(self) -> None:
        if self._lock is not None:
            return
        self.path.mkdir(parents=True, exist_ok=True)
        self._lock = (self.path / ".lock").open("w")
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(
                f"another train-head is writing to {self.path}. Wait for it, or choose another --output."
            ) from None
        except OSError:
            pass  # some network file systems have no locks

    def release(self) -> None:
        if self._lock is not None:
            self._lock.close()

    def latest_checkpoint(self) -> Path | None:
        return max(self.checkpoints.glob("step-" + "[0-9]" * 9), default=None)

    def save(self, accelerator: Any, progress: Progress, best: dict[str, Tensor] | None) -> None:
        """All ranks write into a hidden folder, which one rename makes the latest checkpoint."""
        folder = self.checkpoints / f"step-{progress.step:09}"
        partial = partial_path(folder)

        def finish() -> None:
            if best is not None:
                save_file(best, partial / "best.safetensors")
            write_json(partial / "progress.json", {"format_version": FORMAT_VERSION, **asdict(progress)})
            commit(folder)
            for other in set(self.checkpoints.iterdir()) - {folder}:
                if _CHECKPOINT.fullmatch(other.name):
                    remove(other)

        try:
            on_main(accelerator, lambda: remove(partial))
            accelerator.save_state(str(partial))
            accelerator.wait_for_everyone()
            on_main(accelerator, finish)
        except (OSError, RuntimeError, SafetensorError, UserError) as error:
            if accelerator.is_main_process:
                remove(partial)
            raise UserError(
                f"a checkpoint could not be written to {self.checkpoints} ({first_line(error)}). The disk may be full. "
                "Earlier checkpoints are intact: free some space and add --resume."
            ) from error

    def load(self, accelerator: Any) -> tuple[Progress, dict[str, Tensor] | None]:
        folder = self.latest_checkpoint()
        if folder is None:
            return Progress(), None
        saved = read_versioned(folder / "progress.json")
        try:
            accelerator.load_state(str(folder))
        except Exception as error:  # a damaged pickle can raise anything
            raise UserError(
                f"{folder} is damaged ({first_line(error)}). Restore it, or delete it to start again."
            ) from error
        progress = Progress(saved["step"], saved["best_step"], saved["best_rounds"])
        progress.curve = [CurvePoint(**point) for point in saved.get("curve", ())]
        return progress, read_tensors(folder / "best.safetensors") if progress.best_step else None


def read_versioned(path: Path) -> dict[str, Any]:
    saved = read_json(path)
    if saved.get("format_version") != FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {saved.get('format_version')}, not {FORMAT_VERSION}. Upgrade drafthead."
        )
    return saved
