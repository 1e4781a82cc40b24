"""The features that agents use: tools, schemas, prompt logprobs and cache salts, and what the log says of them."""

import json
import re
import subprocess
import sys
from datetime import datetime
from importlib import metadata
from pathlib import Path
from typing import Literal

import httpx
import openai
import pydantic
import pytest
import torch
from http_rigs import (
    HELLO,
    KEY,
    MODEL,
)
from servers import running_server, wait_until
from tiny import make_target
from tool_styles import tokenizer_of, tool
from transformers import AutoModelForCausalLM

pytestmark = pytest.mark.slow

OTHER_KEY = "barley"
NO_THINKING = {"model": MODEL, "reasoning_effort": "none"}
CALLS = '<tool_call>\n{"name": "Trip", "arguments": {"city": "Oslo", "days": 2, "note": null}}\n</tool_call>'
SCRIPTS = {101: f"<think>\nTwo trips.\n</think>\n\nOne moment.\n{CALLS}\n{CALLS}", 102: "<think>Good.</think>Booked 🙂"}
# A random model never calls a tool by itself, so a request whose seed is in SCRIPTS is forced to give that reply.
SCRIPTED = f"""
from drafthead.serve.scheduling.intake import Intake
new_request = Intake.new_request
def scripted(self, prompt, params):
    text = {SCRIPTS!r}.get(params.seed)
    return new_request(self, prompt, params, self.source.tokenizer.encode(text + "<|im_end|>") if text else ())
Intake.new_request = scripted
"""


class Trip(pydantic.BaseModel):
    city: Literal["Oslo", "Lima"]
    days: int = pydantic.Field(ge=1, le=9)
    note: str | None = pydantic.Field(max_length=6)


class Tour(pydantic.BaseModel):
    trips: list[Trip] = pydantic.Field(min_length=1, max_length=2)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("target"), tokenizer_of("qwen3")
    return make_target(folder, tokenizer=tokenizer, max_position_embeddings=2048)


@pytest.fixture(scope="module")
def server(model):
    options = ["--device", "cpu", "--num-speculative-tokens", 3, "--served-model-name", MODEL]
    options += ["--enable-prompt-tokens-details", "--shared-token-sources"]
    with running_server(model, *options, "--api-key", KEY, OTHER_KEY, prelude=SCRIPTED) as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0)


@pytest.fixture(scope="module")
def http(server):
    with httpx.Client(base_url=server.url, headers={"authorization": f"Bearer {KEY}"}, timeout=60) as opened:
        yield opened


def test_parse_returns_the_pydantic_model(client):
    reply = client.chat.completions.parse(**NO_THINKING, messages=HELLO, response_format=Tour, n=4, seed=0)
    assert all(isinstance(choice.message.parsed, Tour) for choice in reply.choices)
    assert len({choice.message.content for choice in reply.choices}) > 1


def test_a_schema_applies_once_the_reasoning_ends(client):
    (closing,) = tokenizer_of("qwen3").encode("</think>")
    reply = client.chat.completions.parse(
        model=MODEL,
        messages=[*HELLO, {"role": "assistant", "content": "<think>So"}],
        response_format=Trip,
        logit_bias={str(closing): 4},
        seed=0,
        extra_body={"continue_final_message": True},
    )
    assert isinstance(reply.choices[0].message.parsed, Trip) and reply.choices[0].message.reasoning


def test_a_streamed_tool_loop(client):
    messages, tools = list(HELLO), [openai.pydantic_function_tool(Trip), tool("other")]

    def turn(**fields):
        request = {"model": MODEL, "messages": messages, "tools": tools, "extra_body": {"return_token_ids": True}}
        with client.chat.completions.stream(**request, **fields) as stream:
            reply = stream.get_final_completion()
        whole = client.chat.completions.parse(**request, **fields)
        choice, same = reply.choices[0], whole.choices[0]
        assert (choice.message.content or None, choice.finish_reason) == (same.message.content, same.finish_reason)
        calls = choice.message.tool_calls or []
        assert [call.function for call in calls] == [call.function for call in same.message.tool_calls or []]
        messages.append(choice.message)
        messages.extend({"role": "tool", "tool_call_id": call.id, "content": f"ticket {call.id}"} for call in calls)
        return choice, calls, tokenizer_of("qwen3").decode(whole.prompt_token_ids)

    tools[1]["function"]["strict"] = True  # The client parses only strict tools.
    named = {"type": "function", "function": {"name": "Trip"}}
    choice, (first,), _ = turn(tool_choice=named, reasoning_effort="none", seed=0)
    assert (choice.finish_reason, type(first.function.parsed_arguments)) == ("tool_calls", Trip)
    choice, calls, prompt = turn(seed=101)
    assert (choice.message.reasoning, choice.message.content, choice.finish_reason) == (
        "Two trips.",
        "One moment.",
        "tool_calls",
    )
    assert [call.function.parsed_arguments for call in calls] == [Trip(city="Oslo", days=2, note=None)] * 2
    choice, no_calls, prompt = turn(seed=102)
    assert (choice.message.content, no_calls, choice.finish_reason) == ("Booked 🙂", [], "stop")
    assert re.findall(r"ticket (\w+)", prompt) == [call.id for call in (first, *calls)]
    assert len({call.id for call in (first, *calls)}) == prompt.count("<tool_call>") == 3


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        (
            {"structured_outputs": {"regex": r"\d{3}-[a-c]", "json": None, "disable_any_whitespace": False}},
            r"\d{3}-[a-c]",
        ),
        ({"structured_outputs": {"choice": ["yes", "no"]}, "response_format": {"type": "text"}}, "yes|no"),
        ({"structured_outputs": {"json": '{"enum": [1, 2]}'}}, "1|2"),
        ({"structured_outputs": {"grammar": 'start: "ab"'}}, "ab"),
        ({"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": {"const": None}}}}, "null"),
        ({"response_format": {"type": "json_object"}, "logit_bias": {"95": 100}}, r"\{\s*\}"),  # Token 95 is }.
    ],
)
def test_both_routes_take_every_constraint(client, fields, pattern):
    chat = client.chat.completions.create(**NO_THINKING, messages=HELLO, seed=0, extra_body=fields).choices[0]
    text = client.completions.create(model=MODEL, prompt="a", seed=0, extra_body=fields).choices[0]
    assert re.fullmatch(pattern, chat.message.content) and re.fullmatch(pattern, text.text)
    assert chat.finish_reason == text.finish_reason == "stop"


def test_echo_gives_the_prompts_logprobs_as_transformers_does(client, http, model):
    prompt, tokenizer = "Hé<|im_end|>llo", tokenizer_of("qwen3")
    tokens = tokenizer.encode(prompt)
    with torch.no_grad():
        logprobs = AutoModelForCausalLM.from_pretrained(model)(torch.tensor([tokens])).logits[0].log_softmax(-1)
    expected = [None, *(pytest.approx(logprobs[at, token].item(), abs=1e-4) for at, token in enumerate(tokens[1:]))]
    request = {"model": MODEL, "echo": True, "logprobs": 1, "temperature": 0, "logit_bias": {"70": 100}}
    for given in (prompt, tokens):
        scored = client.completions.create(**request, prompt=given, max_tokens=0)
        assert (scored.choices[0].text, scored.choices[0].logprobs.token_logprobs) == (prompt, expected)
        assert (scored.usage.completion_tokens, scored.choices[0].logprobs.top_logprobs[0]) == (0, None)
    assert client.completions.create(model=MODEL, prompt=prompt, echo=True, max_tokens=0).choices[0].text == prompt

    whole = client.completions.create(**request, prompt=["b", prompt], n=2, max_tokens=3).choices
    assert [choice.text for choice in whole] == ["bddd"] * 2 + [prompt + "ddd"] * 2
    assert whole[2].logprobs.text_offset == [0, 1, 1, 2, 12, 13, 14, 15, 16, 17]
    chunks = [
        chunk.choices[0] for chunk in client.completions.create(**request, prompt=prompt, max_tokens=3, stream=True)
    ]
    assert "".join(chunk.text for chunk in chunks) == whole[2].text
    for name, values in whole[2].logprobs:
        assert [value for chunk in chunks for value in getattr(chunk.logprobs, name)] == values

    body = {"prompt": tokens, "prompt_logprobs": 2, "echo": True, "logprobs": 0, "max_tokens": 1}
    (choice,) = http.post("/v1/completions", json=body).json()["choices"]
    first, *entries = choice["prompt_logprobs"]
    assert [first, *(entry[str(token)]["logprob"] for entry, token in zip(entries, tokens[1:]))] == expected
    ranked = [{item["rank"]: int(token) for token, item in entry.items() if item["rank"]} for entry in entries]
    assert ranked == [dict(enumerate(row.topk(2).indices.tolist(), 1)) for row in logprobs[:-1]]
    assert {len(alternatives) for alternatives in choice["logprobs"]["top_logprobs"][1:]} == {1}


def test_a_chat_returns_token_ids_prompt_logprobs_and_an_echo(client, http):
    messages = [*HELLO, {"role": "assistant", "content": "So"}]
    extras = {"continue_final_message": True, "echo": True, "return_token_ids": True}
    request = {"model": MODEL, "messages": messages, "max_tokens": 3, "logit_bias": {"70": 100}}
    whole = client.chat.completions.create(**request, extra_body=extras | {"prompt_logprobs": 0})
    prompt = http.post("/tokenize", json={"messages": messages, "continue_final_message": True}).json()["tokens"]
    assert (whole.choices[0].message.content, whole.choices[0].token_ids) == ("Soddd", [70] * 3)
    assert whole.prompt_token_ids == prompt == [prompt[0], *(int(*entry) for entry in whole.prompt_logprobs[1:])]
    opening, *rest = client.chat.completions.create(**request, extra_body=extras, stream=True)
    assert opening.prompt_token_ids == prompt
    assert [token for chunk in rest for token in chunk.choices[0].token_ids] == [70] * 3
    assert "".join(chunk.choices[0].delta.content for chunk in rest) == "Soddd"
    (choice,) = client.completions.create(
        model=MODEL, prompt=[5], max_tokens=1, logit_bias={"70": 100}, extra_body={"return_token_ids": True}
    ).choices
    assert (choice.prompt_token_ids, choice.token_ids) == ([5], [70])


def test_caches_are_shared_only_within_one_key_and_salt(http):
    def cached_and_drafted(key, salt):
        body = {
            "prompt": list(range(100, 150)),
            "max_tokens": 12,
            "ignore_eos": True,
            "seed": 7,
            "cache_salt": salt,
            "return_token_sources": True,
        }
        reply = http.post("/v1/completions", json=body, headers={"authorization": f"Bearer {key}"}).json()
        drafted = sum(token["source"] == "lookup" for token in reply["choices"][0]["token_sources"])
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"] > 0, drafted > 3

    tenants = [(KEY, None), (OTHER_KEY, None), (KEY, "a"), (KEY, "b"), (OTHER_KEY, "a"), (KEY, OTHER_KEY)]
    assert [cached_and_drafted(*tenant) for tenant in tenants] == [(False, False)] * 6
    assert [cached_and_drafted(*tenant) for tenant in tenants] == [(True, True)] * 6


SECRET = "my private words"


def schema_format(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}}


def called(arguments):
    return {"messages": [{"role": "assistant", "tool_calls": [{"function": {"name": "a", "arguments": arguments}}]}]}


@pytest.mark.parametrize(
    ("fields", "logged", "told"),
    [
        (
            schema_format({"type": "array", "uniqueItems": True, "title": SECRET}),
            "response_format cannot be used",
            "uniqueItems",
        ),
        (schema_format({"type": SECRET}), "response_format cannot be used", SECRET),
        (schema_format({"title": SECRET * 20_000}), "response_format has", "the limit is"),
        ({"response_format": {"type": "json_schema"}}, "response_format must have a json_schema", ""),
        ({"response_format": {"type": SECRET}}, "response_format.type is invalid", "json_object"),
        ({"structured_outputs": {"regex": f"({SECRET}"}}, "structured_outputs cannot be used", SECRET),
        ({"structured_outputs": {"choice": SECRET}}, "structured_outputs must be a list of", SECRET),
        ({"structured_outputs": {SECRET: 1}}, "structured_outputs has no key", SECRET),
        ({"structured_outputs": {"json": SECRET}}, "structured_outputs is not a JSON schema", ""),
        ({"structured_outputs": {"regex": "a"}} | schema_format({}), "response_format cannot be combined with", ""),
        ({"tools": [tool("a"), tool("b", True, x={"$ref": f"#/{SECRET}"})]}, "tools cannot be used", "tool b"),
        ({"tools": [tool(f'" | {SECRET}')]}, "tools.0.function.name must be", SECRET),
        ({"tools": [tool("a"), tool("a")]}, "two functions of the same name", ""),
        ({"tools": [tool("a")] * 513}, "tools is invalid", "512"),
        ({"tools": [{"function": {"name": "a", "parameters": {"type": "array"}}}]}, "the schema of an object", ""),
        ({"tool_choice": "required"}, "the request has no tools", ""),
        ({"tool_choice": SECRET}, "tool_choice must be none, auto, required", ""),
        ({"tools": [tool("a")], "tool_choice": {"function": {"name": SECRET}}}, "not in tools", SECRET),
        (called(SECRET), "arguments of a tool call are not valid JSON", SECRET),
        (called(5), "function.arguments must be a JSON object", ""),
        (called("[" * 99), "nested deeper", ""),
        (called('{"a": "\\ud800"}'), "not valid Unicode", ""),
        (
            {"messages": [HELLO[0] | {"tool_calls": called("{}")["messages"][0]["tool_calls"]}]},
            "role must be assistant",
            "",
        ),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "only text, and no images", "image_url"),
        ({"messages": [HELLO[0] | {SECRET: 1}]}, "messages.0", "is not supported"),
        ({SECRET: 1}, "the body has a key that is not supported", SECRET),
        ({"logit_bias": {SECRET: 1}}, "token ids as its keys", SECRET),
        ({"model": SECRET}, "model_not_found", SECRET),
        ({"prompt_logprobs": 1, "stream": True}, "prompt_logprobs cannot be streamed", ""),
        (
            {"prompt_logprobs": 20, "n": 128, "messages": [{"role": "user", "content": SECRET * 30}]},
            "the limit is 1048576",
            "",
        ),
        ({"cache_salt": ""}, "cache_salt is invalid", ""),
        ({"reasoning_effort": SECRET}, "reasoning_effort is invalid", "medium"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_quotes_the_request_to_the_client_but_not_in_the_log(server, http, fields, logged, told):
    response = http.post("/v1/chat/completions", json={"messages": HELLO} | fields)
    assert response.status_code == (404 if "model" in fields else 400)
    assert told in response.json()["error"]["message"]
    line = logged_line(server, response.headers["x-request-id"])
    assert f"status={response.status_code} " in line and " cause=" in line and logged in line
    assert "private" not in server.log.read_text()


def logged_line(server, request_id):
    wait_until(lambda: f" id={request_id} " in server.log.read_text(), 10)
    (line,) = [line for line in server.log.read_text().splitlines() if f" id={request_id} " in line]
    return line


def test_the_log_has_one_line_per_request_that_a_client_cannot_forge(server, http):
    body = {"prompt": SECRET, "max_tokens": 2, "ignore_eos": True}
    response = http.post(f"/v1/completions?q={SECRET}", json=body, headers={"x-request-id": "trace-1"})
    assert (response.headers["x-request-id"], response.json()["id"]) == ("trace-1", "cmpl-trace-1")
    stamp, rest = logged_line(server, "trace-1").split(" ", 1)
    assert datetime.fromisoformat(stamp).tzinfo
    assert re.sub(r"ms=\d+", "ms=N", rest) == (
        "id=trace-1 client=127.0.0.1 method=POST path=/v1/completions status=200 ms=N "
        "prompt_tokens=16 completion_tokens=2"
    )
    health = http.get("/health")
    forged = http.get("/a%0A%1B%E2%80%A8%22%20status=200", headers={"x-request-id": "x status=200"})
    line = logged_line(server, forged.headers["x-request-id"])
    assert re.fullmatch("[0-9a-f]{32}", forged.headers["x-request-id"])
    assert json.dumps('/a\n\x1b\u2028" status=200') + " status=404 " in line
    refused = http.get("/v1/models", headers={"authorization": f"Bearer {SECRET}"})
    assert "code=invalid_api_key" in logged_line(server, refused.headers["x-request-id"])
    assert "private" not in server.log.read_text() and health.headers["x-request-id"] not in server.log.read_text()


def test_the_responses_api_says_that_it_is_not_served(client):
    for call in (lambda: client.responses.create(model=MODEL, input="Hello"), lambda: client.responses.retrieve("a")):
        with pytest.raises(openai.NotFoundError, match=r"not served here\. Use /v1/chat/completions"):
            call()


def test_the_server_and_every_command_report_the_version(server):
    version = metadata.version("drafthead")
    assert httpx.get(f"{server.url}/version").json() == {"version": version}
    for command in ("train-head", "serve-head", "eval-head", "export-head"):
        program = [sys.executable, "-X", "importtime", Path(sys.executable).with_name(command), "--version"]
        result = subprocess.run(program, capture_output=True, text=True, check=True)
        assert result.stdout == f"{command} {version}\n" and " torch\n" not in result.stderr
