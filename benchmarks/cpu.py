"""Compares plain decoding, lookup and the head at batch size 1 on a CPU, with llama.cpp and the memory bandwidth.

python benchmarks/cpu.py [HEAD] [--target MODEL] [--prompts FILE] [--llama-python PYTHON] [--context TOKENS]

PYTHON is an interpreter that has llama-cpp-python, and the target must then be a GGUF file. With --context, this times
the prefill of that many tokens, and plain decoding after it, instead of whole replies. To measure AVX2 alone on a
machine with AVX-512, set DRAFTHEAD_CFLAGS="-march=native -mno-avx512f -mno-avxvnni".
"""

from __future__ import annotations

import functools
import statistics
from collections import defaultdict
from typing import Any

import harness
import numpy as np
import torch
from llama_cpp_client import Peer, llama_cpp_peers

from drafthead.serve import Engine
from drafthead.serve.loading import Models
from drafthead.serve.params import SamplingParams
from drafthead.serve.targets.families import is_fused

BEST_PEER = "the faster llama.cpp"
RATIOS = [("plain", BEST_PEER), ("lookup", "plain"), ("head", "plain"), ("head", BEST_PEER)]
CONTEXT_REPEATS, TOKENS_AFTER_CONTEXT = 3, 64


def print_ratios(rates: dict[str, float], peers: dict[str, Peer]) -> None:
    rates = rates | ({BEST_PEER: max(rates[name] for name in peers)} if peers else {})
    for fast, slow in RATIOS:
        if fast in rates and slow in rates:
            print(f"{fast} / {slow}: {rates[fast] / rates[slow]:.2f}")


def whole_replies(models: Models, peers: dict[str, Peer], prompts: list[list[int]], max_tokens: int) -> None:
    # Each engine meets each prompt once, so lookup across requests can stay on, as it is by default.
    engines = {"plain": harness.engine(models, num_speculative_tokens=0)}
    engines["lookup"] = harness.engine(models, with_model=False, shared_lookup=True)
    if models.head is not None:
        engines["head"] = harness.engine(models, shared_lookup=True)
    replies: dict[str, list[list[int]]] = defaultdict(list)

    def reply(name: str, prompt: list[int]) -> list[int]:
        if name in engines:
            return harness.generate(engines[name], [prompt], max_tokens)[0].token_ids
        return peers[name](prompt=prompt, max_tokens=max_tokens, stop_ids=sorted(models.source.eos_token_ids))["tokens"]

    def count(name: str, prompt: list[int]) -> int:
        replies[name].append(reply(name, prompt))
        return len(replies[name][-1])

    for name in (*engines, *peers):
        reply(name, prompts[0][:8])
    rates = harness.rates({name: functools.partial(count, name) for name in (*engines, *peers)}, prompts)
    for name, rate in rates.items():
        same = sum(reply == plain for reply, plain in zip(replies[name], replies["plain"]))
        acceptance = f", acceptance length {engines[name].stats.mean_acceptance_length:.2f}" if name in engines else ""
        print(f"{name:<18}{rate:6.1f} tok/s, {same} of {len(prompts)} replies equal to plain decoding's{acceptance}")
    print_ratios(rates, peers)


def time_stages(engine: Engine, prompt: list[int], max_tokens: int, stop_ids: list[int]) -> dict[str, Any]:
    """Return the seconds to the first token and the seconds for all the others, in the form of a llama.cpp peer."""
    stream = engine.stream(prompt, SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True))
    return {"prefill": harness.timed(lambda: next(stream))[1], "decoding": harness.timed(lambda: list(stream))[1]}


def long_context(models: Models, peers: dict[str, Peer], prompts: list[list[int]], context: int) -> None:
    """Time the prefill of `context` tokens, which are the prompts one after another, and the decoding after it."""
    text = [token for prompt in prompts for token in prompt]
    prompt = (text * -(-context // len(text)))[:context]
    contenders = {"plain": functools.partial(time_stages, harness.engine(models, num_speculative_tokens=0))} | peers
    runs = defaultdict(list)
    for length in (8, *[context] * CONTEXT_REPEATS):  # the first warms up
        for name, contender in contenders.items():
            runs[name].append(contender(prompt=prompt[:length], max_tokens=1 + TOKENS_AFTER_CONTEXT, stop_ids=[]))
    for stage, tokens in (("prefill", context), ("decoding", TOKENS_AFTER_CONTEXT)):
        rates = {name: tokens / statistics.median(run[stage] for run in runs[name][1:]) for name in contenders}
        print(f"{stage}:", "; ".join(f"{name} {rate:.1f} tok/s" for name, rate in rates.items()))
        print_ratios(rates, peers)


def share_of_bandwidth(models: Models, prompts: list[list[int]], max_tokens: int) -> str:
    """Compare a whole plain step, host time included, with merely summing as many bytes as the weights have."""
    target = models.target
    matrices = [matrix for layer in target.layers for matrix in (layer.qkv, layer.out, layer.gate_up, layer.down)]
    weight_bytes = sum(matrix.nbytes for matrix in [*matrices, target.logits])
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
    parser.add_argument("--context", type=int)
    args = parser.parse_args()
    models, prompts = harness.load(args, device="cpu")
    longest = (args.context or max(map(len, prompts))) + max(args.max_tokens, 1 + TOKENS_AFTER_CONTEXT)
    with llama_cpp_peers(args.llama_python, models.source, longest) as peers:
        if args.context:
            return long_context(models, peers, prompts, args.context)
        whole_replies(models, peers, prompts, args.max_tokens)
    if is_fused(models.source.config):
        print(share_of_bandwidth(models, prompts[:: -(-len(prompts) // 5)], args.max_tokens))


if __name__ == "__main__":
    main()
