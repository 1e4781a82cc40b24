"""The output layer, with whatever scales and cap the family applies around it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ....kernels.interface import Kernels
from ....kernels.records import Linear

TINY, HUGE = 2.0**-20, 2.0**40


@dataclass(frozen=True)
class OutputLayer:
    """logits = cap * tanh(scale * linear(hidden) / cap); with a cap of 0, just the scaled product."""

    kernels: Kernels
    linear: Linear
    scale: float
    cap: float

    def __call__(self, hidden: Tensor) -> Tensor:
        logits = self.linear(hidden)
        if self.cap:
            return self.kernels.activate("tanh", logits.mul_(self.scale / self.cap)).mul_(self.cap)
        return logits if self.scale == 1 else logits.mul_(self.scale)


def measure_input_scale(model: Any, decoder: Any) -> float:
    """The factor between the decoder's final state and the output layer's input. It is 1 for most families."""
    states: list[Tensor] = []
    with (
        decoder.register_forward_hook(lambda _, __, output: states.append(output[0])),
        model.get_output_embeddings().register_forward_pre_hook(lambda _, inputs: states.append(inputs[0])),
    ):
        model(torch.arange(2)[None], use_cache=False)
    final, scaled = states[0].double().norm(), states[-1].double().norm()
    return float((scaled / final).nan_to_num(1))


def measure_scale_and_cap(model: Any) -> tuple[float, float]:
    """Families name these in many ways, so a tiny and a huge logit are planted, and read back from the model."""

    def plant(_: Any, __: Any, logits: Tensor) -> Tensor:
        planted = torch.zeros_like(logits, dtype=torch.float32)
        planted[..., 0], planted[..., 1] = TINY, HUGE
        return planted

    with model.get_output_embeddings().register_forward_hook(plant):
        tiny, huge = model(torch.ones(1, 1, dtype=torch.long), use_cache=False).logits[0, 0, :2].tolist()
    scale = tiny / TINY
    return scale, huge if huge < scale * HUGE / 2 else 0.0
