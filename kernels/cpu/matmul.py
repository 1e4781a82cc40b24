"""Linear layers, which call matmul.c."""

from __future__ import annotations

import torch
from torch import Tensor

from ...base.models.weights import SCHEMES, BlockQuantized, EightBit, Part, Segments, Weight, round_blocks
from .calls import Struct, call, launch
from .panels import GROUP, float_panels, integer_panels

# This list has the order of the enum in float_tile.c.
FORMATS = [torch.float32, torch.bfloat16, torch.float16, torch.int8, torch.float8_e4m3fn, "bfloat16 pairs", *SCHEMES]
FLOAT8_FACTOR = 256  # load_float8's results are too small by this factor
HEAD_SCHEME = "q8_0"  # the scheme to which a drafter's weights are rounded


class PanelLinear:
    """A linear layer whose weights are packed into panels. The weight's scheme decides the arithmetic.

    The inputs are rounded to 8 bits for `BlockQuantized` weights, and to bfloat16 for bfloat16 weights. Any other
    weight multiplies float32 inputs.
    """

    def __init__(self, weight: Weight, bias: Tensor | None) -> None:
        self.outputs, self.inputs = weight.shape
        self.bias = None if bias is None else bias.float()
        parts = weight.parts if isinstance(weight, Segments) else [weight]
        biases = [None] * len(parts) if self.bias is None else self.bias.split([part.shape[0] for part in parts])
        self.panels, segments = zip(*map(_pack_segment, parts, biases))
        self.struct = Struct(self.inputs, self.outputs, len(segments), *segments)

    @property
    def nbytes(self) -> int:
        return sum(panels.nbytes for panels in self.panels)

    def __call__(self, x: Tensor) -> Tensor:
        rows = x.shape[0]
        y, tiles = x.new_empty(rows, self.outputs), x.new_empty(rows, self.inputs + GROUP)
        call("linear", self.struct, x, y, rows, tiles)
        return y

    def look_up(self, outputs: Tensor) -> Tensor:
        rows = torch.empty(outputs.shape[0], self.inputs, dtype=torch.float32)
        launch("look_up", len(rows), self.struct, outputs, rows)
        return rows


def _pack_segment(weight: Part, bias: Tensor | None) -> tuple[Tensor, Struct]:
    """Return the weight's panels, and the `Segment` of matmul.c that describes them."""
    outputs, inputs = weight.shape
    scales, span = None, inputs
    form: torch.dtype | str
    if isinstance(weight, BlockQuantized):
        panels, form = integer_panels(weight), weight.scheme.name
    elif isinstance(weight, EightBit):
        panels, form, span = float_panels(weight.values), weight.values.dtype, weight.group
        scales = weight.scales.T.contiguous() * (1 if form == torch.int8 else FLOAT8_FACTOR)
    elif weight.dtype == torch.bfloat16:
        panels, form = float_panels(weight), "bfloat16 pairs"
    else:
        panels = float_panels(_in_16_bits_if_lossless(weight))
        form = panels.dtype
    return panels, Struct(panels, scales, bias, FORMATS.index(form), inputs, outputs, panels[0].nbytes, span)


def pack_linear(
    weight: Weight, bias: Tensor | None = None, *, logits: bool = False, rounded: bool = False
) -> PanelLinear:
    return PanelLinear(round_blocks(weight, HEAD_SCHEME) if rounded and isinstance(weight, Tensor) else weight, bias)


def _in_16_bits_if_lossless(weight: Tensor) -> Tensor:
    """Convert to 16 bits if that loses nothing, as with a 16-bit checkpoint, so that each step reads half as much."""
    for dtype in (torch.bfloat16, torch.float16):
        halved = weight.to(dtype)
        if torch.equal(halved.float(), weight):
            return halved
    return weight
