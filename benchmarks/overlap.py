"""Compare the host's work with that of another checkout, on 32 repetitive requests and a one-layer toy target.

    git worktree add ../drafthead-99caffd 99caffd
    python benchmarks/overlap.py ../drafthead-99caffd

The first table gives the time of a whole `generate`. The second gives the time per round for which a device would wait
for the host. For that, the device's work is replaced by constants: every round samples the same token, so n-gram drafts
are as deep as they may be. Each checkout runs in processes of its own, in turns, and the best time counts.
"""

from __future__ import annotations

import argparse
import functools
import itertools
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

REQUESTS, PROMPT_TOKENS, REPLY_TOKENS, TIMED_ROUNDS = 32, 300, 256, 150
SETTINGS: dict[str, dict[str, Any]] = {
    "lookup alone, auto (the default)": {},
    "head and lookup, auto": {"head": True},
    "head and lookup, 3 deep": {"head": True, "num_speculative_tokens": 3},
    "head and lookup, 8 deep": {"head": True, "num_speculative_tokens": 8},
    "head without lookup, 3 deep": {"head": True, "num_speculative_tokens": 3, "lookup": False},
}
TABLES = {"total": "Total time", "waiting": "Host time per round that is not overlapped"}


class StopwatchQueue:
    """A device that takes no time. It notes how long the host takes from reading a result to the next launch."""

    is_concurrent, seconds = True, 1e-3

    def __init__(self) -> None:
        self.gaps: list[float] = []
        self._value, self._idle_since = None, 0.0

    def submit(self, work: Callable[[], Any]) -> StopwatchQueue:
        self._value = work()
        self.gaps.append(time.perf_counter() - self._idle_since)
        return self

    def result(self) -> Any:
        self._idle_since = time.perf_counter()
        return self._value


def total_seconds(engine: Any, prompts: list[list[int]]) -> float:
    from drafthead.serve import SamplingParams

    engine.generate([prompt[:2] for prompt in prompts], SamplingParams(max_tokens=4))  # this warms up
    started = time.perf_counter()
    engine.generate(prompts, SamplingParams(temperature=0, max_tokens=REPLY_TOKENS, ignore_eos=True))
    return time.perf_counter() - started


def waiting_seconds(engine: Any, prompts: list[list[int]]) -> float:
    """Return the median time that the device waits per round. Without a queue, that is the whole of a step."""
    import torch

    from drafthead.serve import SamplingParams
    from drafthead.serve.drafting.tree import Accepted
    from drafthead.serve.execution.runner import RoundTensors

    def constant_round(layout: Any, **_: object) -> Callable[[], RoundTensors]:
        path = torch.zeros(layout.requests, layout.shape.depth + 1, dtype=torch.long)
        return itertools.repeat(RoundTensors(None, path, Accepted(path[:, 0], path, path, path + 5, path + 5))).__next__

    executor = engine._loop.executor
    executor.prepare, executor.runner.prefill = functools.cache(constant_round), lambda *_: None
    for prompt in prompts:
        engine.add(engine.intake.new_request(prompt, SamplingParams(max_tokens=1000, ignore_eos=True)))
    while len(engine.step()) < len(prompts):
        pass
    queue, steps = StopwatchQueue(), []
    overlaps, executor.queue = hasattr(executor, "queue"), queue
    for _ in range(TIMED_ROUNDS):
        started = time.perf_counter()
        engine.step()
        steps.append(time.perf_counter() - started)
    return statistics.median(queue.gaps[1:] if overlaps else steps)


def measure() -> dict[str, dict[str, float]]:
    """Measure the checkout that is first on Python's path, with the toy models of its own tests."""
    from tiny import make_head, make_target

    from drafthead.serve import Engine

    rng = random.Random(0)
    prompts = [[rng.randrange(3, 259) for _ in range(20)] * (PROMPT_TOKENS // 20) for _ in range(REQUESTS)]
    figures: dict[str, dict[str, float]] = {table: {} for table in TABLES}
    with tempfile.TemporaryDirectory() as folder:
        target = make_target(Path(folder), num_hidden_layers=1, max_position_embeddings=2048)
        for name, options in SETTINGS.items():
            head = make_head("eagle") if options.get("head") else None
            with Engine(target, **options | {"head": head}, device="cpu", kv_cache_tokens=65536) as engine:
                figures["total"][name] = total_seconds(engine, prompts)
                figures["waiting"][name] = waiting_seconds(engine, prompts)
    return figures


def measure_checkout(checkout: Path) -> dict[str, dict[str, float]]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "drafthead").symlink_to(checkout)
        path = os.pathsep.join(map(str, [folder, checkout / "tests/support", checkout / "tests"]))
        command = [sys.executable, __file__, "--measure", str(checkout)]
        output = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": path}, cwd=folder, text=True)
    return json.loads(output.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("other", type=Path, help="the root of the checkout to compare with")
    parser.add_argument("--repeats", type=int, default=3, help="how many processes each checkout runs in")
    parser.add_argument("--measure", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    ours, other = Path(__file__).resolve().parents[1], args.other.resolve()
    if not (other / "serve/engine.py").exists():
        parser.error(f"{other} is not a checkout of drafthead. Make one with `git worktree add FOLDER COMMIT`.")
    if args.measure:
        import drafthead.serve

        if Path(drafthead.serve.__file__).resolve().parents[1] != other:
            parser.error(f"Python imported {drafthead.serve.__file__} in place of {other}.")
        print(json.dumps(measure()))
        return
    runs = [[measure_checkout(checkout) for checkout in (other, ours)] for _ in range(args.repeats)]
    for table, title in TABLES.items():
        print(f"\n| {title} | {other.name}, ms | This checkout, ms | Ratio |\n|---|---|---|---|")
        for name in SETTINGS:
            before, after = (min(run[side][table][name] for run in runs) for side in (0, 1))
            print(f"| {name} | {before * 1e3:.2f} | {after * 1e3:.2f} | {after / before:.2f} |")


if __name__ == "__main__":
    main()
