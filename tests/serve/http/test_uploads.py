"""Stalled uploads are bounded in time and memory, and nothing is done or held for a client that has left."""

import asyncio
import contextlib
import json
import socket
import threading
import tracemalloc
from unittest import mock

import pytest
from http_rigs import COMPLETIONS, MAX_CHOICES, VALID, InProcessServer, until

from drafthead.serve.http import app, connections, job_response, uploads

LARGE = b" " * 2**20
DISCONNECT = {"type": "http.disconnect"}


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    rig = InProcessServer(tmp_path_factory.mktemp("target"))
    yield rig
    rig.worker.stop()


def start(rig, content, more_body=False):
    """Begin a request. Return its task, and the queue of what the client sends next."""
    incoming = asyncio.Queue()
    incoming.put_nowait({"type": "http.request", "body": content, "more_body": more_body})
    return asyncio.create_task(rig.exchange(COMPLETIONS, incoming)), incoming


def test_stalled_uploads_share_a_limit_and_lock_nobody_out(rig, monkeypatch):
    monkeypatch.setattr(uploads, "MAX_HELD_BYTES", 6 * len(LARGE))

    async def scenario():
        clients = [start(rig, LARGE, more_body=True) for _ in range(40)]
        await until(lambda: sum(task.done() for task, _ in clients) == 36)
        assert tracemalloc.get_traced_memory()[0] < 7 * len(LARGE)
        assert {task.result()[0] for task, _ in clients[:36]} == {429}
        assert (await rig.call(COMPLETIONS, json.dumps(VALID[COMPLETIONS]).encode() + LARGE))[0] == 200
        for _, incoming in clients:
            incoming.put_nowait(DISCONNECT)
        await asyncio.gather(*(task for task, _ in clients))
        assert rig.server.uploads.held_bytes == 0

    tracemalloc.start()
    try:
        asyncio.run(scenario())
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("trickles", [False, True])
def test_an_upload_that_pauses_or_trickles_times_out(rig, monkeypatch, trickles):
    monkeypatch.setattr(uploads, "PAUSE_SECONDS", 0.05)

    async def scenario():
        task, incoming = start(rig, b"{" if trickles else 7 * LARGE, more_body=True)
        async with asyncio.timeout(20):
            while not task.done():
                if trickles:
                    incoming.put_nowait({"type": "http.request", "body": b" ", "more_body": True})
                await asyncio.sleep(0.005)
        return task.result()[0]

    assert (asyncio.run(scenario()), rig.server.uploads.held_bytes) == (408, 0)


@pytest.mark.parametrize(("stage", "threads"), [("encode_body", 1), ("requests", app.GRAMMAR_THREADS)])
def test_a_client_that_leaves_while_waiting_for_a_thread_costs_nothing_more(rig, stage, threads):
    body = json.dumps(VALID[COMPLETIONS] | {"response_format": {"type": "json_object"}}).encode() + LARGE
    released = threading.Event()

    async def scenario(work):
        clients = [start(rig, body) for _ in range(MAX_CHOICES)]
        await until(lambda: work.call_count == threads)
        for _, incoming in clients:
            incoming.put_nowait(DISCONNECT)
        await until(lambda: all(task.done() for task, _ in clients))
        assert {task.result()[0] for task, _ in clients} == {499}
        assert rig.server.uploads.held_bytes == 0
        rig.server._check_room(MAX_CHOICES)

    with mock.patch.object(rig.server.encoder, stage, side_effect=lambda *_: released.wait(20)) as work:
        try:
            asyncio.run(scenario(work))
        finally:
            released.set()
    assert asyncio.run(rig.call(COMPLETIONS, body))[0] == 200
    assert work.call_count == threads


@contextlib.contextmanager
def connected(rig, count=1):
    """Serve the rig on loopback, and yield that many connections to it."""
    listener, http = socket.create_server(("127.0.0.1", 0)), connections.HttpServer(rig.server, 0, "critical", True)
    thread = threading.Thread(target=http.run, args=([listener],))
    thread.start()
    try:
        with contextlib.ExitStack() as stack:
            yield [stack.enter_context(socket.create_connection(listener.getsockname(), 20)) for _ in range(count)]
    finally:
        http.should_exit = True
        thread.join()


def head_of(path, length):
    return f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n".encode()


def wait_until_closed(connection):
    with contextlib.suppress(ConnectionError):
        while connection.recv(4096):
            pass


@pytest.mark.slow
def test_connections_without_a_request_in_progress_are_closed(rig, monkeypatch):
    monkeypatch.setattr(connections, "IDLE_SECONDS", 0.5)
    with connected(rig, 4) as (uploading, silent, in_headers, refused):
        body = json.dumps(VALID[COMPLETIONS]).encode()
        uploading.sendall(head_of(COMPLETIONS, len(body)))
        in_headers.sendall(b"POST /")
        refused.sendall(head_of("/unknown", 100))
        assert refused.recv(12) == b"HTTP/1.1 404"
        refused.sendall(b"{")  # This cancels uvicorn's own timeout.
        for connection in (silent, in_headers, refused):
            wait_until_closed(connection)
        uploading.sendall(body)
        assert uploading.recv(12) == b"HTTP/1.1 200"


def test_the_oldest_of_too_many_idle_connections_is_closed(rig, monkeypatch):
    monkeypatch.setattr(connections, "MAX_IDLE_CONNECTIONS", 1)
    with connected(rig, 2) as (older, newer):
        wait_until_closed(older)
        newer.sendall(head_of("/unknown", 0))
        assert newer.recv(12) == b"HTTP/1.1 404"


def test_a_reply_is_neither_finished_nor_formatted_for_a_client_that_left(rig):
    body = json.dumps({"prompt": "a", "max_tokens": 1000, "ignore_eos": True}).encode()
    left, step, stats = threading.Event(), rig.worker.engine.step, rig.worker.engine.stats
    before, abort = stats.generated_tokens, rig.worker.abort
    with (
        mock.patch.object(rig.worker.engine, "step", lambda: left.wait(20) and step()),
        mock.patch.object(rig.worker, "abort", lambda job: (abort(job), left.set())),
        mock.patch.object(job_response.ReplyFormatter, "whole") as whole,
        connected(rig) as (connection,),
    ):
        connection.sendall(head_of(COMPLETIONS, len(body)) + body)
        asyncio.run(until(lambda: rig.worker.open_choices))
        connection.sendall(b"GET")  # After the start of another request, uvicorn alone would miss the disconnect.
        connection.close()
        assert left.wait(20)
        asyncio.run(until(lambda: not rig.worker.open_choices))
    assert stats.generated_tokens - before <= 1 and not whole.called
