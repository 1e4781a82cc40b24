"""Compile every launch of a Llama-3.1-8B layer for a GPU that is not here, and print the kernels' names.

Usage: ARCHITECTURE [DTYPE]. The launchers run as they are; only the launch itself is replaced.
"""

import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction, mangle_type

from drafthead.kernels import attention_triton, matmul_triton
from drafthead.kernels.backend import triton_kernels
from drafthead.kernels.rows import CausalRows, TreeRows
from drafthead.kernels.sampling import Sampling

TARGET, SHARED_MEMORY = {
    "sm_80": (GPUTarget("cuda", 80, 32), 163 * 1024),
    "sm_86": (GPUTarget("cuda", 86, 32), 99 * 1024),
    "sm_90": (GPUTarget("cuda", 90, 32), 227 * 1024),
    "gfx942": (GPUTarget("hip", "gfx942", 64), 64 * 1024),
}[sys.argv[1]]


def compile_instead(kernel, *args, grid, warmup, **options):
    signature, constants, aligned = {}, {}, {}
    for index, (parameter, value) in enumerate(zip(kernel.params, args, strict=True)):
        signature[parameter.name] = "constexpr" if parameter.is_constexpr else mangle_type(value)
        if parameter.is_constexpr:
            constants[parameter.name] = value
        elif isinstance(value, torch.Tensor):
            aligned[index,] = [["tt.divisibility", 16]]
    compiled = triton.compile(triton.compiler.ASTSource(kernel, signature, constants, aligned), TARGET, options)
    assert compiled.metadata.shared <= SHARED_MEMORY, (kernel.__name__, compiled.metadata.shared, constants)
    print(kernel.__name__)


JITFunction.run = compile_instead
matmul_triton.shared_memory = attention_triton.shared_memory = lambda device: SHARED_MEMORY
torch.set_default_dtype(getattr(torch, sys.argv[2] if sys.argv[2:] else "bfloat16"))
kernels, empty = triton_kernels(), torch.empty
for rows, outputs in ((1, 4096), (64, 9216), (2048, 4096)):
    kernels.pack_linear(empty(outputs, 4096), empty(outputs))(empty(rows, 4096))
kernels.add_norm(empty(2, 4096), empty(2, 4096), empty(4096), 1e-5)
kernels.swiglu(empty(2, 28672))
tables, cache, ints = torch.arange(8)[None], empty(128, 2, 8, 128), torch.zeros(1, 4, dtype=torch.long)
for rows in (CausalRows.build(tables, [0], [8], 16), *(TreeRows.chain(tables, ints[0, :1], n, 16) for n in (1, 8))):
    count = len(rows.slots)
    q = kernels.rotate_and_store(empty(count, 6144), empty(count, 1, 2, 128), cache, rows, empty(40, 128), 1e-6)
    kernels.plan_attention(rows)(q, cache)
kernels.move_slots(cache[None], ints, ints)
logits, floats = empty(1, 4, 128256, dtype=torch.float32), empty(1, dtype=torch.float64)
kernels.sample(logits, Sampling(floats, ints[0], floats, floats, ints[0]), ints)
kernels.add_noise(logits, torch.arange(128256), floats, ints[0], ints[0])
kernels.log_normalizer(logits[0])
kernels.follow_matches(ints, ints, ints, ints)
