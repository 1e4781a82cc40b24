"""Puts serve-head under a mixed load on loopback, with schemas, tools, preemption, disconnects and bad bodies.

python benchmarks/soak.py [--requests 10000]
"""

from __future__ import annotations

import argparse
import asyncio
import json
import os
import random
import re
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any, Literal, NamedTuple

import httpx
import psutil
import pydantic
import torch
from servers import Server, running_server, wait_until

from drafthead.base.data.dialect import Dialect
from drafthead.serve import Engine, SamplingParams
from drafthead.serve.http.openai.bodies import ChatBody, validate
from drafthead.serve.http.openai.prompts import PromptEncoder

CLIENTS = 64
GOOD_OUTCOMES = {"equal", "equal, valid text", "equal, valid calls", "malformed", "disconnected"}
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
    b'{"prompt": "a", "structured_outputs": {"json": {"type": "array", "uniqueItems": true}}}',
    b'{"prompt": "a", "structured_outputs": {"regex": "("}}',
]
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


def make_requests(count: int) -> list[dict[str, Any]]:
    """Return seeded random requests, of which a quarter have a constraint. Those with tools are chats."""
    rng, shared, requests = random.Random(0), list(range(20, 40)), []
    for index in range(count):
        prompt = shared[: rng.choice((0, 0, 20))] + [rng.randrange(3, 259) for _ in range(rng.randint(1, 40))]
        request = {"prompt": prompt, "max_tokens": rng.randint(1, 32), "seed": index, **rng.choice(SETTINGS)}
        if rng.random() < 0.25:
            request = {key: value for key, value in request.items() if key not in ("stop", "logprobs")}
            request |= rng.choice(CONSTRAINTS) | {"max_tokens": rng.choice((20, 150, 150))}
        if "tools" in request:
            request["messages"] = [{"role": "user", "content": str(request.pop("prompt")[-8:])}]
        requests.append(request)
    return requests


def decode_alone(target: str, requests: list[dict[str, Any]]) -> list[Reply]:
    options: dict[str, Any] = {"dtype": "float64", "device": "cpu", "chat_template": CHAT_TEMPLATE}
    with Engine(target, num_speculative_tokens=0, enable_prefix_caching=False, **options) as engine:
        encoder, replies = PromptEncoder(engine.intake, Dialect(engine.tokenizer)), []
        for request in requests:
            if "tools" in request:  # only the server knows the grammar for tools
                chat = encoder.encode_body(validate(ChatBody, request), None)
                prompt, params = chat.prompts[0], chat.params
            else:
                settings = dict(request)
                prompt, params = settings.pop("prompt"), SamplingParams(**settings)
            result = engine.generate(prompt, params)[0]
            replies.append(Reply(result.token_ids, result.text, result.finish_reason))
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


async def _send(client: httpx.AsyncClient, index: int, request: dict[str, Any], expected: Reply) -> str:
    if index % 20 == 9:
        status = (await client.post("/v1/completions", content=MALFORMED[index // 20 % len(MALFORMED)])).status_code
        return "malformed" if status == 400 else f"status {status}"
    leaving, streaming = index % 20 == 19, index % 2 == 1
    body = request | {"stream": streaming, "return_token_ids": True}
    path = "/v1/chat/completions" if "messages" in request else "/v1/completions"
    async with client.stream(
        "POST", path, json=body | ({"max_tokens": 150, "ignore_eos": True} if leaving else {})
    ) as response:
        if response.status_code != 200:
            return f"status {response.status_code}"
        events = []
        async for line in response.aiter_lines():
            if leaving:
                return "disconnected"
            if line and line != "data: [DONE]":
                events.append(json.loads(line.removeprefix("data: ")))
    return _judge(request, [choice for event in events for choice in event["choices"]], expected)


async def _drive(
    server: Server, requests: list[dict[str, Any]], expected: list[Any]
) -> tuple[Counter[str], list[tuple[float, float]]]:
    """Return the outcomes, and the server's memory in MiB and its draft tokens after each tenth of the requests."""
    outcomes, samples, todo, rng = Counter[str](), [], iter(enumerate(requests)), random.Random(1)

    async def run_client() -> None:
        async with httpx.AsyncClient(base_url=server.url, timeout=300, verify=False) as client:
            for index, request in todo:
                await asyncio.sleep(rng.random() / 20)
                outcome = await _send(client, index, request, expected[index])
                outcomes[outcome] += 1
                if outcomes.total() % (len(requests) // 10) == 0:
                    memory = psutil.Process(server.process.pid).memory_info().rss / 2**20
                    samples.append((memory, server.metrics()["spec_decode_num_draft_tokens_total"]))

    await asyncio.wait_for(asyncio.gather(*(run_client() for _ in range(CLIENTS))), 3600)
    return outcomes, samples


def soak(target: str, head: Path | None, requests: list[dict[str, Any]], expected: list[Any]) -> dict[str, Any]:
    """Send the requests, and raise if a check fails. Without a head, the drafts are always the same four tokens."""
    options = [
        "--target", target, "--dtype", "float64", "--device", "cpu", "--num-speculative-tokens", 4,
        "--kv-cache-tokens", 1024, "--block-size", 4, "--chat-template", CHAT_TEMPLATE,
    ]  # fmt: skip
    with running_server(
        *([head] if head else ["--no-lookup"]), *options, prelude=None if head else CONSTANT_DRAFTER
    ) as server:
        outcomes, samples = asyncio.run(_drive(server, requests, expected))
        wait_until(lambda: not server.metrics()["num_requests_running"])
        metrics, log = server.metrics(), server.log.read_text()
    memory, drafted = zip(*samples)
    checks = {
        "every reply is valid and equals the request decoded alone, and no 5xx": set(outcomes) == GOOD_OUTCOMES,
        "drafts were verified throughout": drafted[0] > 0 and list(drafted[:8]) == sorted(set(drafted[:8])),
        "requests were preempted": metrics["num_preemptions_total"] > 0,
        "no page leaked": metrics["kv_cache_usage_perc"] == metrics["num_requests_waiting"] == 0,
        "the log has no traceback": "Traceback" not in log,
    }
    if failed := [name for name, held in checks.items() if not held]:
        raise RuntimeError(f"failed: {failed}; {outcomes}\n{log[-2000:]}")
    counters = ("num_preemptions", "spec_decode_num_draft_tokens", "spec_decode_num_accepted_tokens")
    return (
        dict(outcomes)
        | {name: int(metrics[f"{name}_total"]) for name in counters}
        | {"MiB by tenth": [round(x) for x in memory]}
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=10_000)
    requests = make_requests(max(parser.parse_args().requests, 200))
    os.environ["OMP_NUM_THREADS"] = "1"  # the clients need a core
    torch.set_num_threads(1)
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests/support"))
    from tiny import make_target, quick_recipe

    from drafthead.train import train

    with tempfile.TemporaryDirectory() as folder:
        target = make_target(Path(folder) / "target")
        head = train(**quick_recipe(target, f"{folder}/run", num_samples=200, max_steps=200)).head_path
        expected = decode_alone(target, requests)
        for name, drafter in (("head", head), ("constant drafter", None)):
            result = soak(target, drafter, requests, expected)
            print(name, result, flush=True)
            if result["MiB by tenth"][-1] > 1.05 * result["MiB by tenth"][2]:
                sys.exit("failed: memory grew by more than 5%")


if __name__ == "__main__":
    main()
