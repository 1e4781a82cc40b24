"""Evaluating llama.cpp's server, for which a stand-in answers in its formats. No socket is opened."""

import functools
import json
from collections import Counter

import httpx
import pytest
from tiny import random_prompts

from drafthead.base.endpoint import Endpoint
from drafthead.serve import Engine, SamplingParams, evaluate

URL, PROMPTS = "http://127.0.0.1:1", random_prompts(2)


class LlamaServer:
    """After a reply's first token, every round drafts `depth` tokens, and accepts one if it can."""

    def __init__(self, engine, counters=None, depth=2, routes=("/completion", "/v1/completions")):
        """`counters` are the values at which /metrics starts. With None, it is turned off."""
        self.engine, self.counters, self.depth, self.routes = engine, counters, depth, routes
        self.visits, self.bodies = Counter(), []

    def __call__(self, request):
        path = request.url.path
        self.visits[path] += 1
        if path == "/v1/models":
            return httpx.Response(200, json={"data": [{"id": "t.gguf", "owned_by": "llamacpp", "meta": {"n_ctx": 99}}]})
        if path == "/metrics" and self.counters is None:
            return httpx.Response(501, json={"error": {"message": "Start it with `--metrics`"}})
        if path == "/metrics":
            lines = (f"llamacpp:{name} {value:g}\n" for name, value in self.counters.items())  # six digits, as in C++
            return httpx.Response(200, text="".join(lines))
        if path not in self.routes:
            return httpx.Response(404)
        self.bodies.append(body := json.loads(request.content))
        native = self.complete(body)
        if path == "/completion":
            return httpx.Response(200, json=native)
        choice = {"text": native["content"], "finish_reason": "stop" if native["stop_type"] == "eos" else "length"}
        verbose = {"__verbose": native} if body.get("verbose") else {}
        return httpx.Response(200, json={"choices": [choice], "timings": native["timings"]} | verbose)

    def complete(self, body):
        (output,) = self.engine.generate([body["prompt"]], SamplingParams(temperature=0, max_tokens=body["n_predict"]))
        tokens = output.token_ids
        rounds = (len(tokens) - 1) // 2 if self.depth else 0
        moved = {
            "tokens_predicted_total": len(tokens),
            "spec_decode_num_drafts_total": rounds,
            "spec_decode_num_draft_tokens_total": self.depth * rounds,
            "spec_decode_num_accepted_tokens_total": rounds,
            'spec_decode_num_accepted_tokens_per_pos_total{position="0"}': rounds,
        }
        for name in self.counters or ():
            self.counters[name] += moved.get(name, 0)
        drafts = {"draft_n": self.depth * rounds, "draft_n_accepted": rounds} if rounds else {}
        return {
            "content": "This text is not that of the tokens.",
            "tokens": tokens if body.get("return_tokens") else [],
            "stop_type": "eos" if output.finish_reason == "stop" else "limit",
            "timings": {"predicted_n": len(tokens)} | drafts,
        }


def counters_at(value):
    names = ["drafts_total", "draft_tokens_total", "accepted_tokens_total"]
    names += [f'accepted_tokens_per_pos_total{{position="{position}"}}' for position in range(2)]
    return {"tokens_predicted_total": value} | {f"spec_decode_num_{name}": value for name in names}


@pytest.fixture(scope="module")
def engine(target):
    with Engine(target, device="cpu", lookup=False, kv_cache_tokens=256) as engine:
        yield engine


@pytest.fixture
def llama_server(engine, monkeypatch):
    def start(**settings):
        server = LlamaServer(engine, **settings)
        monkeypatch.setattr(httpx, "Client", functools.partial(httpx.Client, transport=httpx.MockTransport(server)))
        return server

    return start


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "by_position"),
    [
        pytest.param({}, [], id="without metrics"),
        pytest.param({"counters": counters_at(7)}, [1.0, 0.0], id="with counters"),
        pytest.param({"counters": counters_at(123_456_789)}, [], id="with rounded counters"),
        pytest.param({"counters": {"tokens_predicted_total": 0}}, [], id="without counters of drafts"),
        pytest.param({"routes": ["/v1/completions"]}, [], id="behind a gateway"),
    ],
)
def test_its_tokens_and_its_acceptance_are_read(llama_server, target, settings, by_position):
    server = llama_server(**settings)
    report = evaluate(target, None, PROMPTS, 9, server=URL)
    assert (report.passed, report.identical, report.warnings) == (True, 2, [])
    assert (report.acceptance.mean, report.acceptance.rounds) == (2, 8)
    assert (report.acceptance.shape, report.acceptance.by_position) == ("the server's chain of 2", by_position)
    assert "no drafts" not in str(report)
    assert report.settings["tolerance"] == 0.125  # its KV cache has 16 bits
    if server.counters is None:
        assert server.visits["/metrics"] == 1


def test_timings_without_drafts_say_so(llama_server, target):
    llama_server(depth=0)
    report = evaluate(target, None, PROMPTS, 9, server=URL)
    assert report.acceptance is None
    assert report.warnings == ["the server counts no drafts, so it is not decoding speculatively."]


def test_requests_are_restated_in_its_terms(llama_server):
    server = llama_server()
    with Endpoint(URL) as endpoint:
        assert endpoint.context == 99
        endpoint.complete([5] * 70, 3, 1.0, 2**62 + 5, repetition_penalty=1.3, cache_salt="x")
    (body,) = server.bodies
    expected = {"repeat_penalty": 1.3, "repeat_last_n": 73, "top_k": 0, "min_p": 0, "cache_prompt": False, "seed": 5}
    assert expected.items() <= body.items()
    assert body["samplers"].index("temperature") < body["samplers"].index("top_p")
