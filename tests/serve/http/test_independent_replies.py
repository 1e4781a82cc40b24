"""A reply depends on no other request, whatever the others ask for, and whether they fail or their clients leave.

Set DRAFTHEAD_MIXED_REQUESTS to send more requests than the default.
"""

import asyncio
import json
import os
import random

import pytest
from http_rigs import CHAT, COMPLETIONS, InProcessServer
from rigs import check_ledger, force_shapes, scheduler_of
from safetensors.torch import load_file, save_file
from tiny import make_head, make_target

from drafthead.serve import Engine, SamplingParams
from drafthead.serve.grammar import cursor
from drafthead.serve.grammar.matcher import Limits

REQUESTS, CLIENTS = int(os.environ.get("DRAFTHEAD_MIXED_REQUESTS", "48")), 8
SCHEMA = {
    "type": "object",
    "properties": {"on": {"type": "boolean"}},
    "required": ["on"],
    "additionalProperties": False,
}
TOOL = {"type": "function", "function": {"name": "lamp", "parameters": SCHEMA, "strict": True}}
TEMPLATE = (
    "{% if tools %}{{ tools[0].function.name }} <tool_call></tool_call>{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)
KINDS = [
    {},
    {"stop": ["a", "e"], "n": 2},
    {"presence_penalty": 1, "logit_bias": {"70": 5}, "min_tokens": 4},
    {"response_format": {"type": "json_schema", "json_schema": {"name": "light", "schema": SCHEMA}}},
    {"structured_outputs": {"choice": ["yes, <tool_call>", "no"]}},
    {"structured_outputs": {"regex": r"([a-z]{1,30} ?){40,200}"}},
    {"structured_outputs": {"regex": "[a-c]{500}"}, "max_tokens": 170},  # It passes the low limits below.
    {"structured_outputs": {"regex": "[ab]{3}c{5000}"}},  # Every reply fails after three tokens.
    {"structured_outputs": {"regex": "("}},
    {"tools": [TOOL], "tool_choice": "required", "max_tokens": 120, "parallel_tool_calls": False},
    {"tools": [TOOL]},
]


def random_request(rng, kind):
    text = "a shared start, " + rng.choice(["one", "two", "three " * 5])
    body = {"seed": rng.randrange(3), "temperature": rng.choice([0, 1]), "max_tokens": rng.choice([8, 50])} | kind
    if "tools" in kind or rng.random() < 0.5:
        return CHAT, body | {"messages": [{"role": "user", "content": text}], "logprobs": True}
    return COMPLETIONS, body | {"prompt": text, "logprobs": 1}


async def outcome(rig, path, body, leaves_after=None):
    """Return what the client gets, without the ids that are drawn at random."""
    incoming = asyncio.Queue()
    incoming.put_nowait({"type": "http.request", "body": json.dumps(body).encode()})
    if leaves_after is not None:
        asyncio.get_running_loop().call_later(leaves_after, incoming.put_nowait, {"type": "http.disconnect"})
        return await rig.exchange(path, incoming)
    status, answer = await rig.exchange(path, incoming)
    reply = json.loads(answer, object_hook=lambda fields: {key: fields[key] for key in fields.keys() - {"id"}})
    return status, reply.get("choices") or reply["error"]["message"]


@pytest.mark.slow
def test_a_reply_depends_on_no_other_request(tmp_path, monkeypatch):
    monkeypatch.setattr(cursor, "LOW_LIMITS", Limits(100_000, 20_000, 150))
    monkeypatch.setattr(cursor, "FULL_LIMITS", Limits(100_000, 20_000, 400))
    rng = random.Random(0)
    requests = [random_request(rng, kind) for kind in KINDS * 3]
    shared = {"added_tokens": ["<tool_call>", "</tool_call>"], "chat_template": TEMPLATE, "block_size": 4}
    alone = InProcessServer(tmp_path / "alone", num_speculative_tokens=0, enable_prefix_caching=False, **shared)
    expected = [asyncio.run(outcome(alone, *request)) for request in requests]
    alone.worker.stop()
    assert {status for status, _ in expected} == {200, 400, 500}
    assert any('"tool_calls": [{' in json.dumps(reply) for _, reply in expected), expected[9]

    drafting = {"head": make_head(taps=[0, 0, 0]), "lookup": True, "max_num_seqs": 4 * CLIENTS, "kv_cache_tokens": 500}
    rig = InProcessServer(tmp_path / "mixed", **drafting, **shared)
    engine = rig.worker.engine
    force_shapes(engine)
    plan = [(rng.randrange(len(requests)), rng.choice([None, None, rng.random() / 20])) for _ in range(REQUESTS)]

    async def client():
        while plan:
            index, leaves_after = plan.pop()
            path, body = requests[index]
            if leaves_after is None:
                assert await outcome(rig, path, body) == expected[index], body
            else:
                await outcome(rig, path, body | {"stream": index % 2 == 0}, leaves_after)

    async def load():
        await asyncio.gather(*(client() for _ in range(CLIENTS)))

    try:
        asyncio.run(load())
    finally:
        rig.worker.stop()
    assert engine.exact and engine.stats.accepted_tokens and engine.stats.cached_tokens
    assert not engine.busy and engine.load.kv_usage == 0
    check_ledger(scheduler_of(engine))


def test_a_prompt_whose_scores_hold_nan_fails_alone(tmp_path):
    target, file = make_target(tmp_path), tmp_path / "model.safetensors"
    weights = {name: tensor.clone() for name, tensor in load_file(file).items()}
    weights["model.embed_tokens.weight"][100] = float("nan")
    save_file(weights, file, {"format": "pt"})
    scoring = SamplingParams(max_tokens=0, prompt_logprobs=1)
    with Engine(target, device="cpu", num_speculative_tokens=0, kv_cache_tokens=256) as plain:
        failed, neighbour = plain.generate([[5, 100, 7, 8], [5, 6, 7]], scoring)
        assert (failed.finish_reason, failed.prompt_logprobs, "NaN" in failed.error) == ("error", None, True)
        assert [neighbour] == plain.generate([[5, 6, 7]], scoring)
