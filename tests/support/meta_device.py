"""Runs an engine's real start-up and traffic as if on a GPU, on a machine that has none.

Tensors live on the meta device, so a host read or a stray CPU tensor fails. Triton's own binder names the variant
that each launch would compile. Run it as a script, without TRITON_INTERPRET, and it prints JSON:

    meta_device.py count          counts graphs, memory and launches at Llama-3.1-8B's shape, and runs every drafter
    meta_device.py families       runs rounds and prefill for every tested family outside the fused decoder
    meta_device.py routes         counts the launches of a dense model, a MoE and a hybrid, and sizes a hybrid's caches
    meta_device.py compile ARCH   compiles the kernel variants that rounds and prefill launch
"""

import json
import random
import re
import sys
import types
import weakref
from unittest import mock

import torch
import triton
from families import FAMILIES, family_config, random_model
from tiny import SHAPE, make_head
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig, AutoModelForCausalLM
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from drafthead.base.models.architecture import matrices, text_decoder
from drafthead.base.models.weights import EightBit, round_rows
from drafthead.heads.block import DSparkConfig
from drafthead.heads.eagle import Eagle3Config
from drafthead.heads.modules import build_head
from drafthead.kernels.backends import triton_kernels
from drafthead.kernels.gpu import attention, matmul, tiles
from drafthead.kernels.records import Scoring
from drafthead.kernels.rows import CausalRows, Lines
from drafthead.serve import SamplingParams, startup
from drafthead.serve.execution import cache, warm_up
from drafthead.serve.execution import executor as executor_module
from drafthead.serve.execution.inputs import Layout
from drafthead.serve.execution.records import Admission, PrefillChunk, RoundInput
from drafthead.serve.loading import Models
from drafthead.serve.options import EngineOptions
from drafthead.serve.shape import PLAIN, Shape
from drafthead.serve.targets.general.target import GeneralTarget
from drafthead.serve.targets.llama import LlamaTarget
from drafthead.serve.targets.precision import Precision
from drafthead.serve.targets.protocol import KVShape
from drafthead.serve.targets.recurrence import RecurrentShape
from drafthead.serve.targets.weights import WeightLoader

META, GIB = torch.device("meta"), 2**30
ARCHITECTURES = {  # each with the size of its shared memory
    "sm_80": (GPUTarget("cuda", 80, 32), 163 * 1024),
    "sm_86": (GPUTarget("cuda", 86, 32), 99 * 1024),
    "sm_89": (GPUTarget("cuda", 89, 32), 99 * 1024),
    "sm_90": (GPUTarget("cuda", 90, 32), 227 * 1024),
    "gfx942": (GPUTarget("hip", "gfx942", 64), 64 * 1024),
}
LLAMA_8B = {
    "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32,
    "num_key_value_heads": 8, "head_dim": 128, "vocab_size": 128256, "max_position_embeddings": 131072,
}  # fmt: skip
CARD_BYTES = 22 * GIB  # what the smallest of the "24 GB" cards reports
launch, variants, launches = JITFunction.run, {}, []


def emulate_gpu(architecture):
    """Make Triton record each launch for this architecture instead of running it."""
    target, shared_memory = ARCHITECTURES[architecture]
    driver = types.SimpleNamespace(
        get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target
    )
    triton.runtime.driver.set_active(driver)
    tiles.shared_memory = attention.shared_memory = lambda device: shared_memory

    def note(kernel, *arguments, grid, warmup, **options):
        assert not any(value.is_cpu for value in arguments if isinstance(value, torch.Tensor)), kernel.__name__
        assert min(grid) > 0 and grid[0] < 2**31 and max(grid[1:], default=1) < 2**16, grid
        _, specialization, _ = kernel.device_caches[0][-1](*arguments, **options)
        key = (kernel.__name__, tuple(specialization), tuple(sorted(options.items())))
        launches.append(key)
        if key not in variants:  # stand-ins, so that no tensor is kept alive
            stand_ins = [triton.MockTensor(x.dtype) if isinstance(x, torch.Tensor) else x for x in arguments]
            variants[key] = (kernel, stand_ins, options)

    JITFunction.run = note
    executor_module.capture_for = lambda device: lambda function: function


class LaunchCounter(TorchDispatchMode):
    """Counts PyTorch's launches and the peak of new memory. `strict` also refuses any tensor on the host."""

    def __init__(self, strict=False):
        super().__init__()
        self.strict, self.launches, self.live, self.peak, self.known = strict, 0, 0, 0, set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        out = function(*args, **kwargs or {})
        given, made = ([x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)] for tree in ((args, kwargs), out))
        assert not (self.strict and any(x.is_cpu and x.ndim for x in given + made)), function
        name = function.overloadpacket.__name__
        self.launches += not function.is_view and "empty" not in name and name != "_unsafe_view"
        old = {x.untyped_storage()._cdata for x in given} | self.known
        for storage in (x.untyped_storage() for x in made if x.is_meta):
            if storage._cdata not in old:
                self.known.add(storage._cdata)
                self.live += storage.nbytes()
                weakref.finalize(storage, self._free, storage._cdata, storage.nbytes())
        self.peak = max(self.peak, self.live)
        return out

    def _free(self, key, size):
        self.known.discard(key)
        self.live -= size


def peak_memory(device, work):
    with LaunchCounter() as counter:
        work()
    return counter.peak


def meta_target(family="llama", dtype=torch.bfloat16, **sizes):
    config = AutoConfig.for_model(family, tie_word_embeddings=False, **sizes)
    with META:
        tensors = {name: x.detach for name, x in AutoModelForCausalLM.from_config(config).state_dict().items()}
    weights = WeightLoader("meta", config, tensors, triton_kernels(), Precision.of(dtype), META).load()
    return LlamaTarget(config, weights, triton_kernels(), Precision.of(dtype), config.max_position_embeddings + 17)


def general_target(family, quantization=None, **changes):
    model = random_model(family_config(family, **changes), dtype=torch.bfloat16).requires_grad_(False)
    rounded = matrices(text_decoder(model)) if quantization else ()
    quantized = {id(matrix.parameter): round_rows(matrix.weight, quantization) for matrix in rounded}
    return GeneralTarget(family, model, quantized, triton_kernels(), Precision.of(torch.bfloat16), META, 256)


def run_family(family, quantization=None):
    executor = meta_executor(general_target(family, quantization), make_head())
    run_prefill(executor)
    return all(run_round(executor, Layout(2, shape, True)) for shape in (PLAIN, Shape(3, 5, 2)))


def every_family():
    emulate_gpu("sm_89")
    return {family: run_family(family) for family in FAMILIES} | {"fp8": run_family("qwen3_moe", "fp8")}


def launches_by_route():
    """Count the launches of a plain round with a head, at the depths of Qwen3-8B, Qwen3-30B-A3B and Qwen3.5-9B."""
    emulate_gpu("sm_90")
    hybrid_layers = (["linear_attention"] * 3 + ["full_attention"]) * 8
    targets = {
        "dense": meta_target("qwen3", **SHAPE | {"num_hidden_layers": 36}),
        "MoE": general_target("qwen3_moe", num_hidden_layers=48),
        "hybrid": general_target("qwen3_5_text", num_hidden_layers=32, layer_types=hybrid_layers),
    }
    executors = {name: meta_executor(target, make_head()) for name, target in targets.items()}
    return {
        f"{name}, batch {batch}": run_round(executor, Layout(batch, PLAIN, True))
        for name, executor in executors.items()
        for batch in (1, 32)
    }


def hybrid_on_80_gb():
    """Size the caches of a target with Qwen3.5-27B's shape, for the 128 requests that training asks for."""
    sizes = {"hidden_size": 5120, "intermediate_size": 17408, "num_hidden_layers": 64, "num_attention_heads": 24}
    config = AutoConfig.for_model("qwen3_5_text", **sizes, linear_num_value_heads=48, tie_word_embeddings=False)
    with META:
        weight_bytes = 2 * AutoModelForCausalLM.from_config(config).num_parameters()
    target = general_target("qwen3_5_text")
    target.kv_shape, target.recurrent_shape = KVShape(16, 4, 256), RecurrentShape(48, 4, 10240, 48, 128, 128)
    options = EngineOptions(max_num_seqs=128)
    free = int(79.1 * GIB * options.gpu_memory_utilization) - weight_bytes
    with mock.patch.object(cache, "free_memory", lambda *_: free):
        requests = cache.fit_recurrent_states(target, options).max_num_seqs
    states = sum(tensor.nbytes for tensor in meta_executor(target, max_num_seqs=requests).cache.state)
    kv_tokens = (free - states - cache.GPU_RESERVE) // target.kv_shape.empty(1, torch.bfloat16, META).nbytes
    return {
        "weights, GiB": weight_bytes / GIB,
        "requests": requests,
        "states, GiB": states / GIB,
        "KV tokens": kv_tokens,
    }


def routes():
    return {"launches": launches_by_route(), "Qwen3.5-27B on 80 GB": hybrid_on_80_gb()}


def launch_family_kernels():
    """Launch kernels at the sizes of Gemma 4's widest heads, gpt-oss's sinks, an FP8 MoE and Qwen3.5's delta net."""
    kernels, table = triton_kernels(), torch.zeros(1, 64, dtype=torch.long, device=META)

    def empty(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype, device=META)

    tree, causal = (
        kernels.place_tree(table, table[0, :1], table[:, :8], 0, 3, 16),
        CausalRows.build(table, [0], [8], 16),
    )
    for size, scoring in ((512, Scoring(1.0, 512, 50.0)), (64, Scoring(sinks=empty(16, dtype=torch.float32)))):
        for rows in (tree, causal):
            kernels.plan_attention(rows)(empty(8, 16, size), empty(64, 2, 2, size), scoring)
    values, scales = empty(8, 768, 2048, dtype=torch.float8_e4m3fn), empty(8, 768, 16, dtype=torch.float32)
    for weight in (empty(8, 768, 2048), EightBit(values, scales, 128, torch.bfloat16)):
        for gated in (False, True):
            outputs = kernels.pack_experts(weight)(empty(8, 1, 2048), kernels.sort_pairs(table.view(8, 8), 8), gated)
    kernels.choose_experts(empty(8, 128), 8, True)
    kernels.pack_linear(EightBit(values[0], scales[0], 128, torch.bfloat16))(empty(8, 2048))
    kernels.row_sum(kernels.activate("gelu_tanh", kernels.weighted_sum(outputs, empty(8, 8))))
    gates, state = empty(8, 32, dtype=torch.float32), RecurrentShape(1, 4, 8192, 32, 128, 128)
    kernels.delta_gates(empty(8, 32), empty(8, 32), gates[0], gates[0])
    kernels.gated_norm(empty(256, 128), empty(256, 128), empty(128, dtype=torch.float32), 1e-6)
    histories, memories = (each[0] for each in state.empty(2, torch.bfloat16, META))
    for rows in (tree, causal):
        lines = Lines.of(rows, table[0, :1])
        convolved = kernels.convolve(empty(8, 8192), empty(4, 8192), histories, lines)
        kernels.delta_rule(convolved, gates, gates, memories, lines)


def head_for_8b():
    layer = {"intermediate_size": 14336, "num_q_heads": 32, "num_kv_heads": 8, "head_dim": 128}
    with META:
        return build_head(
            Eagle3Config(
                hidden_size=4096, vocab_size=128256, draft_vocab_size=32000, taps=[0, 1, 2], fc_norm=True, **layer
            )
        )


def block_head_for_8b(**settings):
    layer = {"intermediate_size": 14336, "num_q_heads": 32, "num_kv_heads": 8, "head_dim": 128}
    block = {"layer_types": ["full_attention"] * 5, "block_size": 7, "sample_from_anchor": True, "markov_rank": 256}
    with META:
        return build_head(
            DSparkConfig(
                hidden_size=4096, vocab_size=128256, taps=[0, 1, 2], mask_token_id=0, **layer | block | settings
            )
        )


def meta_executor(target, head=None, smaller=None, **options):
    models = Models.__new__(Models)
    models.head, models._loaded = head, (target, smaller)
    return startup.assemble(models, EngineOptions(**options))[1]


def run_round(executor, layout):
    """Run a round of padding, and return the number of kernels that it launched."""
    executor.inputs.write_padding(layout)
    run, before = executor.eager(layout), len(launches)
    with LaunchCounter(strict=True) as counter:
        run()
    return counter.launches + len(launches) - before


def run_prefill(executor):
    """Run an eager prefill, and then the padded ones as they are captured, which may use no tensor on the host."""
    executor.prefill([PrefillChunk(0, [0, 0], 0, [0] * 21)])
    for layout in executor.prefiller.layouts(16):
        run = executor.prefiller.padded_pass(layout)
        with LaunchCounter(strict=True):
            run()


def traffic(executor, rounds):
    """Run random rounds, prefills and logprobs, as far as they can go without reading a result."""
    rng = random.Random(0)
    executor.admit(Admission(0, SamplingParams().resolved({}), 0, frozenset(), [0], []))
    for _ in range(rounds):
        count = rng.choice([1, 2, 3, rng.randint(1, executor.max_requests)])
        padded, pages = executor.padded(count), [0] * rng.choice([3, 100, 8000])
        shape = rng.choice([shape for shape in executor.shapes if shape.nodes * padded <= 512])
        zeros = [0] * count
        executor.launch(RoundInput(shape, *[zeros] * 4, [pages] * count, needs_masks=rng.random() < 0.5))
        lengths = [rng.randint(1, rng.choice([3, 40, 680])) for _ in range(rng.randint(1, 3))]
        executor.prefill([PrefillChunk(0, pages + [0] * 50, rng.randrange(40), [0] * (n + 1)) for n in lengths])
        tokens = torch.zeros(rng.randint(1, 64), dtype=torch.long, device=META)
        executor.runner.logprobs(executor.runner.target.embed(tokens), tokens)


def every_drafter():
    target, rounds = meta_target("qwen3", **SHAPE), 0
    heads = [make_head(kind) for kind in ("eagle3", "eagle", "medusa", "dflash", "dspark")]
    drafters = [{}, {"smaller": target}, *({"head": head} for head in heads)]
    for drafter in drafters:
        executor = meta_executor(target, **drafter)
        for shape in (PLAIN, Shape(3, 3, 0 if drafter else 3), *([Shape(5, 7, 2), Shape(3, 3, 3)] if drafter else [])):
            rounds += bool(run_round(executor, Layout(2, shape, True)))
        run_prefill(executor)
    return rounds


def count():
    emulate_gpu("sm_89")
    figures, head = {"drafters' rounds": every_drafter()}, head_for_8b()
    with LaunchCounter() as loaded:
        target = meta_target(**LLAMA_8B)
        executor = meta_executor(target, head)
    plain = run_round(meta_executor(target, num_speculative_tokens=0), Layout(1, PLAIN, True))
    figures["launches"] = {"plain": plain} | {
        name: run_round(executor, Layout(1, shape, True))
        for name, shape in {"chain of 3": Shape(3, 3), "32 nodes": Shape(5, 32)}.items()
    }
    figures["launches"]["block"] = run_round(meta_executor(target, block_head_for_8b()), Layout(1, Shape(5, 32), True))

    variants.clear()
    shallow = meta_target(**LLAMA_8B | {"num_hidden_layers": 3})  # every layer needs the same memory and kernels
    serving = meta_executor(shallow, head)
    with mock.patch.object(warm_up, "peak_memory", peak_memory):
        working_memory = warm_up.warm_up(serving, 2048)
        compiled = len(variants)
        serving.allocate(64)
        for layout in warm_up.all_layouts(serving):
            serving.prepare(layout)
        for layout in serving.prefiller.layouts(2048):
            serving.prefiller.graphs[layout] = serving.prefiller.padded_pass(layout)
        traffic(serving, 40)
        figures |= {"graphs": len(serving.graphs), "variants": compiled, "under traffic": len(variants) - compiled}
        widest = meta_executor(shallow, head, num_speculative_tokens=8, tree_nodes=128)
        figures["GiB"] = {"working": working_memory / GIB, "working, 128 nodes": warm_up.warm_up(widest, 2048) / GIB}
    figures["GiB"]["loaded"] = loaded.live / GIB
    with mock.patch.object(warm_up, "free_memory", lambda _, share: int(CARD_BYTES * share) - loaded.live):
        figures["KV tokens"] = warm_up.measure_capacity(executor, EngineOptions(), 131072, working_memory)
    return figures


def compile_variants(architecture):
    """Compile the variants that were launched.

    The matmul is compiled once per tile, format and result type, since its sizes are only constants.
    """
    emulate_gpu(architecture)
    target = meta_target("qwen3", **LLAMA_8B | {"num_hidden_layers": 3, "max_position_embeddings": 4096})
    executor = meta_executor(target, head_for_8b())
    for layout in (Layout(1, PLAIN, True), Layout(4, Shape(8, 15, 3), True)):
        run_round(executor, layout)
    executor.prefill([PrefillChunk(0, [0] * 128, 0, [0] * 2001)])
    tokens = torch.zeros(1, dtype=torch.long, device=META)
    executor.runner.logprobs(target.embed(tokens), tokens)
    windows = {"layer_types": ["sliding_attention"], "sliding_window": 2048, "window_from_anchor": True}
    block_head = block_head_for_8b(**windows, causal=False, draft_vocab_size=32000)
    run_round(meta_executor(target, block_head), Layout(1, Shape(3, 3), True))
    launch_family_kernels()
    names, seen = set(), set()
    for key, (kernel, arguments, options) in variants.items():
        kind = key
        if key[0] == "matmul_kernel":
            kind = (key[1][1], key[1][4], arguments[-1], options["BM"], options["BN"])
        if kind not in seen:
            seen.add(kind)
            shared = launch(kernel, *arguments, grid=(1,), warmup=True, **options).metadata.shared
            assert shared <= ARCHITECTURES[architecture][1], (key, shared)
            names.add(key[0])
    return {"kernels": sorted(names), "adds bias separately": adds_bias_separately()}


def adds_bias_separately():
    """Check that the dot product starts from zero.

    When K fits in one tile, Triton tends to start it from the bias instead, which changes the bits.
    """
    variants.clear()
    weight = torch.empty(64, 32, dtype=torch.bfloat16, device=META)
    matmul.pack_linear(weight, weight[:, 0].contiguous())(weight[:1])
    ((kernel, arguments, options),) = variants.values()
    code = launch(kernel, *arguments, grid=(1,), warmup=True, **options).asm["ttir"]
    accumulator = re.search(r"tt\.dot %\S+, %\S+, (%\w+)", code)[1]
    return f"{accumulator} = arith.constant dense<0.0" in code


if __name__ == "__main__":
    with torch.no_grad():
        jobs = {"count": count, "families": every_family, "routes": routes, "compile": compile_variants}
        print(json.dumps(jobs[sys.argv[1]](*sys.argv[2:])))
