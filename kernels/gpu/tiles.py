"""How the matmul divides its work among programs. The choice follows from counts, with no autotuning.

A program computes a tile of the result, for which it reads its rows' inputs and its outputs' weights. Large tiles
therefore read less in total, but a matrix with few outputs has too few of them to occupy the GPU. Such a matrix is also
divided along its inputs, into parts. The parts decide the order of summation, so they depend on the matrix alone.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch
import triton

MULTIPROCESSORS = 132  # an H100's; the tiles that occupy it also occupy smaller GPUs
SMALLEST_SHARED_MEMORY = 64 * 1024  # that of AMD's gfx942
NARROWEST, DEEPEST = 64, 128  # Hopper's matrix instruction needs 64 outputs; a part is a multiple of every tile's depth
SHORTEST_PART, MOST_PARTS = 512, 4  # beyond these, adding the parts costs more than it gains
MOST_ROWS = 1024  # more rows than this get the same tiles


class Operands(NamedTuple):
    input_bytes: int
    weight_bytes: int
    scaled_in_blocks: bool  # whether the weights' scales change along the inputs


class Tile(NamedTuple):
    rows: int
    outputs: int
    depth: int  # the number of inputs that are multiplied at a time
    warps: int
    stages: int
    parallel_parts: bool  # whether each part gets a program of its own


@functools.cache
def shared_memory(device: torch.device) -> int:
    if device.type != "cuda":
        return SMALLEST_SHARED_MEMORY
    return int(triton.runtime.driver.active.utils.get_device_properties(device.index)["max_shared_mem"])


@functools.cache
def has_warpgroups(device: torch.device) -> bool:
    """Return whether a left operand with 64 rows gets another matrix instruction than a smaller one, as on Hopper."""
    if device.type == "cpu":
        return False
    target = triton.runtime.driver.active.get_current_target()
    return bool(target.backend == "cuda" and 90 <= target.arch < 120)


def part_length(outputs: int, inputs: int) -> int:
    """Return how many inputs a matrix sums in one accumulator. Its last part may be shorter."""
    parts = min(MULTIPROCESSORS // triton.cdiv(outputs, 128), inputs // SHORTEST_PART, MOST_PARTS)
    return inputs if parts < 2 else triton.cdiv(inputs, parts * DEEPEST) * DEEPEST


@functools.cache
def choose_tile(rows: int, outputs: int, parts: int, operands: Operands, device: torch.device) -> Tile:
    """Choose the tile for a power of two of rows, and a matrix that is summed in that many parts."""
    is_float32 = operands.input_bytes == 4  # this runs without the matrix units, from registers
    height = min(max(rows, 16), 32 if is_float32 else 128)
    # Summing parts in turn takes a second accumulator, for which the widest tile has no registers left.
    width = 256 if height == 128 and parts == 1 else 128 if height >= 64 else NARROWEST

    def tiles() -> int:
        return triton.cdiv(rows, height) * triton.cdiv(outputs, width)

    # Take the widest tile that occupies over half of the GPU. With twice the programs, some would wait for their turn.
    while width > NARROWEST and 2 * tiles() * parts <= MULTIPROCESSORS:
        width //= 2
    parallel_parts = parts > 1 and (rows <= min(height, 64) or 2 * tiles() <= MULTIPROCESSORS)
    warps = 8 if height * width >= 128 * 128 else 4
    if operands.weight_bytes == 1 and not has_warpgroups(device):  # both operands and their conversion need registers
        sums_parts_in_turn = parts > 1 and not parallel_parts
        if sums_parts_in_turn or (operands.scaled_in_blocks and height == 128):
            width, warps = max(width // 2, NARROWEST), 8
    depth = 32 if is_float32 else DEEPEST if height + width <= 128 else 64
    # Two programs of four warps share a multiprocessor of an H100, so each gets half of its shared memory.
    memory = min(shared_memory(device), (200 if warps == 8 else 100) * 1024)
    scale_bytes = 4 * width if operands.scaled_in_blocks else 0
    buffers = memory // ((height * operands.input_bytes + width * operands.weight_bytes) * depth + scale_bytes)
    stages = buffers if has_warpgroups(device) else buffers + 1  # other GPUs keep one stage in registers
    return Tile(height, width, depth, warps, min(stages, 6), parallel_parts)
