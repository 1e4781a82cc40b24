"""What the first release offered keeps working. stored/surface-v1.json was read off that release's own code."""

import dataclasses
import functools
import importlib
import inspect
import json
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
from paths import STORED
from rigs import engine
from servers import running_server

import drafthead
from drafthead.heads import UserError
from drafthead.serve import Report, SamplingParams
from drafthead.serve.options import EngineOptions
from drafthead.train.recipe import Recipe

RELEASED = json.loads((STORED / "surface-v1.json").read_text())


def spelled(parameter):
    stars = {parameter.KEYWORD_ONLY: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "")
    return stars + parameter.name + ("" if parameter.default is parameter.empty else f"={parameter.default!r}")


@pytest.mark.parametrize("name", RELEASED["calls"])
def test_functions_keep_their_arguments_and_defaults(name):
    function = functools.reduce(getattr, name.split("."), drafthead)
    now = [spelled(parameter) for key, parameter in inspect.signature(function).parameters.items() if key != "self"]
    released = RELEASED["calls"][name].split()
    positional = [word for word in released if not word.startswith("*")]
    assert now[: len(positional)] == positional
    assert set(released) <= set(now)
    assert all("=" in word or word.startswith("**") for word in set(now) - set(released))


@pytest.mark.parametrize("module", RELEASED["flags"])
def test_commands_keep_their_flags(module):
    parser = importlib.import_module(f"drafthead.{module}.cli").build_parser()
    assert set(RELEASED["flags"][module].split()) <= set(parser._option_string_actions)


@pytest.mark.parametrize(
    "command", ["train-head", "serve-head", "eval-head", "export-head", "python -m drafthead.train"]
)
def test_commands_start(command):
    program, *arguments = command.split()
    printed = subprocess.check_output([Path(sys.executable).with_name(program), *arguments, "--help"], text=True)
    assert printed.startswith(f"usage: {'train-head' if arguments else program}")


def test_keys_and_fields_stay(target):
    assert issubclass(UserError, ValueError)
    assert set(RELEASED["recipe keys"].split()) <= set(Recipe(target="").flat())
    with engine(target) as running:
        result = running.generate("a", SamplingParams(max_tokens=2))[0]
        stats = running.stats
        assert (stats.mean_acceptance_length, stats.acceptance_by_position, stats.preemptions) == (1, [], 0)
    for name, kind in (("engine options", EngineOptions), ("report", Report), ("result", result)):
        assert set(RELEASED[name].split()) <= {field.name for field in dataclasses.fields(kind)}


def test_a_stored_report_opens(tmp_path):
    report = Report.load(str(STORED / "report-v1.json"))
    assert (report.passed, report.acceptance, report.replies[0].question) == (True, None, "Hi")
    assert "Mean acceptance length       1.00" in str(report)
    report.save_html(tmp_path / "report.html")
    report.save_json(tmp_path / "report.json")
    assert Report.load(tmp_path / "report.json") == report


def test_routes_stay(target):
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
