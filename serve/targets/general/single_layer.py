"""Running one decoder layer of any family on the kernels, outside a target. An MTP head drafts with such a layer."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from ....base.models.architecture import matrices
from ....base.models.weights import Weight, round_weight
from ....kernels.rows import Rows
from ..precision import Precision
from ..protocol import TargetEnds
from .inspection import ModelTrace
from .layers import ForwardPass, current_pass, kv_shape_for, use_kernels
from .packing import Packer
from .routing import Routing


class _KeysAreStored(Exception):
    """This ends a pass that only has to write the layer's KV."""


class SingleLayer:
    """A module that holds one decoder layer, converted as the general route converts a target's layers."""

    def __init__(self, module: nn.Module, example_pass: Callable[[], Any], target: TargetEnds, rounded: bool) -> None:
        """Convert `module`, which must be on the CPU, in place. `example_pass` runs it on two rows of one token each.

        With `rounded`, the C and Triton kernels get its matrices in 8 bits. A router keeps its weights as they are.
        """
        self.module, self.kernels, self.dtype = module, target.kernels, target.dtype
        trace = ModelTrace(module, nn.ModuleList(), target.device, example_pass)
        quantized: dict[int, Weight] = {}
        for matrix in matrices(module) if rounded and self.kernels.exact else ():
            rounding = "q8_0" if self.kernels.rounds_inputs else "int8"
            quantized[id(matrix.parameter)] = round_weight(matrix.weight, rounding, is_vocabulary=False)
        packer = Packer(trace, quantized, self.kernels, Precision.of(self.dtype), target.device, fuses=True)
        packer.convert(module)
        use_kernels(module)
        self.calls, self.kv_shape = trace.calls, kv_shape_for(trace.calls)
        self._routing = Routing(self.kernels, packer.linears, self.dtype)

    def __call__(self, rows: Rows, kv: Tensor, *inputs: Tensor) -> Tensor:
        """Call the module with `inputs`, which have one sequence of one token per row."""
        return self._run(rows, self.kernels.plan_attention(rows), kv, inputs)

    def store_kv(self, rows: Rows, kv: Tensor, *inputs: Tensor) -> None:
        """Run the module only until it has written the rows' keys and values, which skips attention and the MLP."""

        def stop(*_: Any) -> Tensor:
            raise _KeysAreStored

        with contextlib.suppress(_KeysAreStored):
            self._run(rows, stop, kv, inputs)

    def _run(self, rows: Rows, attend: Any, kv: Tensor, inputs: tuple[Tensor, ...]) -> Tensor:
        previous = current_pass.set(ForwardPass(rows, attend, self.kernels, self.dtype, kv, None, self.calls, ()))
        try:
            with self._routing:
                return self.module(*inputs)
        finally:
            current_pass.reset(previous)
