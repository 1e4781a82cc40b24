"""Measures how the host's time grows with the requests and the context, and training's memory with the data.

python benchmarks/scaling.py
"""

from __future__ import annotations

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import harness  # This also puts tests/support on the path.
import psutil
from rigs import scheduler_of
from tiny import make_target, quick_recipe, random_prompts

from drafthead.serve import SamplingParams
from drafthead.serve.loading import Models
from drafthead.serve.options import EngineOptions

AS_SERVED = {"num_speculative_tokens": 3, "shared_lookup": True}  # the index's upkeep is part of the host's work


def host_seconds(models: Models, requests: int, context: int) -> float:
    """Time the engine's whole loop, with the device's work replaced by zeros."""
    engine = harness.engine(models, **AS_SERVED, kv_cache_tokens=65 * (context + 64), enable_prefix_caching=True)
    harness.without_device(engine)
    prompts = random_prompts(requests, context, context)
    return harness.timed(lambda: harness.generate(engine, prompts, 64))[1]


def host_round_seconds(models: Models, requests: int) -> float:
    """Return the host's median time per round, with n-gram drafts of 3 tokens and at least 400 tokens of context."""
    engine = harness.engine(models, **AS_SERVED, max_num_seqs=requests, kv_cache_tokens=requests * 600)
    harness.without_device(engine)
    scheduler_of(engine).budget_beside_replies = 2048  # as on a GPU, so that all start together
    for prompt in random_prompts(requests, 400, 400):
        engine.add(engine.intake.new_request(prompt, SamplingParams(temperature=0, max_tokens=180)))
    while engine.load.waiting:
        engine.step()
    return statistics.median(harness.timed(engine.step)[1] for _ in range(100))


def training_memory(target: str, folder: Path, rows: int) -> float:
    """Return the peak resident MiB of a whole run on `rows` prompts."""
    data = folder / f"{rows}.jsonl"
    data.write_text("".join(json.dumps({"prompt": f"prompt {index} " * 8}) + "\n" for index in range(rows)))
    settings = quick_recipe(target, folder / str(rows), data=str(data), num_samples=rows, max_steps=50) | {
        "data.shard_size": 128
    }
    process = psutil.Popen(
        [sys.executable, "-c", f"from drafthead.train import train; train(**{settings!r})"], stderr=subprocess.DEVNULL
    )
    peak = 0
    while process.poll() is None:
        peak = max(peak, process.memory_info().rss)
        time.sleep(0.05)
    if process.returncode:
        sys.exit("training failed")
    return peak / 2**20


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        target = make_target(Path(folder) / "target", max_position_embeddings=8192)
        models = Models(target, None, None, EngineOptions(device="cpu"))
        sizes = ((128, 400), (1280, 400), (128, 4000))
        passes = [[host_seconds(models, *size) for size in sizes] for _ in range(3)]
        base, more, longer = map(statistics.median, zip(*passes))
        print(f"128 requests of 400 tokens, 64 new ones each: {base:.2f} s on the host")
        print(f"ten times the requests: {more / base:.1f} times as long")
        print(f"ten times the context: {longer / base:.1f} times as long")
        print(f"a round of 64 requests: {host_round_seconds(models, 64) * 1e3:.2f} ms on the host")
        for rows in (384, 3840):
            print(f"training on {rows} rows: peak {training_memory(target, Path(folder), rows):.0f} MiB")


if __name__ == "__main__":
    main()
