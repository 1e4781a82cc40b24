"""The checks that run whenever a target loads by the general route.

The first compares a prefill and a short tree with the unmodified model. A layer that mixes tokens outside our
replacement layers raises no error, and simply gives wrong results. Each layer is fed the input that it had in the
unmodified model, so that rounding cannot build up and a fault shows in the layer that has it.

The second watches what a forward pass still runs in PyTorch, to decide whether the target is exact and can be replayed.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ....kernels.rows import CausalRows, Rows
from ..protocol import Target
from ..recurrence import Recurrence

# The check runs a prefix of this many tokens, and then a tree with these parents and these paths, the longest first.
PREFIX = 6
PARENTS, PATHS = [0, 0, 0, 2, 1, 3], ([0, 2, 3, 5], [0, 1, 4])
ROWS = PREFIX + len(PARENTS)
# These bound the relative error. Families compute some steps in float32 even if the model is in float64.
TOLERANCE, REDUCED_PRECISION_TOLERANCE = 1e-3, 0.15
# These operations only move, select or create numbers, or round each result as IEEE 754 specifies.
_EXACT = {
    "empty", "empty_like", "new_empty", "zeros", "zeros_like", "new_zeros", "ones", "ones_like", "new_ones", "full",
    "full_like", "fill", "zero", "arange", "scalar_tensor", "lift_fresh", "_unsafe_view", "clone", "copy", "_to_copy",
    "cat", "stack", "repeat", "constant_pad_nd", "embedding", "index", "index_select", "index_copy", "gather",
    "scatter", "masked_fill", "where", "topk", "sort", "max", "amax", "min", "amin", "maximum", "minimum", "clamp",
    "clamp_min", "clamp_max", "relu", "abs", "neg", "floor", "add", "sub", "rsub", "mul", "div", "reciprocal", "sqrt",
    "rsqrt",
}  # fmt: skip
_EXACT_POWERS = (2, 3, 0.5, -0.5, -1)  # PyTorch computes these with the operations above
_HOST_READS = {"item", "tolist", "numpy", "nonzero", "__bool__", "__int__", "__float__", "__index__", "__contains__"}


def stream_in(args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
    return args[0] if args else kwargs["hidden_states"]


def stream_out(output: Any) -> Tensor:
    return output if isinstance(output, Tensor) else output[0]


@contextlib.contextmanager
def _streams_of(layers: nn.ModuleList, forced: Tensor | None = None) -> Iterator[list[Tensor]]:
    """Collect the residual stream [T, H] that enters the first layer, and the one that leaves each layer.

    If `forced` is given, each stream is overwritten with its entry after it has been collected.
    """
    streams: list[Tensor] = []

    def note(stream: Tensor) -> None:
        streams.append(stream.flatten(0, 1).to("cpu", copy=True))
        if forced is not None:
            stream.copy_(forced[len(streams) - 1].view(stream.shape))

    with contextlib.ExitStack() as hooks:
        first = layers[0].register_forward_pre_hook(lambda _, *given: note(stream_in(*given)), with_kwargs=True)
        hooks.enter_context(first)
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(lambda _, __, output: note(stream_out(output))))
        yield streams


@dataclass(frozen=True)
class Expected:
    """The unmodified model's results for the prefix, and for each node of the tree after its ancestors."""

    tokens: Tensor  # [ROWS]
    streams: Tensor  # [layers + 1, ROWS, H]
    logits: Tensor  # [ROWS, V]

    @staticmethod
    def record(model: Any, layers: nn.ModuleList, vocab_size: int) -> Expected:
        """Run all paths in one batch, so that each layer runs only once."""
        tokens = (torch.arange(ROWS) * 37 + 301) % vocab_size
        padded_paths = [path + path[-1:] * (len(PATHS[0]) - len(path)) for path in PATHS]
        rows = torch.tensor([[*range(PREFIX), *(PREFIX + node for node in path)] for path in padded_paths])
        with _streams_of(layers) as streams:
            logits = model(tokens[rows], use_cache=False).logits.flatten(0, 1)
        first_places = [rows.flatten().tolist().index(row) for row in range(ROWS)]
        return Expected(tokens, torch.stack(streams)[:, first_places], logits[first_places])


def first_difference(target: Target, layers: nn.ModuleList, expected: Expected) -> str | None:
    """Describe the first part of the model that differs by more than rounding can explain, or return None."""
    device, tokens = target.device, expected.tokens.to(target.device)
    table, prefix, parents = (torch.tensor(each, device=device) for each in ([[0]], [PREFIX], [PARENTS]))
    kv = target.kv_shape.empty(ROWS, target.precision.kv_cache, device)
    state = target.recurrent_shape and target.recurrent_shape.empty(1, target.dtype, device)
    passes: list[tuple[slice, Rows]] = [
        (slice(PREFIX), CausalRows.build(table, [0], [PREFIX], ROWS)),
        (slice(PREFIX, None), target.kernels.place_tree(table, prefix, parents, 0, len(PATHS[0]) - 1, ROWS)),
    ]
    errors = []
    for own, rows in passes:
        with _streams_of(layers, forced=expected.streams[:, own]) as streams:
            hidden, _ = target(tokens[own], rows, kv, (), state and Recurrence(state, rows, table[0]))
        errors.append(_errors(torch.stack(streams), target.logits(hidden).cpu(), expected, own))
    names = ["the embedding", *(f"layer {at} ({_kinds(layer)})" for at, layer in enumerate(layers)), "the output layer"]
    tolerance = REDUCED_PRECISION_TOLERANCE if target.precision.is_reduced else TOLERANCE
    for name, error in zip(names, torch.stack(errors).amax(0).tolist(), strict=True):
        if not error <= tolerance:
            return f"{name} differs from transformers' own by {error:.2g} in a short tree."
    return None


def _errors(streams: Tensor, logits: Tensor, expected: Expected, own: slice) -> Tensor:
    """Return the median row's relative error for the embedding, for each layer and for the logits.

    The median is used because a near-tie may send one row to another expert. A layer's error is relative to what that
    layer adds to the stream, plus a share of the stream itself, whose own rounding error may be larger.
    """
    wanted, wanted_logits = expected.streams[:, own].double(), expected.logits[own].double()
    added = wanted.diff(dim=0, prepend=torch.zeros_like(wanted[:1]))
    stream_errors = (streams - wanted).norm(dim=2) / (added.norm(dim=2) + 0.1 * wanted.norm(dim=2)).clamp(min=1e-30)
    logit_errors = (logits - wanted_logits).norm(dim=1) / wanted_logits.norm(dim=1).clamp(min=1e-30)
    errors = torch.cat((stream_errors, logit_errors[None]))
    # Rows in which the unmodified model overflows say nothing about our result.
    is_broken = ~torch.cat((wanted.isfinite().all(2), wanted_logits.isfinite().all(1)[None]))
    return errors.masked_fill(is_broken, 0).median(1).values


def _kinds(layer: nn.Module) -> str:
    names = (type(child).__name__ for child in layer.children())
    return ", ".join(dict.fromkeys(name for name in names if "Norm" not in name)) or type(layer).__name__


class InexactOperations(TorchDispatchMode):
    """Collects the PyTorch operations whose result for one row may depend on the other rows."""

    def __init__(self) -> None:
        super().__init__()
        self.inexact: set[str] = set()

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
        return args[0].shape[-1] == 1  # an outer product has no sum
    return name in _EXACT and not out.is_complex() and kwargs.get("alpha", 1) == 1


class HostReads(TorchFunctionMode):
    """Detects whether a pass reads its tensors' values on the host, in which case it cannot be replayed."""

    found = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.found |= getattr(function, "__name__", "") in _HOST_READS
        return function(*args, **kwargs or {})
