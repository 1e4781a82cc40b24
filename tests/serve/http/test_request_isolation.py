"""A slow client, a slow schema or a bug in one request does not harm the other requests."""

import asyncio
import json
import threading
from unittest import mock

import pytest
from http_rigs import (
    CHAT,
    COMPLETIONS,
    MAX_CHOICES,
    VALID,
    InProcessServer,
    until,
)

from drafthead.serve.http import access_log, job_response, worker
from drafthead.serve.http.connections import HttpServer


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    rig = InProcessServer(tmp_path_factory.mktemp("target"))
    yield rig
    rig.worker.stop()


def test_the_access_log_can_be_turned_off(rig, monkeypatch):
    monkeypatch.setattr(access_log.logger, "disabled", False)
    HttpServer(rig.server, 1, "warning", logs_access=False)
    assert access_log.logger.disabled


def test_a_slow_schema_holds_up_neither_the_event_loop_nor_the_engine(rig):
    released, new_request = threading.Event(), rig.worker.engine.intake.new_request
    constrained = VALID[COMPLETIONS] | {"response_format": {"type": "json_object"}}

    def slow_to_compile(prompt, params):
        assert not params.structured_outputs or released.wait(20)
        return new_request(prompt, params)

    async def scenario():
        waiting = [asyncio.create_task(rig.call(COMPLETIONS, constrained)) for _ in range(MAX_CHOICES - 1)]
        await asyncio.sleep(0.05)
        assert (await rig.call(COMPLETIONS, VALID[COMPLETIONS]))[0] == 200
        assert (await rig.call(COMPLETIONS, VALID[COMPLETIONS] | {"n": 2}))[0] == 429
        released.set()
        assert [status for status, _ in await asyncio.gather(*waiting)] == [200] * (MAX_CHOICES - 1)

    with mock.patch.object(rig.worker.engine.intake, "new_request", slow_to_compile):
        asyncio.run(scenario())


def test_a_panic_in_a_library_gets_openais_error_shape(rig):
    class PanicException(BaseException):
        """The exception that a Rust library raises when it panics."""

    with mock.patch.object(rig.worker.engine.intake, "new_request", side_effect=PanicException):
        status, answer = asyncio.run(rig.call(CHAT, VALID[CHAT] | {"response_format": {"type": "json_object"}}))
    assert (status, json.loads(answer)["error"]["type"]) == (500, "server_error")
    assert asyncio.run(rig.call(CHAT, VALID[CHAT]))[0] == 200


def test_a_bug_gets_openais_error_shape_and_spares_the_server(rig):
    bug = mock.Mock(side_effect=KeyError("private"))
    with mock.patch.multiple(job_response.ReplyFormatter, whole=bug, chunks=bug):
        status, whole = asyncio.run(rig.call(COMPLETIONS, VALID[COMPLETIONS]))
        _, stream = asyncio.run(rig.call(COMPLETIONS, VALID[COMPLETIONS] | {"stream": True}))
    assert (status, json.loads(whole)["error"]["type"]) == (500, "server_error")
    assert b"KeyError" in whole and b"private" not in whole
    assert stream == b"data: " + whole + b"\n\ndata: [DONE]\n\n"
    assert asyncio.run(rig.call(COMPLETIONS, VALID[COMPLETIONS]))[0] == 200


@pytest.mark.parametrize("stream", [True, False])
def test_unread_output_counts_against_the_queue_limit(rig, stream):
    body = {"prompt": "a", "n": MAX_CHOICES, "max_tokens": 60, "ignore_eos": True, "logprobs": 20, "stream": stream}

    async def scenario():
        reading, before = asyncio.Event(), rig.worker.metrics.stats.generated_tokens
        unread = asyncio.create_task(rig.call(COMPLETIONS, body, reading=reading))
        await until(lambda: rig.worker.metrics.stats.generated_tokens >= before + MAX_CHOICES * 60)
        await asyncio.sleep(0.05)
        assert (await rig.call(COMPLETIONS, VALID[COMPLETIONS]))[0] == 429
        reading.set()
        assert (await unread)[1].count(b'"finish_reason": "length"') == MAX_CHOICES
        assert (await rig.call(COMPLETIONS, VALID[COMPLETIONS]))[0] == 200

    asyncio.run(scenario())


def test_a_stream_that_falls_far_behind_is_aborted(rig, monkeypatch):
    monkeypatch.setattr(worker, "MAX_UNREAD_BYTES", 300 * worker.TOKEN_BYTES)
    body = {"prompt": "a", "max_tokens": 1000, "ignore_eos": True, "stream": True}

    async def scenario():
        assert b'"finish_reason": "length"' in (await rig.call(COMPLETIONS, body | {"max_tokens": 350}))[1]
        await until(lambda: not rig.worker.metrics.running)
        reading, before = asyncio.Event(), rig.worker.metrics.stats.generated_tokens
        unread = asyncio.create_task(rig.call(COMPLETIONS, body, reading=reading))
        await until(lambda: rig.worker.metrics.stats.generated_tokens > before + 300)
        await until(lambda: not rig.worker.metrics.running)
        assert rig.worker.metrics.stats.generated_tokens < before + 1000
        reading.set()
        *chunks, error, done = (await unread)[1].strip().split(b"\n\n")
        assert (len(chunks), done) == (2, b"data: [DONE]")
        assert json.loads(error.removeprefix(b"data: "))["error"]["code"] == "stream_not_read"

    asyncio.run(scenario())


def test_a_client_that_stops_reading_loses_its_place(rig, monkeypatch, caplog):
    monkeypatch.setattr(job_response, "STALL_SECONDS", 0.01)
    body = {"prompt": "a", "n": MAX_CHOICES, "max_tokens": 1000, "ignore_eos": True, "stream": True}
    _, answer = asyncio.run(rig.call(COMPLETIONS, body, reading=asyncio.Event()))
    assert b"[DONE]" not in answer
    assert "read nothing" in caplog.text
    assert asyncio.run(rig.call(COMPLETIONS, VALID[COMPLETIONS]))[0] == 200


def test_an_engine_that_dies_of_any_cause_answers_its_requests(tmp_path):
    rig = InProcessServer(tmp_path)
    with mock.patch.object(rig.worker.metrics, "observe", side_effect=SystemExit):
        status, answer = asyncio.run(rig.call(COMPLETIONS, VALID[COMPLETIONS]))
    assert (status, b"the engine failed (SystemExit)" in answer) == (500, True)
    assert asyncio.run(rig.call(COMPLETIONS, VALID[COMPLETIONS]))[0] == 503
    assert asyncio.run(rig.call("/health", b"", "GET"))[0] == 503
