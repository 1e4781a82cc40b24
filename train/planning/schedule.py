"""--time: how many samples and steps fit, from their speed as measured. docs/training.md explains the shares."""

from __future__ import annotations

import itertools
import logging
import math
import statistics
import time
from collections import deque
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ...base.data.dropped import Dropped
from ...base.errors import UserError
from ...base.files import write_json
from ..data.journal import Journal
from ..durations import in_words
from ..progress import expect, stage
from ..ranks import on_main
from ..state.run_folder import FORMAT_VERSION, read_versioned
from ..teacher.teacher import RunningTarget
from .plan import Plan

logger = logging.getLogger(__name__)
PILOT_SHARE = 0.4  # of the samples that the estimate allows, which are written to time the rest
PILOT_ROWS = 8  # when the replies are given, and only their features cost time
TRIAL_STEPS = 8
DRIFT = 0.03  # of the budget: the steps are planned again if they would end that much early or late
RECENT_STEPS = 64


@dataclass
class TimePlan:
    """What plan.json holds. A resumed run follows it, whatever its own speed."""

    seconds: float
    num_samples: int
    training_seconds: float
    evaluation_seconds: float
    steps: list[list[int]] = field(default_factory=list)  # pairs: from this step on, the total to decay towards

    @staticmethod
    def load(folder: Path) -> TimePlan | None:
        path = folder / "plan.json"
        if not path.exists():
            return None
        saved = read_versioned(path)
        try:
            return TimePlan(**{key: value for key, value in saved.items() if key != "format_version"})
        except TypeError:
            raise UserError(f"{path} is damaged: it does not hold a plan. Restore it.") from None

    def save(self, folder: Path) -> None:
        write_json(folder / "plan.json", {"format_version": FORMAT_VERSION, **asdict(self)})


def plan_time(plan: Plan, target: RunningTarget, accelerator: Any, deadline: float) -> TimePlan:
    """A few samples are made and timed, and their replies wait in the pilot's journal."""
    seconds, guess = plan.recipe.time, plan.timetable(accelerator.num_processes)
    assert seconds is not None
    samples = plan.corpus.size
    if plan.chooses_samples:
        expect(0, deadline - time.monotonic())
        on_main(accelerator, pilot_journal(plan).remove)  # replies that a stopped pilot left would seem to take no time
        count, pilot_seconds = _run_pilot(plan, target, accelerator.is_main_process, guess.samples)
        a_sample = pilot_seconds / count
        if guess.samples > plan.recipe.data.shard_size and plan.sharding != "ranks" and plan.device.type != "cpu":
            a_sample /= accelerator.num_processes  # ranks share out whole shards
        if target.features is None:
            a_sample += guess.features / guess.samples
        steps_a_sample = plan.recipe.train.epochs / plan.recipe.train.batch_size
        a_sample_trained = steps_a_sample * guess.training / guess.steps
        left = deadline - time.monotonic() - guess.evaluation + pilot_seconds
        samples = on_main(accelerator, lambda: max(count, int(left / (a_sample + a_sample_trained))))
    return TimePlan(seconds, samples, guess.training, guess.evaluation)


def _run_pilot(plan: Plan, target: RunningTarget, keeps_replies: bool, expected_samples: int) -> tuple[int, float]:
    """How many samples it made, and in how many seconds."""
    corpus, writer, count = plan.corpus, None, PILOT_ROWS
    if corpus.generates:
        writer = pilot_journal(plan, keeps_replies).around(target.writer())
        count = max(2, math.ceil(PILOT_SHARE * expected_samples))
    count = min(count, corpus.size)
    dialogues, features = list(itertools.islice(corpus.dialogues(Dropped()), count)), target.features
    with stage("Timing the target", count if plan.recipe.data.path else 2 * count, "text") as timing:
        started = time.monotonic()
        examples = corpus.examples(range(count), dialogues, writer, timing.update, lambda _: None)
        if features is not None:
            for example in examples:
                features.of_text(example.tokens)
        seconds = time.monotonic() - started
    return count, seconds


def pilot_journal(plan: Plan, writable: bool = True) -> Journal:
    return Journal(plan.recipe.folder / "pilot", writable)


def hand_over_pilot(plan: Plan) -> None:
    """Its replies are the first of the first shard, and need not be written again."""
    pilot, shard = pilot_journal(plan), plan.corpus.shards[0]
    if pilot.path.exists() and not shard.exists():
        shard.parent.mkdir(parents=True, exist_ok=True)
        with Journal(shard).path.open("ab") as file:
            file.write(pilot.path.read_bytes())
    pilot.remove()


class Pacer:
    """Decides the number of steps while they run.

    The first few are timed, and fix the total. It changes again only if the machine's speed does, which bends the
    learning rate's decay a little. Each total is stored before it is used, so a resumed run takes the same steps.
    """

    def __init__(self, plan: TimePlan, folder: Path, accelerator: Any, deadline: float | None, guess: int) -> None:
        """`deadline` is when training should end; None in a resumed run."""
        self.plan, self.folder, self.accelerator = plan, folder, accelerator
        if deadline is None and len(plan.steps) < 2:  # it stopped before any step was timed
            deadline = time.monotonic() + plan.training_seconds
        self.deadline = deadline
        self._step_seconds: deque[float] = deque(maxlen=RECENT_STEPS)
        if not plan.steps:
            self._store(0, max(guess, TRIAL_STEPS))

    def total_at(self, step: int) -> int:
        return next(total for first, total in reversed(self.plan.steps) if first <= step)

    def record(self, step: int, seconds: float, other_seconds: float) -> None:
        """After `step` steps. `seconds` is the last one's, for an average batch; `other_seconds` are yet to come."""
        if self.deadline is None:
            return
        if step > 1:  # the first sets things up
            self._step_seconds.append(seconds)
        left = self.deadline - time.monotonic() - other_seconds
        if total := on_main(self.accelerator, lambda: self._new_total(step, left)):
            self._store(step, total)

    def _new_total(self, step: int, left: float) -> int | None:
        total = self.total_at(step)
        if not self._step_seconds or (step < TRIAL_STEPS and left > 0):
            return None
        a_step = statistics.fmean(self._step_seconds)
        fitting = max(0, round(left / a_step))
        is_first = len(self.plan.steps) == 1
        if is_first:
            logger.info("Plan: %d steps, in the %s that are left for them.", step + fitting, in_words(left))
        has_drifted = abs(step + fitting - total) * a_step > DRIFT * self.plan.seconds
        return step + fitting if is_first or (has_drifted and step < total) else None

    def _store(self, step: int, total: int) -> None:
        self.plan.steps.append([step, total])
        on_main(self.accelerator, lambda: self.plan.save(self.folder))
