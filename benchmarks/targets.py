"""Compares other ways to run a target with the 16-bit fused decoder, at batch size 1 on a CPU.

python benchmarks/targets.py --target LLAMA --compare routes   the general route
python benchmarks/targets.py --target MODEL --compare int8     or fp8: the speed, the memory and the changed tokens
"""

from __future__ import annotations

import argparse
import multiprocessing
from collections.abc import Callable

import harness

from drafthead.serve import Engine, SamplingParams
from drafthead.serve.loading import Models

Replier = Callable[[list[int]], int]  # from a prompt to the number of tokens in its reply


def replier(engine: Engine, max_tokens: int) -> Replier:
    return lambda prompt: harness.count_tokens(harness.generate(engine, [prompt], max_tokens))


def plain(models: Models) -> Engine:
    return harness.engine(models, num_speculative_tokens=0, kv_cache_tokens=2048)


def print_rates(contenders: dict[str, Replier], prompts: list[list[int]]) -> None:
    for contender in contenders.values():
        contender(prompts[0][:8])
    rates = harness.rates(contenders, prompts)
    first = next(iter(rates))
    for name, rate in rates.items():
        print(f"{name:<24}{rate:6.1f} tok/s, {rate / rates[first]:.2f} of {first}", flush=True)


def by_route(args: argparse.Namespace) -> None:
    fused, prompts = harness.load(args, device="cpu")
    general, _ = harness.load(args, device="cpu", model_impl="transformers")
    routes = {"fused": fused, "general": general}
    print_rates({name: replier(plain(models), args.max_tokens) for name, models in routes.items()}, prompts)


def print_step_times(engines: dict[str, Engine], prompt: list[int], max_tokens: int) -> None:
    """Time decoding without prefill. The engines take turns step by step."""
    params = SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True)
    for engine in engines.values():
        engine.add(engine.intake.new_request(prompt, params))
    seconds = harness.median_seconds({name: engine.step for name, engine in engines.items()}, max_tokens - 1)
    first = next(iter(seconds))
    for name, step in seconds.items():
        print(f"{name}: {step * 1e3:.1f} ms per decoding step, {seconds[first] / step:.2f} times as fast as {first}")


def resident_memory(args: argparse.Namespace, quantization: str | None) -> dict[str, float]:
    """Return this process's memory in GiB after one reply, and its peak."""
    models, prompts = harness.load(args, device="cpu", quantization=quantization)
    with plain(models) as engine:
        harness.generate(engine, prompts[:1], 8)
        return {"resident": harness.process_memory("VmRSS") / 2**30, "peak": harness.process_memory("VmHWM") / 2**30}


def rounded(args: argparse.Namespace) -> None:
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        before, after = (pool.apply(resident_memory, (args, each)) for each in (None, args.compare))
    for name in before:
        print(f"{name} memory: {after[name]:.2f} GiB, {after[name] / before[name]:.0%} of {before[name]:.2f}")
    models, prompts = harness.load(args, device="cpu")
    original, quantized = plain(models), plain(harness.load(args, device="cpu", quantization=args.compare)[0])
    engines = {"16 bits": original, args.compare: quantized}
    print_rates({name: replier(engine, args.max_tokens) for name, engine in engines.items()}, prompts)
    print_step_times(engines, prompts[0], args.max_tokens)

    # The rounded model is made to follow the other's replies, so that one changed token does not change all the rest.
    params = SamplingParams(temperature=0, max_tokens=args.max_tokens, logprobs=1)
    replies = [output.token_ids for output in harness.generate(original, prompts, args.max_tokens)]
    followed = quantized.complete(
        [quantized.intake.new_request(prompt, params, reply) for prompt, reply in zip(prompts, replies)]
    )
    changed = [entry.token_id != max(entry.top, key=entry.top.get) for each in followed for entry in each.logprobs]
    print(f"its greedy token differs at {sum(changed)} of {len(changed)} positions ({sum(changed) / len(changed):.1%})")


def main() -> None:
    comparisons = {"routes": by_route, "int8": rounded, "fp8": rounded}
    parser = harness.arguments(__doc__, num_prompts=8)
    parser.add_argument("--compare", required=True, choices=comparisons)
    args = parser.parse_args()
    comparisons[args.compare](args)


if __name__ == "__main__":
    main()
