"""Keeps a quantized target's matrices narrow in transformers, which would hold them all dequantized.

A layer's matrices are dequantized just before it runs, and dropped afterwards. The results have the same bits.
"""

from __future__ import annotations

import functools
from typing import Any

from torch import Tensor, nn

from ...base.models.architecture import Matrix, all_matrices, matrices, text_decoder
from ...base.models.source import ModelSource
from ...base.models.weights import Weight, dequantized

BYTES_PER_WEIGHT = 1 + 1 / 16  # a code takes a byte, and at most every 32 share a scale of two
DEQUANTIZING_BYTES = 12  # per weight of the matrix that is being dequantized


def keep_narrow(model: Any, source: ModelSource) -> None:
    """Quantize a model from `load_unrounded` as the engine does, and free the wide copies of its layers' matrices."""
    quantize, layers = source.matrix_quantizer(model), _layers(model)
    in_layers = {id(matrix.parameter) for layer in layers for matrix in matrices(layer)}
    records: dict[int, Weight] = {}  # by the id of the parameter
    for matrix in all_matrices(model):
        key = id(matrix.parameter)
        # Rounding changes the matrix in place. Finding it in a quantized checkpoint needs a copy on the host.
        given = matrix if source.rounding else matrix._replace(parameter=matrix.parameter.cpu())
        for record in quantize([given]).values():
            if key in in_layers:
                records[key] = record.to(matrix.parameter.device)
                _drop_values(matrix.parameter)
    for layer in layers:
        own = [(matrix, records[id(matrix.parameter)]) for matrix in matrices(layer) if id(matrix.parameter) in records]
        layer.register_forward_pre_hook(functools.partial(_widen, own))
        layer.register_forward_hook(functools.partial(_narrow, own), always_call=True)


def bytes_saved(skeleton: Any, itemsize: int) -> int:
    """Estimate what `keep_narrow` saves, less what it needs for the layer that is running."""
    sizes = [[matrix.parameter.numel() for matrix in matrices(layer)] or [0] for layer in _layers(skeleton)] or [[0]]
    running = max(map(sum, sizes)) * itemsize + max(map(max, sizes)) * DEQUANTIZING_BYTES
    return int(sum(map(sum, sizes)) * (itemsize - BYTES_PER_WEIGHT) - running)


def _layers(model: Any) -> list[nn.Module]:
    """Return the decoder's layers. A layer may read the weights of its modules without calling them."""
    stacks = [list(child) for child in text_decoder(model).children() if isinstance(child, nn.ModuleList)]
    return max([[], *stacks], key=len)


def _widen(records: list[tuple[Matrix, Weight]], *_: Any) -> None:
    for matrix, record in records:
        values = dequantized(record)
        matrix.parameter.data = values.mT.contiguous() if matrix.is_transposed else values.contiguous()


def _narrow(records: list[tuple[Matrix, Weight]], *_: Any) -> None:
    for matrix, _record in records:
        _drop_values(matrix.parameter)


def _drop_values(parameter: Tensor) -> None:
    """Keep the shape and the dtype. Any code that used the values after all would get NaN, and so be noticed."""
    parameter.data = parameter.new_full((), float("nan")).expand(parameter.shape)
