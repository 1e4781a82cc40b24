"""Measures the speed at batch size 1 on repetitive traffic: templated replies, and replies under a JSON schema.

python benchmarks/repetitive_traffic.py [HEAD] [--kinds templated schema] [--earlier 100] [--num-prompts 30]
python benchmarks/repetitive_traffic.py [HEAD] --kinds file --prompts FILE --earlier 40 --num-prompts 40

Each drafting engine first serves `--earlier` requests of the kind, untimed. The timed prompts differ from those and
from each other, so no timed reply is in the index. Speeds include prefill.
"""

from __future__ import annotations

import argparse
import functools
import random

import harness

from drafthead.base.data.chat import encode_chat
from drafthead.serve import Engine
from drafthead.serve.loading import Models

THINGS = ["kettle", "router", "lamp", "bicycle", "printer", "sofa"]
TROUBLES = ["arrived broken", "never came", "was billed twice", "is the wrong colour"]
NAMES = ["Ada", "Bruno", "Chen", "Dara", "Emil", "Farah", "Goran", "Hana", "Ivo", "Jun", "Kemi", "Lars"]
TICKET = {
    "type": "object",
    "properties": {
        "customer": {"type": "string", "maxLength": 30},
        "order_number": {"type": "integer", "minimum": 0, "maximum": 99999},
        "product": {"type": "string", "maxLength": 30},
        "problem": {"enum": ["damaged", "missing", "billing", "wrong item"]},
        "days_ago": {"type": "integer", "minimum": 0, "maximum": 99},
        "needs_refund": {"type": "boolean"},
        "summary": {"type": "string", "maxLength": 120},
    },
    "required": ["customer", "order_number", "product", "problem", "days_ago", "needs_refund", "summary"],
    "additionalProperties": False,
}
MODES = {
    "plain": {"num_speculative_tokens": 0},
    "unshared": {"shared_lookup": False},
    "defaults": {"shared_lookup": True},
}


def questions(kind: str, count: int, seed: int) -> list[str]:
    rng, asked = random.Random(seed), []
    for order in rng.sample(range(10**5), count):
        complaint = f"Order {order}: the {rng.choice(THINGS)} {rng.choice(TROUBLES)}, {rng.randrange(2, 30)} days ago."
        if kind == "templated":
            asked.append(f"Write a short reply to a customer. {complaint}")
        else:
            asked.append(f"Turn this message from {rng.choice(NAMES)} into a support ticket in JSON. {complaint}")
    return asked


def compare(models: Models, kind: str, prompts: list[list[int]], args: argparse.Namespace) -> None:
    settings = {"structured_outputs": {"json": TICKET}} if kind == "schema" else {}
    earlier, timed = prompts[: args.earlier], prompts[args.earlier :]
    engines = {name: harness.engine(models, enable_prefix_caching=True, **MODES[name]) for name in args.modes}
    replies: dict[str, list[list[int]]] = {name: [] for name in engines}

    def reply(engine: Engine, prompt: list[int]) -> list[int]:
        return harness.generate(engine, [prompt], args.max_tokens, **settings)[0].token_ids

    def count(name: str, prompt: list[int]) -> int:
        replies[name].append(reply(engines[name], prompt))
        return len(replies[name][-1])

    for name, engine in engines.items():
        for prompt in earlier[:2] if name == "plain" else earlier:  # plain decoding has nothing to learn
            reply(engine, prompt)
    before = {name: engine.stats.copy() for name, engine in engines.items()}
    rates = harness.rates({name: functools.partial(count, name) for name in engines}, timed)
    baseline = args.modes[0]
    print(f"{kind}: {len(timed)} replies, {sum(map(len, replies[baseline]))} tokens, after {len(earlier)} requests")
    for name, rate in rates.items():
        same = sum(ours == theirs for ours, theirs in zip(replies[name], replies[baseline]))
        acceptance = engines[name].stats.since(before[name]).mean_acceptance_length
        print(
            f"  {name:<10}{rate:6.1f} tok/s, {rate / rates[baseline]:.2f} times {baseline}, "
            f"acceptance length {acceptance:.2f}, {same} replies equal",
            flush=True,
        )


def main() -> None:
    parser = harness.arguments(__doc__, num_prompts=30)
    parser.add_argument("--kinds", nargs="+", choices=["templated", "schema", "file"], default=["templated", "schema"])
    parser.add_argument(
        "--modes", nargs="+", choices=list(MODES), default=["plain", "defaults"], help="the first is the baseline"
    )
    parser.add_argument("--earlier", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    args.num_prompts += args.earlier
    models, from_file = harness.load(args)
    random.Random(args.seed).shuffle(from_file)
    for kind in args.kinds:
        chats = [[{"role": "user", "content": text}] for text in questions(kind, args.num_prompts, args.seed)]
        prompts = from_file if kind == "file" else [encode_chat(models.source.tokenizer, chat) for chat in chats]
        if len(set(map(tuple, prompts))) < args.num_prompts:
            parser.error(f"--earlier and --num-prompts add up to {args.num_prompts}, and fewer prompts differ.")
        compare(models, kind, prompts, args)


if __name__ == "__main__":
    main()
