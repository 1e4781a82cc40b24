"""The steps of `make gpu-bench` and `make gpu-check` that run engines. Each is started as a process of its own.

python benchmarks/gpu_steps.py STEP [--target NAME] [--layers N] [--batches N ...] [--tiny]
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import random
import statistics
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import harness  # This also puts tests/support on the path.
import torch
import torch.nn.functional as F
from gpu_targets import DEVICE, DTYPE, TARGETS, block_head, load, target_config
from rigs import executor_of
from steps import show

from drafthead.kernels.backends import activated, kernels_for
from drafthead.serve import Engine, SamplingParams
from drafthead.serve.execution.inputs import Layout
from drafthead.serve.loading import Models
from drafthead.serve.request import Output

BATCHES = (1, 8, 32, 128)
CHAIN = {"num_speculative_tokens": 3, "lookup": True, "shared_lookup": True}
PLAIN = {"num_speculative_tokens": 0}
PASSES = 3


class Sizes:
    """The lengths of texts and runs, in tokens and rounds."""

    def __init__(self, tiny: bool) -> None:
        self.context, self.prefill, self.long_context = (8, 64, 128) if tiny else (512, 2048, 16384)
        self.rounds, self.reply = (2, 6) if tiny else (10, 24)
        self.timed_reply = 120 if tiny else 400  # this outlasts a batch's prefill and its timed rounds


def random_text(length: int, rng: random.Random) -> list[int]:
    return [rng.randrange(3, 259) for _ in range(length)]


def start(models: Models, batch: int, tokens_each: int, **options: Any) -> Engine:
    """Start an engine with room for the batch, or on a small card with half the free memory for its KV."""
    kv_tokens = batch * tokens_each
    if DEVICE.type == "cuda":
        torch.cuda.empty_cache()
        token_bytes = models.target.kv_shape.empty(1, DTYPE, DEVICE).nbytes
        kv_tokens = min(kv_tokens, torch.cuda.mem_get_info()[0] // 2 // token_bytes)
    return harness.engine(models, max_num_seqs=batch, kv_cache_tokens=kv_tokens, **options)


def fallbacks(models: Models, engine: Engine) -> list[str]:
    """Return the fast paths that the start-up checks have turned off."""
    executor = executor_of(engine)
    paths = {"exact kernels": models.exact, "graphs": executor.graphs}
    if DEVICE.type == "cuda":
        paths["prefill graphs"] = executor.prefiller.graphs
    return [name for name, is_on in paths.items() if not is_on]


def replies_at(engine: Engine, batch: int, sizes: Sizes) -> list[Output]:
    """Generate greedy and sampled replies. A larger batch starts with the requests of a smaller one."""
    rng = random.Random(0)
    lengths = [
        sizes.prefill * 3 // 4,
        *(random.Random(seed).randint(1, sizes.context // 4) for seed in range(1, batch)),
    ]
    settings = [{"temperature": 0}, {"temperature": 0.8, "top_p": 0.9}]
    params = [
        SamplingParams(**settings[seed % 2], seed=seed, max_tokens=sizes.reply, ignore_eos=True, logprobs=1)
        for seed in range(batch)
    ]
    outputs = engine.generate([random_text(length, rng) for length in lengths], params)
    if errors := {output.error for output in outputs if output.error}:
        raise RuntimeError(f"requests failed: {errors}")
    return outputs


class BitComparison:
    """Compares tokens and logprobs with those of the first engine's largest batch."""

    def __init__(self, batches: list[int], sizes: Sizes) -> None:
        self._batches, self._sizes = sorted(batches, reverse=True), sizes
        self._expected: list[Output] = []
        self._equal, self._compared = 0, 0
        self._problems: list[str] = []

    def add(self, name: str, models: Models, engine: Engine) -> None:
        """Run every batch, and the largest twice, so that lookup has correct drafts. A random head has none."""
        before = engine.stats.copy()
        for batch in self._batches[:1] + self._batches:
            replies = replies_at(engine, batch, self._sizes)
            if not self._expected:
                self._expected = replies
                continue
            equal = sum(reply == expected for reply, expected in zip(replies, self._expected))
            self._equal, self._compared = self._equal + equal, self._compared + batch
            if equal < batch:
                self._problems.append(f"{name}: {batch - equal} of {batch} replies differ from plain decoding's")
        if engine.max_depth and engine.stats.since(before).mean_acceptance_length <= 1:
            self._problems.append(f"{name}: no draft was accepted")
        self._problems += [f"{name}: the engine runs without {path}" for path in fallbacks(models, engine)]

    def conclude(self) -> None:
        show("replies equal in bits, with and without drafts", f"{self._equal} of {self._compared}", "all")
        if self._problems:
            raise AssertionError("; ".join(self._problems))


def replies(models: Models, args: argparse.Namespace, sizes: Sizes) -> None:
    """Check that drafts, the batch, chunked prefill and prefix hits change no bit."""
    comparison, batch = BitComparison(args.batches, sizes), max(args.batches)
    in_chunks = {"max_num_batched_tokens": sizes.prefill // 4 - 1, "enable_prefix_caching": True}
    for name, options in {"plain": PLAIN, "chain of 3": CHAIN | in_chunks}.items():
        with start(models, batch, sizes.context // 2 + 2 * sizes.prefill // batch + 32, **options) as engine:
            comparison.add(name, models, engine)
    comparison.conclude()


@contextlib.contextmanager
def running(engine: Engine, batch: int, context: int, sizes: Sizes, **settings: Any) -> Iterator[Callable[[], None]]:
    """Prefill a batch, and give a function that runs a few whole rounds of it."""
    params = SamplingParams(**{"temperature": 0} | settings, max_tokens=sizes.timed_reply, ignore_eos=True)
    rng = random.Random(batch)
    requests = [engine.intake.new_request(random_text(context, rng), params) for _ in range(batch)]

    def rounds() -> None:
        for _ in range(sizes.rounds):
            if len(engine.step()) != batch:
                raise RuntimeError(f"a batch of {batch} did not stay in the KV cache")

    for request in requests:
        engine.add(request)
    while len(deltas := engine.step()) < batch:
        if any(delta.finish_reason for delta in deltas):
            raise RuntimeError(f"a request ended before the whole batch ran ({[delta.error for delta in deltas]})")
    yield rounds
    engine.abort(requests)


def time_round(engine: Engine, batch: int, context: int, sizes: Sizes, **settings: Any) -> tuple[float, float]:
    """Return the seconds per round, and the share of them in which the device waits for the host.

    The device's own time is that of the same round, replayed back to back with no work on the host between.
    """
    executor = executor_of(engine)
    with running(engine, batch, context, sizes, **settings) as rounds:
        layout = Layout(executor.padded(batch), engine.shapes[0], executor.pads)

        def replays() -> None:
            replay = executor.prepare(layout)
            with activated(DEVICE, engine.exact):
                for _ in range(sizes.rounds):
                    replay()

        seconds = harness.median_seconds({"rounds": rounds, "replays": replays}, PASSES)
    return seconds["rounds"] / sizes.rounds, max(0.0, 1 - seconds["replays"] / seconds["rounds"])


def time_prefill(engine: Engine, tokens: int) -> float:
    texts = [random_text(tokens, random.Random(seed)) for seed in range(PASSES)]
    return statistics.median(harness.timed(functools.partial(engine.prefill, [text]))[1] for text in texts)


def copy_bandwidth(tiny: bool) -> float:
    buffer = torch.zeros(2**16 if tiny else 2**28, device=DEVICE)
    return 8 * 2 * buffer.nbytes / harness.median_seconds({0: lambda: [buffer.clone() is None for _ in range(8)]}, 5)[0]


def decoding(models: Models, args: argparse.Namespace, sizes: Sizes) -> None:
    """Time prefill, and rounds with and without a chain of 3 at each batch size. Then compare the replies' bits."""
    show("layers", models.target.num_layers)
    has_goals, tokens_each = args.target == "dense", sizes.context + sizes.timed_reply + 32
    comparison, plain_seconds = BitComparison(args.batches, sizes), {}
    for name, options in {"plain": PLAIN, "chain of 3": CHAIN}.items():
        with start(models, max(args.batches), tokens_each + sizes.prefill // max(args.batches), **options) as engine:
            for tokens in (sizes.prefill // 16, sizes.prefill):
                show(f"{name}: prefill of {tokens} tokens, ms", 1e3 * time_prefill(engine, tokens))
            for batch in args.batches:
                if batch * tokens_each > engine.intake.capacity or batch > engine.options.max_num_seqs:
                    show(f"{name}, batch {batch}", "does not fit")
                    continue
                seconds, idle = time_round(engine, batch, sizes.context, sizes)
                show(f"{name}, batch {batch}: round, ms", 1e3 * seconds)
                goal = "at most 0.1" if has_goals and batch == 32 else ""
                show(f"{name}, batch {batch}: the device's idle share", idle, goal)
                if options is PLAIN:
                    plain_seconds[batch] = seconds
                    show(f"plain, batch {batch}: tokens per second", batch / seconds)
                elif batch in plain_seconds:
                    goal = "at most 1.25" if has_goals and batch == 1 else ""
                    show(f"{name}, batch {batch}: round over plain step", seconds / plain_seconds[batch], goal)
                if options is PLAIN and batch == 1 and TARGETS[args.target][0] == "llama":
                    show_bandwidth(models, seconds, args.tiny, "at least 0.75" if has_goals else "")
            comparison.add(name, models, engine)
    comparison.conclude()


def show_bandwidth(models: Models, step_seconds: float, tiny: bool, goal: str) -> None:
    """Compare the weights that a dense model's step reads with the bytes that a copy moves in the same time."""
    layer_bytes = 1 if models.source.rounding else DTYPE.itemsize
    weight_bytes = sum(
        weight.numel() * (layer_bytes if ".layers." in name else DTYPE.itemsize)
        for name, weight in models.source.skeleton.named_parameters()
        if "embed_tokens" not in name
    )
    bandwidth = copy_bandwidth(tiny)
    show("memory bandwidth of a copy, TB/s", bandwidth / 1e12)
    show("plain, batch 1: share of memory bandwidth", weight_bytes / step_seconds / bandwidth, goal)


def drafters(models: Models, args: argparse.Namespace, sizes: Sizes) -> None:
    """Time single requests with trees, a block head, a long context and sampling, and the start with the defaults."""
    short, long = sizes.context, sizes.long_context

    def seconds(options: dict[str, Any], context: int = short, source: Models = models, **settings: Any) -> float:
        with start(source, 1, context + sizes.timed_reply + 256, **options) as engine:
            return time_round(engine, 1, context, sizes, **settings)[0]

    plain, plain_long, chain = seconds(PLAIN), seconds(PLAIN, long), seconds(CHAIN)
    show(f"plain step at {long} tokens over {short}", plain_long / plain, "at most 1.25")
    show(f"round over plain step: chain of 3, {long} tokens", seconds(CHAIN, long) / plain_long, "at most 1.35")
    show("round with top-p over greedy", seconds(CHAIN, temperature=1, top_p=0.9) / chain, "at most 1.05")
    tree = seconds({"num_speculative_tokens": 5, "tree_nodes": 31})
    show("round over plain step: 32 nodes, depth 5", tree / plain, "at most 1.45")
    with_block = models.with_head(block_head(models.source.config))
    block = seconds({"num_speculative_tokens": 7, "tree_nodes": 15}, source=with_block)
    show("round over plain step: DSpark, 5 layers, 16 nodes, depth 7", block / plain)
    show("start of an engine with the defaults, s", harness.timed(lambda: harness.engine(models))[1], "under 60")


def replayable(work: Callable[[], Any]) -> Callable[[], Any]:
    if DEVICE.type != "cuda":
        return work
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return graph.replay


def matmul(args: argparse.Namespace) -> None:
    """Time the four matmuls of four dense layers, which together overflow the cache, against cuBLAS."""
    config, kernels = target_config("dense", args.tiny), kernels_for(DEVICE, DTYPE, "auto")
    hidden, inner = config.hidden_size, config.intermediate_size
    qkv = (config.num_attention_heads + 2 * config.num_key_value_heads) * config.head_dim
    shapes = [(qkv, hidden), (hidden, hidden), (2 * inner, hidden), (hidden, inner)] * 4
    weights = [torch.randn(shape, dtype=DTYPE, device=DEVICE) for shape in shapes]
    linears = {
        "ours": [kernels.pack_linear(weight) for weight in weights],
        "cuBLAS": [functools.partial(F.linear, weight=weight) for weight in weights],
    }

    def multiply(name: str, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        return [linear(x) for linear, x in zip(linears[name], inputs)]

    for rows in (1, 16, 64, 128, 256, 512, 2048):
        inputs = [torch.randn(rows, columns, dtype=DTYPE, device=DEVICE) for _, columns in shapes]
        contenders = {name: replayable(functools.partial(multiply, name, inputs)) for name in linears}
        seconds = harness.median_seconds(contenders, 9)
        goal = "at most 1.03" if rows <= 64 else "at most 1.15"
        show(f"time over cuBLAS's: {rows} rows", seconds["ours"] / seconds["cuBLAS"], goal)


def transformers(models: Models, args: argparse.Namespace, sizes: Sizes) -> None:
    """Time plain decoding against transformers. A short generation is subtracted to leave out the prefill."""
    with start(models, 1, sizes.context + sizes.timed_reply + 32, **PLAIN) as engine:
        ours, _ = time_round(engine, 1, sizes.context, sizes)
    model = models.source.load_transformers(DTYPE).to(DEVICE)
    ids, steps = torch.tensor([random_text(sizes.context, random.Random(0))], device=DEVICE), 6 * sizes.rounds

    def generate(count: int) -> None:
        lengths = {"min_new_tokens": count, "max_new_tokens": count}
        model.generate(ids, **lengths, do_sample=False, pad_token_id=0, cache_implementation="static")

    # With a static cache, transformers compiles the step on a GPU.
    seconds = harness.median_seconds({"long": lambda: generate(steps + 4), "short": lambda: generate(4)}, PASSES)
    theirs = (seconds["long"] - seconds["short"]) / steps
    show("plain decoding's speed over transformers', compiled", theirs / ours, "at least 1.6")


STEPS = {step.__name__: step for step in (replies, decoding, drafters, transformers)}


@torch.no_grad()
def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("step", choices=[*STEPS, "matmul"])
    parser.add_argument("--target", choices=TARGETS, default="dense")
    parser.add_argument("--layers", type=int, help="(default: the target's own number)")
    parser.add_argument("--batches", type=int, nargs="+", default=BATCHES)
    parser.add_argument("--tiny", action="store_true")
    args = parser.parse_args(argv)
    if args.step == "matmul":
        return matmul(args)
    with tempfile.TemporaryDirectory() as folder:
        models, seconds = harness.timed(lambda: load(args.target, Path(folder), args.tiny, args.layers))
        show("making, loading and checking the target, s", seconds)
        STEPS[args.step](models, args, Sizes(args.tiny))
    if DEVICE.type == "cuda":
        show("peak memory, GiB", torch.cuda.max_memory_allocated() / 2**30)


if __name__ == "__main__":
    main()
