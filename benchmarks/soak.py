"""Puts serve-head under a mixed load on loopback: schemas, tools, bad bodies, failing grammars and disconnects.

It checks that every reply equals that request decoded alone, and that memory returns to its level. One more client
streams throughout, and its longest pause is reported. The load runs once with a KV cache that holds every request, and
twice with one so small that requests are preempted, which pauses them by design.

python benchmarks/soak.py [--requests 1000]
"""

from __future__ import annotations

import argparse
import asyncio
import itertools
import json
import os
import random
import re
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Literal, NamedTuple

import httpx
import psutil
import pydantic
import torch
from servers import Server, running_server, wait_until

from drafthead.base.data.dialect import Dialect
from drafthead.serve import Engine, SamplingParams
from drafthead.serve.http.worker import IDLE_SECONDS
from drafthead.serve.openai.bodies import ChatBody, validate
from drafthead.serve.openai.prompts import PromptEncoder

CLIENTS, FULL_RUN = 64, 1000
SMALL_CACHE, LARGE_CACHE = 1024, 16384  # in tokens
MAX_MISSED_ROUNDS, MAX_MEMORY_GROWTH = 3, 1.05
# These are the requests that go wrong on purpose, by their index modulo 20.
MISHAPS = {
    2: "left while waiting", 4: "grammar refused", 6: "grammar failed", 9: "malformed", 13: "grammar failed",
    16: "left while uploading", 19: "left while streaming",
}  # fmt: skip
GOOD_OUTCOMES = {"equal", "equal, valid text", "equal, valid calls", *MISHAPS.values()}
SETTINGS: list[dict[str, Any]] = [
    {"temperature": 0},
    {"temperature": 0, "repetition_penalty": 1.2, "stop": ["e"]},
    {"temperature": 0.7, "top_p": 0.9},
    {"temperature": 1.0, "top_k": 5, "frequency_penalty": 0.5, "logprobs": 1},
]
MALFORMED = [
    b'{"prompt": ',
    b'{"prompt": [99999]}',
    b'{"prompt": "a", "temperature": NaN}',
    b'{"prompt": "\\ud800"}',
    b"\xff",
]
REFUSED_GRAMMARS = [
    {"regex": "((a{1000}){1000}){1000}"},
    {"json": {"type": "array", "uniqueItems": True}},
    {"regex": "("},
]
FAILING_GRAMMAR = {"regex": "[ab]{3}c{5000}"}  # After three tokens, it forces more than a grammar may.
WATCHED = {"prompt": [5], "max_tokens": 200, "ignore_eos": True, "seed": -1, "stream": True, "return_token_ids": True}
# This runs in the server. It logs how many rounds other requests got between two of the watched stream's.
COUNT_MISSED_ROUNDS = f"""
import sys
from drafthead.serve.core import EngineCore
step, missed = EngineCore.step, dict()
def counted_step(engine):
    deltas = step(engine)
    for request in missed:
        missed[request] += bool(deltas)
    for delta in deltas:
        if delta.request.seed == {WATCHED["seed"]}:
            if (rounds := missed.pop(delta.request, 1) - 1) > 0:
                print("missed rounds:", rounds, file=sys.stderr, flush=True)
            if not delta.finish_reason:
                missed[delta.request] = 0
    return deltas
EngineCore.step = counted_step
"""
CONSTANT_DRAFTER = """
import torch
from drafthead.serve import startup
from drafthead.serve.drafting.tree import Drafts
class Constant(startup.LookupDrafter):
    branches = True
    def propose(self, batch, kv):
        return Drafts(*(torch.tensor(x).expand(len(batch), -1) for x in ([11, 12, 13, 14], [0, 1, 2, 3])))
startup.LookupDrafter = Constant
"""


class Order(pydantic.BaseModel, extra="forbid", strict=True):
    size: Literal["S", "M", "L"]
    count: int = pydantic.Field(ge=1, le=20)
    notes: list[bool | None] = pydantic.Field(max_length=2)


class Note(pydantic.BaseModel, extra="forbid", strict=True):
    text: str = pydantic.Field(max_length=4)


MODELS: dict[str, type[pydantic.BaseModel]] = {"Order": Order, "Note": Note}
PATTERN = r"[a-f]{2,9}-[0-9]{3}"
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": model.model_json_schema()}}
    for name, model in MODELS.items()
]
CONSTRAINTS: list[dict[str, Any]] = [
    *({"structured_outputs": {"json": model.model_json_schema()}} for model in MODELS.values()),
    {"structured_outputs": {"regex": PATTERN}},
    {"tools": TOOLS, "tool_choice": "required"},
    {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "Order"}}},
]
# It shows only the names of the tools, since a tiny model has no room for more.
CHAT_TEMPLATE = "{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}{{ messages[-1].content }}"


class Reply(NamedTuple):
    token_ids: list[int]
    text: str  # with tools, as the model generated it
    finish_reason: str | None
    error: str | None


def make_requests(count: int) -> list[dict[str, Any]]:
    """Return seeded random requests, of which a quarter have a constraint. Those with tools are chats."""
    rng, shared, requests = random.Random(0), list(range(20, 40)), []
    for index in range(count):
        prompt = shared[: rng.choice((0, 0, 20))] + [rng.randrange(3, 259) for _ in range(rng.randint(1, 40))]
        request = {"prompt": prompt, "max_tokens": rng.randint(1, 32), "seed": index, **rng.choice(SETTINGS)}
        if MISHAPS.get(index % 20) == "grammar failed":
            request = {"prompt": prompt, "max_tokens": 20, "seed": index, "structured_outputs": FAILING_GRAMMAR}
        elif rng.random() < 0.25:
            request = {key: value for key, value in request.items() if key not in ("stop", "logprobs")}
            request |= rng.choice(CONSTRAINTS) | {"max_tokens": rng.choice((20, 150, 150))}
        if "tools" in request:
            request["messages"] = [{"role": "user", "content": str(request.pop("prompt")[-8:])}]
        requests.append(request)
    return requests


def decode_alone(target: str, requests: list[dict[str, Any]]) -> list[Reply | None]:
    """Return the reply to each request that will be waited for."""
    options: dict[str, Any] = {"dtype": "float64", "device": "cpu", "chat_template": CHAT_TEMPLATE}
    with Engine(target, num_speculative_tokens=0, enable_prefix_caching=False, **options) as engine:
        encoder, replies = PromptEncoder(engine.intake, Dialect(engine.tokenizer)), list[Reply | None]()
        for index, request in enumerate(requests):
            if MISHAPS.get(index % 20) not in (None, "grammar failed"):
                replies.append(None)
                continue
            if "tools" in request:  # only the server knows the grammar for tools
                chat = encoder.encode_body(validate(ChatBody, request), None)
                prompt, params = chat.prompts[0], chat.params
            else:
                settings = dict(request)
                prompt, params = settings.pop("prompt"), SamplingParams(**settings)
            result = engine.generate(prompt, params)[0]
            replies.append(Reply(result.token_ids, result.text, result.finish_reason, result.error))
        return replies


def _judge(request: dict[str, Any], choices: list[dict[str, Any]], expected: Reply) -> str:
    """Return the outcome of a reply that is given as its chunks. Raise if a finished reply breaks its schema."""
    if [token for choice in choices for token in choice.get("token_ids", ())] != expected.token_ids:
        return "different"
    if "tools" in request:
        return _judge_calls(choices, expected)
    text, constraint = "".join(choice["text"] for choice in choices), request.get("structured_outputs")
    if (text, choices[-1]["finish_reason"]) != (expected.text, expected.finish_reason):
        return "different"
    if constraint is None or expected.finish_reason == "length":
        return "equal"
    if "json" in constraint:
        MODELS[constraint["json"]["title"]].model_validate_json(text)
    elif not re.fullmatch(PATTERN, text):
        return "invalid"
    return "equal, valid text"


def _judge_calls(choices: list[dict[str, Any]], expected: Reply) -> str:
    """Check that the calls fit their tools and, once spelled out again, equal the text that was decoded alone."""
    reason, written = choices[-1]["finish_reason"], []
    if expected.finish_reason == "length":
        return "equal" if reason == "length" else "different"
    messages = [choice.get("message") or choice["delta"] for choice in choices]
    for call in (call for message in messages for call in message.get("tool_calls", ())):
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        MODELS[name].model_validate_json(arguments)
        written.append(f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>')
    return "equal, valid calls" if ("\n".join(written), reason) == (expected.text, "tool_calls") else "different"


def _path_of(request: dict[str, Any]) -> str:
    return "/v1/chat/completions" if "messages" in request else "/v1/completions"


async def _ask(client: httpx.AsyncClient, request: dict[str, Any], streaming: bool, expected: Reply) -> str:
    response = await client.post(_path_of(request), json=request | {"stream": streaming, "return_token_ids": True})
    lines = [line for line in response.text.split("\n") if line and line != "data: [DONE]"]
    events = [json.loads(line.removeprefix("data: ")) for line in lines]
    choices = [choice for event in events for choice in event.get("choices", ())]
    if "error" not in events[-1]:
        return "different" if expected.error else _judge(request, choices, expected)
    streamed = [token for choice in choices for token in choice.get("token_ids", ())]
    is_as_alone = events[-1]["error"]["message"] == expected.error and streamed == expected.token_ids[: len(streamed)]
    return "grammar failed" if is_as_alone else f"status {response.status_code}: {events[-1]}"


async def _leave(server: Server, request: dict[str, Any], mishap: str) -> str:
    """Ask for a long reply and hang up: halfway through the body, while waiting, or after the stream's first event."""
    body = json.dumps(request | {"max_tokens": 150, "ignore_eos": True, "stream": mishap == "left while streaming"})
    reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
    sent = body[: len(body) // 2] if mishap == "left while uploading" else body
    writer.write(f"POST {_path_of(request)} HTTP/1.0\r\nContent-Length: {len(body)}\r\n\r\n{sent}".encode())
    await (reader.readuntil(b"data: ") if mishap == "left while streaming" else asyncio.sleep(0.02))
    writer.close()
    return mishap


async def _send(server: Server, client: httpx.AsyncClient, index: int, request: dict[str, Any], expected: Any) -> str:
    turn, mishap = index // 20, MISHAPS.get(index % 20)
    if mishap is None or mishap == "grammar failed":
        return await _ask(client, request, index % 2 == 1, expected)
    if mishap == "malformed":
        content = MALFORMED[turn % len(MALFORMED)]
    elif mishap == "grammar refused":
        grammar = REFUSED_GRAMMARS[turn % len(REFUSED_GRAMMARS)]
        content = json.dumps({"prompt": "a", "structured_outputs": grammar}).encode()
    else:
        return await _leave(server, request, mishap)
    status = (await client.post("/v1/completions", content=content)).status_code
    return mishap if status == 400 else f"status {status}"


async def _drive(server: Server, indices: range, requests: list[dict[str, Any]], expected: list[Any]) -> Counter[str]:
    """Send the requests with these indices from many clients at once, and count the outcomes."""
    outcomes, todo, rng = Counter[str](), iter(indices), random.Random(1)

    async def run_client() -> None:
        async with httpx.AsyncClient(base_url=server.url, timeout=300, verify=False, trust_env=False) as client:
            for index in todo:
                await asyncio.sleep(rng.random() / 20)
                outcome = await _send(server, client, index, requests[index], expected[index])
                outcomes[outcome] += 1

    await asyncio.wait_for(asyncio.gather(*(run_client() for _ in range(CLIENTS))), 3600)
    return outcomes


def _watch(server: Server, load_is_over: threading.Event) -> tuple[list[float], set[tuple[int, ...]]]:
    """Stream one request again and again. Return the seconds between its events, and its distinct replies."""
    gaps, replies = list[float](), set[tuple[int, ...]]()
    with httpx.Client(base_url=server.url, timeout=300, verify=False, trust_env=False) as client:
        while not replies or not load_is_over.is_set():
            with client.stream("POST", "/v1/completions", json=WATCHED) as response:
                events = [(time.monotonic(), line) for line in response.iter_lines() if line.startswith("data: {")]
            gaps += [later - earlier for (earlier, _), (later, _) in itertools.pairwise(events)]
            choices = [json.loads(line.removeprefix("data: "))["choices"][0] for _, line in events]
            replies.add(tuple(token for choice in choices for token in choice["token_ids"]))
    return gaps, replies


def _fill_cache(server: Server, cache_tokens: int) -> None:
    """Write to every page of the KV cache, since a page counts as resident memory only once it has been used."""
    rng, length = random.Random(2), 200
    for _ in range(cache_tokens // (length - 8) + 1):  # The prefix cache keeps all but the end of each prompt.
        body = {"prompt": [rng.randrange(3, 259) for _ in range(length)], "max_tokens": 1}
        httpx.post(f"{server.url}/v1/completions", json=body, verify=False, trust_env=False).raise_for_status()


def _settled(server: Server) -> tuple[dict[str, float], int]:
    """Wait until the server is idle, and return its metrics and its resident memory in MiB."""
    wait_until(lambda: not server.metrics()["num_requests_running"])
    time.sleep(3 * IDLE_SECONDS)  # An idle server returns its freed memory.
    return server.metrics(), psutil.Process(server.process.pid).memory_info().rss // 2**20


def soak(
    target: str, head: Path | None, cache_tokens: int, requests: list[dict[str, Any]], expected: list[Any]
) -> dict[str, Any]:
    """Send the requests, and raise if a check fails. Without a head, the drafts are always the same four tokens.

    The memory's level is taken once a fifth of the requests has warmed the server up, and the KV cache is full.
    """
    options = [
        "--target", target, "--dtype", "float64", "--device", "cpu", "--num-speculative-tokens", 4,
        "--kv-cache-tokens", cache_tokens, "--block-size", 4, "--chat-template", CHAT_TEMPLATE,
        "--max-num-seqs", CLIENTS + 1, *([head] if head else ["--no-lookup"]),
    ]  # fmt: skip
    prelude, warm_up = COUNT_MISSED_ROUNDS + ("" if head else CONSTANT_DRAFTER), len(requests) // 5
    with running_server(*options, prelude=prelude) as server, ThreadPoolExecutor(1) as thread:
        outcomes = asyncio.run(_drive(server, range(warm_up), requests, expected))
        _fill_cache(server, cache_tokens)
        warm_metrics, memory_before = _settled(server)
        load_is_over = threading.Event()
        watcher = thread.submit(_watch, server, load_is_over)
        try:
            outcomes += asyncio.run(_drive(server, range(warm_up, len(requests)), requests, expected))
        finally:
            load_is_over.set()
        gaps, watched_replies = watcher.result()
        (metrics, memory_after), log = _settled(server), server.log.read_text()
    missed_rounds = max(map(int, re.findall(r"missed rounds: (\d+)", log)), default=0)
    drafted = "spec_decode_num_draft_tokens_total"
    checks = {
        "every reply is valid and equals the request decoded alone": set(outcomes) == GOOD_OUTCOMES,
        "the watched reply never changed": len(watched_replies) == 1,
        "drafts were verified throughout": metrics[drafted] > warm_metrics[drafted] > 0,
        "no page leaked": metrics["kv_cache_usage_perc"] == metrics["num_requests_waiting"] == 0,
        "the log has no traceback": "Traceback" not in log,
    }
    if cache_tokens == SMALL_CACHE:
        checks["requests were preempted"] = metrics["num_preemptions_total"] > 0
    else:
        checks[f"the watched stream missed at most {MAX_MISSED_ROUNDS} rounds"] = missed_rounds <= MAX_MISSED_ROUNDS
    if failed := [name for name, held in checks.items() if not held]:
        raise RuntimeError(f"failed: {failed}; {outcomes}\n{log[-2000:]}")
    counters = ("num_preemptions", "spec_decode_num_draft_tokens", "spec_decode_num_accepted_tokens")
    return {
        **outcomes,
        **{name: int(metrics[f"{name}_total"]) for name in counters},
        "MiB before": memory_before,
        "MiB after": memory_after,
        "longest pause, in rounds missed": missed_rounds,
        "longest pause, in ms": round(1000 * max(gaps)),
        "median gap, in ms": round(1000 * statistics.median(gaps)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=FULL_RUN)
    requests = make_requests(max(parser.parse_args().requests, 100))
    os.environ["OMP_NUM_THREADS"] = "1"  # the clients need a core
    torch.set_num_threads(1)
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests/support"))
    from tiny import make_target, quick_recipe

    from drafthead.train import train

    with tempfile.TemporaryDirectory() as folder:
        target = make_target(Path(folder) / "target")
        head = train(**quick_recipe(target, f"{folder}/run", num_samples=200, max_steps=200)).head_path
        expected = decode_alone(target, requests)
        for drafter, cache_tokens in ((head, LARGE_CACHE), (head, SMALL_CACHE), (None, SMALL_CACHE)):
            result = soak(target, drafter, cache_tokens, requests, expected)
            print("head," if drafter else "constant drafter,", cache_tokens, "tokens of KV:", result, flush=True)
            was_warm = len(requests) >= FULL_RUN  # A shorter run's warm-up never fills the batch or the KV cache.
            if was_warm and result["MiB after"] > MAX_MEMORY_GROWTH * result["MiB before"]:
                sys.exit(f"failed: memory grew by more than {MAX_MEMORY_GROWTH - 1:.0%}")


if __name__ == "__main__":
    main()
