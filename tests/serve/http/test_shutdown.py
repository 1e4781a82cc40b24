"""How the server stops: on a signal, at the shutdown timeout, and when its engine fails."""

import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from http_rigs import (
    LONG,
    open_request,
    post,
)
from servers import running_server, wait_until

pytestmark = pytest.mark.slow

# This makes every step slow, and makes the engine fail on a prompt that starts with token 258.
SLOW_AND_FRAGILE = """
import time
from drafthead.serve.scheduling.loop import EngineLoop
step = EngineLoop.step
def slow(self):
    time.sleep(0.02)
    if any(request.tokens[0] == 258 for request in self.scheduler.waiting):
        raise RuntimeError("the device fell off the bus")
    return step(self)
EngineLoop.step = slow
"""


def test_queue_limit_disconnects_and_draining(target):
    with running_server(
        "--target", target, "--no-lookup", "--max-num-seqs", 1, "--max-num-queued-reqs", 1, prelude=SLOW_AND_FRAGILE
    ) as server:
        with open_request(server, LONG), open_request(server, LONG | {"stream": True}):
            wait_until(lambda: server.metrics()["num_requests_waiting"] == 1)
            assert post(server, "/v1/completions", LONG).status_code == 429
        wait_until(lambda: server.metrics()["num_requests_running"] + server.metrics()["num_requests_waiting"] == 0)
        assert server.metrics()["kv_cache_usage_perc"] == 0
        assert server.metrics()["generation_tokens_total"] < 250
        with ThreadPoolExecutor() as pool:
            reply = pool.submit(post, server, "/v1/completions", LONG | {"max_tokens": 100})
            wait_until(lambda: server.metrics()["num_requests_running"])
            server.process.send_signal(signal.SIGTERM)
            assert reply.result().json()["usage"]["completion_tokens"] == 100
        assert server.process.wait(60) == 0


def test_a_dead_engine_answers_with_errors_and_ends_the_process(target):
    with running_server("--target", target, prelude=SLOW_AND_FRAGILE) as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
        stream = client.completions.create(
            model=target, prompt="a", max_tokens=250, stream=True, extra_body={"ignore_eos": True}
        )
        next(stream)
        assert post(server, "/v1/completions", {"prompt": [258]}).status_code == 500
        with pytest.raises(openai.APIError, match="engine failed"):
            list(stream)
        assert server.process.wait(60) == 1
        assert "the device fell off the bus" in server.log.read_text()


def test_requests_that_a_shutdown_cuts_off_get_openais_error_shape(target):
    with running_server("--target", target, "--no-lookup", "--shutdown-timeout", 0, prelude=SLOW_AND_FRAGILE) as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
        with socket.create_connection(("127.0.0.1", server.port)) as upload, ThreadPoolExecutor() as pool:
            upload.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{")
            whole = pool.submit(post, server, "/v1/completions", LONG)
            wait_until(lambda: server.metrics()["num_requests_running"])
            stream = client.completions.create(model=target, prompt="a", stream=True, extra_body=LONG)
            server.process.send_signal(signal.SIGTERM)
            with pytest.raises(openai.APIError, match="shut down"):
                list(stream)
            assert (whole.result().status_code, whole.result().json()["error"]["code"]) == (503, "server_shutdown")
            assert b'"code": "server_shutdown"' in upload.makefile("rb").read()
        assert server.process.wait(60) == 0
        assert "Traceback" not in server.log.read_text()
