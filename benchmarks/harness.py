"""What the benchmarks share: prompts, engines on one copy of the weights, and interleaved timing."""

from __future__ import annotations

import argparse
import contextlib
import functools
import itertools
import platform
import statistics
import time
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from drafthead.base.data.turns import Turns
from drafthead.base.hardware import describe
from drafthead.serve import Engine
from drafthead.serve.drafting.tree import Accepted
from drafthead.serve.evaluation.prompts import load_prompts
from drafthead.serve.execution.inputs import Layout
from drafthead.serve.execution.runner import RoundTensors
from drafthead.serve.loading import Models
from drafthead.serve.options import EngineOptions
from drafthead.serve.params import SamplingParams
from drafthead.serve.request import Output

DEMO_HEAD = "runs/demo/head"


def arguments(doc: str | None, num_prompts: int | None = None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=doc, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("head", nargs="?", help=f"(default: {DEMO_HEAD}, or none with --target)")
    parser.add_argument("--target", help="(default: the one that the head records)")
    parser.add_argument("--quantization", help="round the target at load")
    parser.add_argument("--prompts", help="first turns are used (default: the built-in set)")
    parser.add_argument("--num-prompts", type=int, default=num_prompts, help="spread evenly over the file")
    parser.add_argument("--max-tokens", type=int, default=128)
    return parser


def load(args: argparse.Namespace, **options: Any) -> tuple[Models, list[list[int]]]:
    args.head = args.head or (None if args.target else DEMO_HEAD)
    models = Models(args.target, args.head, None, EngineOptions(**{"quantization": args.quantization} | options))
    print_machine(models.device)
    dialogues = load_prompts(args.prompts)
    count = min(args.num_prompts or len(dialogues), len(dialogues))
    return models, [
        Turns(models.source.tokenizer, dialogues[i * len(dialogues) // count]).prompt() for i in range(count)
    ]


def server_arguments(args: argparse.Namespace) -> list[str]:
    """What makes serve-head run the models that `load` opened."""
    named = {"--target": args.target, "--quantization": args.quantization}
    return [*filter(None, [args.head]), *(f"{flag}={value}" for flag, value in named.items() if value)]


def print_machine(device: torch.device) -> None:
    name, versions = platform.processor(), []
    with contextlib.suppress(OSError, IndexError):
        name = Path("/proc/cpuinfo").read_text().split("model name\t: ")[1].splitlines()[0]
    for package in ("torch", "triton", "transformers"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions.append(f"{package} {metadata.version(package)}")
    print(f"{describe(device)}; {name}; {', '.join(versions)}", flush=True)


def engine(models: Models, with_model: bool = True, **options: Any) -> Engine:
    """Unless `options` say otherwise, it keeps nothing of a request, so that a prompt can be timed twice."""
    forgetful = {"kv_cache_tokens": 32768, "enable_prefix_caching": False, "shared_lookup": False}
    return Engine.on(models, EngineOptions(**forgetful | options), with_model)


def generate(engine: Engine, prompts: list[list[int]], max_tokens: int, **settings: Any) -> list[Output]:
    each = [
        SamplingParams(**{"temperature": 0, "seed": seed} | settings, max_tokens=max_tokens)
        for seed in range(len(prompts))
    ]
    return engine.generate(prompts, each)


def without_device(engine: Engine) -> None:
    """Leave the engine only the host's work: every round accepts nothing, and samples the token 5."""
    executor = engine._loop.executor

    def outputs(layout: Layout) -> RoundTensors:
        path = torch.zeros(layout.requests, layout.shape.depth + 1, dtype=torch.long)
        return RoundTensors(None, path, Accepted(path[:, 0], path, path, path + 5, path + 5))

    executor.runner.prefill = lambda *_: None
    executor.prepare = executor.eager = functools.cache(lambda layout, **_: itertools.repeat(outputs(layout)).__next__)


def count_tokens(outputs: list[Output]) -> int:
    return sum(len(output.token_ids) for output in outputs)


def timed(work: Callable[[], Any]) -> tuple[Any, float]:
    synchronize = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    synchronize()
    started = time.perf_counter()
    result = work()
    synchronize()
    return result, time.perf_counter() - started


def median_seconds(arms: dict[Any, Callable[[], Any]], repeats: int) -> dict[Any, float]:
    """Each arm's median time, the arms taking turns, after one pass to warm up."""
    passes = [{name: timed(arm)[1] for name, arm in arms.items()} for _ in range(repeats + 1)]
    return {name: statistics.median(times[name] for times in passes[1:]) for name in arms}


def rates(arms: dict[str, Callable[[Any], int]], work: list[Any]) -> dict[str, float]:
    """Tokens a second over all of `work`. Each arm returns its tokens, and each item starts with another arm."""
    names, tokens, seconds = list(arms), dict.fromkeys(arms, 0), dict.fromkeys(arms, 0.0)
    for index, item in enumerate(work):
        for name in names[index % len(names) :] + names[: index % len(names)]:
            count, elapsed = timed(lambda: arms[name](item))  # noqa: B023
            tokens[name], seconds[name] = tokens[name] + count, seconds[name] + elapsed
    return {name: tokens[name] / seconds[name] for name in names}
