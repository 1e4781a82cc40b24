"""Throughput of serve-head with 32 streaming clients on loopback, against Engine.generate on the same requests.

python benchmarks/http_overhead.py [HEAD] [--prompts FILE]
"""

from __future__ import annotations

import itertools

import harness
from servers import burst, running_server

CLIENTS = 32


def main() -> None:
    parser = harness.arguments(__doc__, CLIENTS)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    models, prompts = harness.load(args)
    prompts, engine = list(itertools.islice(itertools.cycle(prompts), CLIENTS)), harness.engine(models)
    forgetful = ("--no-enable-prefix-caching", "--no-shared-lookup")  # as the engine is, since the prompts come again
    with running_server(
        *harness.server_arguments(args), *forgetful, "--kv-cache-tokens", engine.intake.capacity
    ) as server:
        arms = {
            "engine": lambda limit: harness.count_tokens(harness.generate(engine, prompts, limit)),
            "http": lambda limit: burst(server.port, prompts, limit),
        }
        harness.rates(arms, [16])
        rates = harness.rates(arms, [args.max_tokens] * args.repeats)
    print(
        f"Engine {rates['engine']:.1f} tok/s, HTTP {rates['http']:.1f} tok/s, ratio "
        f"{rates['http'] / rates['engine']:.3f}"
    )


if __name__ == "__main__":
    main()
