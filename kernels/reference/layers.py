"""The small operations of a decoder layer, in PyTorch."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ..rows import Rows

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "exp": torch.exp,
    "gelu": F.gelu,
    "softplus": F.softplus,
    "log": torch.log,
    "cos": torch.cos,
    "sin": torch.sin,
}


def add_norm(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Return rms_norm(x + residual) * weight and x + residual, both [T, H]. `weight` may have a wider dtype."""
    total = x if residual is None else x + residual
    return torch.rms_norm(total.to(weight.dtype), weight.shape, weight, eps).to(x.dtype), total


def activate(name: str, x: Tensor) -> Tensor:
    """Apply one of ACTIVATIONS. On a CPU, PyTorch's versions round the last few elements of a tensor differently."""
    return ACTIVATIONS[name](x)


def row_sum(x: Tensor) -> Tensor:
    """Sum each row of `x` [T, width], in at least float32."""
    return x.sum(1, dtype=torch.promote_types(x.dtype, torch.float32))


def swiglu(gate_up: Tensor) -> Tensor:
    """Return silu(gate) * up [T, I], for the two halves of `gate_up` [T, 2 * I]."""
    gate, up = gate_up.chunk(2, -1)
    return F.silu(gate).mul_(up)


def rotate(x: Tensor, angles: Tensor, out: Tensor | None = None) -> Tensor:
    """Apply the rotary embedding to `x` [..., D].

    `angles` [..., 2, D] holds the cosines, and then the sines with their first half negated.
    """
    cos, sin = angles.unbind(-2)
    return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, -1), sin, out=out)


def rotate_and_store(
    qkv: Tensor, angles: Tensor, cache: Tensor, rows: Rows, norm: Tensor | None = None, eps: float = 0.0
) -> Tensor:
    """Rotate queries and keys, write keys and values to `rows.slots`, and return the queries [T, num_q_heads, D].

    `qkv` is [T, (num_q_heads + 2 * num_kv_heads) * D] and may be overwritten; `angles` is the rotary table.
    If `norm` [num_q_heads + num_kv_heads, D] is given, each query and key gets an RMS norm before it is rotated.
    """
    _, _, num_kv_heads, size = cache.shape
    qkv = qkv.view(qkv.shape[0], -1, size)
    qk = qkv[:, :-num_kv_heads]
    normed = qk if norm is None else torch.rms_norm(qk, (size,), None, eps) * norm
    rotate(normed, angles[rows.positions], out=qk)
    cache.flatten(1, 2).index_copy_(0, rows.slots, round_for_cache(qkv[:, -2 * num_kv_heads :], cache.dtype))
    return qkv[:, : -2 * num_kv_heads]


def round_for_cache(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Convert keys or values to the KV cache's dtype. Those beyond float16's range become its largest number."""
    if dtype == torch.float16 and x.dtype != dtype:
        x = x.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
    return x.to(dtype)


def move_slots(caches: Tensor, sources: Tensor, destinations: Tensor, counts: Tensor) -> None:
    """Copy slots in every layer of `caches` [layers, S, ...].

    `sources` and `destinations` are [B, K], and only each row's first `counts` [B] columns move. They may overlap,
    provided no column reads what an earlier one writes.
    """
    columns = torch.arange(sources.shape[1], device=sources.device)
    moved = (sources != destinations) & (columns < counts[:, None])
    if moved.any():
        caches.index_copy_(1, destinations[moved], caches.index_select(1, sources[moved]))
