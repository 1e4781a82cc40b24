"""Linear layers on matmul.c."""

from __future__ import annotations

import contextlib
import ctypes
import mmap

import torch
import torch.nn.functional as F
from torch import Tensor

from ..records import round_to_int8
from .build import library
from .calls import Struct, call

FORMATS = [torch.float32, torch.bfloat16, torch.float16, torch.int8]  # in the order of matmul.c's enum
STRIP = 16
HUGE_PAGE = 2**21


class PanelLinear:
    scales: Tensor | None

    def __init__(self, weight: Tensor, bias: Tensor | None, rounded: bool) -> None:
        self.outputs, self.inputs = weight.shape
        self.bias = bias
        narrow, self.scales = round_to_int8(weight) if rounded else (_narrowest(weight), None)
        lanes = ctypes.c_int64.in_dll(library(), "vector_lanes").value
        padded = F.pad(narrow, (0, -self.inputs % STRIP, 0, -self.outputs % (2 * lanes)))
        by_output = padded.unflatten(0, (-1, 2, lanes))
        # [panels, inputs, 2, lanes]; bfloat16 swaps the last two, to pair an output from each half in one word.
        order = (0, 3, 2, 1) if narrow.dtype == torch.bfloat16 else (0, 3, 1, 2)
        self.panels = _on_huge_pages(by_output.permute(order))
        self.struct = Struct(self.panels, self.scales, bias, FORMATS.index(narrow.dtype), self.inputs, self.outputs)

    def __call__(self, x: Tensor) -> Tensor:
        rows = x.shape[0]
        y, tiled = x.new_empty(rows, self.outputs), x.new_empty(rows, self.inputs + STRIP)
        call("run_linear", self.struct, x, y, rows, tiled)
        return y

    def unpack(self) -> tuple[Tensor, Tensor | None]:
        order = (0, 3, 2, 1) if self.panels.dtype == torch.bfloat16 else (0, 2, 3, 1)
        weight = self.panels.permute(order).flatten(0, 2)[: self.outputs, : self.inputs].float()
        return weight if self.scales is None else weight * self.scales[:, None], self.bias


def pack_linear(
    weight: Tensor, bias: Tensor | None = None, *, logits: bool = False, rounded: bool = False
) -> PanelLinear:
    return PanelLinear(weight, bias, rounded)


def _narrowest(weight: Tensor) -> Tensor:
    """`weight` in 16 bits if that loses nothing, as with a 16-bit checkpoint: a step then reads half as much."""
    for dtype in (torch.bfloat16, torch.float16):
        narrow = weight.to(dtype)
        if torch.equal(narrow.float(), weight):
            return narrow
    return weight


def _on_huge_pages(tensor: Tensor) -> Tensor:
    """A contiguous copy. Streaming through small pages loses time at every page boundary."""
    if tensor.nbytes < HUGE_PAGE or not hasattr(mmap, "MADV_HUGEPAGE"):
        return tensor.contiguous()
    memory = mmap.mmap(-1, tensor.nbytes + HUGE_PAGE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(OSError):  # the kernel may have none
        memory.madvise(mmap.MADV_HUGEPAGE)
    raw = torch.frombuffer(memory, dtype=torch.uint8)
    start = -raw.data_ptr() % HUGE_PAGE
    return raw[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)
