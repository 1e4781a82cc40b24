"""The training loop, which serves every kind of head, and the pacer that fits its steps into a time budget."""

from __future__ import annotations

import contextlib
import logging
import math
import shlex
import statistics
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...base.errors import UserError, first_line, is_out_of_memory
from ...base.interrupts import DeferredStop
from ...base.stats import HeldOutStats
from ...serve.evaluation import CurvePoint
from ..data.batches import Batches, TrainBatch
from ..objectives import Objective
from ..progress import duration_in_words, spending, stage
from ..ranks import matmul_dtype, on_main, sum_over_ranks
from ..recipe import Recipe
from ..state.extension import Extension
from ..state.run_folder import Progress, RunFolder, Schedule
from ..tracking import Tracker
from .held_out import Choices, measure_acceptance
from .optimizers import OUTPUT_LAYERS, Muon, build_optimizers, move_moments
from .rates import learning_rate_share, warmup_share

logger = logging.getLogger(__name__)
CURVE_POINTS = 6  # The learning curve has at least this many points after step 0.
CURVE_SHARE = 0.06  # Under a time budget, it has only as many as add this share to the steps' time...
FEWEST_CURVE_POINTS = 2  # ...but at least these.
FORWARD_COST = 0.4  # Measuring a token costs about this share of training on it.
TIMED_STEPS = 8  # The first steps of a run with a time budget fix the total number of steps...
TIMED_SHARE = 0.1  # ...or fewer of them, if they have already taken this share of the budget.
DRIFT = 0.03  # The total changes again if training would miss its end by this share of the budget.
RECENT_STEPS = 64


@dataclass(frozen=True)
class Update:
    """What one step measured, summed over all ranks. The tensors are still on the device."""

    loss: Tensor  # []
    accuracy: Tensor  # [K], one per draft depth
    grad_norm: Tensor | float | None


class Trainer:
    def __init__(
        self,
        accelerator: Any,
        recipe: Recipe,
        objective: Objective,
        batches: Batches,
        extension: Extension | None = None,
    ) -> None:
        self.accelerator, self.settings, self.objective, self.batches = accelerator, recipe.train, objective, batches
        self.steps, self._extension = count_steps(recipe, batches.steps_per_epoch, extension), extension
        self._rate_share_when_extended = 1.0
        device, width = accelerator.device, objective.head.config.hidden_size
        dtype = matmul_dtype(recipe, device, objective.teacher.weight.dtype, width)
        self._casts_on_cpu = device.type == "cpu" and dtype == torch.bfloat16  # On a GPU, accelerate does the casts.
        optimizers, self.peak_rates = zip(*build_optimizers(objective.head, recipe, dtype))
        self._rate_names = ["muon_learning_rate" if isinstance(each, Muon) else "learning_rate" for each in optimizers]
        self._is_warm_start = recipe.head.start is not None
        self._way_out_of_divergence = _way_out_of_divergence(recipe, objective.teacher.weight.dtype)
        self._has_best = False  # whether any step's weights have been kept as the best
        self.model, *self.optimizers = accelerator.prepare(objective, *optimizers)
        self._choices: Choices = {}
        self._best_weights: dict[str, Tensor] | None = None
        self._stop, self._is_timed, self._seconds_per_point = DeferredStop(), False, 0.0
        if recipe.deepspeed.stage == 3:
            from deepspeed import zero

            for name, parameter in objective.head.named_parameters():
                if name.startswith(OUTPUT_LAYERS):  # The loss reads these directly, which ZeRO-3 would not notice.
                    zero.register_external_parameter(objective, parameter)

    def fit(
        self, folder: RunFolder, tracker: Tracker, pacer: Pacer | None = None
    ) -> tuple[dict[str, Tensor] | None, Progress]:
        """Train from the latest checkpoint to the last step, which a `pacer` may move.

        Return the weights that had the best held-out acceptance (on the first rank only), and the progress.
        """
        progress, self._best_weights = folder.load_checkpoint(self.accelerator)
        self._has_best = self._best_weights is not None
        tracker.rewind(progress.step or -1)
        self.steps = pacer.schedule.total_steps_at(progress.step) if pacer else self.steps
        self._is_timed = pacer is not None
        if not progress.step:
            with stage("Measuring the head before training"):
                tracker.log(0, self._evaluate(progress))
            # Training must beat the head that it starts from, but any step replaces random weights.
            self._has_best = self._is_warm_start
            self._best_weights = self.weights() if self._has_best else None
        elif self._extension and progress.step == self._extension.step:
            self._begin_extension(self._extension, progress)
        elif progress.curve and self._evaluation_is_due(progress):  # The run was stopped during this measurement.
            tracker.log(progress.step, self._evaluate(progress))
        self._rate_share_when_extended = progress.rate_share_when_extended
        with self._stop:
            try:
                self._take_steps(progress, folder, tracker, pacer)
            except KeyboardInterrupt:
                if self._stop.is_requested and progress.step > on_main(self.accelerator, folder.saved_step):
                    self.accelerator.step = 0  # It counts the micro-batches of the step that was dropped.
                    folder.save_checkpoint(self.accelerator, progress, self._best_weights)
                raise
        return self._best_weights if self.steps else self.weights(), progress

    def _begin_extension(self, extension: Extension, progress: Progress) -> None:
        logger.info("Extending the run from step %d to step %d, with its optimizer's state.", progress.step, self.steps)
        progress.rate_share_when_extended = progress.rate_share
        if extension.text_step == progress.step:  # More text has other held-out rows, on which the best must be found.
            progress.curve = [point for point in progress.curve if point.step < progress.step]
            self._has_best = False
            with stage("Measuring the head on the new held-out rows"):
                self._evaluate(progress)

    def _take_steps(self, progress: Progress, folder: RunFolder, tracker: Tracker, pacer: Pacer | None) -> None:
        settings = self.settings
        with stage("Training", self.steps, "step", progress.step, phase="training") as shown:
            while progress.step < self.steps:
                with spending("optimizer steps"):
                    metrics = self.step(progress.step)
                progress.rate_share = self._rate_share(progress.step)
                progress.step += 1
                if pacer:
                    self._pace(pacer, progress.step, metrics["train/tokens_per_second"])
                evaluating = self._evaluation_is_due(progress)
                try:
                    metrics |= self._evaluate(progress) if evaluating else {}
                finally:
                    if evaluating or progress.step % settings.log_every == 0:
                        tracker.log(progress.step, metrics)
                if progress.step == self.steps or progress.step % settings.save_every == 0:
                    folder.save_checkpoint(self.accelerator, progress, self._best_weights)

                held_out = f", held-out acceptance {progress.curve[-1].held_out:.2f}" if progress.curve else ""
                shown.total, shown.note = self.steps, f"loss {metrics['train/loss']:.2f}{held_out}"
                shown.update()
                if self._on_any_rank(self._stop.is_requested):
                    self._stop.is_requested = True
                    raise KeyboardInterrupt

    def _droppable(self) -> contextlib.AbstractContextManager[Any]:
        """Mark work that changes no weights, so that Ctrl-C need not wait for it. Several ranks must stop together."""
        is_alone = self.accelerator.num_processes == 1 and self.accelerator.state.deepspeed_plugin is None
        return self._stop.allowed() if is_alone else contextlib.nullcontext()

    def _evaluation_is_due(self, progress: Progress) -> bool:
        """Evaluate every train.eval_every steps and at the end, and more often if the curve would have few points."""
        steps_since_last = progress.step - (progress.curve[-1].step if progress.curve else 0)
        is_scheduled = progress.step == self.steps or progress.step % self.settings.eval_every == 0
        return steps_since_last > 0 and (is_scheduled or steps_since_last >= self.steps / self._curve_points())

    def _curve_points(self) -> int:
        """Return the number of points after step 0. Under a time budget, there are only as many as it affords.

        They are counted in tokens and not in seconds, so that a resumed run measures the same steps.
        """
        if not self._is_timed:
            return CURVE_POINTS
        batches = self.batches
        trained_tokens = self.steps * batches.training_tokens / batches.steps_per_epoch
        tokens_per_point = 2 * FORWARD_COST * int(batches.lengths[batches.held_out].sum())
        return min(CURVE_POINTS, max(FEWEST_CURVE_POINTS, int(CURVE_SHARE * trained_tokens / tokens_per_point)))

    def _evaluate(self, progress: Progress) -> dict[str, float]:
        """Add a point to the learning curve, and record whether it is the best. A tie goes to the later step."""
        started = time.perf_counter()
        with spending("learning curve"), self._droppable():
            held_out, training = self.acceptance(), self.training_acceptance()
        self._seconds_per_point = time.perf_counter() - started
        length = held_out.mean_acceptance_length
        progress.curve.append(CurvePoint(progress.step, length, training.mean_acceptance_length))
        if not self._has_best or length >= progress.best_stats.mean_acceptance_length:
            progress.set_best(progress.step, held_out)
            self._has_best = True
            if progress.step:
                self._best_weights = self.weights()
        return {
            "heldout/acceptance_length": length,
            **{f"heldout/acceptance_{at}": rate for at, rate in enumerate(held_out.acceptance_by_position)},
            "train/acceptance_length": training.mean_acceptance_length,
        }

    def _pace(self, pacer: Pacer, steps_done: int, tokens_per_second: float) -> None:
        tokens_per_step = self.batches.training_tokens / self.batches.steps_per_epoch
        evaluations_left = max(1, math.ceil(self._curve_points() * (1 - steps_done / self.steps)))
        pacer.record(steps_done, tokens_per_step / tokens_per_second, evaluations_left * self._seconds_per_point)
        self.steps = pacer.schedule.total_steps_at(steps_done)

    def step(self, step: int) -> dict[str, float]:
        """Train on the batch of this step, counted from 0, and return its metrics."""
        started = time.perf_counter()
        rate_share = self._rate_share(step)
        skipped = -self._extension.text_step % self.batches.steps_per_epoch if self._extension else 0
        indices = self.batches.indices(step + skipped)  # New text begins a new epoch, so that all of it is seen.
        update = self.update(indices, rate_share, step)
        loss, grad_norm = float(update.loss), float(update.grad_norm or 0)
        if not math.isfinite(loss + grad_norm):
            raise UserError(f"the loss or its gradient is not finite at step {step + 1}. {self._way_out_of_divergence}")
        return {
            "train/loss": loss,
            **{f"train/accuracy_{depth}": value for depth, value in enumerate(update.accuracy.tolist())},
            "train/grad_norm": grad_norm,
            **{f"train/{name}": peak * rate_share for name, peak in zip(self._rate_names, self.peak_rates)},
            "train/tokens_per_second": float(self.batches.lengths[indices].sum()) / (time.perf_counter() - started),
        }

    def _rate_share(self, step: int) -> float:
        """An extension follows the schedule of its new total, and warms up to that from the rate at which it began."""
        warmup, extension = self.settings.warmup_steps, self._extension
        share = learning_rate_share(step, self.steps, warmup, self.settings.schedule)
        if extension is None or step < extension.step:
            return share
        risen = warmup_share(step - extension.step, self.steps - extension.step, warmup)
        return min(share, self._rate_share_when_extended + risen)

    def update(self, indices: list[int], rate_share: float, step: int = 0) -> Update:
        """Take one optimizer step on these examples. Each rank runs its share of them, one micro-batch at a time."""
        accelerator = self.accelerator
        ranks, micro_batches = accelerator.num_processes, accelerator.gradient_accumulation_steps
        for optimizer, peak_rate in zip(self.optimizers, self.peak_rates):
            for group in optimizer.param_groups:
                group["lr"] = peak_rate * rate_share
        total_weights = self.objective.token_weights(self.batches.marks(indices, step)).sum((1, 2))
        own_indices = indices[accelerator.process_index :: ranks]
        loss, accuracy, grad_norm = total_weights.new_zeros(()), torch.zeros_like(total_weights), None
        moments_wait_on_host = self.objective.low_memory and accelerator.state.deepspeed_plugin is None
        if moments_wait_on_host:
            move_moments(self.optimizers, torch.device("cpu"))
        for part in range(micro_batches):
            with accelerator.accumulate(self.model):
                with self._droppable():
                    batch = self.batches.load(own_indices[part::micro_batches], step)
                    with self._autocast():
                        part_loss, part_accuracy = self.model(batch, total_weights)
                    # Gradients get averaged over ranks and micro-batches, but each loss is already a share of all.
                    accelerator.backward(part_loss * ranks * micro_batches)
                loss += part_loss.detach()
                accuracy += part_accuracy
                del batch, part_loss
                if accelerator.sync_gradients:
                    if moments_wait_on_host:
                        move_moments(self.optimizers, total_weights.device)
                    grad_norm = accelerator.clip_grad_norm_(self.objective.parameters(), self.settings.max_grad_norm)
                for optimizer in self.optimizers:  # accelerate skips both calls until the last micro-batch.
                    optimizer.step()
                    optimizer.zero_grad()
        return Update(sum_over_ranks(accelerator, loss), sum_over_ranks(accelerator, accuracy), grad_norm)

    def _on_any_rank(self, condition: bool) -> bool:
        vote = torch.tensor(float(condition), device=self.accelerator.device)
        return bool(sum_over_ranks(self.accelerator, vote))

    def acceptance(self) -> HeldOutStats:
        return self._acceptance_on(self.batches.held_out)

    def training_acceptance(self) -> HeldOutStats:
        """Measure acceptance on as many training examples as there are held-out ones."""
        return self._acceptance_on(self.batches.training[: len(self.batches.held_out)])

    def _acceptance_on(self, indices: np.ndarray) -> HeldOutStats:
        def draft(batch: TrainBatch, depth: int) -> Tensor:
            with self._autocast():
                return self.model(batch, depth=depth)

        return measure_acceptance(draft, self.objective, self.batches, indices, self._choices)

    def _autocast(self) -> contextlib.AbstractContextManager[Any]:
        return torch.autocast("cpu", torch.bfloat16) if self._casts_on_cpu else contextlib.nullcontext()

    def weights(self) -> dict[str, Tensor] | None:
        """Return a copy of the head's weights on the first rank. Under ZeRO-3 every rank must call this."""
        state = self.accelerator.get_state_dict(self.model)
        if not self.accelerator.is_main_process:
            return None
        return {name.removeprefix("head."): tensor.detach().to("cpu", copy=True) for name, tensor in state.items()}


class Pacer:
    """Decides the number of steps while they run, so that training ends when the evaluation must begin.

    The first few steps are timed, and fix the total. It changes again only if the machine's speed does, which bends the
    learning rate's decay a little. Each total is stored before it is used, so a resumed run takes the same steps.
    """

    def __init__(self, schedule: Schedule, folder: RunFolder, accelerator: Any, warmup_steps: int) -> None:
        self.schedule, self._folder, self._accelerator = schedule, folder, accelerator
        self._step_seconds: deque[float] = deque(maxlen=RECENT_STEPS)
        self._end: float | None = None  # It stays None in a resumed run whose steps were already timed.
        if schedule.deadline is not None:
            self._end = schedule.deadline - schedule.evaluation_seconds
            self.schedule = replace(schedule, training_seconds=self._end - time.monotonic())
        elif not self._has_timed_total:
            self._end = time.monotonic() + schedule.training_seconds
        if not schedule.steps:  # Any total that leaves room for the whole warm-up will do for the first step.
            self._store(0, max(TIMED_STEPS, 4 * warmup_steps))

    @property
    def _has_timed_total(self) -> bool:
        """The totals from steps 0 and 1 are provisional, because the first step includes one-off costs."""
        return any(first > 1 for first, _ in self.schedule.steps)

    def record(self, steps_done: int, step_seconds: float, other_seconds: float) -> None:
        """Record the last step's time, scaled to an average batch. Work other than steps will take `other_seconds`."""
        if self._end is None:
            return
        if steps_done > 1:
            self._step_seconds.append(step_seconds)
        seconds_left = self._end - time.monotonic() - other_seconds
        if total := on_main(self._accelerator, lambda: self._new_total(steps_done, step_seconds, seconds_left)):
            self._store(steps_done, total)

    def _new_total(self, steps_done: int, last_seconds: float, seconds_left: float) -> int | None:
        total, budget = self.schedule.total_steps_at(steps_done), self.schedule.seconds or 0
        step_seconds = statistics.fmean(self._step_seconds or [last_seconds])
        fitting_total = steps_done + max(0, round(seconds_left / step_seconds))
        if steps_done == 1:
            return max(2, fitting_total) if len(self.schedule.steps) == 1 else None
        if self._has_timed_total:
            has_drifted = abs(fitting_total - total) * step_seconds > DRIFT * budget
            return fitting_total if has_drifted and steps_done < total else None
        if steps_done < min(TIMED_STEPS, total, fitting_total) and sum(self._step_seconds) < TIMED_SHARE * budget:
            return None
        logger.info("Plan: %d steps, in the %s that are left for them.", fitting_total, duration_in_words(seconds_left))
        return fitting_total

    def _store(self, step: int, total: int) -> None:
        self.schedule = replace(self.schedule, steps=[*self.schedule.steps, [step, total]])
        on_main(self._accelerator, lambda: self._folder.save_schedule(self.schedule))


def count_steps(recipe: Recipe, steps_per_epoch: int, extension: Extension | None = None) -> int:
    if extension is not None:
        return extension.total_steps(recipe, steps_per_epoch)
    max_steps = recipe.train.max_steps
    return recipe.train.epochs * steps_per_epoch if max_steps is None else max_steps


def _way_out_of_divergence(recipe: Recipe, target_dtype: torch.dtype) -> str:
    """A run cannot resume with other learning rates, so advise a new one that reuses the text."""
    train = recipe.train
    changes = [f"train.learning_rate={train.learning_rate / 3:.2g}"]
    if recipe.uses_muon:
        changes.append(f"train.muon_learning_rate={train.muon_learning_rate / 3:.2g}")
    changes.append(f"data.cache_dir={recipe.data.cache_dir or recipe.folder / 'data'}")
    overflow = "The target may have overflowed, which dtype=float32 avoids. " if target_dtype == torch.float16 else ""
    advice = "For lower learning rates on the same text, start again in another --output with"
    return f"{overflow}{advice}: {shlex.join(changes)}"


@contextlib.contextmanager
def explaining_out_of_memory(accelerator: Any, recipe: Recipe) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        micro_batches = accelerator.gradient_accumulation_steps
        remedy = f"add --resume, with train.gradient_accumulation_steps above {micro_batches}."
        if micro_batches * accelerator.num_processes >= recipe.train.batch_size:  # Each has only one example already.
            remedy = (
                "free some memory and add --resume, or start again in another --output with a lower data.max_length."
            )
        raise UserError(
            f"training ran out of memory ({first_line(error)}). Earlier checkpoints are intact: {remedy}"
        ) from None
