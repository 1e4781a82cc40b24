"""data.endpoint is tested against our own server's routes and a stand-in that misbehaves. No socket is opened."""

import functools
import json
import threading

import httpx
import pytest
from http_rigs import handler_for
from tiny import EOS, make_target, make_tokenizer, quick_recipe, random_prompts

from drafthead.base import endpoint as client_module
from drafthead.base.endpoint import BACKOFF, Endpoint, server_root
from drafthead.base.models.source import ModelSource
from drafthead.heads import UserError
from drafthead.serve import Engine, SamplingParams
from drafthead.serve.http.app import Server
from drafthead.serve.http.options import ServerOptions
from drafthead.serve.http.worker import Worker
from drafthead.train.data.corpus import Corpus
from drafthead.train.data.endpoint import EndpointGenerator
from drafthead.train.data.shards import open_corpus
from drafthead.train.recipe_reader import load_recipe

URL, KEY = "http://127.0.0.1:1/v1", "sk-sesame"


@pytest.fixture
def answer_with(monkeypatch):
    """Return a function that routes all HTTP requests to a given handler."""
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setattr(client_module, "BACKOFF", lambda _: 0)
    client = httpx.Client
    return lambda handler: monkeypatch.setattr(
        httpx, "Client", functools.partial(client, transport=httpx.MockTransport(handler))
    )


def stand_in(complete, models=("tiny",)):
    def handle(request):
        if request.url.path == "/v1/models":
            return httpx.Response(200, json={"data": [{"id": name} for name in models]})
        answer = complete(json.loads(request.content))
        return answer if isinstance(answer, httpx.Response) else httpx.Response(200, json={"choices": [answer]})

    return handle


def recipe_for(target, output, **settings):
    return load_recipe(None, quick_recipe(target, output, **{"data.endpoint": URL} | settings))


def test_our_server_generates_the_targets_raw_replies(tmp_path, answer_with, caplog):
    filtering = {"eos_token_id": EOS, "top_k": 1, "top_p": 0.1, "min_p": 0.9, "repetition_penalty": 2.0}
    target = make_target(tmp_path / "target", generation=filtering)
    worker = Worker(lambda: Engine(target, device="cpu", lookup=False), "alias", 1000)
    answer_with(handler_for(Server(worker, ServerOptions(api_key=[KEY])).app()))
    prompts, seeds = random_prompts(4), [2**62 + index for index in range(4)]
    try:
        generate = EndpointGenerator(recipe_for(target, tmp_path / "run"), ModelSource(target))
        replies = generate(prompts, seeds, [12] * 4, temperature=1.0, tick=lambda: None)
        assert "warning" not in caplog.text and "vllm:generation_tokens" in Endpoint(URL).metrics()
        with pytest.raises(UserError, match=r"Set data\.max_length=256"):
            generate(prompts[:1], [0], [256], temperature=0, tick=lambda: None)
        other = make_target(tmp_path / "other", tokenizer=make_tokenizer(reverse=True))
        with pytest.raises(UserError, match="whose tokens are not those of"):
            EndpointGenerator(recipe_for(other, tmp_path / "run"), ModelSource(other))
    finally:
        worker.stop()
    raw = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0, "max_tokens": 12}
    expected = worker.engine.generate(prompts, [SamplingParams(seed=seed, **raw) for seed in seeds])
    assert replies == [output.token_ids for output in expected]


def test_replies_are_asked_for_together_and_kept_across_an_outage(target, tmp_path, answer_with, caplog):
    source, answered, budget, together = ModelSource(target), [], 5, threading.Barrier(3, timeout=60)
    (tmp_path / "prompts.txt").write_text("".join(f"Prompt {number}\n" for number in range(8)))
    settings = {"data": str(tmp_path / "prompts.txt"), "data.max_num_seqs": 3}

    def complete(body):
        seed = body.get("seed")
        if seed is not None and seed >= budget:
            return httpx.Response(503, json={"error": {"message": f"no room for {KEY}"}})
        if seed is not None:
            answered.append(seed)
        if seed in (0, 1, 2):
            together.wait()
        return {"text": "", "finish_reason": "length", "token_ids": [40 + (seed or 0), EOS, 99]}

    answer_with(stand_in(complete))
    corpus = Corpus(recipe_for(target, tmp_path / "run", **settings), source, 64, "engine")
    make_generator = functools.partial(EndpointGenerator, corpus.recipe, source)
    with pytest.raises(UserError, match=r"(?s)keeps answering 503.*no room for \[the key\].*--resume"):
        corpus.write([0], make_generator)
    kept = corpus.stored_samples()
    answered.clear()
    budget = 8
    together = threading.Barrier(1)
    corpus.write([0], make_generator)
    corpus.write_manifest()
    assert kept >= 3 and len(set(answered)) == 8 - kept
    assert [row[-2:] for row in open_corpus(corpus.folder)["tokens"]] == [[40 + seed, EOS] for seed in range(8)]
    assert "serves 'tiny', and the target is" in caplog.text

    manifest = (corpus.folder / "manifest.json").read_text()
    assert '"generator": "endpoint"' in manifest and "127.0.0.1" not in manifest and KEY not in manifest + caplog.text
    for url in ("http://127.0.0.1:2", None):
        recipe = recipe_for(target, tmp_path / "run", **settings, **{"data.endpoint": url})
        assert Corpus(recipe, source, 64, "engine").key == corpus.key


def test_temporary_failures_are_retried_and_text_is_tokenized_if_no_ids_come(answer_with):
    failures, tokenizer = [429, 502, None], make_tokenizer()

    def complete(body):
        if unknown := body.keys() & {"return_token_ids"}:
            return httpx.Response(400, json={"error": {"message": f"Unrecognized argument: {unknown}"}})
        if not failures:
            return {"text": "Hi", "finish_reason": "stop"}
        if status := failures.pop():
            return httpx.Response(status)
        raise httpx.ReadError("reset")

    answer_with(stand_in(complete))
    reply = Endpoint(URL, None, tokenizer, {EOS}).complete([5], 9)
    assert reply.is_retokenized and reply.token_ids == [*tokenizer.encode("Hi"), EOS]


@pytest.mark.parametrize(
    ("has_answered", "headers", "pauses"),
    [
        (False, {}, [0.5, 1]),
        (True, {}, [0.5, 1, 2, 4, 8, 16, 30, 30]),
        (False, {"retry-after": "7"}, [7, 7]),
        (False, {"retry-after": "3600"}, [60, 60]),
    ],
)
def test_retries_back_off_or_wait_as_long_as_the_server_asks(answer_with, monkeypatch, has_answered, headers, pauses):
    answers, waited = [httpx.Response(200)] * has_answered, []
    answer_with(lambda _: answers.pop() if answers else httpx.Response(503, headers=headers))
    monkeypatch.setattr(client_module, "BACKOFF", BACKOFF)
    monkeypatch.setattr(client_module.random, "uniform", lambda low, high: (low + high) / 2)
    monkeypatch.setattr(Endpoint, "_pause", lambda _, seconds: waited.append(seconds))
    endpoint = Endpoint(URL)
    if has_answered:
        endpoint.metrics()
    with pytest.raises(UserError, match="keeps answering 503"):
        endpoint.metrics()
    assert waited == pauses


def test_closing_ends_a_wait_for_a_retry(answer_with):
    def close_and_fail(_):
        endpoint.close()
        return httpx.Response(429, headers={"retry-after": "60"})

    answer_with(close_and_fail)
    endpoint = Endpoint(URL)
    with pytest.raises(UserError, match="was closed"):
        endpoint.metrics()


@pytest.mark.parametrize(
    ("handler", "model", "cause"),
    [
        (lambda _: httpx.Response(401, text=KEY), None, r"refused the key in \$OPENAI_API_KEY\.$"),
        (lambda _: httpx.Response(200, text="<html>"), None, "does not answer as OpenAI's API does"),
        (lambda _: httpx.Response(308, headers={"location": "/v2"}), None, "redirects"),
        (stand_in(None, ["a", "b"]), None, "serves several models: a, b"),
        (stand_in(None), "tinny", "Did you mean tiny"),
        (stand_in(lambda _: {"text": "Hal", "finish_reason": "abort", "token_ids": [5]}), None, "broke off a reply"),
    ],
)
def test_failures_name_their_cause(answer_with, handler, model, cause):
    answer_with(handler)
    with pytest.raises(UserError, match=cause):
        Endpoint(URL, model).complete([5], 9)


def test_a_url_is_normalised_and_may_hold_no_secret(target, tmp_path):
    for ending in ("", "/", "/v1", "/v1/", "/v1/chat/completions"):
        assert server_root(f"https://host:8/llm{ending}") == "https://host:8/llm"
    for url in ("http://me:sesame@host/v1", "http://host/v1?key=sesame", "sesame:8000", "http://host:sesame"):
        with pytest.raises(UserError, match="the server's URL") as refusal:
            Corpus(recipe_for(target, tmp_path, **{"data.endpoint": url}), ModelSource(target), 64, "engine")
        assert "sesame" not in str(refusal.value)
