"""Checks the forecast: it predicts a trained head's speed-up from its acceptance length, and then measures it.

python benchmarks/forecast.py [HEAD] [--quantization q8_0] [--kinds chat templated long schema] [--batch-size 1]

The forecast is made without the head. The measurement is that of eval-head, without its pass of transformers. The exit
status is 1 if a predicted speed-up is more than 15% off.
"""

from __future__ import annotations

import argparse
import functools
import random
import sys
import time
from typing import Any

import harness
from repetitive_traffic import NAMES, THINGS, TICKET, TROUBLES, questions

from drafthead.serve import evaluate, forecast
from drafthead.serve.core import EngineCore
from drafthead.serve.evaluation.job import EvalJob
from drafthead.serve.evaluation.prompts import Exchange
from drafthead.serve.loading import Models
from drafthead.serve.options import EngineOptions
from drafthead.serve.request import Request
from drafthead.serve.startup import lookup_only

LIMIT = 0.15


def traffic(kind: str, file: str | None) -> tuple[Any, dict[str, Any]]:
    """Return the prompts of this kind, and the settings that go with them."""
    if kind == "chat":
        return file, {"num_prompts": 12, "max_tokens": 80, "max_turns": 1}
    if kind == "templated":
        return questions(kind, 16, seed=0), {"max_tokens": 64}
    if kind == "schema":
        response_format = {"type": "json_schema", "json_schema": {"name": "ticket", "schema": TICKET}}
        chats = [[{"role": "user", "content": text}] for text in questions(kind, 12, seed=0)]
        return [{"messages": chat, "response_format": response_format} for chat in chats], {}
    rng = random.Random(0)

    def order() -> str:
        return f"Order {rng.randrange(10**5)} of {rng.choice(NAMES)}: the {rng.choice(THINGS)} {rng.choice(TROUBLES)}."

    logs = ["\n".join(order() for _ in range(32)) for _ in range(5)]
    return [f"{log}\n\nWhich product is named most often? Answer in a few words." for log in logs], {"max_tokens": 12}


def measure(models: Models, job: EvalJob, batch_size: int) -> dict[str, float]:
    """Return the speed-ups over plain decoding, with the engines taking turns."""
    sizes = {"max_num_seqs": batch_size, "kv_cache_tokens": 32768}
    engines = {
        "plain": EngineCore(models, EngineOptions(num_speculative_tokens=0, **sizes)),
        "lookup": EngineCore(models, EngineOptions(**sizes), lookup_only),
        "head": EngineCore(models, EngineOptions(**sizes)),
    }
    requests = [
        Exchange(number, dialogue, job.intake(models), 1).next_request(job.measured_params(number))
        for number, dialogue in enumerate(job.prompts, 1)
    ]

    def decode(engine: EngineCore, batch: list[Request]) -> int:
        return harness.count_tokens(engine.complete(batch))

    for engine in engines.values():
        decode(engine, requests[:1])
        engine.reset_caches()
    batches = [[request] for request in requests] if batch_size == 1 else [requests]
    rates = harness.rates({name: functools.partial(decode, engine) for name, engine in engines.items()}, batches)
    return {name: rate / rates["plain"] for name, rate in rates.items()}


def check(models: Models, kind: str, args: argparse.Namespace) -> bool:
    prompts, settings = traffic(kind, args.prompts)
    settings |= {"quantization": args.quantization}
    started = time.monotonic()
    predicted = forecast(models.source.name, prompts=prompts, batch_sizes=[args.batch_size], **settings)
    seconds = time.monotonic() - started
    acceptance = evaluate(args.target, args.head, prompts, acceptance_only=True, **settings).acceptance.mean
    measured = measure(models, EvalJob.prepare([None], prompts, None, **settings), args.batch_size)

    print(f"{kind}: {predicted.sample}; prefill {predicted.prefill_share:.0%}; the forecast took {seconds:.0f} s")
    rows = {
        "lookup alone": (predicted.lookup_speedup, measured["lookup"]),
        f"the head, at {acceptance:.2f}": (predicted.speedup_at(acceptance), measured["head"]),
    }
    for name, (expected, found) in rows.items():
        print(f"  {name:<20}predicted {expected:.2f}x, measured {found:.2f}x, error {expected / found - 1:+.0%}")
    print(f"  {predicted.advice}", flush=True)
    return all(abs(expected / found - 1) <= LIMIT for expected, found in rows.values())


def main() -> None:
    parser = harness.arguments(__doc__)
    kinds = ["chat", "templated", "long"]
    parser.add_argument("--kinds", nargs="+", choices=[*kinds, "schema"], default=kinds)
    parser.add_argument("--batch-size", type=int, default=1, help="decode this many requests at once")
    args = parser.parse_args()
    models, _ = harness.load(args)
    if models.head is None:
        parser.error("name a trained head to check the forecast with.")
    passed = [check(models, kind, args) for kind in args.kinds]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
