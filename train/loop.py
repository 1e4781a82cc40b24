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

import torch
from torch import Tensor
from tqdm import tqdm

from ..base.errors import UserError
from ..serve.scheduling.stats import Stats
from .data.batches import Batches
from .heldout import measure_acceptance
from .objectives import Objective
from .optimizers import OUTPUT_LAYERS, build_optimizers, schedule
from .ranks import sum_over_ranks
from .recipe import Recipe
from .run_folder import Progress, RunFolder
from .tracking import Tracker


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
        optimizers, self.peak_rates = zip(*build_optimizers(objective.head, recipe))
        self.model, *self.optimizers = accelerator.prepare(objective, *optimizers)
        if recipe.deepspeed.stage == 3:
            from deepspeed import zero

            for name, parameter in objective.head.named_parameters():
                if name.startswith(OUTPUT_LAYERS):  # the loss reads these directly, which ZeRO-3 would not notice
                    zero.register_external_parameter(objective, parameter)

    def fit(self, folder: RunFolder, tracker: Tracker) -> tuple[dict[str, Tensor] | None, Stats]:
        """Returns the weights with the best held-out acceptance (on the first rank), and that acceptance."""
        accelerator, settings = self.accelerator, self.settings
        progress, best_weights = folder.load(accelerator)
        tracker.rewind(progress.step)
        if not self.steps:
            return self.weights(), self.acceptance()
        hidden = not accelerator.is_main_process
        bar = tqdm(desc="Training", total=self.steps, initial=progress.step, unit="step", disable=hidden)
        shown: dict[str, str] = {}
        with bar, _stop_requests() as stop_requested:
            while progress.step < self.steps:
                metrics = self.step(progress.step)
                progress.step += 1
                is_last = progress.step == self.steps
                stopping = self._on_any_rank(stop_requested.is_set())

                evaluating = is_last or progress.step % settings.eval_every == 0
                if evaluating:
                    stats = self.acceptance()
                    metrics |= _held_out_metrics(stats)
                    shown["acceptance"] = f"{stats.mean_acceptance_length:.2f}"
                    if _record_if_best(progress, stats):
                        best_weights = self.weights()
                if evaluating or progress.step % settings.log_every == 0:
                    tracker.log(progress.step, metrics)
                if is_last or stopping or progress.step % settings.save_every == 0:
                    folder.save(accelerator, progress, best_weights)

                bar.set_postfix(shown, loss=f"{metrics['train/loss']:.3f}", refresh=False)
                bar.update()
                if stopping:
                    raise KeyboardInterrupt(f"stopped and saved at step {progress.step}. Add --resume to go on.")
        return best_weights, progress.best_stats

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
                part_loss, part_accuracy = self.model(self.batches.load(part_indices, step), total_weights)
                # Gradients get averaged over ranks and micro-batches, but each loss is already a share of the whole.
                accelerator.backward(part_loss * ranks * micro_batches)
                loss += part_loss.detach()
                accuracy += part_accuracy
                del part_loss  # its graph holds the output layer's gradient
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
        return measure_acceptance(self.model, self.objective, self.batches)

    def weights(self) -> dict[str, Tensor] | None:
        """A whole copy of the head's weights on the first rank. Every rank must call this, for ZeRO-3's sake."""
        state = self.accelerator.get_state_dict(self.model)
        if not self.accelerator.is_main_process:
            return None
        return {name.removeprefix("head."): tensor.detach().to("cpu", copy=True) for name, tensor in state.items()}


def count_steps(recipe: Recipe, batches: Batches) -> int:
    max_steps = recipe.train.max_steps
    return recipe.train.epochs * batches.steps_per_epoch if max_steps is None else max_steps


def _held_out_metrics(stats: Stats) -> dict[str, float]:
    by_position = {f"heldout/acceptance_{at}": rate for at, rate in enumerate(stats.acceptance_by_position)}
    return {"heldout/acceptance_length": stats.mean_acceptance_length, **by_position}


def _record_if_best(progress: Progress, stats: Stats) -> bool:
    is_best = stats.mean_acceptance_length >= progress.best_stats.mean_acceptance_length
    if is_best:
        progress.best_step = progress.step
        progress.best_rounds = [stats.rounds_by_accepted[accepted] for accepted in range(stats.max_depth + 1)]
    return is_best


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
