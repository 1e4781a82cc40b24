"""Throughput of serve-head with 32 streaming clients on loopback, against Engine.generate on the same requests.

python benchmarks/http_overhead.py [HEAD] [--prompts FILE]
"""

from __future__ import annotations

import asyncio
import itertools
import json
from urllib.parse import urlsplit

import harness
from servers import running_server

CLIENTS = 32


async def stream(port: int, body: dict[str, object]) -> int:
    """A bare client, so that it takes little of the CPU that it shares with the server."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    content = json.dumps(body | {"stream": True, "stream_options": {"include_usage": True}})
    writer.write(f"POST /v1/completions HTTP/1.0\r\nContent-Length: {len(content)}\r\n\r\n{content}".encode())
    events = (await reader.read()).split(b"data: ")
    writer.close()
    return json.loads(events[-2].splitlines()[0])["usage"]["completion_tokens"]


def main() -> None:
    parser = harness.arguments(__doc__, CLIENTS)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    models, prompts = harness.load(args)
    prompts, engine = list(itertools.islice(itertools.cycle(prompts), CLIENTS)), harness.engine(models)
    with running_server(args.head, "--no-enable-prefix-caching", "--kv-cache-tokens", engine.intake.capacity) as server:

        async def clients(limit: int) -> int:
            bodies = ({"prompt": prompt, "temperature": 0, "max_tokens": limit} for prompt in prompts)
            return sum(await asyncio.gather(*(stream(urlsplit(server.url).port or 0, body) for body in bodies)))

        arms = {
            "engine": lambda limit: harness.count_tokens(harness.generate(engine, prompts, limit)),
            "http": lambda limit: asyncio.run(clients(limit)),
        }
        harness.rates(arms, [16])
        rates = harness.rates(arms, [args.max_tokens] * args.repeats)
    print(
        f"Engine {rates['engine']:.1f} tok/s, HTTP {rates['http']:.1f} tok/s, ratio "
        f"{rates['http'] / rates['engine']:.3f}"
    )


if __name__ == "__main__":
    main()
