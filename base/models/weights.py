"""The forms in which a matrix reaches the kernels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .eight_bit import EightBit
from .schemes import Quantized


@dataclass(frozen=True)
class Segments:
    """A matrix whose rows are in several forms, as when a GGUF file has q and k in Q4_K but v in Q6_K."""

    parts: Sequence[Tensor | Quantized]

    @property
    def shape(self) -> torch.Size:
        return torch.Size((sum(part.shape[0] for part in self.parts), self.parts[0].shape[1]))

    @property
    def device(self) -> torch.device:
        return self.parts[0].device

    @property
    def dtype(self) -> torch.dtype:
        return self.parts[0].dtype

    def widen(self) -> Tensor:
        return torch.cat([widened(part) for part in self.parts])

    def to(self, device: torch.device) -> Segments:
        return Segments([part.to(device) for part in self.parts])


Weight = Tensor | EightBit | Quantized | Segments


def widened(weight: Weight) -> Tensor:
    return weight if isinstance(weight, Tensor) else weight.widen()


def join_rows(parts: Sequence[Tensor | Quantized]) -> Tensor | Quantized | Segments:
    """Make one matrix of the rows of `parts`, in as few segments as their forms allow."""
    runs: list[list] = []
    for part in parts:
        if runs and getattr(runs[-1][0], "scheme", None) == getattr(part, "scheme", None):
            runs[-1].append(part)
        else:
            runs.append([part])
    joined = [torch.cat(run) if isinstance(run[0], Tensor) else Quantized.join(run) for run in runs]
    return joined[0] if len(joined) == 1 else Segments(joined)
