"""The optimizers and their learning rates. Muon trains the head's inner matrices, and AdamW trains the rest."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ...heads.modules import Head
from ..recipe import Recipe, TrainRecipe

OUTPUT_LAYERS = ("lm_head", "markov_head", "confidence_head")


class Muon(torch.optim.Optimizer):
    """Steps along the Nesterov momentum, orthogonalised and scaled to the size of an AdamW step.

    Its matmuls run in `dtype`. torch.optim.Muon always uses bfloat16, which is about 50 times slower than float32 on
    most CPUs. With train.muon_rows, a matrix is cut along its shorter side, and each part is orthogonalised on its own.
    The cost is in proportion to that side.
    """

    def __init__(self, parameters: Iterable[Tensor], train: TrainRecipe, dtype: torch.dtype) -> None:
        self.dtype, self.momentum, self.most_rows = dtype, train.muon_momentum, train.muon_rows
        super().__init__(parameters, {"lr": train.muon_learning_rate, "weight_decay": train.weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for matrix in group["params"]:
                if "velocity" not in self.state[matrix]:
                    self.state[matrix]["velocity"] = torch.zeros_like(matrix)
                velocity = self.state[matrix]["velocity"]
                velocity.lerp_(matrix.grad, 1 - self.momentum)
                direction = _orthogonalise(matrix.grad.lerp(velocity, self.momentum), self.dtype, self.most_rows)
                matrix.mul_(1 - group["lr"] * group["weight_decay"])
                matrix.add_(direction, alpha=-group["lr"] * 0.2 * max(matrix.shape) ** 0.5)


def _orthogonalise(matrix: Tensor, dtype: torch.dtype, most_rows: int | None) -> Tensor:
    is_tall = matrix.shape[0] > matrix.shape[1]
    wide = matrix.T if is_tall else matrix
    parts = [_newton_schulz(part, dtype) for part in wide.tensor_split(math.ceil(len(wide) / (most_rows or len(wide))))]
    whole = parts[0] if len(parts) == 1 else torch.cat(parts)
    return whole.T if is_tall else whole


def _newton_schulz(wide: Tensor, dtype: torch.dtype) -> Tensor:
    """Push every singular value towards 1 in five steps."""
    x = (wide / wide.norm().clamp(min=1e-12)).to(dtype)
    for _ in range(5):
        gram = x @ x.T
        polynomial = torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        x = torch.addmm(x, polynomial, x, beta=3.4445)  # A singular value s becomes 3.4445 s - 4.775 s³ + 2.0315 s⁵.
    return x


def is_for_muon(name: str, parameter: Tensor, recipe: Recipe) -> bool:
    return recipe.uses_muon and parameter.ndim == 2 and not name.startswith(OUTPUT_LAYERS)


def move_moments(optimizers: Iterable[Any], device: torch.device) -> None:
    """Move the optimizers' moments, which only their own step reads, to `device`."""
    for optimizer in optimizers:
        for state in optimizer.state.values():
            for name in [name for name, value in state.items() if isinstance(value, Tensor) and value.ndim]:
                state[name] = state[name].to(device)


def build_optimizers(head: Head, recipe: Recipe, dtype: torch.dtype) -> list[tuple[torch.optim.Optimizer, float]]:
    """Return each optimizer with its peak learning rate."""
    train = recipe.train
    trained = {name: parameter for name, parameter in head.named_parameters() if parameter.requires_grad}
    for_muon: list[Tensor] = []
    for_adamw: list[Tensor] = []
    for name, parameter in trained.items():
        (for_muon if is_for_muon(name, parameter, recipe) else for_adamw).append(parameter)
    optimizers: list[tuple[torch.optim.Optimizer, float]] = []
    if for_adamw:
        adamw = torch.optim.AdamW(
            for_adamw, train.learning_rate, betas=(0.9, 0.95), weight_decay=0, fused=not recipe.deepspeed.stage
        )
        optimizers.append((adamw, train.learning_rate))
    if for_muon:
        muon = Muon(for_muon, train, dtype)
        optimizers.append((muon, train.muon_learning_rate))
    return optimizers
