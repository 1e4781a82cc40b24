"""Stands in for users: it sends each prompt of a file to a running server, and prints a hash of the replies.

A row's own settings, such as its schema, are sent with it. A row without a temperature is answered greedily.

python benchmarks/traffic.py FILE [--port 8000] [--clients 32] [--max-tokens 128]
"""

from __future__ import annotations

import argparse
import hashlib
import json
import time
from concurrent.futures import ThreadPoolExecutor

import httpx

from drafthead.base.data.conversations import Dialogue, read_dialogues
from drafthead.base.data.rows import Dropped


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file")
    parser.add_argument("--port", type=int, default=8000, help="on 127.0.0.1")
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--max-tokens", type=int, default=128)
    args = parser.parse_args()
    dialogues = [dialogue for _, dialogue in read_dialogues(args.file, Dropped())]
    client = httpx.Client(base_url=f"http://127.0.0.1:{args.port}", timeout=None, trust_env=False)

    def ask(dialogue: Dialogue) -> dict:
        messages = dialogue.messages[: 1 + [each and each["role"] for each in dialogue.messages].index("user")]
        body = {"messages": messages, "temperature": 0, "max_tokens": args.max_tokens}
        body |= dialogue.request.fields if dialogue.request else {}
        return client.post("/v1/chat/completions", json=body).raise_for_status().json()

    started = time.perf_counter()
    with client, ThreadPoolExecutor(args.clients) as pool:
        replies = list(pool.map(ask, dialogues))
    rate = sum(reply["usage"]["completion_tokens"] for reply in replies) / (time.perf_counter() - started)
    texts = json.dumps([reply["choices"][0]["message"]["content"] for reply in replies])
    print(
        f"{len(replies)} replies at {rate:.0f} tok/s, with the hash {hashlib.sha256(texts.encode()).hexdigest()[:16]}"
    )


if __name__ == "__main__":
    main()
