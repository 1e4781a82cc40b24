"""Measures decoding on a GPU at Llama-3.1-8B's shape, with random bfloat16 weights. It downloads nothing.

python benchmarks/gpu.py [--tiny]

Random weights show what rounds cost, but not what they accept.
--tiny only shows that the script runs, on any device.
"""

from __future__ import annotations

import argparse
import functools
import random
import sys
import tempfile
from collections.abc import Callable
from typing import Any

import harness  # This also puts tests/support on the path.
import torch
import torch.nn.functional as F
from tiny import SHAPE, make_tokenizer
from transformers import AutoModelForCausalLM, LlamaConfig

from drafthead.base.models.source import ModelSource
from drafthead.heads.block import DSparkConfig, default_block_taps
from drafthead.heads.eagle import Eagle3Config
from drafthead.heads.modules import Head, build_head
from drafthead.serve import Engine
from drafthead.serve.loading import Models
from drafthead.serve.options import EngineOptions
from drafthead.serve.params import SamplingParams

LLAMA_8B = {
    "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32,
    "num_key_value_heads": 8, "head_dim": 128, "vocab_size": 128256,
}  # fmt: skip
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
STEPS = 16  # rounds that one engine runs before the next takes its turn


def random_target(tiny: bool) -> tuple[Any, Head]:
    """Return a transformers model on the device, and an EAGLE-3 head for it."""
    config = LlamaConfig(**(SHAPE if tiny else LLAMA_8B) | {"max_position_embeddings": 20480, "eos_token_id": None})
    head = Eagle3Config(
        hidden_size=config.hidden_size,
        vocab_size=config.vocab_size,
        draft_vocab_size=min(32000, config.vocab_size),
        intermediate_size=config.intermediate_size,
        num_q_heads=config.num_attention_heads,
        num_kv_heads=config.num_key_value_heads,
        head_dim=config.head_dim,
        fc_norm=True,
    )
    with DEVICE:
        model = AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16 if DEVICE.type == "cuda" else torch.float32
        )
        return model.eval().requires_grad_(False), build_head(head)


def engine_models(model: Any, head: Head, folder: str) -> Models:
    """Load the engine's own copy of the weights, without writing them to disk first."""
    model.config.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    ModelSource.weights = lambda *_: {name: tensor.detach for name, tensor in model.state_dict().items()}
    models = Models(folder, head, None, EngineOptions())
    _ = models.target  # loads and checks it
    return models


def with_block_head(models: Models) -> Models:
    """Return the same target with a DSpark head of the published shape: five layers, and the whole vocabulary."""
    assert models.head is not None
    sizes = ("hidden_size", "vocab_size", "intermediate_size", "num_q_heads", "num_kv_heads", "head_dim")
    config = DSparkConfig(
        **{name: getattr(models.head.config, name) for name in sizes},
        taps=default_block_taps(models.target.num_layers, 5), layer_types=["full_attention"] * 5,
        block_size=7, sample_from_anchor=True, mask_token_id=0, markov_rank=256,
    )  # fmt: skip
    with DEVICE:
        head = build_head(config).to(models.dtype)
    return models.with_head(head)


def decoding(
    models: Models, context: int, batch: int = 1, depth: int = 0, nodes: int = 0, **settings: Any
) -> Callable[[], None]:
    """Return a function that runs STEPS whole rounds of requests that already have `context` tokens."""
    shape = {"num_speculative_tokens": depth, "tree_nodes": nodes or "auto", "lookup": False}
    engine: Engine = harness.engine(models, **shape, max_num_seqs=batch, kv_cache_tokens=batch * (context + 1024))
    params = SamplingParams(**{"temperature": 0} | settings, max_tokens=1000, ignore_eos=True)
    for _ in range(batch):
        engine.add(engine.intake.new_request([random.randrange(256) for _ in range(context)], params))
    while len(engine.step()) < batch:
        pass

    def rounds() -> None:
        for _ in range(STEPS):
            if len(engine.step()) != batch:
                raise RuntimeError("a request ended early")

    return rounds


def replayable(work: Callable[[], Any]) -> Callable[[], Any]:
    if DEVICE.type != "cuda":
        return work
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return graph.replay


def matmul_ratio(models: Models, model: Any, rows: int) -> float:
    """Return our time over cuBLAS's for the four fused matmuls of eight layers, which together overflow the cache."""
    ours, theirs = [], []
    for fused, layer in zip(models.target.layers[:8], model.model.layers):
        attention, mlp = layer.self_attn, layer.mlp
        groups = [
            (attention.q_proj, attention.k_proj, attention.v_proj),
            (attention.o_proj,),
            (mlp.gate_proj, mlp.up_proj),
            (mlp.down_proj,),
        ]
        for linear, group in zip((fused.qkv, fused.out, fused.gate_up, fused.down), groups):
            weight = torch.cat([part.weight for part in group])
            x = torch.randn(rows, weight.shape[1], dtype=weight.dtype, device=DEVICE)
            ours.append(functools.partial(linear, x))
            theirs.append(functools.partial(F.linear, x, weight))
    contenders = {
        name: replayable(lambda calls=calls: [call() for call in calls])
        for name, calls in (("ours", ours), ("cublas", theirs))
    }
    seconds = harness.median_seconds(contenders, 15)
    return seconds["ours"] / seconds["cublas"]


def against_transformers(models: Models, model: Any, context: int) -> float:
    """Return transformers' time per step over ours. A short generation is subtracted to leave out its prefill."""
    ids = torch.randint(256, (1, context), device=DEVICE)

    def generate(count: int) -> None:
        model.generate(ids, max_new_tokens=count, do_sample=False, pad_token_id=0, cache_implementation="static")

    contenders = {"long": lambda: generate(136), "short": lambda: generate(8), "ours": decoding(models, context)}
    contenders["long"]()  # with a static cache, transformers compiles the step on a GPU
    seconds = harness.median_seconds(contenders, 3)
    return (seconds["long"] - seconds["short"]) / 128 / (seconds["ours"] / STEPS)


def show(name: str, value: float, goal: str = "") -> None:
    print(f"{name:<66}{value:8.3f}  {goal}", flush=True)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true")
    tiny = parser.parse_args().tiny
    if DEVICE.type != "cuda" and not tiny:
        sys.exit("error: torch sees no GPU. Add --tiny to try the script without one.")
    harness.print_machine(DEVICE)
    short, long = (32, 256) if tiny else (512, 16384)
    model, head = random_target(tiny)
    with tempfile.TemporaryDirectory() as folder:
        models, loading = harness.timed(lambda: engine_models(model, head, folder))
        chain, starting = harness.timed(lambda: decoding(models, short, depth=3))
        show("start-up to the first round, s (disk reads aside)", loading + starting, "< 60 with a warm kernel cache")
        buffer = torch.randn(2**16 if tiny else 2**29, device=DEVICE)
        contenders = {
            "copy": buffer.clone,
            "plain": decoding(models, short),
            "chain": chain,
            "tree": decoding(models, short, depth=5, nodes=32),
            "block": decoding(with_block_head(models), short, depth=7, nodes=16),
            "plain 16": decoding(models, short, 16),
            "chain 16": decoding(models, short, 16, depth=3),
            "plain long": decoding(models, long),
            "chain long": decoding(models, long, depth=3),
            "top-p": decoding(models, short, depth=3, temperature=1, top_p=0.9),
        }
        seconds = harness.median_seconds(contenders, 7)
        weight_bytes = sum(x.nbytes for name, x in model.named_parameters() if "embed_tokens" not in name)
        step, bandwidth = seconds["plain"] / STEPS, 2 * buffer.nbytes / seconds["copy"]
        del contenders, chain, buffer
        show("plain step, ms", step * 1e3)
        show("copy bandwidth, TB/s", bandwidth / 1e12)
        show("plain decoding: weight bytes per second over copy bandwidth", weight_bytes / step / bandwidth, ">= 0.75")
        for name, slow, fast, goal in (
            ("round over plain step: chain of 3", "chain", "plain", 1.25),
            ("round over plain step: 32 nodes, depth 5", "tree", "plain", 1.45),
            ("round over plain step: chain of 3, batch 16", "chain 16", "plain 16", 1.35),
            (f"round over plain step: chain of 3, {long} tokens", "chain long", "plain long", 1.35),
            (f"plain step at {long} tokens over {short}", "plain long", "plain", 1.25),
            ("round with top-p over greedy", "top-p", "chain", 1.05),
        ):
            show(name, seconds[slow] / seconds[fast], f"<= {goal}")
        show("round over plain step: DSpark, 5 layers, 16 nodes, depth 7", seconds["block"] / seconds["plain"])
        for rows in (1, 16, 64, 2048):
            show(
                f"invariant matmul over cuBLAS: {rows} rows",
                matmul_ratio(models, model, rows),
                "<= 1.03" if rows <= 64 else "<= 1.15",
            )
        show(
            "plain decoding against transformers, static cache and compiled",
            against_transformers(models, model, short),
            ">= 1.6",
        )


if __name__ == "__main__":
    main()
