"""The number formats in which a target runs."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from ...base.errors import UserError
from ...kernels.interface import Kernels


@dataclass(frozen=True)
class Precision:
    """The dtypes of a target's weights, activations and KV cache."""

    weights: torch.dtype  # the engine's dtype, to which quantized weights dequantize
    activations: torch.dtype  # the dtype of the tensors between kernels
    kv_cache: torch.dtype
    integer_inputs: bool = False  # whether matmuls round their inputs to 8 bits

    @staticmethod
    def of(dtype: torch.dtype) -> Precision:
        return Precision(dtype, dtype, dtype)

    @staticmethod
    def choose(dtype: torch.dtype, kv_cache_dtype: str, kernels: Kernels, uses_schemes: bool) -> Precision:
        """Choose the formats for these kernels.

        The C kernels keep activations in float32, and round only a matmul's inputs and the KV cache. With integer
        arithmetic, "auto" gives a float16 KV cache, as in llama.cpp.
        """
        integer_inputs = uses_schemes and kernels.rounds_inputs
        usual_kv = torch.float16 if integer_inputs and dtype == torch.float32 else dtype
        kv_cache = usual_kv if kv_cache_dtype == "auto" else getattr(torch, kv_cache_dtype)
        return Precision(dtype, torch.float32 if kernels.rounds_inputs else dtype, kv_cache, integer_inputs)

    @property
    def is_reduced(self) -> bool:
        """Return whether anything that depends on the input is rounded to 16 bits or fewer."""
        return self.integer_inputs or 2 in (self.weights.itemsize, self.kv_cache.itemsize)


def check_kv_cache_dtype(name: str, dtype: torch.dtype, device: torch.device) -> None:
    if device.type != "cpu" and name != "auto" and getattr(torch, name) != dtype:
        raise UserError(f"on a GPU, the KV cache has the engine's dtype. Drop kv_cache_dtype, or set dtype={name} too.")
