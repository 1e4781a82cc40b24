"""Moving a transformers model's weights into the kernels' layouts and onto the device, one part at a time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ....base.models.architecture import Matrix, is_experts
from ....base.models.weights import EightBit, Weight, join_rows
from ....kernels.interface import Kernels
from ....kernels.records import Linear
from ..precision import Precision
from .fusions import fused_forward
from .inspection import ModelTrace, as_rms_norm
from .layers import KernelNorm, PackedExperts


class Packer:
    """Converts the parts of a model in place, and collects what it has packed."""

    def __init__(
        self,
        trace: ModelTrace,
        quantized: dict[int, Weight],
        kernels: Kernels,
        precision: Precision,
        device: torch.device,
        fuses: bool,
    ) -> None:
        """`quantized` holds the records of some parameters by their ids. With `fuses`, fusions.py is used."""
        self.quantized, self.kernels, self.precision, self.device = quantized, kernels, precision, device
        self._fuses, self._unpacked, self._norm_widths = fuses, dict(trace.linears), trace.norm_widths
        self._converted: set[nn.Module] = set()
        self.linears: dict[int, Linear] = {}  # by the ids of their parameters
        self.linear_of_size: dict[torch.Size, Linear] = {}
        self.experts: list[PackedExperts] = []
        self.fusions: list[object] = []

    def convert(self, part: nn.Module) -> None:
        """Convert whatever in `part` is not converted yet, after which the part can no longer run on its own."""
        modules: list[Any] = [module for module in part.modules() if module not in self._converted]
        self._converted.update(modules)
        for module in modules:
            self._replace_norm(module)
        for module in modules if self._fuses else ():
            if fused := fused_forward(module, self.kernels, self._join, self.device):
                module.forward = fused
                self.fusions.append(fused)
        for module in modules:
            self._pack_matrices(module)
        part.to(self.device)
        if self.precision.activations != self.precision.weights:
            nn.Module.to(part, self.precision.activations)

    def _replace_norm(self, module: nn.Module) -> None:
        width = self._norm_widths.get(module)
        if width and (found := as_rms_norm(module, width, self.precision.weights)):
            weight, eps = found
            module.forward = KernelNorm(self.kernels, weight.to(self.device), eps)

    def _pack_matrices(self, module: Any) -> None:
        if is_experts(module):
            module.packed = PackedExperts(module, self.kernels, self._take)
            self.experts.append(module.packed)
        for name, parameter in list(module.named_parameters(recurse=False)):
            if self._can_pack(parameter):
                matrix, bias = self._unpacked.pop(id(parameter))
                self.linears[id(parameter)] = self._pack(self._take(matrix), bias)
            if id(parameter) in self.linears:  # as a plain attribute, `to` keeps the id by which `Routing` finds it
                delattr(module, name)
                vars(module)[name] = parameter

    def _can_pack(self, parameter: Tensor) -> bool:
        """A router may stay in float32 in a 16-bit model, as DeepSeek's does. It is then packed in float32."""
        is_wider = parameter.dtype == torch.float32 and self.precision.weights.itemsize == 2
        return id(parameter) in self._unpacked and (parameter.dtype == self.precision.weights or is_wider)

    def _join(self, layers: Sequence[nn.Linear]) -> Linear | None:
        """Pack layers that share their input into one matrix, unless that would dequantize some of them."""
        records = [self.quantized.get(id(layer.weight)) for layer in layers]
        eight_bit_schemes = {record.scheme if isinstance(record, EightBit) else None for record in records}
        if len(eight_bit_schemes) > 1 or not all(self._can_pack(layer.weight) for layer in layers):
            return None
        weight = join_rows([self._take(self._unpacked.pop(id(layer.weight))[0]) for layer in layers])
        biases: list[Tensor] = [layer.bias for layer in layers if layer.bias is not None]
        return self._pack(weight, torch.cat(biases) if biases else None)

    def _pack(self, weight: Weight, bias: Tensor | None) -> Linear:
        linear = self.kernels.pack_linear(weight, self._on_device(bias))
        if weight.dtype.itemsize <= self.precision.activations.itemsize:  # the start-up check feeds these activations
            self.linear_of_size[weight.shape] = linear
        return linear

    def pack_vocabulary_layers(self, embedding: Any, output: Any) -> Linear:
        """Pack and return the output layer. A quantized embedding is packed too, and added to `linears`."""
        is_tied, is_quantized = embedding.weight is output.weight, id(embedding.weight) in self.quantized
        stays_in_use = is_tied and not is_quantized
        weight = output.weight.data.to(self.device) if stays_in_use else self._take(Matrix(output.weight, False))
        if stays_in_use and isinstance(weight, Tensor):
            output.weight.data = weight  # so that a GPU holds only one copy
        output_linear = self.kernels.pack_linear(weight, self._on_device(output.bias), logits=True)
        if is_quantized:
            own = None if is_tied else self.kernels.pack_linear(self._take(Matrix(embedding.weight, False)))
            self.linears[id(embedding.weight)] = own or output_linear
        return output_linear

    def _take(self, matrix: Matrix) -> Weight:
        """Move a weight out of the model and onto the device, so that no matrix is in memory twice for long."""
        weight = self.quantized.pop(id(matrix.parameter), matrix.weight).to(self.device)
        # A family that casts the parameter must get the same object back, since `Routing` finds it by its id.
        dtype = torch.promote_types(matrix.parameter.dtype, self.precision.activations)
        matrix.parameter.data = matrix.parameter.new_empty(0, dtype=dtype)
        return weight

    def _on_device(self, parameter: Tensor | None) -> Tensor | None:
        return None if parameter is None else parameter.data.to(self.device)
