"""Compares the accepted drafts after a long unrelated context with those after none, for a chain of 3 without lookup.

The context is a made-up log in the system message. All prompts share it through the prefix cache, so it is prefilled
once. The context also changes the target's replies, so the ratio has some noise, and can exceed 100%.
"""

from __future__ import annotations

import dataclasses
import itertools
import random
from collections.abc import Iterator

import harness

from drafthead.base.data.chat import encode, render_chat
from drafthead.heads import load_head
from drafthead.heads.formats.checkpoint import assemble
from drafthead.serve import Engine
from drafthead.serve.evaluation.prompts import load_prompts

INSTRUCTION = "You are a helpful assistant."
WHO = ["The night shift", "A courier", "The harbour master", "Our surveyor", "The baker's apprentice", "An inspector"]
DID = ["counted", "repaired", "ordered", "weighed", "returned", "repainted", "mislaid", "labelled"]
WHAT = ["crates of lemons", "copper pipes", "wool blankets", "oak barrels", "lanterns", "sacks of barley", "ladders"]
WHERE = ["at the north gate", "before the storm", "in the old mill", "after lunch", "beside the canal", "on the pier"]


def log_entries() -> Iterator[str]:
    rng = random.Random(0)
    while True:
        yield f"{rng.choice(WHO)} {rng.choice(DID)} {rng.randrange(2, 90)} {rng.choice(WHAT)} {rng.choice(WHERE)}."


def accepted_per_round(engine: Engine, prompts: list[list[int]], max_tokens: int) -> float:
    accepted, rounds = engine.stats.accepted_tokens, engine.stats.rounds
    harness.generate(engine, prompts, max_tokens)
    return (engine.stats.accepted_tokens - accepted) / (engine.stats.rounds - rounds)


def main() -> None:
    parser = harness.arguments(__doc__, num_prompts=32)
    parser.add_argument("--context", type=int, default=4000, help="the number of unrelated tokens")
    parser.add_argument("--window", type=int, help="serve an EAGLE head with this window instead, or with none for 0")
    parser.set_defaults(max_tokens=64)
    args = parser.parse_args()
    models, _ = harness.load(args)
    if args.window is not None:
        head = load_head(args.head)
        changes: dict = {"sliding_window": args.window or None}
        models = models.with_head(assemble(dataclasses.replace(head.config, **changes), head.state_dict()))

    tokenizer, dialogues = models.source.tokenizer, load_prompts(args.prompts)
    count = min(args.num_prompts, len(dialogues))
    chosen = [dialogues[index * len(dialogues) // count] for index in range(count)]
    questions = [next(each for each in dialogue.messages if each and each["role"] == "user") for dialogue in chosen]
    log = " ".join(itertools.islice(log_entries(), args.context))
    context = tokenizer.decode(encode(tokenizer, log, add_special_tokens=False)[: args.context])

    def prompts_after(system: str) -> list[list[int]]:
        texts = [render_chat(tokenizer, [{"role": "system", "content": system}, question]) for question in questions]
        return [encode(tokenizer, text, add_special_tokens=False) for text in texts]

    short, long = prompts_after(INSTRUCTION), prompts_after(f"{context}\n\n{INSTRUCTION}")
    with harness.engine(models, num_speculative_tokens=3, lookup=False, enable_prefix_caching=True) as engine:
        print(f"{count} prompts; the head's window is {getattr(engine.head_config, 'sliding_window', None)}")
        baseline = accepted_per_round(engine, short, args.max_tokens)
        print(f"no context: {baseline:.3f} accepted drafts per round", flush=True)
        rate = accepted_per_round(engine, long, args.max_tokens)
        print(f"after {args.context} tokens: {rate:.3f}, which is {rate / baseline:.1%}", flush=True)


if __name__ == "__main__":
    main()
