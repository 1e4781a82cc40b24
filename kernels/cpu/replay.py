"""The CPU's equivalent of a CUDA graph: a function is recorded once, and then replayed without Python.

A step streams all the weights through the CPU's caches, so any Python after it runs with cold caches. Replaying a round
takes one call into C, whereas running it takes hundreds of calls into PyTorch.

As with a CUDA graph, the function must not read its tensors' values on the host, and new inputs are written in place.
"""

from __future__ import annotations

import enum
import itertools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from .calls import Struct, make_call, recorder, runner

T = TypeVar("T")
Operation = enum.IntEnum(
    "Operation", "COPY GATHER SCATTER WHERE ADD SUBTRACT MULTIPLY MINIMUM MAXIMUM LESS DIVIDE", start=0
)
_FLOAT_ARITHMETIC = {
    "add": Operation.ADD,
    "sub": Operation.SUBTRACT,
    "mul": Operation.MULTIPLY,
    "div": Operation.DIVIDE,
}
_ARITHMETIC = {
    "add": Operation.ADD,
    "sub": Operation.SUBTRACT,
    "mul": Operation.MULTIPLY,
    "minimum": Operation.MINIMUM,
    "lt": Operation.LESS,
}
_CONSTANTS = {"arange", "zeros", "zeros_like", "new_zeros"}
_NO_WORK = {"empty", "empty_like", "new_empty", "_unsafe_view"}
_HOST_READS = {"_local_scalar_dense", "nonzero", "masked_select"}


def capture(function: Callable[[], T]) -> Callable[[], T]:
    """Run `function`, and return a function that repeats its work and returns the same tensors."""
    recording = _Recording()
    token = recorder.set(recording.steps.append)
    try:
        with recording:
            result = function()
    finally:
        recorder.reset(token)
    steps: list[Any] = []
    for in_c, group in itertools.groupby(recording.steps, lambda step: isinstance(step, Struct)):
        neighbours: list[Any] = list(group)
        steps += [runner(neighbours)] if in_c else neighbours

    def replay() -> T:
        for step in steps:
            step()
        return result

    return replay


class _Recording(TorchDispatchMode):
    """Records each PyTorch operation as calls into replay.c where possible, and as a step in Python otherwise."""

    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Struct | Callable[[], object]] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Return False, or PyTorch would import its compiler to shield this mode from it, which takes 100 MB."""
        return False

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = function.overloadpacket.__name__, kwargs or {}
        if name in _HOST_READS:
            raise RuntimeError(f"{name} reads a value on the host, which cannot be replayed")
        out = function(*args, **kwargs)
        if function.is_view or name in _NO_WORK:
            return out
        if calls := _translate(name, out, args, kwargs):
            self.steps += calls
        elif name.endswith("_"):
            self.steps.append(lambda: function(*args, **kwargs))
        else:
            self.steps.append(lambda: _overwrite(out, function(*args, **kwargs)))
        return out


def _overwrite(old: Tensor | tuple[Tensor, ...], new: Any) -> None:
    for kept, fresh in [(old, new)] if isinstance(old, Tensor) else zip(old, new):
        kept.copy_(fresh)


def _translate(name: str, out: Any, args: Any, kwargs: dict[str, Any]) -> list[Struct]:
    """Return the C calls that write `out` as this operation did, or no calls if replay.c cannot do the operation."""
    if not isinstance(out, Tensor) or sum(size != 1 for size in out.shape) > 3:
        return []
    if name in _CONSTANTS:
        return [_elementwise(Operation.COPY, out, out.clone())]
    if name == "clone":
        return [_elementwise(Operation.COPY, out, args[0])]
    if name == "cat" and all(part.dtype == out.dtype for part in args[0]):
        parts, dim = args[0], args[1] if args[1:] else 0
        places = out.split([part.shape[dim] for part in parts], dim)
        return [_elementwise(Operation.COPY, place, part) for place, part in zip(places, parts)]
    if name in ("gather", "index_select", "index_copy_") and args[2].dtype == torch.long:
        return [_indexed(name, out, *args)]
    if out.dtype == torch.float32:
        return [] if kwargs else _float_arithmetic(name.removesuffix("_"), out, args)
    operands = [torch.as_tensor(operand) for operand in args if isinstance(operand, Tensor | int)]
    if name == "where" and all(operand.dtype == torch.long for operand in operands[1:]):
        return [_elementwise(Operation.WHERE, out, *operands[1:], operands[0])]
    if kwargs or len(operands) != sum(arg is not None for arg in args) or any(x.dtype != torch.long for x in operands):
        return []
    if name in _ARITHMETIC:
        return [_elementwise(_ARITHMETIC[name], out, *operands)]
    if name == "clamp" and args[1] is not None:
        capped = [_elementwise(Operation.MINIMUM, out, out, high) for high in operands[2:]]
        return [_elementwise(Operation.MAXIMUM, out, *operands[:2]), *capped]
    return []


def _indexed(name: str, out: Tensor, table: Tensor, dim: int, index: Tensor, rows: Tensor | None = None) -> Struct:
    """Return a call that reads `table` at `index` along `dim`, or that writes `rows` there."""
    if name != "gather":
        index = index.view([-1 if axis == dim % table.ndim else 1 for axis in range(table.ndim)])
    start, step = table.narrow(dim, 0, 1), table.stride(dim) * table.itemsize
    if rows is None:
        return _elementwise(Operation.GATHER, out, start, index, step=step)
    return _elementwise(Operation.SCATTER, start.expand(rows.shape), rows, index, step=step)


def _float_arithmetic(name: str, out: Tensor, args: Any) -> list[Struct]:
    """Translate the four basic operations. IEEE 754 fixes their results, so the bits equal PyTorch's."""
    if name == "neg":
        name, args = "mul", (args[0], -1)
    if name not in _FLOAT_ARITHMETIC or len(args) != 2:
        return []
    operands = [x if isinstance(x, Tensor) else torch.tensor(x, dtype=torch.float32) for x in args]
    views = _in_three_dimensions(out, *operands)
    if any(view.dtype != torch.float32 or view.stride(2) > 1 for view in views):
        return []
    return [make_call("float_arithmetic", int(_FLOAT_ARITHMETIC[name]), Struct(*views[0].shape), *map(_View, views))]


def _in_three_dimensions(out: Tensor, *operands: Tensor) -> list[Tensor]:
    """View `out` and the operands in the shape of `out`, as three dimensions with those of size 1 in front."""
    squeezed = [tensor.expand(out.shape).squeeze() for tensor in (out, *operands)]
    return [tensor.expand([1] * (3 - tensor.ndim) + list(tensor.shape)) for tensor in squeezed]


def _elementwise(operation: Operation, out: Tensor, *operands: Tensor, step: int = 0) -> Struct:
    views, size = _in_three_dimensions(out, *operands), out.itemsize
    shape = list(views[0].shape)
    moves_rows = operation <= Operation.SCATTER and [view.stride(2) for view in views] in ([1, 1], [1, 1, 0])
    if moves_rows:  # each row then takes one memcpy
        size, shape[2] = size * shape[2], 1
    return make_call("elementwise", int(operation), Struct(*shape), size, step, *map(_View, views))


class _View(Struct):
    def __init__(self, tensor: Tensor) -> None:
        super().__init__(tensor.data_ptr(), *(stride * tensor.itemsize for stride in tensor.stride()))
        self.tensor = tensor
