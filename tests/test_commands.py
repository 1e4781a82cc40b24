"""The installed commands start, and the server answers on every documented route."""

import subprocess
import sys
from pathlib import Path

import httpx
import pytest
from rigs import engine
from servers import running_server

from drafthead.heads import UserError
from drafthead.serve import SamplingParams


@pytest.mark.parametrize(
    "command", ["train-head", "serve-head", "eval-head", "export-head", "python -m drafthead.train"]
)
def test_commands_start(command):
    program, *arguments = command.split()
    printed = subprocess.check_output([Path(sys.executable).with_name(program), *arguments, "--help"], text=True)
    assert printed.startswith(f"usage: {'train-head' if arguments else program}")


def test_bad_input_can_be_caught_as_a_value_error():
    assert issubclass(UserError, ValueError)


def test_plain_decoding_has_an_acceptance_length_of_one(target):
    with engine(target) as running:
        running.generate("a", SamplingParams(max_tokens=2))
        stats = running.stats
    assert (stats.mean_acceptance_length, stats.acceptance_by_position, stats.preemptions) == (1, [], 0)


@pytest.mark.slow
def test_every_documented_route_answers(target):
    posts = {
        "/v1/chat/completions": {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1},
        "/v1/completions": {"prompt": "a"},
        "/tokenize": {"prompt": "a"},
        "/detokenize": {"tokens": [70]},
    }
    with running_server("--target", target, "--served-model-name", "m") as server:
        replies = [httpx.get(server.url + path) for path in ("/", "/health", "/metrics", "/v1/models", "/v1/models/m")]
        replies += [httpx.post(server.url + path, json=body) for path, body in posts.items()]
    assert [reply.status_code for reply in replies] == [200] * 9
