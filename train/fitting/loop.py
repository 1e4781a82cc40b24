"""The one training loop."""

from __future__ import annotations

import contextlib
import math
import signal
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...base.errors import UserError
from ...base.stats import Stats
from ...serve.evaluation.report import CurvePoint
from ..data.batches import Batches, TrainBatch
from ..objectives import Objective
from ..planning.schedule import Pacer
from ..progress import stage
from ..ranks import matmul_dtype, sum_over_ranks
from ..recipe import Recipe
from ..state.run_folder import Progress, RunFolder
from ..tracking import Tracker
from .curve import POINTS
from .held_out import Choices, measure_acceptance
from .optimizers import OUTPUT_LAYERS, build_optimizers, schedule


@dataclass(frozen=True)
class Update:
    """What one step measured, over all ranks. Still on the device."""

    loss: Tensor  # []
    accuracy: Tensor  # [K] by depth
    grad_norm: Tensor | float | None


class Trainer:
    def __init__(self, accelerator: Any, recipe: Recipe, objective: Objective, batches: Batches) -> None:
        self.accelerator, self.settings, self.objective, self.batches = accelerator, recipe.train, objective, batches
        self.steps = count_steps(recipe, batches)
        device, width = accelerator.device, objective.head.config.hidden_size
        dtype = matmul_dtype(recipe, device, batches.teacher.weight.dtype, width)
        self._casts_on_cpu = device.type == "cpu" and dtype == torch.bfloat16  # on a GPU, accelerate sees to it
        optimizers, self.peak_rates = zip(*build_optimizers(objective.head, recipe, dtype))
        self.model, *self.optimizers = accelerator.prepare(objective, *optimizers)
        self._choices: Choices = {}
        if recipe.deepspeed.stage == 3:
            from deepspeed import zero

            for name, parameter in objective.head.named_parameters():
                if name.startswith(OUTPUT_LAYERS):  # the loss reads these directly, which ZeRO-3 would not notice
                    zero.register_external_parameter(objective, parameter)

    def fit(
        self, folder: RunFolder, tracker: Tracker, pacer: Pacer | None = None
    ) -> tuple[dict[str, Tensor] | None, Progress]:
        """Returns the weights with the best held-out acceptance (on the first rank). A `pacer` decides the steps."""
        accelerator, settings = self.accelerator, self.settings
        progress, best_weights = folder.load(accelerator)
        tracker.rewind(progress.step or -1)
        self.steps = pacer.total_at(progress.step) if pacer else self.steps
        with stage("Training", self.steps, "step", progress.step) as shown, _stop_requests() as stop_requested:
            started = time.perf_counter()
            if not progress.step:
                tracker.log(0, self._evaluate(progress))
            evaluation_seconds = time.perf_counter() - started
            while progress.step < self.steps:
                metrics = self.step(progress.step)
                progress.step += 1
                if pacer:
                    self._pace(pacer, progress, metrics["train/tokens_per_second"], evaluation_seconds)
                is_last = progress.step == self.steps
                stopping = self._on_any_rank(stop_requested.is_set())

                if evaluating := is_last or self._is_due(progress):
                    started = time.perf_counter()
                    metrics |= self._evaluate(progress)
                    if progress.best_step == progress.step:
                        best_weights = self.weights()
                    evaluation_seconds = time.perf_counter() - started
                if evaluating or progress.step % settings.log_every == 0:
                    tracker.log(progress.step, metrics)
                if is_last or stopping or progress.step % settings.save_every == 0:
                    folder.save(accelerator, progress, best_weights)

                held_out = f", held-out acceptance {progress.curve[-1].held_out:.2f}" if progress.curve else ""
                shown.total, shown.note = self.steps, f"loss {metrics['train/loss']:.2f}{held_out}"
                shown.update()
                if stopping:
                    raise KeyboardInterrupt(f"stopped and saved at step {progress.step}. Add --resume to go on.")
        return best_weights if self.steps else self.weights(), progress

    def _is_due(self, progress: Progress) -> bool:
        """Every train.eval_every steps, and often enough to draw a curve."""
        since_last = progress.step - (progress.curve[-1].step if progress.curve else 0)
        return progress.step % self.settings.eval_every == 0 or since_last >= self.steps / POINTS

    def _evaluate(self, progress: Progress) -> dict[str, float]:
        """Add a point to the curve, and note if it is the best. Step 0 counts only if no other follows."""
        held_out, training = self.acceptance(), self.training_acceptance()
        length = held_out.mean_acceptance_length
        progress.curve.append(CurvePoint(progress.step, length, training.mean_acceptance_length))
        if not progress.best_step or length >= progress.best_stats.mean_acceptance_length:
            progress.best_step = progress.step
            progress.best_rounds = [held_out.rounds_by_accepted[count] for count in range(held_out.max_depth + 1)]
        return {
            "heldout/acceptance_length": length,
            **{f"heldout/acceptance_{at}": rate for at, rate in enumerate(held_out.acceptance_by_position)},
            "train/acceptance_length": training.mean_acceptance_length,
        }

    def _pace(self, pacer: Pacer, progress: Progress, tokens_per_second: float, evaluation_seconds: float) -> None:
        batches = self.batches
        tokens_a_step = float(batches.lengths[batches.training].sum()) / batches.steps_per_epoch
        evaluations_left = max(1, math.ceil(POINTS * (1 - progress.step / self.steps)))
        pacer.record(progress.step, tokens_a_step / tokens_per_second, evaluations_left * evaluation_seconds)
        self.steps = pacer.total_at(progress.step)

    def step(self, step: int) -> dict[str, float]:
        """Train on the batch of this step, counted from 0, and return its metrics."""
        started = time.perf_counter()
        rate_share = schedule(step, self.steps, self.settings.warmup_steps)
        indices = self.batches.indices(step)
        update = self.update(indices, rate_share, step)
        loss, grad_norm = float(update.loss), float(update.grad_norm or 0)
        if not math.isfinite(loss + grad_norm):
            raise UserError(
                f"the loss or its gradient is not finite at step {step + 1}. Earlier checkpoints are intact. "
                "Lower the learning rates, or avoid dtype=float16."
            )
        return {
            "train/loss": loss,
            **{f"train/accuracy_{depth}": value for depth, value in enumerate(update.accuracy.tolist())},
            "train/grad_norm": grad_norm,
            "train/learning_rate": self.peak_rates[0] * rate_share,
            "train/tokens_per_second": float(self.batches.lengths[indices].sum()) / (time.perf_counter() - started),
        }

    def update(self, indices: list[int], rate_share: float, step: int = 0) -> Update:
        """One optimizer step on these examples. Each rank takes its share of them, a micro-batch at a time."""
        accelerator = self.accelerator
        ranks, micro_batches = accelerator.num_processes, accelerator.gradient_accumulation_steps
        for optimizer, peak_rate in zip(self.optimizers, self.peak_rates):
            for group in optimizer.param_groups:
                group["lr"] = peak_rate * rate_share
        total_weights = self.objective.token_weights(self.batches.marks(indices)).sum((1, 2))
        own_indices = indices[accelerator.process_index :: ranks]
        loss, accuracy, grad_norm = total_weights.new_zeros(()), torch.zeros_like(total_weights), None
        for part in range(micro_batches):
            with accelerator.accumulate(self.model):
                part_indices = own_indices[part::micro_batches]
                batch = self.batches.load(part_indices, step)
                with self._autocast():
                    part_loss, part_accuracy = self.model(batch, total_weights)
                # Gradients get averaged over ranks and micro-batches, but each loss is already a share of the whole.
                accelerator.backward(part_loss * ranks * micro_batches)
                loss += part_loss.detach()
                accuracy += part_accuracy
                del batch, part_loss  # whose graph holds the output layer's gradient
                if accelerator.sync_gradients:
                    grad_norm = accelerator.clip_grad_norm_(self.objective.parameters(), self.settings.max_grad_norm)
                for optimizer in self.optimizers:  # accelerate skips both until the last micro-batch
                    optimizer.step()
                    optimizer.zero_grad()
        return Update(sum_over_ranks(accelerator, loss), sum_over_ranks(accelerator, accuracy), grad_norm)

    def _on_any_rank(self, condition: bool) -> bool:
        vote = torch.tensor(float(condition), device=self.accelerator.device)
        return bool(sum_over_ranks(self.accelerator, vote))

    def acceptance(self) -> Stats:
        return self._acceptance_on(self.batches.held_out)

    def training_acceptance(self) -> Stats:
        """On as many training rows as there are held-out ones."""
        return self._acceptance_on(self.batches.training[: len(self.batches.held_out)])

    def _acceptance_on(self, indices: np.ndarray) -> Stats:
        def draft(batch: TrainBatch, depth: int) -> Tensor:
            with self._autocast():
                return self.model(batch, depth=depth)

        return measure_acceptance(draft, self.objective, self.batches, indices, self._choices)

    def _autocast(self) -> contextlib.AbstractContextManager[Any]:
        return torch.autocast("cpu", torch.bfloat16) if self._casts_on_cpu else contextlib.nullcontext()

    def weights(self) -> dict[str, Tensor] | None:
        """A whole copy of the head's weights on the first rank. Every rank must call this, for ZeRO-3's sake."""
        state = self.accelerator.get_state_dict(self.model)
        if not self.accelerator.is_main_process:
            return None
        return {name.removeprefix("head."): tensor.detach().to("cpu", copy=True) for name, tensor in state.items()}


def count_steps(recipe: Recipe, batches: Batches) -> int:
    max_steps = recipe.train.max_steps
    return recipe.train.epochs * batches.steps_per_epoch if max_steps is None else max_steps


@contextlib.contextmanager
def _stop_requests() -> Iterator[threading.Event]:
    """Turns Ctrl-C and SIGTERM into an event, so that the step can end and be saved."""
    event, previous = threading.Event(), {}
    if threading.current_thread() is threading.main_thread():
        previous = {number: signal.signal(number, lambda *_: event.set()) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield event
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
