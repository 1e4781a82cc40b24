"""Sends bursts of streaming clients to servers on loopback, and compares their tokens per second.

python benchmarks/clients.py [HEAD] --prompts FILE [--clients 4 16 64]           the head against plain decoding
python benchmarks/clients.py [HEAD] --prompts FILE --clients 16 --peer-port PORT   plain decoding against a peer
python benchmarks/clients.py [HEAD] --prompts FILE --clients 32 --http-overhead    plain decoding against no HTTP

Every repeat starts our servers afresh, and one client sends them a few requests first. Each burst is therefore the
first of its size that they meet. A peer is an OpenAI-compatible server that already runs the same model on 127.0.0.1.
Our servers run with their defaults, so give enough prompts that no server gets the same one twice.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import random
import statistics
from collections import defaultdict
from collections.abc import Callable

import harness
from servers import burst, running_server

from drafthead.serve.loading import Models

LONE_REQUESTS = 3
Sender = Callable[[list[list[int]]], int]  # sends all prompts at once, and returns the number of generated tokens


def without_http(models: Models, max_tokens: int) -> Sender:
    engine = harness.engine(models, num_speculative_tokens=0, enable_prefix_caching=True)
    return lambda prompts: harness.count_tokens(harness.generate(engine, prompts, max_tokens))


def main() -> None:
    parser = harness.arguments(__doc__)
    parser.add_argument("--clients", type=int, nargs="+", default=[4, 16, 64])
    parser.add_argument("--repeats", type=int, default=3)
    other_side = parser.add_mutually_exclusive_group()
    other_side.add_argument("--peer-port", type=int)
    other_side.add_argument("--http-overhead", action="store_true")
    args = parser.parse_args()
    models, prompts = harness.load(args)
    model = harness.server_arguments(args)
    random.Random(0).shuffle(prompts)
    upcoming, ratios = itertools.cycle(prompts), defaultdict[int, list[float]](list)
    for repeat in range(args.repeats):
        with contextlib.ExitStack() as stack:

            def server(*flags: object) -> Sender:
                port = stack.enter_context(running_server(*model, *flags)).port
                return functools.partial(burst, port, max_tokens=args.max_tokens)

            plain = server("--num-speculative-tokens", 0)
            if args.peer_port:
                contenders = {
                    "plain": plain,
                    "peer": functools.partial(burst, args.peer_port, max_tokens=args.max_tokens),
                }
            elif args.http_overhead:
                contenders = {"plain": plain, "no HTTP": without_http(models, args.max_tokens)}
            else:
                contenders = {"head": server(), "plain": plain}
            harness.rates(contenders, [[next(upcoming)] for _ in range(LONE_REQUESTS)])
            for index, clients in enumerate(args.clients):
                order = list(contenders)[:: -1 if (repeat + index) % 2 else 1]
                rates = harness.rates(
                    {name: contenders[name] for name in order}, [list(itertools.islice(upcoming, clients))]
                )
                first, second = (rates[name] for name in contenders)
                ratios[clients].append(first / second)
                print(
                    f"{clients} clients:",
                    ", ".join(f"{name} {rates[name]:.0f} tok/s" for name in contenders),
                    flush=True,
                )
    for clients, found in ratios.items():
        each = " ".join(f"{ratio:.2f}" for ratio in found)
        print(f"{clients} clients, {' / '.join(contenders)}: median {statistics.median(found):.2f} of {each}")


if __name__ == "__main__":
    main()
