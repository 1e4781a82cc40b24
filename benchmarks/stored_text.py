"""Measures the time and the memory that train-head --data TEXT takes up to its first training step.

python benchmarks/stored_text.py [SAMPLESxTOKENS ...]

The text is made up of random tokens, and the target is tiny, so the figures show what the size of the text costs. They
include the split, the lengths and the draft vocabulary's counts, and leave out Python's imports.
"""

from __future__ import annotations

import argparse
import math
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import harness  # noqa: F401 (it puts the tests' rigs on the path)
import numpy as np
import pyarrow as pa
from tiny import make_target

from drafthead.base.files import write_json
from drafthead.base.models.source import ModelSource
from drafthead.train import train
from drafthead.train.data.examples import PROMPT, REPLY
from drafthead.train.data.identity import template_hash
from drafthead.train.data.shards import FORMAT_VERSION, MANIFEST, SCHEMA, save_shard, shard_path, shard_samples
from drafthead.train.fitting.loop import Trainer

SHARD_SIZE, DRAFT_TOKENS = 1024, 128


class FirstStep(Exception):
    pass


def make_text(folder: Path, source: ModelSource, samples: int, length: int) -> None:
    random, shards = np.random.default_rng(0), math.ceil(samples / SHARD_SIZE)
    marks = np.where(np.arange(length) < length // 2, PROMPT, REPLY)
    for index in range(shards):
        numbers = shard_samples(index, samples, SHARD_SIZE)
        count, hashes = len(numbers), random.integers(2**64, size=len(numbers), dtype=np.uint64)
        offsets = np.arange(count + 1)
        columns = {
            "tokens": pa.ListArray.from_arrays(offsets * length, random.integers(3, 200, count * length)),
            "marks": pa.ListArray.from_arrays(offsets * length, np.tile(marks, count)),
            "length": np.full(count, length),
            "request": pa.nulls(count),
            "sample": np.array(numbers),
            "question_hashes": pa.ListArray.from_arrays(offsets, hashes),
            "first_turn_hash": hashes,
            "bare_question_hashes": pa.ListArray.from_arrays(offsets * 0, hashes[:0]),
        }
        save_shard(shard_path(folder, index), pa.table(columns).cast(SCHEMA))
    sizes = {"size": samples, "shard_size": SHARD_SIZE, "shards": shards, "max_length": length, "rows": ""}
    tokenizer = {"tokenizer": source.tokenizer_fingerprint, "chat_template": template_hash(source)}
    write_json(folder / MANIFEST, {"format_version": FORMAT_VERSION} | sizes | tokenizer)


def until_first_step(target: str, text: Path, output: Path) -> tuple[float, float]:
    """Return the seconds, and the process's peak resident memory in MiB."""
    import datasets  # noqa: F401
    import transformers.models.llama.modeling_llama  # noqa: F401

    settings = {"target": target, "data": text, "output": output, "head.draft_vocab_size": DRAFT_TOKENS}
    started = time.monotonic()
    try:
        with mock.patch.object(Trainer, "step", side_effect=FirstStep):
            train(**settings, wandb={"mode": "disabled"})
    except FirstStep:
        return time.monotonic() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    raise AssertionError("the run took no step")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", default=["1000x48", "1000000x48", "1000000x192"])
    sizes, spawn = parser.parse_args().sizes, multiprocessing.get_context("spawn")
    for size in sizes:
        samples, length = map(int, size.split("x"))
        with tempfile.TemporaryDirectory() as name, ProcessPoolExecutor(1, spawn) as fresh_process:
            target, text = make_target(Path(name, "target")), Path(name, "text")
            make_text(text, ModelSource(target), samples, length)
            on_disk = sum(path.stat().st_size for path in text.iterdir()) / 2**20
            seconds, peak = fresh_process.submit(until_first_step, target, text, Path(name, "run")).result()
        print(f"{samples} samples of {length} tokens, {on_disk:.0f} MiB on disk: {seconds:.1f} s, peak {peak:.0f} MiB")


if __name__ == "__main__":
    main()
