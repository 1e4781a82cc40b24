"""The operations that the engine runs on: Triton kernels on a GPU, their PyTorch twins elsewhere."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from . import attention, layers, matmul, sampling
from .rows import Rows


@dataclass(frozen=True)
class Kernels:
    """Each operation is specified by its twin's docstring."""

    pack_linear: Callable[..., matmul.Linear]
    add_norm: Callable[[Tensor, Tensor | None, Tensor, float], tuple[Tensor, Tensor]]
    rotate_and_store: Callable[..., Tensor]
    swiglu: Callable[[Tensor], Tensor]
    plan_attention: Callable[[Rows], attention.Attend]
    move_slots: Callable[[Tensor, Tensor, Tensor], None]
    add_noise: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]
    sample: Callable[[Tensor, sampling.Sampling, Tensor], Tensor]
    log_normalizer: Callable[[Tensor], Tensor]
    follow_matches: Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


def torch_kernels() -> Kernels:
    return Kernels(
        matmul.pack_linear,
        layers.add_norm,
        layers.rotate_and_store,
        layers.swiglu,
        attention.plan_attention,
        layers.move_slots,
        sampling.add_noise,
        sampling.sample,
        sampling.log_normalizer,
        sampling.follow_matches,
    )


def triton_kernels() -> Kernels:
    from . import attention_triton, layers_triton, matmul_triton, sampling_triton

    return Kernels(
        matmul_triton.pack_linear,
        layers_triton.add_norm,
        layers_triton.rotate_and_store,
        layers_triton.swiglu,
        attention_triton.plan_attention,
        layers_triton.move_slots,
        sampling_triton.add_noise,
        sampling_triton.sample,
        sampling_triton.log_normalizer,
        sampling_triton.follow_matches,
    )


def kernels_for(device: torch.device, choice: str = "auto") -> Kernels:
    return triton_kernels() if device.type == "cuda" and choice == "auto" else torch_kernels()
