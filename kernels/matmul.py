"""Linear layers for the CPU, with weights packed once.

F.linear repacks its weight on every call with more than a few rows, so verifying four nodes would cost twice a
plain step. The packing operators are private to PyTorch and absent from some builds, hence the fallbacks.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

Linear = Callable[[Tensor], Tensor]  # [T, in] -> [T, out]


def pack_linear(weight: Tensor, bias: Tensor | None = None, *, logits: bool = False, exact: bool = True) -> Linear:
    """y = x @ weight.T + bias. `logits` asks for at least float32 out; `exact=False` lets weights be rounded."""
    if weight.dtype == torch.float32:
        return _pack_halves(weight, bias, exact) or _pack_onednn(weight, bias) or (lambda x: F.linear(x, weight, bias))
    if logits and weight.dtype != torch.float64:
        return lambda x: F.linear(x, weight, bias).float()
    return lambda x: F.linear(x, weight, bias)


def _pack_halves(weight: Tensor, bias: Tensor | None, exact: bool) -> Linear | None:
    """Float32 arithmetic on weights stored in 16 bits, which halves the memory that a step reads.

    Weights that came from a 16-bit checkpoint fit; the test is that they move less than float32 rounding would.
    """
    if "fbgemm" not in torch.backends.quantized.supported_engines:
        return None
    allowed = 2.0**-24 if exact else 2.0**-10
    if not torch.dist(weight.half().float(), weight) <= allowed * weight.norm():
        return None
    try:
        packed = torch.ops.quantized.linear_prepack_fp16(weight, bias)
        multiply = torch.ops.quantized.linear_dynamic_fp16.default._op  # skips a scan of the arguments
    except (AttributeError, RuntimeError):
        return None
    return lambda x: multiply(x, packed)


def _pack_onednn(weight: Tensor, bias: Tensor | None) -> Linear | None:
    try:
        packed = torch.ops.mkldnn._reorder_linear_weight(weight, 4)
        multiply = torch.ops.mkldnn._linear_pointwise.default
    except (AttributeError, RuntimeError):
        return None

    def linear(x: Tensor) -> Tensor:
        # oneDNN keeps a kernel for every row count it meets, hundreds of MiB in all. Allow eight per doubling.
        rows = x.shape[-2]
        padding = -rows % (1 << max(rows.bit_length() - 4, 0))
        return multiply(F.pad(x, (0, 0, 0, padding)) if padding else x, packed, bias, "none", [], "")[..., :rows, :]

    return linear
