"""Runs the command that export-head prints for llama.cpp, on loopback."""

import contextlib
import shlex
import socket
import subprocess
import time

import httpx
import torch

from drafthead.base.errors import UserError


@contextlib.contextmanager
def llama_server(program, printed_command, log, *more_flags, context=2048):
    """Yield a function that returns the server's answer to a greedy request. `program` stands for llama-server."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = ["--host", "127.0.0.1", "--port", port, "--ctx-size", context, "--threads", torch.get_num_threads()]
    command = [*shlex.split(program), *shlex.split(printed_command)[1:], *map(str, flags), *more_flags]
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=600, trust_env=False)

    def complete(prompt, max_tokens, **fields):
        body = {"prompt": prompt, "n_predict": max_tokens, "temperature": 0, "cache_prompt": False, **fields}
        return client.post("/completion", json=body | {"return_tokens": True}).raise_for_status().json()

    with log.open("wb") as output, client, subprocess.Popen(command, stdout=output, stderr=output) as server:
        try:
            while not _is_healthy(client):
                if server.poll() is not None:
                    raise UserError(f"llama.cpp did not start:\n{log.read_text(errors='replace')[-2000:]}")
                time.sleep(0.1)
            yield complete
        finally:
            server.kill()


def _is_healthy(client):
    try:
        return client.get("/health").is_success
    except httpx.TransportError:
        return False
