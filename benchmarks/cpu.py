"""Batch 1 on the CPU in float32: plain decoding, lookup and the head, against the memory's limit and llama.cpp.

python benchmarks/cpu.py [HEAD | --target MODEL] [--prompts FILE] [--llama-python PYTHON]

PYTHON is that of an environment for llama_cpp_peer.py. To measure AVX2 alone on a machine with AVX-512, set
DRAFTHEAD_CFLAGS="-march=native -mno-avx512f".
"""

from __future__ import annotations

import contextlib
import functools
import json
import statistics
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import harness
import numpy as np
import torch
from safetensors.torch import save_file

from drafthead.base.source import ModelSource
from drafthead.serve.loading import Models
from drafthead.serve.params import SamplingParams
from drafthead.serve.targets.families import is_fused

RATIOS = [("plain", "llama.cpp"), ("lookup", "plain"), ("head", "plain"), ("head", "llama.cpp")]


@contextlib.contextmanager
def llama_cpp(python: str, source: ModelSource, max_tokens: int) -> Iterator[Callable[[list[int]], list[int]]]:
    with tempfile.TemporaryDirectory() as folder:
        source.config.save_pretrained(folder)
        weights = {name: read().half() for name, read in source.weights(torch.float16).items()}
        save_file(weights, Path(folder, "model.safetensors"))
        del weights
        command = [python, str(Path(__file__).with_name("llama_cpp_peer.py")), folder, str(torch.get_num_threads())]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as peer:
            print(peer.stdout.readline(), end="")

            def reply(prompt: list[int]) -> list[int]:
                print(json.dumps([prompt, max_tokens, sorted(source.eos_token_ids)]), file=peer.stdin, flush=True)
                return json.loads(peer.stdout.readline())

            yield reply


def share_of_bandwidth(models: Models, prompts: list[list[int]], max_tokens: int) -> str:
    """Whole plain steps, host time included, in turns with merely summing as many bytes on huge pages."""
    target = models.target
    matrices = [matrix for layer in target.layers for matrix in (layer.qkv, layer.out, layer.gate_up, layer.down)]
    weight_bytes = sum(matrix.panels.nbytes for matrix in [*matrices, target.logits])
    buffer = torch.from_numpy(np.ones(weight_bytes // 4, np.float32))
    engine, steps, reads = harness.engine(models, num_speculative_tokens=0), [], []
    for prompt in prompts:
        request = engine.intake.new_request(
            prompt, SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True)
        )
        engine.add(request)
        engine.step()
        while engine.busy:
            steps += [harness.timed(engine.step)[1] for _ in range(4) if engine.busy]
            reads.append(harness.timed(buffer.sum)[1])
    step, read = statistics.median(steps), statistics.median(reads)
    return (
        f"a plain step takes {step * 1e3:.2f} ms, and reading its {weight_bytes / 1e6:.0f} MB {read * 1e3:.2f} ms "
        f"({weight_bytes / read / 1e9:.1f} GB/s): {read / step:.0%}"
    )


def main() -> None:
    parser = harness.arguments(__doc__)
    parser.add_argument("--llama-python")
    args = parser.parse_args()
    models, prompts = harness.load(args, device="cpu")
    # Each engine meets each prompt once, so lookup across requests can stay on, as it is by default.
    engines = {"plain": harness.engine(models, num_speculative_tokens=0)}
    engines["lookup"] = harness.engine(models, with_model=False, shared_lookup=True)
    if models.head is not None:
        engines["head"] = harness.engine(models, shared_lookup=True)
    arms = {
        name: lambda prompt, engine=engine: harness.generate(engine, [prompt], args.max_tokens)[0].token_ids
        for name, engine in engines.items()
    }
    replies: dict[str, list[list[int]]] = {}

    def count(name: str, prompt: list[int]) -> int:
        replies.setdefault(name, []).append(arms[name](prompt))
        return len(replies[name][-1])

    with contextlib.ExitStack() as stack:
        if args.llama_python:
            arms["llama.cpp"] = stack.enter_context(llama_cpp(args.llama_python, models.source, args.max_tokens))
        for arm in arms.values():
            arm(prompts[0][:8])
        rates = harness.rates({name: functools.partial(count, name) for name in arms}, prompts)
    for name, rate in rates.items():
        same = sum(reply == plain for reply, plain in zip(replies[name], replies["plain"]))
        acceptance = f", acceptance length {engines[name].stats.mean_acceptance_length:.2f}" if name in engines else ""
        print(f"{name:<10}{rate:6.1f} tok/s, {same} of {len(prompts)} replies equal to plain decoding's{acceptance}")
    for fast, slow in RATIOS:
        if fast in rates and slow in rates:
            print(f"{fast} / {slow}: {rates[fast] / rates[slow]:.2f}")
    if is_fused(models.source.config):
        print(share_of_bandwidth(models, prompts[:: -(-len(prompts) // 5)], args.max_tokens))


if __name__ == "__main__":
    main()
