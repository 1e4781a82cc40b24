"""The one training loop."""

from __future__ import annotations

import contextlib
import math
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from ..base.errors import UserError
from ..serve.scheduling.stats import Stats
from .data.batches import Batches
from .heldout import measure_acceptance
from .objective import Objective
from .optimizers import build_optimizers, schedule
from .ranks import total
from .recipe import Recipe
from .run_folder import RunFolder
from .tracking import Tracker


class Trainer:
    def __init__(self, accelerator: Any, recipe: Recipe, objective: Objective, batches: Batches) -> None:
        self.accelerator, self.settings, self.objective, self.batches = accelerator, recipe.train, objective, batches
        by_epochs = self.settings.epochs * batches.steps_per_epoch
        self.steps = by_epochs if self.settings.max_steps is None else self.settings.max_steps
        optimizers, self.rates = zip(*build_optimizers(objective.head, recipe))
        self.model, *self.optimizers = accelerator.prepare(objective, *optimizers)
        if recipe.deepspeed.stage == 3:
            from deepspeed import zero

            for name, parameter in objective.head.named_parameters():
                if name.startswith("lm_head"):  # the loss reads these directly, which ZeRO-3 would not notice
                    zero.register_external_parameter(objective, parameter)

    def fit(self, folder: RunFolder, tracker: Tracker) -> tuple[dict[str, Tensor] | None, Stats]:
        """Returns the weights with the best held-out acceptance (on the first rank), and that acceptance."""
        accelerator, settings = self.accelerator, self.settings
        progress, best = folder.load(accelerator)
        tracker.rewind(progress.step)
        if not self.steps:
            return self.weights(), self.acceptance()
        bar = tqdm(
            desc="Training",
            total=self.steps,
            initial=progress.step,
            unit="step",
            disable=not accelerator.is_main_process,
        )
        shown: dict[str, str] = {}
        with bar, _stop_requests() as stop_requested:
            while progress.step < self.steps:
                metrics = self.step(progress.step)
                progress.step += 1
                last = progress.step == self.steps
                stopping = bool(
                    total(accelerator, torch.tensor(float(stop_requested.is_set()), device=accelerator.device))
                )
                evaluating = last or progress.step % settings.eval_every == 0
                if evaluating:
                    stats = self.acceptance()
                    metrics["heldout/acceptance_length"] = stats.mean_acceptance_length
                    metrics |= {
                        f"heldout/acceptance_{at}": rate for at, rate in enumerate(stats.acceptance_by_position)
                    }
                    shown["acceptance"] = f"{stats.mean_acceptance_length:.2f}"
                    if stats.mean_acceptance_length >= progress.best_stats.mean_acceptance_length:
                        progress.best_rounds = [stats.rounds_by_accepted[n] for n in range(stats.max_depth + 1)]
                        progress.best_step, best = progress.step, self.weights()
                if evaluating or progress.step % settings.log_every == 0:
                    tracker.log(progress.step, metrics)
                if last or stopping or progress.step % settings.save_every == 0:
                    folder.save(accelerator, progress, best)
                bar.set_postfix(shown, loss=f"{metrics['train/loss']:.3f}", refresh=False)
                bar.update()
                if stopping:
                    raise KeyboardInterrupt(f"stopped and saved at step {progress.step}. Add --resume to go on.")
        return best, progress.best_stats

    def step(self, step: int) -> dict[str, float]:
        accelerator, settings, started = self.accelerator, self.settings, time.perf_counter()
        share = schedule(step, self.steps, settings.warmup_steps)
        for optimizer, rate in zip(self.optimizers, self.rates):
            for group in optimizer.param_groups:
                group["lr"] = rate * share
        indices = self.batches.indices(step)
        totals = self.objective.weights(self.batches.marks(indices)).sum((1, 2))  # over all ranks
        mine, parts = (
            indices[accelerator.process_index :: accelerator.num_processes],
            settings.gradient_accumulation_steps,
        )
        sums, norm = totals.new_zeros(1 + len(totals)), None
        for part in range(parts):
            with accelerator.accumulate(self.model):
                loss, hits = self.model(self.batches.load(mine[part::parts]), totals)
                # Gradients get averaged over ranks and parts, but each loss is already a share of the whole.
                accelerator.backward(loss * accelerator.num_processes * parts)
                sums += torch.cat((loss.detach()[None], hits))
                if accelerator.sync_gradients:
                    norm = accelerator.clip_grad_norm_(self.objective.parameters(), settings.max_grad_norm)
                for optimizer in self.optimizers:
                    optimizer.step()
                    optimizer.zero_grad()
        loss_value, *accuracy = total(accelerator, sums).tolist()
        if not math.isfinite(loss_value + float(norm or 0)):
            raise UserError(
                f"the loss or its gradient is not finite at step {step + 1}. Earlier checkpoints are intact. "
                "Lower the learning rates, or avoid dtype=float16."
            )
        return {
            "train/loss": loss_value,
            **{f"train/accuracy_{depth}": value for depth, value in enumerate(accuracy)},
            "train/grad_norm": float(norm or 0),
            "train/learning_rate": self.rates[0] * share,
            "train/tokens_per_second": float(self.batches.lengths[indices].sum()) / (time.perf_counter() - started),
        }

    def acceptance(self) -> Stats:
        return measure_acceptance(self.model, self.objective, self.batches)

    def weights(self) -> dict[str, Tensor] | None:
        """A whole copy of the head's weights on the first rank. Every rank must call this, for ZeRO-3's sake."""
        state = self.accelerator.get_state_dict(self.model)
        if not self.accelerator.is_main_process:
            return None
        return {name.removeprefix("head."): tensor.detach().to("cpu", copy=True) for name, tensor in state.items()}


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
