"""Helpers for the kernels' tests. The markers choose the kernels that conftest's fixture `ours` provides."""

import random

import pytest
import torch
from torch.testing import assert_close

from drafthead.base.models.weights import EightBit, round_rows
from drafthead.kernels.backends import c_kernels, reference_kernels, triton_kernels
from drafthead.kernels.rows import CausalRows

GPU = torch.cuda.is_available()
BACKENDS = {"c": c_kernels, "triton": triton_kernels, "torch": reference_kernels}
C = pytest.param("c", torch.float32, id="c")
# Triton's interpreter lacks bfloat16.
BF16 = pytest.param("triton", torch.bfloat16, id="triton-bf16", marks=pytest.mark.gpu)
in_every_dtype = pytest.mark.parametrize(
    ("ours", "dtype"), [C, ("triton", torch.float32), ("triton", torch.float16), BF16], indirect=["ours"], ids=str
)
where_bits_are_promised = pytest.mark.parametrize(("ours", "dtype"), [C, BF16], indirect=["ours"])
compiled = pytest.mark.parametrize("ours", ["c", "triton"], indirect=True)
everywhere = pytest.mark.parametrize("ours", BACKENDS, indirect=True)
reference = reference_kernels()


def in_blocks(weight, group=32):
    """Make an FP8 weight with one scale per `group` inputs. The last group may be shorter than the others."""
    scales = torch.rand(*weight.shape[:-1], -(-weight.shape[-1] // group), device=weight.device) / 300
    return EightBit((weight.float() * 600).clamp(-448, 448).to(torch.float8_e4m3fn), scales, group, weight.dtype)


WEIGHTS = {  # every format that a GPU multiplies by
    "plain": lambda weight, group=None: weight,
    "int8": lambda weight, group=None: round_rows(weight),
    "fp8": lambda weight, group=None: round_rows(weight, "fp8"),
    "blocks": in_blocks,
}


def in_float64(weight):
    return weight.double() if isinstance(weight, torch.Tensor) else weight.dequantize().double()


def chain(tables, prefix, count):
    """Place a tree of `count` nodes in which each node is the child of the one before."""
    parents = (torch.arange(count) - 1).clamp(min=0).repeat(len(prefix), 1)
    return reference.place_tree(tables.contiguous(), prefix, parents, 0, count - 1, 4)


def close(found, expected):
    tolerance = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}[found.dtype]
    assert_close(found.double(), expected.double(), rtol=tolerance, atol=tolerance)


def random_parents(requests, nodes, depth):
    rng, parents = random.Random(nodes), []
    for _ in range(requests):
        depths, row = [0], [0]
        for _ in range(nodes - 1):
            row.append(rng.choice([node for node, at in enumerate(depths) if at < depth]))
            depths.append(depths[row[-1]] + 1)
        parents.append(row)
    return torch.tensor(parents)


def paged_cache(lengths, dtype, size):
    """Return page tables and a cache with shuffled pages of 4 slots, and NaN wherever nothing was written."""
    pages = max(lengths) // 4 + 1
    tables = torch.randperm(len(lengths) * pages).view(len(lengths), pages)
    cache = torch.full((tables.numel() * 4, 2, 2, size), torch.nan, dtype=dtype)
    slots = CausalRows.build(tables, [0] * len(lengths), lengths, 4).slots
    cache[slots] = torch.randn(len(slots), 2, 2, size).to(dtype)
    return tables, cache
