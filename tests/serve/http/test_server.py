"""The routes of a real serve-head process, called through OpenAI's client and through plain HTTP."""

import json
import socket

import httpx
import openai
import pytest
import soak
from http_rigs import (
    HELLO,
    KEY,
    LONG,
    MODEL,
    open_request,
    post,
)
from rigs import engine
from servers import running_server, wait_until
from tiny import SPECIAL

from drafthead.serve import SamplingParams
from drafthead.serve.http.uploads import MAX_BODY_BYTES

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server(trained):
    speculative = json.dumps({"method": "eagle3", "num_speculative_tokens": 3, "prompt_lookup_max": 4})
    options = [
        "--dtype", "float64", "--device", "cpu", "--api-key", KEY, "--served-model-name", MODEL, "-tp", "1",
        "--log-interval", "0.2",
    ]  # fmt: skip
    with running_server(trained().head_path, *options, "--speculative-config", speculative) as running:
        yield running


@pytest.fixture
def client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0)


def test_chat_equals_the_engine(client, target):
    extensions = {
        "top_k": 9,
        "min_p": 0.01,
        "repetition_penalty": 1.1,
        "min_tokens": 3,
        "stop_token_ids": [44],
        "ignore_eos": True,
    }
    settings = {"temperature": 0.8, "top_p": 0.9, "seed": 3, "presence_penalty": 0.2, "frequency_penalty": 0.1}
    expected = engine(target).chat(
        HELLO, SamplingParams(**settings, **extensions, max_tokens=20, logprobs=2, logit_bias={50: 4})
    )[0]
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]
    reply = client.chat.completions.create(
        model=MODEL, messages=parts, n=3, max_completion_tokens=20, logprobs=True, top_logprobs=2, logit_bias={"50": 4},
        stop=None, tools=None, user="me", extra_body=extensions, **settings,
    )  # fmt: skip
    first = reply.choices[0]
    assert (first.message.content, first.finish_reason) == (expected.text, expected.finish_reason)
    assert [entry.logprob for entry in first.logprobs.content] == pytest.approx(
        [entry.logprob for entry in expected.logprobs]
    )
    assert {len(entry.top_logprobs) for entry in first.logprobs.content} == {2}
    assert len({choice.message.content for choice in reply.choices}) == 3
    assert reply.usage.completion_tokens == sum(len(choice.logprobs.content) for choice in reply.choices)


def test_completions_take_every_form_of_prompt(server, client):
    ids = post(server, "/tokenize", {"prompt": "你好 there"}).json()["tokens"]
    assert post(server, "/detokenize", {"tokens": ids}).json() == {"prompt": "你好 there"}
    forms = ["你好 there", ids, ["你好 there"] * 2, [ids, ids]]
    replies = [client.completions.create(model=MODEL, prompt=prompt, temperature=0, logprobs=1) for prompt in forms]
    assert [len(reply.choices) for reply in replies] == [1, 1, 2, 2]
    assert len({choice.text for reply in replies for choice in reply.choices}) == 1
    assert (replies[0].usage.prompt_tokens, len(replies[0].choices[0].logprobs.token_logprobs)) == (len(ids), 16)
    chat = client.chat.completions.create(model=MODEL, messages=HELLO, max_tokens=1)
    assert post(server, "/tokenize", {"messages": HELLO}).json()["count"] == chat.usage.prompt_tokens
    assert [model.id for model in client.models.list()] == [MODEL]


def test_streams_join_to_the_whole_reply(server, client):
    wide = post(server, "/tokenize", {"prompt": "丸🙂ab"}).json()["tokens"]
    request = {
        "model": MODEL,
        "messages": HELLO,
        "max_tokens": 200,
        "n": 24,
        "seed": 0,
        "temperature": 20,
        "stop": ["aba", "b丸"],
    }
    request["logit_bias"] = {str(token): 100 for token in wide}
    whole = client.chat.completions.create(**request, logprobs=True)
    *chunks, last = client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True})
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    for choice in whole.choices:
        deltas = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(delta.delta.content for delta in deltas) == choice.message.content
        assert [delta.finish_reason for delta in deltas if delta.finish_reason] == [choice.finish_reason]
        assert deltas[0].delta.role == "assistant"
        assert (
            bytes(byte for entry in choice.logprobs.content if entry.token not in SPECIAL for byte in entry.bytes)
            .decode(errors="replace")
            .startswith(choice.message.content)
        )
    assert {choice.finish_reason for choice in whole.choices} == {"stop", "length"}
    assert any("丸" in choice.message.content for choice in whole.choices)


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b"{", 400, "not valid JSON"),
        (b"[]", 400, "JSON object"),
        (b'{"messages": "\xff"}', 400, "Unicode"),
        (b'{"messages": [{"role": "user", "content": "\\ud800"}]}', 400, "Unicode"),
        (b'{"messages": [{"role": "user", "content": "\\uDC00"}]}', 400, "Unicode"),
        (b'{"temperature": NaN}', 400, "NaN"),
        (b'{"temperature": 1e999}', 400, "not valid JSON"),
        (b'{"a":' + b"[" * 40 + b"]" * 40 + b"}", 400, "nested"),
        (b"[" * 100_000, 400, "nested"),
        (b" " * (MAX_BODY_BYTES + 1), 413, "limit"),
        ({"model": "other"}, 404, "not served"),
        ({"tools": [{"type": "function"}]}, 400, "tools.0.function is missing"),
        ({"functions": [{"name": "a"}]}, 400, "functions is not supported"),
        ({"guided_regex": "a+"}, 400, "guided_regex is not supported"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]},
            400,
            "messages.0.content",
        ),
        ({"messages": [{"role": "user", "content": "x" * 300}]}, 400, "maximum context length"),
        ({"messages": [{"role": "user", "content": "x" * 900_000}]}, 400, "characters"),
        ({"max_tokens": 250}, 400, "maximum context length"),
        ({"min_tokens": 250}, 400, "maximum context length"),
        ({"max_tokens": 0}, 400, "max_tokens"),
        ({"n": 129}, 400, "n is invalid"),
        ({"stop": ["a"] * 17}, 400, "stop"),
        ({"stop": "a" * 257}, 400, "at most 256 characters"),
        ({"stop": ["a", "a" * 257]}, 400, "stop.1 is invalid: String should have at most 256 characters"),
        ({"stop": 5}, 400, "stop must be a string or a list of strings"),
        ({"messages": [{"role": "user", "content": 5}]}, 400, "content must be a string or a list of text parts"),
        ({"messages": [{"role": "user", "content": [{"type": "text"}]}]}, 400, "messages.0.content.0.text is missing"),
        ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, 400, "messages.0.tool_calls.0.function is missing"),
        ({"messages": ["Hello"]}, 400, "messages.0 must be an object"),
        ({"prompt_logprobs": "a"}, 400, "prompt_logprobs"),
        ({"return_tokens_as_token_ids": True}, 400, "return_tokens_as_token_ids is not supported"),
        ({"max_completion_tokens": 0}, 400, "max_completion_tokens is invalid"),
        ({"logit_bias": {"the": 1}}, 400, "token ids as its keys"),
        ({"top_p": 1.5}, 400, "top_p"),
        ({"top_logprobs": 2}, 400, "needs logprobs"),
        ({"logit_bias": {"263": 1}}, 400, "token ids"),
        ({"stop_token_ids": [-1]}, 400, "token ids"),
        ({"chat_template_kwargs": {"chat_template": "x"}}, 400, "cannot set chat_template"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_requests_get_openais_error_shape(server, body, status, cause):
    response = post(server, "/v1/chat/completions", body if isinstance(body, bytes) else {"messages": HELLO} | body)
    assert response.status_code == status
    assert set(response.json()["error"]) == {"message", "type", "param", "code"}
    assert cause in response.json()["error"]["message"]


def test_the_key_guards_every_route_that_reveals_the_model(server):
    routes = [("POST", path) for path in ("v1/chat/completions", "v1/completions", "tokenize", "detokenize")]
    for method, path in [*routes, ("GET", "v1/models"), ("GET", f"v1/models/{MODEL}"), ("GET", "metrics")]:
        for headers in ({}, {"authorization": f"Bearer {KEY}x"}, {"authorization": "Bearer é".encode()}):
            assert httpx.request(method, f"{server.url}/{path}", headers=headers).status_code == 401
    assert [httpx.get(f"{server.url}/{path}").status_code for path in ("health", "", "docs")] == [200, 200, 404]


def test_a_reply_shows_in_the_metrics_and_the_statistics_line(server):
    before = server.metrics(KEY)
    body = LONG | {"temperature": 0, "return_token_sources": True}
    (choice,) = post(server, "/v1/completions", body).json()["choices"]
    wait_until(lambda: server.metrics(KEY)["generation_tokens_total"] == before["generation_tokens_total"] + 250)
    change = {name: value - before.get(name, 0) for name, value in server.metrics(KEY).items()}
    accepted = sum(token["source"] != "target" for token in choice["token_sources"][:-1])
    assert (
        change["spec_decode_num_accepted_tokens_total"]
        == change["spec_decode_num_accepted_tokens_per_pos_total"]
        == accepted
        > 0
    )
    assert (
        change["spec_decode_num_draft_tokens_total"]
        == 3 * change["spec_decode_num_drafts_total"]
        == 3 * (250 - accepted)
    )
    assert (
        change["time_to_first_token_seconds_count"]
        == change["e2e_request_latency_seconds_count"]
        == change["request_success_total"]
        == 1
    )
    wait_until(lambda: "mean acceptance length" in server.log.read_text())


def test_the_page_streams_tokens_as_text(server, browser_page):
    markup = {"choices": [{"token_sources": [{"text": "<img src=x><b>", "source": "lookup"}]}]}
    with browser_page() as page:
        page.goto(server.url)
        page.click("#send")
        page.wait_for_selector("#error:has-text('API key')")
        page.fill("#key", KEY)
        page.fill("#limit", "60")
        page.click("#send")
        page.wait_for_selector("#stats:has-text('60 tokens')")
        assert page.locator("#reply span").count() == 60
        assert page.locator("#reply .head").count() > 0
        assert "tok/s, acceptance length" in page.inner_text("#stats")
        page.wait_for_selector("#send:has-text('Send')")
        page.route("**/chat/completions", lambda route: route.fulfill(body=f"data: {json.dumps(markup)}\n\n"))
        page.click("#send")
        page.wait_for_selector("#stats:has-text('1 tokens')")
        assert (page.inner_text("#reply"), page.locator("#reply img").count()) == ("<img src=x><b>", 0)


def test_a_client_that_never_reads_stalls_nobody(server):
    before = server.metrics(KEY)["generation_tokens_total"]
    with open_request(server, LONG | {"stream": True, "n": 32, "logprobs": 20}):  # This overfills the sockets.
        assert post(server, "/v1/completions", LONG).json()["usage"]["completion_tokens"] == 250
        wait_until(lambda: server.metrics(KEY)["generation_tokens_total"] == before + 33 * 250)


def test_broken_http_and_unknown_routes_get_openais_error_shape(server):
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(b"POST /tokenize HTTP/1.1\r\nHost: x\r\nContent-Length: some\r\n\r\n")
        head, _, body = connection.makefile("rb").read().partition(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 400")
    assert "not valid HTTP" in json.loads(body)["error"]["message"]
    assert post(server, "/v1/embeddings", {}).json()["error"]["message"].endswith(": POST /v1/embeddings")
    wrong_method = post(server, "/health", {})
    assert wrong_method.status_code == 405
    assert "GET" in wrong_method.headers["allow"]
    assert "POST" not in wrong_method.headers["allow"]
    assert wrong_method.json()["error"]["type"] == "invalid_request_error"


def test_ignored_keys_change_nothing(server):
    plain = {"messages": [*HELLO, {"role": "assistant", "content": "Hi"}, *HELLO], "max_tokens": 8, "seed": 1}
    first = post(server, "/v1/chat/completions", plain).json()["choices"]
    assert first[0]["message"]["refusal"] is None
    echoed = first[0]["message"] | {"content": "Hi", "provider_specific_fields": {"a": 1}, "tool_calls": []}
    part = {"type": "text", "text": "Hello", "cache_control": {"type": "ephemeral"}}
    messages = [HELLO[0] | {"type": "message"}, echoed, {"role": "user", "content": [part]}]
    extras = {"messages": messages, "prompt_cache_retention": "24h", "return_token_ids": False, "stop": ""}
    extras |= {
        "unknown": None,
        "extra_body": {"a": None},
        "logit_bias": {"5": None},
        "tools": [],
        "tool_choice": "auto",
    }
    assert post(server, "/v1/chat/completions", plain | extras).json()["choices"] == first


@pytest.mark.extended
def test_a_short_soak(target, trained):
    requests = soak.make_requests(100)
    result = soak.soak(target, trained().head_path, soak.SMALL_CACHE, requests, soak.decode_alone(target, requests))
    equal = sum(count for outcome, count in result.items() if outcome.startswith("equal"))
    assert (equal, result["grammar failed"], result["grammar refused"]) == (65, 10, 5)
