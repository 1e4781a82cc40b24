"""Compiles the kernels that multiply matrices for a GPU, without one, and prints what the code is made of as JSON.

    compiled_code.py ARCH DTYPE CASE...

A case is a format of weights in kernel_rigs.WEIGHTS, "experts:FORMAT" or "attention:HEAD_SIZE". It stands for every
variant of those kernels at an 8B's sizes. "brief:FORMAT" is three variants of the matmul.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from kernel_rigs import WEIGHTS
from meta_device import ARCHITECTURES, META, emulate_gpu, launch, variants

from drafthead.kernels.backends import triton_kernels
from drafthead.kernels.rows import CausalRows

ROW_COUNTS = (1, 32, 64, 128, 256, 512, 2048)


def launch_case(case, dtype):
    kernels, (kernel, _, detail) = triton_kernels(), case.rpartition(":")

    def empty(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype, device=META)

    if kernel == "attention":
        size, table = int(detail), empty(1, 256, dtype=torch.long)
        trees = [kernels.place_tree(table, table[0, :1], table[:, :nodes], 0, 3, 16) for nodes in (1, 32)]
        variants.clear()
        for rows in (*trees, *(CausalRows.build(table, [0], [count], 16) for count in (20, 2048))):
            kernels.plan_attention(rows)(empty(len(rows.positions), 32, size), empty(64, 2, 8, size))
    elif kernel == "experts":
        experts = kernels.pack_experts(WEIGHTS[detail](empty(8, 1536, 2048), 128))
        all_pairs = [kernels.sort_pairs(empty(rows, 8, dtype=torch.long), 8) for rows in ROW_COUNTS]
        variants.clear()
        for pairs in all_pairs:
            experts(empty(pairs.tokens, 1, 2048), pairs, gated=True)
    else:
        for outputs in (4096,) if kernel == "brief" else (4096, 24576):
            linear = kernels.pack_linear(WEIGHTS[detail](empty(outputs, 4096), 128))
            for rows in (1, 128, 512) if kernel == "brief" else ROW_COUNTS:
                linear(empty(rows, 4096))


def describe(compiled):
    """Return the matrix instructions, how many adjacent inputs a thread gives them, and the memory that is used."""
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    # The height and the width of an instruction's tile do not affect a sum, so only its depth is kept.
    instructions = re.findall(r"\b(wgmma|mma)\.\S*?m\d+n\d+(k\d+\S*)", compiled.asm["ptx"])
    return {
        "kernel": compiled.name,
        "instructions": sorted({".".join(parts) for parts in instructions}),
        "k_widths": sorted(set(re.findall(r"kWidth = (\d+)", compiled.asm["ttgir"]))),
        "shared": compiled.metadata.shared,
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
    }


def compile_case(case, dtype):
    variants.clear()
    launch_case(case, dtype)
    return [describe(launch(kernel, *args, grid=(1,), warmup=True, **rest)) for kernel, args, rest in variants.values()]


if __name__ == "__main__":
    architecture, dtype_name, *cases = sys.argv[1:]
    emulate_gpu(architecture)
    found = {case: compile_case(case, getattr(torch, dtype_name)) for case in cases}
    print(json.dumps({"shared memory": ARCHITECTURES[architecture][1], "cases": found}))
