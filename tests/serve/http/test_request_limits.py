"""No request body, however large or malformed, costs the server much memory or gets a 5xx."""

import asyncio
import gc
import json
import threading
import tracemalloc
from unittest import mock

import pytest
from http_rigs import (
    CHAT,
    COMPLETIONS,
    HELLO,
    VALID,
    InProcessServer,
)
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

from drafthead.serve.http import worker
from drafthead.serve.openai import prompts
from drafthead.serve.openai.bodies import MAX_TEXT_TOKENS, Body, ChatBody, ChatMessage, CompletionBody
from drafthead.serve.openai.errors import ApiError
from drafthead.serve.openai.validation import MAX_NESTING, parse_json

GET_ROUTES = ["/", "/health", "/version", "/metrics", "/v1/models", "/v1/models/tiny"]


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    """Start a server whose longest token is so long that no text can be refused by its length alone."""
    rig = InProcessServer(tmp_path_factory.mktemp("target"), ["=" * 2000])
    for path, body in VALID.items():
        assert asyncio.run(rig.call(path, body))[0] == 200
    yield rig
    rig.worker.stop()


@pytest.fixture(scope="module")
def grammar_rig(tmp_path_factory):
    """Start a server with an ordinary vocabulary, since llguidance refuses a token as long as the one in `rig`."""
    rig = InProcessServer(tmp_path_factory.mktemp("target"))
    yield rig
    rig.worker.stop()


MANY = 50_000
MANY_KEYS = {f"key{index}": "x" for index in range(MANY)}
ASSISTANT = {"role": "assistant"}


def test_a_vocabulary_that_llguidance_cannot_index_refuses_only_grammars(rig):
    status, answer = asyncio.run(rig.call(COMPLETIONS, {"prompt": "a", "structured_outputs": {"regex": "a+"}}))
    assert status == 400
    assert "does not work with the tokenizer" in str(answer)


def test_a_server_that_falls_idle_returns_its_freed_memory(rig, monkeypatch):
    trimmed = threading.Event()
    monkeypatch.setattr(worker, "trim_heap", trimmed.set)
    assert asyncio.run(rig.call(COMPLETIONS, VALID[COMPLETIONS]))[0] == 200
    assert trimmed.wait(60)


def call(arguments):
    return {"function": {"name": "a", "arguments": arguments}}


@pytest.mark.parametrize(
    ("path", "fields", "cause"),
    [
        (COMPLETIONS, {"prompt": [5] * MANY + [None]}, "prompt must be a string, a list of token ids"),
        (COMPLETIONS, {"prompt": [[None] * MANY]}, "prompt must be"),
        (COMPLETIONS, {"prompt": ["a"] * MANY + [5]}, "prompt must be"),
        (COMPLETIONS, {"prompt": [5] * MANY}, "maximum context length"),
        (COMPLETIONS, {"prompt": [[5] * 1000, [999]], "n": 64}, "token ids"),
        (COMPLETIONS, {"prompt": [[]] * 10 * MANY}, "limit of 200000 strings, arrays and objects"),
        (COMPLETIONS, {"metadata": [{}] * 10 * MANY}, "limit of 200000 strings, arrays and objects"),
        (COMPLETIONS, {"stop": [5] * MANY}, "stop"),
        (COMPLETIONS, {"stop_token_ids": [None] * MANY}, "stop_token_ids"),
        (COMPLETIONS, {"logit_bias": MANY_KEYS}, "limit is 1024"),
        (COMPLETIONS, {"stream_options": MANY_KEYS}, "stream_options.key0 is not supported"),
        (COMPLETIONS, MANY_KEYS, "key0 is not supported"),
        (CHAT, {"messages": [{}] * 10_000}, "messages.0.role is missing"),
        (CHAT, {"messages": [HELLO[0] | MANY_KEYS]}, "messages.0.key0 is not supported"),
        (CHAT, {"messages": [{"role": "user", "content": [5] * MANY}]}, "messages.0.content.0 must be an object"),
        (CHAT, {"tools": [{}] * 500}, "tools.0.function is missing"),
        (CHAT, {"messages": [{"role": "assistant", "tool_calls": [{}] * MANY}]}, "tool_calls.0.function is missing"),
        (CHAT, {"messages": [ASSISTANT | {"tool_calls": [call(json.dumps([[]] * MANY))] * 5}]}, "limit of 200000"),
        (CHAT, {"structured_outputs": MANY_KEYS}, "structured_outputs is invalid"),
        ("/detokenize", {"tokens": [None] * MANY}, "tokens.0 is invalid"),
        ("/detokenize", {"tokens": [259] * (MAX_TEXT_TOKENS + 1)}, "the limit is 262144"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusing_a_body_costs_about_what_reading_it_does(rig, path, fields, cause):
    body = json.dumps(VALID[path] | fields).encode()
    status, answer, peak = rig.measure(path, body)
    assert (status, cause in json.loads(answer)["error"]["message"]) == (400, True), answer
    assert peak < 30 * len(body) + 2**17


def test_a_refused_body_is_freed_at_once(rig):
    body = json.dumps({"prompt": [5] * MANY + [None]}).encode()

    async def held_after_refusals():
        for _ in range(5):
            assert (await rig.call(COMPLETIONS, body))[0] == 400
        return tracemalloc.get_traced_memory()[0]

    gc.disable()
    tracemalloc.start()
    try:
        assert asyncio.run(held_after_refusals()) < 2 * len(body)
    finally:
        tracemalloc.stop()
        gc.enable()


@pytest.mark.parametrize(
    ("path", "fields", "max_chars"),
    [
        (COMPLETIONS, {"prompt": "ab " * 600_000}, prompts.SLICE_CHARS),
        (CHAT, {"messages": [{"role": "user", "content": "ab " * 600_000}]}, prompts.SLICE_CHARS),
        ("/tokenize", {"prompt": "ab " * 600_000}, 2 * MAX_TEXT_TOKENS),
    ],
    ids=["completions", "chat", "tokenize"],
)
def test_a_text_far_past_the_context_is_not_tokenized_whole(rig, path, fields, max_chars):
    with mock.patch.object(prompts, "encode", wraps=prompts.encode) as encode:
        status, answer = asyncio.run(rig.call(path, fields))
    assert (status, json.loads(answer)["error"]["code"]) == (400, "context_length_exceeded")
    assert b"This model's maximum context length is 1024 tokens" in answer
    assert 0 < sum(len(call.args[1]) for call in encode.call_args_list) <= max_chars


def test_a_long_text_that_fits_is_served_although_slices_cut_its_tokens(rig):
    status, answer = asyncio.run(rig.call(COMPLETIONS, {"prompt": "=" * 2000 * 50, "max_tokens": 1}))
    assert (status, json.loads(answer)["usage"]["prompt_tokens"]) == (200, 50)


@seed(0)
@settings(max_examples=60, deadline=None, database=None)
@given(st.text('"\\[]{}a'), st.integers(MAX_NESTING - 1, MAX_NESTING + 1))
def test_nesting_is_measured_outside_strings(text, depth):
    value = text
    for _ in range(depth):
        value = {text: value}
    if depth <= MAX_NESTING:
        assert parse_json(json.dumps(value).encode()) == value
    else:
        with pytest.raises(ApiError, match="nested"):
            parse_json(json.dumps(value).encode())


KEYS = st.sampled_from(
    sorted({*ChatBody.model_fields, *CompletionBody.model_fields, *ChatMessage.model_fields, "tokens", "type", "text"})
)
ANY_KEY = KEYS | st.sampled_from(sorted({*Body.harmless_values, *Body.ignored_keys, "self", "5"})) | st.text(max_size=4)
EDGES = [0, 1, 2, -1, 0.5, 1e-320, 1e-40, 1e308, 2**31, 2**63, 2**64, 10**400, "user", "text", "tiny", "\ud800", "\0"]
SCALARS = st.sampled_from(EDGES) | st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8)
JSON = st.recursive(
    SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(ANY_KEY, inner, max_size=3), max_leaves=6
)
# A long run of the same mistake would show if pydantic reported every one of them.
RUNS = st.builds(lambda item: [item] * 2000, JSON)
MESSAGES = st.builds(lambda changes: {"messages": [HELLO[0] | changes]}, st.dictionaries(ANY_KEY, JSON, max_size=2))
CHANGES = st.dictionaries(KEYS, SCALARS, max_size=2) | st.dictionaries(ANY_KEY, JSON | RUNS, max_size=2) | MESSAGES
# Random keys would seldom build a tool or a schema, so these start from well-formed fields and damage one place.
SCHEMA = {"type": "object", "properties": {"a": {"enum": [1, None]}}, "required": ["a"]}
TOOLS = [{"type": "function", "function": {"name": "a", "description": "b", "parameters": SCHEMA, "strict": True}}]
HISTORY = [*HELLO, ASSISTANT | {"tool_calls": [call("{}") | {"id": "c"}]}, {"role": "tool", "tool_call_id": "c"}]
AGENT_FIELDS = [
    {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False},
    {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "a"}}, "stream": True},
    {"messages": HISTORY, "reasoning_effort": "low", "include_reasoning": False},
    {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}},
    {"structured_outputs": {"json": SCHEMA, "after": "a"}},
    *({"structured_outputs": spec} for spec in ({"regex": "a+"}, {"choice": ["a"]}, {"grammar": 'start: "a"'})),
    {"echo": True, "prompt_logprobs": 1, "max_tokens": 0, "return_token_ids": True, "cache_salt": "a"},
]


def damaged(value):
    """Return a strategy that gives `value`, or a copy of it with one part replaced by arbitrary JSON."""
    if isinstance(value, dict):
        changed = [damaged(item).map(lambda new, key=key: value | {key: new}) for key, item in value.items()]
    elif isinstance(value, list):
        changed = [
            damaged(item).map(lambda new, at=at: [*value[:at], new, *value[at + 1 :]]) for at, item in enumerate(value)
        ]
    else:
        changed = []
    return st.sampled_from([st.just(value), JSON, *changed, *changed]).flatmap(lambda strategy: strategy)


AGENT_CHANGES = st.sampled_from(AGENT_FIELDS).flatmap(damaged).filter(lambda changes: isinstance(changes, dict))


def without_long_replies(body):
    """Drop the fields that ask for a long reply, which rightly costs more than the body that asks for it."""

    def lengthens_reply(key, value):
        is_long = value is None or (type(value) is int and 8 < value < 1024)
        return is_long and key in ("max_tokens", "max_completion_tokens", "min_tokens", "n")

    return {key: value for key, value in body.items() if not lengthens_reply(key, value)}


@pytest.mark.parametrize(
    ("method", "path"), [("POST", path) for path in VALID] + [("GET", path) for path in GET_ROUTES]
)
def test_arbitrary_json_gets_no_5xx_and_no_costly_answer(rig, method, path):
    short_reply = {"max_tokens": 2} if path in (CHAT, COMPLETIONS) else {}
    almost_valid = CHANGES.map(lambda changes: short_reply | without_long_replies(VALID.get(path, {}) | changes))
    statuses = set()

    @seed(0)
    @settings(
        max_examples=150 if method == "POST" else 5,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(st.one_of(almost_valid, JSON))
    def check(value):
        body = json.dumps(value).encode()
        status, answer, peak = rig.measure(path, body, method)
        statuses.add(status)
        assert status < 500 and b'"server_error"' not in answer, answer
        if status != 200:
            assert set(json.loads(answer)["error"]) == {"message", "type", "param", "code"}
        assert len(answer) < 10 * len(body) + 2**16
        assert peak < 50 * len(body) + 2**20

    check()
    assert statuses >= ({200, 400} if method == "POST" else {200})


@pytest.mark.slow
def test_damaged_tools_and_schemas_get_no_5xx(grammar_rig):
    served_keys, refused_keys = set(), set()

    @seed(0)
    @settings(max_examples=200, deadline=None, database=None, suppress_health_check=list(HealthCheck))
    @given(AGENT_CHANGES)
    def check(changes):
        body = {"max_tokens": 2} | without_long_replies(VALID[CHAT] | changes)
        status, answer = asyncio.run(grammar_rig.call(CHAT, body))
        assert status < 500 and b'"server_error"' not in answer, answer
        (served_keys if status == 200 else refused_keys).update(key for key, value in changes.items() if value)

    check()
    assert served_keys & refused_keys >= {"tools", "response_format", "structured_outputs", "prompt_logprobs"}


def test_every_route_is_among_those_tried(rig):
    paths = {path.replace("{name}", "tiny") for path in rig.app.openapi()["paths"]}
    assert paths == {*VALID, *GET_ROUTES}
