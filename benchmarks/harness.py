"""Shared code of the benchmarks: loading prompts, starting engines that share weights, and timing them in turns."""

from __future__ import annotations

import argparse
import contextlib
import functools
import platform
import statistics
import sys
import time
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from drafthead.base.data.turns import Turns
from drafthead.base.errors import UserError
from drafthead.base.hardware import describe
from drafthead.serve import Engine
from drafthead.serve.drafting.tree import Accepted, Tree
from drafthead.serve.evaluation.prompts import load_prompts
from drafthead.serve.execution.inputs import Layout
from drafthead.serve.execution.runner import RoundTensors, Stages
from drafthead.serve.loading import Models
from drafthead.serve.options import EngineOptions
from drafthead.serve.params import SamplingParams
from drafthead.serve.request import Output
from drafthead.serve.startup import lookup_only, model_drafter

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/support"))  # for the tiny models and the engine's parts
from rigs import executor_of

DEMO_HEAD = "runs/demo/head"


def arguments(doc: str | None, num_prompts: int | None = None) -> argparse.ArgumentParser:
    """Return a parser with the flags that choose the models and the prompts."""
    parser = argparse.ArgumentParser(description=doc, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("head", nargs="?", help=f"(default: {DEMO_HEAD}, or none with --target)")
    parser.add_argument("--target", help="(default: the one that the head records)")
    parser.add_argument("--quantization", help="round the target at load")
    parser.add_argument("--prompts", help="a data file, whose first turns are used (default: the built-in set)")
    parser.add_argument(
        "--num-prompts", type=int, default=num_prompts, help="take this many, spread evenly over the file"
    )
    parser.add_argument("--max-tokens", type=int, default=128)
    return parser


def load(args: argparse.Namespace, **options: Any) -> tuple[Models, list[list[int]]]:
    args.head = args.head or (None if args.target else DEMO_HEAD)
    models = Models(args.target, args.head, None, EngineOptions(**{"quantization": args.quantization} | options))
    print_machine(models.device)
    return models, first_turns(models, args.prompts, args.num_prompts)


def first_turns(models: Models, file: str | None, num_prompts: int | None) -> list[list[int]]:
    """Return the tokens of the first turn of that many dialogues, which are spread evenly over the file."""
    dialogues = load_prompts(file)
    count = min(num_prompts or len(dialogues), len(dialogues))
    chosen = [dialogues[index * len(dialogues) // count] for index in range(count)]
    return [Turns(models.source.tokenizer, dialogue).prompt() for dialogue in chosen]


def check_heads(heads: list[str], find_problem: Callable[[str], str | None]) -> int:
    """Say whether each head passes, and return the exit status. One head's `UserError` does not stop the others."""
    failed = False
    for head in heads:
        try:
            problem = find_problem(head)
        except UserError as error:
            problem = str(error)
        print(f"{head}: " + (f"FAILED: {problem}" if problem else "passed"), flush=True)
        failed |= problem is not None
    return int(failed)


def server_arguments(args: argparse.Namespace) -> list[str]:
    """Return the arguments that make serve-head run the models that `load` opened."""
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
    """Start an engine that by default caches nothing between requests, so that a prompt can be timed twice."""
    no_caches = {"kv_cache_tokens": 32768, "enable_prefix_caching": False, "shared_lookup": False}
    return Engine(models, drafter=model_drafter if with_model else lookup_only, **no_caches | options)


def generate(engine: Engine, prompts: list[list[int]], max_tokens: int, **settings: Any) -> list[Output]:
    each = [
        SamplingParams(**{"temperature": 0, "seed": seed} | settings, max_tokens=max_tokens)
        for seed in range(len(prompts))
    ]
    return engine.generate(prompts, each)


def without_device(engine: Engine) -> None:
    """Replace the device's work by constants, so that only the host's is timed. Every round samples token 5."""
    executor = executor_of(engine)

    def constant_round(layout: Layout, **_: object) -> Stages:
        path = torch.zeros(layout.requests, layout.shape.depth + 1, dtype=torch.long)
        outputs = RoundTensors(None, path, Accepted(path[:, 0], path, path, path + 5, path + 5))
        return Stages(lambda: Tree(path, path), lambda: None, lambda: outputs)

    executor.runner.prefill = lambda *_: None
    executor.prepare = executor.eager = functools.cache(constant_round)


def count_tokens(outputs: list[Output]) -> int:
    return sum(len(output.token_ids) for output in outputs)


def timed(work: Callable[[], Any]) -> tuple[Any, float]:
    synchronize = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    synchronize()
    started = time.perf_counter()
    result = work()
    synchronize()
    return result, time.perf_counter() - started


def median_seconds(contenders: dict[Any, Callable[[], Any]], repeats: int) -> dict[Any, float]:
    """Return the median time of each function. They take turns, after one untimed call each."""
    passes = [{name: timed(work)[1] for name, work in contenders.items()} for _ in range(repeats + 1)]
    return {name: statistics.median(times[name] for times in passes[1:]) for name in contenders}


def rates(contenders: dict[str, Callable[[Any], int]], items: list[Any]) -> dict[str, float]:
    """Return each contender's tokens per second over all `items`.

    A contender takes an item and returns how many tokens it generated. Another one goes first on each item, so that a
    drift in the machine's speed affects all alike.
    """
    names, tokens, seconds = list(contenders), dict.fromkeys(contenders, 0), dict.fromkeys(contenders, 0.0)
    for index, item in enumerate(items):
        first = index % len(names)
        for name in names[first:] + names[:first]:
            count, elapsed = timed(functools.partial(contenders[name], item))
            tokens[name] += count
            seconds[name] += elapsed
    return {name: tokens[name] / seconds[name] for name in names}


def process_memory(key: str) -> int:
    """Return this process's resident bytes for the key "VmRSS", or their peak for "VmHWM"."""
    return int(Path("/proc/self/status").read_text().split(f"{key}:")[1].split()[0]) * 1024
