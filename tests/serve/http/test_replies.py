"""A reply is valid JSON, follows the server's defaults, and tells nothing of other users' requests."""

import asyncio
import json
import math
from unittest import mock

import pytest
from http_rigs import CHAT, COMPLETIONS, HELLO, VALID, InProcessServer

from drafthead.heads import UserError
from drafthead.serve.openai.bodies import ChatBody, validate
from drafthead.serve.openai.replies import _completion_logprobs
from drafthead.serve.request import TokenLogprob
from drafthead.serve.scheduling import reply

LONG_PROMPT = {"prompt": list(range(100, 150)), "max_tokens": 12, "ignore_eos": True, "seed": 7}


@pytest.fixture(scope="module")
def running_rig(tmp_path_factory):
    rig = InProcessServer(tmp_path_factory.mktemp("target"), lookup=True, num_speculative_tokens=3)
    yield rig
    rig.worker.stop()


@pytest.fixture
def rig(running_rig):
    running_rig.configure()
    running_rig.worker.engine.reset_caches()
    return running_rig


def complete(rig, **fields):
    return json.loads(asyncio.run(rig.call(COMPLETIONS, LONG_PROMPT | fields))[1])


def gains_from_the_caches(rig, **fields):
    """Return whether the engine found the prompt in the prefix cache, and whether it drafted the reply."""
    before = rig.worker.engine.stats.copy()
    complete(rig, **fields)
    change = rig.worker.engine.stats.since(before)
    return change.cached_tokens > 0, change.accepted_tokens > 3


def test_end_users_share_nothing_unless_the_operator_allows_it(rig):
    users = [{}, {"user": "a"}, {"user": "b"}, {"user": 5}, {"safety_identifier": "a"}, {"safety_identifier": "b"}]
    users += [{"user": "a", "safety_identifier": "b"}, {"cache_salt": "a"}, {"cache_salt": "a", "user": "b"}]
    assert {gains_from_the_caches(rig, **user) for user in users} == {(False, False)}
    assert {gains_from_the_caches(rig, **user) for user in users} == {(True, True)}
    rig.configure(share_across_users=True)
    assert [gains_from_the_caches(rig, user=name) for name in "cd"] == [(False, False), (True, True)]
    assert gains_from_the_caches(rig, user="c", cache_salt="b") == (False, False)


@pytest.mark.parametrize("fields", [{}, {"return_token_sources": True}])
def test_by_default_no_field_shows_that_a_prompt_or_a_reply_was_seen_before(rig, fields):
    first = complete(rig, **fields)
    complete(rig)
    again = complete(rig, **fields)
    assert (again["choices"], again["usage"]) == (first["choices"], first["usage"])


@pytest.mark.parametrize("logprob", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (COMPLETIONS, {"echo": True, "logprobs": 1, "max_tokens": 0, "prompt": "ab"}),
        (COMPLETIONS, {"logprobs": 1, "stream": True}),
        (CHAT, {"prompt_logprobs": 1}),
        (CHAT, {"logprobs": True, "top_logprobs": 1}),
    ],
)
def test_a_logprob_that_json_lacks_never_reaches_a_reply(rig, path, fields, logprob):
    with mock.patch.object(reply, "TokenLogprob", lambda token, *_: TokenLogprob(token, -1.0, {0: logprob})):
        _, answer = asyncio.run(rig.call(path, VALID[path] | fields))
    *_, last = [json.loads(event, parse_constant=pytest.fail) for event in answer.split(b"data: ") if b"{" in event]
    assert b"-9999" in answer if logprob < 0 else "NaN or infinity" in last["error"]["message"]


def test_tokens_with_the_same_text_have_different_keys():
    spellings = [b"t", b"t", b"\xe9", b"\\xe9", b"", b""]
    entry = TokenLogprob(1, -2.0, {token: -1.0 - token for token in range(6)})
    logprobs = _completion_logprobs([1], [entry], [0], 6, spellings.__getitem__)
    (top,) = logprobs["top_logprobs"]
    assert top == {"token_id:0": -1, "t": -2, "\\xe9": -3, "token_id:3": -4, "": -5, "token_id:5": -6}
    assert top[logprobs["tokens"][0]] == logprobs["token_logprobs"][0]


def test_a_request_overrides_the_default_template_variables(rig, monkeypatch):
    template = "{{ enable_thinking }} {{ tone }}{% for message in messages %}:{{ message.content }}{% endfor %}"
    monkeypatch.setattr(rig.worker.engine.tokenizer, "chat_template", template)
    rig.configure(default_chat_template_kwargs={"enable_thinking": True, "tone": "dry"})

    def rendered(**fields):
        _, answer = asyncio.run(rig.call("/tokenize", {"messages": HELLO} | fields))
        return rig.worker.engine.tokenizer.decode(json.loads(answer)["tokens"])

    assert rendered() == "True dry:Hello"
    assert rendered(chat_template_kwargs={"tone": "warm"}) == "True warm:Hello"
    assert rendered(reasoning_effort="none") == "False dry:Hello"
    with pytest.raises(UserError, match="cannot set chat_template"):
        rig.configure(default_chat_template_kwargs={"chat_template": "x"})


def test_disable_any_whitespace_also_applies_to_a_response_format():
    fields = {"response_format": {"type": "json_object"}, "structured_outputs": {"disable_any_whitespace": True}}
    constraint = validate(ChatBody, VALID[CHAT] | fields).answer_constraint()
    assert constraint == {"json_object": True, "disable_any_whitespace": True}
