"""Counts the bytes that the Triton matmul reads on an H100, from the launches that it makes on meta tensors."""

import math
from typing import NamedTuple
from unittest import mock

import torch

from drafthead.kernels.gpu import matmul, tiles

LAYERS = {  # each matrix's outputs and inputs
    "Qwen3-8B": {"qkv": (6144, 4096), "out": (4096, 4096), "gate_up": (24576, 4096), "down": (4096, 12288)},
    "Llama-3.1-8B": {"qkv": (6144, 4096), "out": (4096, 4096), "gate_up": (28672, 4096), "down": (4096, 14336)},
}


class Traffic(NamedTuple):
    """One launch. `weights`, `inputs` and `partials` are the bytes that all its programs read together."""

    programs: int
    tile: tuple[int, int]
    size: int  # the bytes of the matrix
    weights: int
    inputs: int
    partials: int


def traffic_of(rows, outputs, inputs):
    weight, x = (torch.empty(count, inputs, dtype=torch.bfloat16, device="meta") for count in (outputs, rows))
    with (
        mock.patch.multiple(tiles, shared_memory=lambda _: 227 * 1024, has_warpgroups=lambda _: True),
        mock.patch.multiple(matmul, matmul_kernel=mock.MagicMock(), choose_tile=tiles.choose_tile.__wrapped__),
    ):
        matmul.pack_linear(weight)(x)
        launcher = matmul.matmul_kernel.__getitem__
    (tile_count, parallel_parts), sizes = launcher.call_args.args[0], launcher.return_value.call_args.kwargs
    output_tiles = math.ceil(outputs / sizes["BN"])
    return Traffic(
        programs=tile_count * parallel_parts,
        tile=(sizes["BM"], sizes["BN"]),
        size=weight.nbytes,
        weights=tile_count // output_tiles * weight.nbytes,
        inputs=output_tiles * x.nbytes,
        partials=parallel_parts * rows * outputs * 4 if parallel_parts > 1 else 0,
    )


def layer_traffic(model, rows):
    return {name: traffic_of(rows, *shape) for name, shape in LAYERS[model].items()}


def times_read(launches, *kinds):
    """Return the bytes of those kinds that the launches read, over the size of their matrices."""
    return sum(getattr(launch, kind) for launch in launches for kind in kinds) / sum(each.size for each in launches)
