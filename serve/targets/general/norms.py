"""Recognising a family's RMS norms by what they compute, so that one kernel can stand in for each."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ....kernels.interface import Kernels

LIMITS = {2: 0.01, 4: 1e-6, 8: 1e-6}  # on the relative error, by the size of the dtype; families compute in float32


@dataclass(frozen=True)
class KernelNorm:
    kernels: Kernels
    weight: Tensor
    eps: float

    def __call__(self, x: Tensor) -> Tensor:
        return self.kernels.add_norm(x.reshape(-1, x.shape[-1]), None, self.weight, self.eps)[0].view(x.shape)


def as_rms_norm(module: Any, width: int, dtype: torch.dtype) -> tuple[Tensor, float] | None:
    """The weight and epsilon that make `module` rms_norm(x) * weight, if any do. Gemma stores weight - 1."""
    eps = getattr(module, "variance_epsilon", None) or getattr(module, "eps", None)
    stored, wide = getattr(module, "weight", None), torch.promote_types(dtype, torch.float32)
    if not isinstance(eps, float) or (stored is not None and stored.shape != (width,)):
        return None
    # A ramp shows up a norm that centres or groups its input, and the small row one that places epsilon elsewhere.
    x = (torch.tensor([[1.0], [eps**0.5]]) * torch.linspace(-1, 3, width)).to(dtype)
    try:
        expected = module(x)
    except (RuntimeError, IndexError, ValueError):  # it wants other dimensions
        return None
    if expected.shape != x.shape or expected.dtype != dtype:
        return None
    weights = [torch.ones(width, dtype=wide)] if stored is None else [stored.data.to(wide), stored.data.to(wide) + 1]

    def error(weight: Tensor) -> float:
        found = torch.rms_norm(x.to(wide), (width,), weight, eps)
        return float(((found - expected).norm(dim=1) / found.norm(dim=1)).nan_to_num(1).max())

    best = min(weights, key=error)
    return (best, eps) if error(best) <= LIMITS[dtype.itemsize] else None
