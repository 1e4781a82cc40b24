"""Measures a quantized target on a CPU: its accuracy, its memory, and its speed beside a busy process.

python benchmarks/quantized.py --target FILE.gguf --measure kl --llama-python PYTHON [--prompts FILE]
python benchmarks/quantized.py --target FILE.gguf --measure memory
python benchmarks/quantized.py [HEAD] --target FILE.gguf --measure neighbour [--prompts FILE]
"""

from __future__ import annotations

import argparse
import functools
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import harness
import numpy as np
import torch
from llama_cpp_client import llama_cpp_peers

from drafthead.kernels.rows import CausalRows
from drafthead.serve import Engine
from drafthead.serve.targets.protocol import run_from_start


@torch.no_grad()
def kl_from_dequantized(args: argparse.Namespace) -> None:
    """Print the mean KL divergence from transformers' float32 reading of the same file, along our greedy replies."""
    models, prompts = harness.load(args, device="cpu")
    outputs = harness.generate(harness.engine(models, num_speculative_tokens=0), prompts, args.max_tokens)
    reference, divergences = models.source.load_transformers(torch.float32), defaultdict(list)
    with llama_cpp_peers(args.llama_python, models.source, 2048) as peers, tempfile.TemporaryDirectory() as folder:
        for prompt, output in zip(prompts, outputs):
            text, first = torch.tensor(prompt + output.token_ids[:-1]), len(prompt) - 1
            rows = CausalRows.build(text.new_zeros(1, 1), [0], [len(text)], len(text))
            logits = {"drafthead": models.target.logits(run_from_start(models.target, text, rows, ())[0][first:])}
            for name, peer in peers.items():
                peer(prompt=prompt, reply=output.token_ids, path=f"{folder}/logits.npy")
                logits[name] = torch.from_numpy(np.load(f"{folder}/logits.npy"))
            expected = reference(text[None]).logits[0, first:].double().log_softmax(-1)
            for name, found in logits.items():
                divergences[name] += (expected.exp() * (expected - found.double().log_softmax(-1))).sum(-1).tolist()
    means = {name: np.mean(values) for name, values in divergences.items()}
    for name, mean in means.items():
        print(f"{name:<18}mean KL {mean:.5f} over {len(divergences[name])} positions")
    if peers:
        print(f"drafthead / the closer llama.cpp: {means['drafthead'] / min(means[name] for name in peers):.2f}")


def resident_memory(args: argparse.Namespace) -> None:
    """Print the memory in use after one short reply, less that of the imports and of a small KV cache."""
    idle = harness.process_memory("VmRSS")
    engine = Engine(args.target, args.head, device="cpu", kv_cache_tokens=256)
    harness.generate(engine, [engine.tokenizer.encode("Why is the sky blue?")], 240)
    kv, size = harness.executor_of(engine).cache.nbytes, Path(args.target).stat().st_size
    for name, key in (("resident", "VmRSS"), ("peak", "VmHWM")):
        used = harness.process_memory(key) - idle - kv
        print(f"{name}: {used / 2**20:.0f} MiB, {used / size:.2f} times the file's {size / 2**20:.0f} MiB")


def beside_a_busy_process(args: argparse.Namespace) -> None:
    models, prompts = harness.load(args, device="cpu")
    threads = torch.get_num_threads()

    def count_tokens(engine: Engine, thread_count: int, prompt: list[int]) -> int:
        torch.set_num_threads(thread_count)
        return harness.count_tokens(harness.generate(engine, [prompt], args.max_tokens))

    contenders = {}
    for thread_count in (
        1,
        threads,
    ):  # each engine measures its costs with its own threads, before the neighbour starts
        torch.set_num_threads(thread_count)
        engine = harness.engine(models, num_speculative_tokens="auto" if models.head else 0)
        contenders[thread_count] = functools.partial(count_tokens, engine, thread_count)
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
        try:
            rates = harness.rates(contenders, prompts)
        finally:
            neighbour.kill()
    ratio = rates[threads] / rates[1]
    print(f"1 thread {rates[1]:.1f} tok/s, {threads} threads {rates[threads]:.1f} tok/s, ratio {ratio:.2f}")


def main() -> None:
    measures = {"kl": kl_from_dequantized, "memory": resident_memory, "neighbour": beside_a_busy_process}
    parser = harness.arguments(__doc__, num_prompts=10)
    parser.add_argument("--measure", required=True, choices=measures)
    parser.add_argument("--llama-python")
    args = parser.parse_args()
    measures[args.measure](args)


if __name__ == "__main__":
    main()
