"""Bursts of streaming clients on loopback: the head against plain decoding, and plain decoding against a peer.

python benchmarks/clients.py [HEAD] --prompts FILE [--clients 4 16 64] [--repeats 3]
python benchmarks/clients.py [HEAD] --prompts FILE --clients 16 --peer-port PORT

Without a peer, every repeat starts both servers afresh, and one client sends them a few requests first. Each burst is
thus the first of its size that they meet. A peer is an OpenAI-compatible server that already runs the same model on
127.0.0.1. Our servers run with their defaults, so give enough prompts that none of them meets one twice.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import random
import statistics
from collections import defaultdict

import harness
from servers import burst, running_server

LONE_REQUESTS = 3


def main() -> None:
    parser = harness.arguments(__doc__)
    parser.add_argument("--clients", type=int, nargs="+", default=[4, 16, 64])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--peer-port", type=int)
    args = parser.parse_args()
    _, prompts = harness.load(args)
    model = harness.server_arguments(args)
    random.Random(0).shuffle(prompts)
    upcoming, ratios = itertools.cycle(prompts), defaultdict[int, list[float]](list)
    for repeat in range(args.repeats):
        with contextlib.ExitStack() as stack:
            ports = {"plain": stack.enter_context(running_server(*model, "--num-speculative-tokens", 0)).port}
            if args.peer_port:
                ports["peer"] = args.peer_port
            else:
                ports = {"head": stack.enter_context(running_server(*model)).port} | ports
            arms = {name: functools.partial(burst, port, max_tokens=args.max_tokens) for name, port in ports.items()}
            harness.rates(arms, [[next(upcoming)] for _ in range(LONE_REQUESTS)])
            for index, clients in enumerate(args.clients):
                order = list(arms)[:: -1 if (repeat + index) % 2 else 1]
                rates = harness.rates({name: arms[name] for name in order}, [list(itertools.islice(upcoming, clients))])
                first, second = (rates[name] for name in arms)
                ratios[clients].append(first / second)
                print(f"{clients} clients:", ", ".join(f"{name} {rates[name]:.0f} tok/s" for name in arms), flush=True)
    for clients, found in ratios.items():
        each = " ".join(f"{ratio:.2f}" for ratio in found)
        print(f"{clients} clients, {' / '.join(arms)}: median {statistics.median(found):.2f} of {each}")


if __name__ == "__main__":
    main()
