"""Linear layers on matmul.c."""

from __future__ import annotations

import ctypes

import torch
import torch.nn.functional as F
from torch import Tensor

from ...base.eight_bit import EightBit, round_rows
from ..records import Weight
from .build import library
from .calls import Struct, call
from .memory import HugePages

FORMATS = [torch.float32, torch.bfloat16, torch.float16, torch.int8, torch.float8_e4m3fn]  # matmul.c's enum
FLOAT8_FACTOR = 256  # by which load_float8's results are too small
STRIP = 16
_memory = HugePages()


class PanelLinear:
    def __init__(self, weight: Weight, bias: Tensor | None) -> None:
        self.outputs, self.inputs = weight.shape
        self.bias = bias
        self.scales, self.group = None, self.inputs
        if isinstance(weight, Tensor):
            narrow = _narrowest(weight)
        else:
            narrow, self.group = weight.values, weight.group
            self.scales = weight.scales.T.contiguous() * (1 if narrow.dtype == torch.int8 else FLOAT8_FACTOR)
        self.panels = _in_panels(narrow)
        kind = FORMATS.index(narrow.dtype)
        self.struct = Struct(self.panels, self.scales, bias, kind, self.inputs, self.outputs, self.group)

    def __call__(self, x: Tensor) -> Tensor:
        rows = x.shape[0]
        y, tiled = x.new_empty(rows, self.outputs), x.new_empty(rows, self.inputs + STRIP)
        call("run_linear", self.struct, x, y, rows, tiled)
        return y

    def unpack(self) -> tuple[Tensor, Tensor | None]:
        order = (0, 3, 2, 1) if self.panels.dtype == torch.bfloat16 else (0, 2, 3, 1)
        values = self.panels.permute(order).flatten(0, 2)[: self.outputs, : self.inputs]
        if self.scales is None:
            return values.float(), self.bias
        scales = self.scales.T / (1 if values.dtype == torch.int8 else FLOAT8_FACTOR)
        return EightBit(values, scales, self.group, torch.float32).widen(), self.bias


def _in_panels(weight: Tensor) -> Tensor:
    """[panels, inputs, 2, lanes]; bfloat16 swaps the last two, to pair an output from each half in one word."""
    outputs, inputs = weight.shape
    lanes = ctypes.c_int64.in_dll(library(), "vector_lanes").value
    raw = weight.view(torch.int8) if weight.itemsize == 1 else weight  # PyTorch can do little with float8
    by_output = F.pad(raw, (0, -inputs % STRIP, 0, -outputs % (2 * lanes))).unflatten(0, (-1, 2, lanes))
    panels = by_output.permute((0, 3, 2, 1) if weight.dtype == torch.bfloat16 else (0, 3, 1, 2))
    return _memory.empty(panels.shape, panels.dtype).copy_(panels).view(weight.dtype)


def pack_linear(
    weight: Weight, bias: Tensor | None = None, *, logits: bool = False, rounded: bool = False
) -> PanelLinear:
    return PanelLinear(round_rows(weight) if rounded and isinstance(weight, Tensor) else weight, bias)


def _narrowest(weight: Tensor) -> Tensor:
    """`weight` in 16 bits if that loses nothing, as with a 16-bit checkpoint: a step then reads half as much."""
    for dtype in (torch.bfloat16, torch.float16):
        narrow = weight.to(dtype)
        if torch.equal(narrow.float(), weight):
            return narrow
    return weight
