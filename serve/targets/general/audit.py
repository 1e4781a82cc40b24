"""Watching one pass for whatever still runs in PyTorch, to declare whether the target is exact and can be replayed."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# These move, choose or make numbers, or round each one as IEEE 754 says.
_EXACT = {
    "empty", "empty_like", "new_empty", "zeros", "zeros_like", "new_zeros", "ones", "ones_like", "new_ones", "full",
    "full_like", "fill", "zero", "arange", "scalar_tensor", "lift_fresh", "_unsafe_view", "clone", "copy", "_to_copy",
    "cat", "stack", "repeat", "constant_pad_nd", "embedding", "index", "index_select", "index_copy", "gather",
    "scatter", "masked_fill", "where", "topk", "sort", "max", "amax", "min", "amin", "maximum", "minimum", "clamp",
    "clamp_min", "clamp_max", "relu", "abs", "neg", "floor", "add", "sub", "rsub", "mul", "div", "reciprocal", "sqrt",
    "rsqrt",
}  # fmt: skip
_EXACT_POWERS = (2, 3, 0.5, -0.5, -1)  # which PyTorch computes with the operations above
_HOST_READS = {"item", "tolist", "numpy", "nonzero", "__bool__", "__int__", "__float__", "__index__", "__contains__"}


class Arithmetic(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.inexact: set[str] = set()  # operations whose result for a row may depend on the other rows

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out = function(*args, **kwargs or {})
        floats = [x for x in tree_leaves(out) if isinstance(x, Tensor) and (x.is_floating_point() or x.is_complex())]
        name = function.overloadpacket.__name__.removesuffix("_")
        if floats and not function.is_view and not _is_exact(name, function, args, kwargs or {}, floats[0]):
            self.inexact.add(name)
        return out


def _is_exact(name: str, function: Any, args: Any, kwargs: dict[str, Any], out: Tensor) -> bool:
    if not out.is_cpu and torch.Tag.pointwise in function.tags:  # a GPU runs the same code for every element
        return True
    if name == "pow":
        return not isinstance(args[1], Tensor) and args[1] in _EXACT_POWERS
    if name in ("mm", "bmm"):
        return args[0].shape[-1] == 1  # an outer product adds nothing up
    return name in _EXACT and not out.is_complex() and kwargs.get("alpha", 1) == 1


class HostReads(TorchFunctionMode):
    """A pass that looks at its tensors' values cannot be replayed."""

    found = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.found |= getattr(function, "__name__", "") in _HOST_READS
        return function(*args, **kwargs or {})
