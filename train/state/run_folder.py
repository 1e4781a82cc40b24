"""A run's folder: its lock, its stored settings and schedule, and its checkpoints."""

from __future__ import annotations

import contextlib
import filecmp
import re
import secrets
import shlex
import shutil
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from ...base.errors import UserError, first_line, is_out_of_memory
from ...base.files import atomic, commit, partial_path, read_json, read_tensors, remove, write_json
from ...base.migrations import migrate_run
from ...base.stats import HeldOutStats, Stats
from ...serve.evaluation import CurvePoint
from ..ranks import on_main
from ..recipe import Recipe, Settings
from .extension import Extension, TextGrowth, plan_extension
from .privacy import is_private, make_private_folder, restrict_contents
from .resuming import DATA_KEY, StoredRun, run_settings
from .zero_checkpoints import folder_to_load

FORMAT_VERSION = 1
# This counts the changes to how rows become text. A resumed run keeps its text, whichever rules produced it.
TEXT_RULES = 4
SPLIT_RULES = 2  # Version 1 held out random examples, and a run that has trained by it keeps its batches.
_START_AGAIN = "start again in another --output"
_CHECKPOINT = re.compile(r"step-\d{9}|\.step-\d{9}\..+")  # whole or partly written; any other file is the user's


@dataclass(frozen=True)
class Schedule:
    """How much work a run does. A run with a time budget measures this, and stores it in plan.json."""

    num_samples: int
    seconds: float | None = None  # the time budget
    training_seconds: float = 0.0
    evaluation_seconds: float = 0.0
    # Each pair is a step, and the total number of steps that the learning rate decays towards from that step on.
    steps: list[list[int]] = field(default_factory=list)
    # When the run must end, by `time.monotonic`. It is not stored: a resumed run follows its schedule at any speed.
    deadline: float | None = None

    @property
    def skips_evaluation(self) -> bool:
        return self.seconds is not None and not self.evaluation_seconds

    def total_steps_at(self, step: int) -> int:
        return next(total for first, total in reversed(self.steps) if first <= step)


@dataclass
class Progress:
    """How far training has come. Each checkpoint stores it."""

    step: int = 0
    best_step: int = 0
    best_rounds: list[int] = field(default_factory=list)  # held-out rounds at the best step, by drafts accepted
    curve: list[CurvePoint] = field(default_factory=list)
    best_margin: float | None = None  # of the 95% interval at the best step; earlier releases did not store it
    rate_share: float = 0.0  # the last step's learning rate, as a share of the peak
    rate_share_when_extended: float = 1.0  # An extension warms up again from this.

    @property
    def best_stats(self) -> Stats:
        return Stats(Counter(dict(enumerate(self.best_rounds))), max_depth=len(self.best_rounds) - 1)

    def set_best(self, step: int, held_out: HeldOutStats) -> None:
        self.best_step, self.best_margin = step, held_out.margin
        self.best_rounds = [held_out.rounds_by_accepted[count] for count in range(held_out.max_depth + 1)]


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.head, self.checkpoints = path, path / "head", path / "checkpoints"
        self.start = path / "start"  # a copy of head.init_from, whose own folder may change while the run lasts
        self.earlier = path / "earlier"  # the head and the report that the run had before each extension
        self.is_claimed = self._is_private = False
        self._lock = FileLock(path / ".lock", blocking=False)

    def check_free(self, resume: bool) -> None:
        """Refuse a folder that holds anything but a run that is to be resumed."""
        if (self.path / "run.json").exists():
            if not resume:
                raise UserError(
                    f"{self.path} already holds a run. Add --resume to continue it, or choose another --output."
                )
        elif self.path.is_file() or any(not item.name.startswith(".") for item in self.path.glob("*")):
            raise UserError(f"{self.path} exists and is not a training run. Choose another --output.")

    def claim(
        self,
        recipe: Recipe,
        data_key: str,
        *,
        text_rules: int = TEXT_RULES,
        growth_since: Callable[[StoredRun], TextGrowth | None] = lambda _: None,
    ) -> StoredRun:
        """Lock the folder, check that this recipe continues or extends any weights in it, and store the run.

        `growth_since` says whether the recipe's text is that of a stored run with more samples.
        """
        self._is_private = is_private(recipe) or self._holds_private_start()
        if self._is_private:
            make_private_folder(self.path)
        self._take_lock()
        settings, stored = run_settings(recipe, data_key), self.stored_run()
        split_rules, extension = SPLIT_RULES, None
        if stored and self.has_weights():
            split_rules, extension = stored.split_rules, stored.extension
            if stored.first_change(settings):
                extension = self._extend(stored, recipe, settings, growth_since)
        run_id = stored.id if stored else secrets.token_hex(4)
        run = StoredRun(run_id, text_rules, split_rules, str(Path.cwd()), settings, extension)
        _write_versioned(self.path / "run.json", asdict(run))
        self.is_claimed = True
        return run

    def _extend(
        self,
        stored: StoredRun,
        recipe: Recipe,
        settings: Settings,
        growth_since: Callable[[StoredRun], TextGrowth | None],
    ) -> Extension | None:
        """Return the extension that these changed settings ask for, and refuse any other change.

        The checkpoint keeps the run as it was before. So until a step is saved, an extension can be changed or undone.
        """
        checkpoint, step = self.latest_checkpoint(), self.saved_step()
        before = (checkpoint and self._read_run(checkpoint / "run.json")) or stored
        if not before.first_change(settings):
            return before.extension
        # Rows that are added to a file must not change a run that is under way, unless the user asks for them.
        may_grow = self.is_finished() or settings[DATA_KEY] == stored.data_key
        may_grow |= settings["data.num_samples"] != before.settings["data.num_samples"]
        growth = growth_since(before) if may_grow and settings[DATA_KEY] != before.data_key else None
        extension = plan_extension(before.settings, settings, before.extension, step, growth)
        refusal = before.first_change(before.without_extension(settings, bool(growth)) if extension else settings, step)
        if not refusal and checkpoint is None and before.settings["train.max_steps"] != 0:
            refusal = f"{self.checkpoints} no longer holds the optimizer's state. Restore it"
        if refusal:
            raise UserError(f"{self.path} cannot resume, because {refusal}, or {self._way_to_start_again(recipe)}")
        if checkpoint:
            _write_versioned(checkpoint / "run.json", asdict(before))
        if self.head.exists():
            if recipe.head.init_from is not None and self.is_finished() and not self.start.exists():
                _copy_folder(self.head, self.start)  # Earlier releases kept no copy of a warm start.
            self._keep_finished_head(checkpoint)
        return extension

    def _keep_finished_head(self, checkpoint: Path | None) -> None:
        """Copy the head, which also stays in place, and move its report away so that the run is unfinished again."""
        kept, weights = self.earlier_head(), "model.safetensors"
        if kept is None or not filecmp.cmp(kept / weights, self.head / weights, shallow=False):
            best_step = _read_versioned(checkpoint / "progress.json").get("best_step", 0) if checkpoint else 0
            kept = self.earlier / f"step-{best_step:09}" / "head"
            _copy_folder(self.head, kept)
        for name in ("report.json", "report.html"):
            with contextlib.suppress(FileNotFoundError):
                (self.path / name).replace(kept.with_name(name))

    def earlier_head(self) -> Path | None:
        """Return the head that the run had when it was last extended. Its parent is named after the weights' step."""
        return max(self.earlier.glob("step-" + "[0-9]" * 9 + "/head"), default=None)

    def _holds_private_start(self) -> bool:
        return self.start.exists() and not self.path.stat().st_mode & 0o077

    def _way_to_start_again(self, recipe: Recipe) -> str:
        if not self.head.exists():
            return f"{_START_AGAIN}, with the whole command."
        return (
            f"{_START_AGAIN}. To go on from this run's head there, use: train-head --target "
            f"{shlex.quote(recipe.target)} --output NEW {shlex.quote(f'head.init_from={self.head}')}"
        )

    def _take_lock(self) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire()
        except Timeout:
            raise UserError(
                f"another train-head is writing to {self.path}. Wait for it, or choose another --output."
            ) from None
        except (OSError, NotImplementedError):
            pass  # Some network file systems have no locks.

    def release(self) -> None:
        if self.is_claimed and self._is_private:
            restrict_contents(self.path)
        self._lock.release(force=True)

    def stored_run(self) -> StoredRun | None:
        return self._read_run(self.path / "run.json")

    def _read_run(self, path: Path) -> StoredRun | None:
        if not path.exists():
            return None
        run = _read_versioned(path)
        if "id" not in run or not isinstance(run.get("settings"), dict):
            raise _damaged(path, "it lacks the run's id or settings")
        run = migrate_run(run, has_schedule=(self.path / "plan.json").exists())
        try:
            extension = Extension(**run["extension"]) if run.get("extension") else None
        except TypeError:
            raise _damaged(path, "its extension is not valid") from None
        stored = StoredRun(
            str(run["id"]), run["text_rules"], run["split_rules"], run["working_folder"], run["settings"], extension
        )
        return stored.seen_from_here()

    def splits_by_conversation(self) -> bool:
        run = self.stored_run()
        return run is None or run.split_rules == SPLIT_RULES

    def stored_schedule(self, seconds: float | None) -> Schedule | None:
        """Return the schedule that was stored for a time budget of `seconds`, if there is one."""
        path = self.path / "plan.json"
        if seconds is None or not path.exists():
            return None
        try:
            schedule = Schedule(**_read_versioned(path))
        except TypeError:
            raise _damaged(path, "it does not hold a schedule") from None
        return schedule if schedule.seconds == seconds else None

    def save_schedule(self, schedule: Schedule) -> None:
        stored = {name: value for name, value in asdict(schedule).items() if name != "deadline"}
        _write_versioned(self.path / "plan.json", stored)

    def save_time_spent(self, seconds: dict[str, float]) -> None:
        total = round(sum(seconds.values()), 2)
        _write_versioned(self.path / "time.json", {"total_seconds": total, "seconds": seconds})

    def describe_interruption(self) -> str:
        """Say what an interrupted run has kept, and how to go on with it."""
        if not (self.path / "run.json").exists():
            return "interrupted before any work was done. Run the same command again."
        state = "interrupted. The replies so far are kept."
        if self.head.exists() and self.earlier.exists():
            state = f"stopped and saved at step {self.saved_step()}. The last finished head is in {self.head}."
        elif self.head.exists():
            state = f"interrupted. The head is saved in {self.head}."
        elif step := self.saved_step():
            state = f"stopped and saved at step {step}."
        return f"{state} To go on: train-head --output {shlex.quote(str(self.path))} --resume"

    def is_extended(self) -> bool:
        run = self.stored_run()
        return run is not None and run.extension is not None

    def is_finished(self) -> bool:
        return (self.path / "report.json").exists() and self.head.exists()

    def has_weights(self) -> bool:
        return self.latest_checkpoint() is not None or self.head.exists()

    def latest_checkpoint(self) -> Path | None:
        return max(self.checkpoints.glob("step-" + "[0-9]" * 9), default=None)

    def saved_step(self) -> int:
        checkpoint = self.latest_checkpoint()
        return 0 if checkpoint is None else int(checkpoint.name.removeprefix("step-"))

    def save_checkpoint(self, accelerator: Any, progress: Progress, best_weights: dict[str, Tensor] | None) -> None:
        """Have all ranks write into a hidden folder, and then make that the latest checkpoint with one rename."""
        folder = self.checkpoints / f"step-{progress.step:09}"
        partial = partial_path(folder)

        def finish() -> None:
            if best_weights is not None:
                save_file(best_weights, partial / "best.safetensors")
            _write_versioned(partial / "progress.json", asdict(progress))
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

    def load_checkpoint(self, accelerator: Any) -> tuple[Progress, dict[str, Tensor] | None]:
        """Restore the latest checkpoint, if there is one, and return its progress and its best weights."""
        folder = self.latest_checkpoint()
        if folder is None:
            return Progress(), None
        best = folder / "best.safetensors"
        try:
            saved = _read_versioned(folder / "progress.json")
            curve = [CurvePoint(**point) for point in saved.get("curve", ())]
            optional = saved.keys() & {"best_margin", "rate_share", "rate_share_when_extended"}
            progress = Progress(
                saved["step"], saved["best_step"], saved["best_rounds"], curve, **{key: saved[key] for key in optional}
            )
            best_weights = read_tensors(best) if progress.best_step or best.exists() else None
            with accelerator.register_load_state_pre_hook(_load_weights):
                accelerator.load_state(str(folder_to_load(folder, accelerator)))
        except Exception as error:  # A damaged pickle can raise anything.
            if isinstance(error, PermissionError | _LaterFormatError) or is_out_of_memory(error):
                raise  # The checkpoint itself is sound.
            cause = first_line(error).partition(". ")[0]
            raise UserError(
                f"{folder} is damaged ({cause}). Restore it, or delete it to train again from step 0. "
                "Then add --resume."
            ) from error
        return progress, best_weights

    def checkpoint_tensors(self) -> dict[str, Tensor]:
        """Return the head's tensors at some step of the latest checkpoint, or nothing if they cannot be read."""
        checkpoint = self.latest_checkpoint()
        for name in ("best.safetensors", "model.safetensors") if checkpoint else ():
            with contextlib.suppress(UserError):  # `load_checkpoint` reports any damage.
                tensors = read_tensors(Path(str(checkpoint), name))
                return {key.removeprefix("head."): tensor for key, tensor in tensors.items()}
        return {}


class _LaterFormatError(UserError):
    """A later release wrote the file."""


def _damaged(path: Path, cause: str) -> UserError:
    return UserError(f"{path} is damaged: {cause}. Restore it, or {_START_AGAIN}.")


def _copy_folder(source: Path, destination: Path) -> None:
    with atomic(destination) as partial:
        shutil.copytree(source, partial)


def _load_weights(models: list[Any], folder: str) -> None:
    """Load the head in place of accelerate, which maps the file and so is killed if the file is cut short."""
    if models and (path := Path(folder, "model.safetensors")).exists():
        models.pop().load_state_dict(read_tensors(path))


def _read_versioned(path: Path) -> dict[str, Any]:
    try:
        contents = read_json(path)
    except UserError:
        raise _damaged(path, "it is missing or is not a JSON object") from None
    version = contents.pop("format_version", None)
    if not isinstance(version, int) or version < FORMAT_VERSION:
        raise _damaged(path, "it has no valid format version")
    if version > FORMAT_VERSION:
        raise _LaterFormatError(f"{path} has format version {version}, not {FORMAT_VERSION}. Upgrade drafthead.")
    return contents


def _write_versioned(path: Path, contents: dict[str, Any]) -> None:
    write_json(path, {"format_version": FORMAT_VERSION, **contents})
