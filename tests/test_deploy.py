"""The files in deploy/ name real flags and folders, and the refresh swaps a head only if its run passes."""

import configparser
import os
import re
import shlex
import subprocess
import tomllib

import pytest
from paths import ROOT

from drafthead.serve.http.cli import parse_command
from drafthead.train.cli import _recipe_and_overrides, build_parser
from drafthead.train.recipe_reader import load_recipe

DEPLOY = ROOT / "deploy"


def service(name):
    unit = configparser.ConfigParser(interpolation=None)
    unit.read(DEPLOY / name)
    return unit["Service"]


def test_systemd_lets_the_server_finish_its_open_requests():
    unit = service("drafthead.service")
    command = parse_command(shlex.split(unit["ExecStart"])[1:])
    assert command.server.watch and command.server.shutdown_timeout < int(unit["TimeoutStopSec"])


def test_the_image_gets_every_package():
    packages = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    included = re.findall(r"^!(.*)", (DEPLOY / "Containerfile.dockerignore").read_text(), re.M)
    assert {package.split(".")[1] for package in packages} <= set(included)


@pytest.mark.parametrize("status", [0, 1, 2])
def test_the_refresh_swaps_the_head_only_if_the_run_passes(tmp_path, status):
    stand_in = tmp_path / "train-head"
    stand_in.write_text(f'#!/bin/sh\nprintf "%s\\n" "$@" > arguments\nexit {status}\n')
    stand_in.chmod(0o755)
    (tmp_path / "first").mkdir()
    (tmp_path / "live-head").symlink_to("first")
    _, _, *more = shlex.split(service("drafthead-refresh.service")["ExecStart"])
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "MIN_GAIN": "1.2"}
    finished = subprocess.run([DEPLOY / "refresh.sh", "my model.gguf", *more], cwd=tmp_path, env=environment)

    arguments = build_parser().parse_command((tmp_path / "arguments").read_text().splitlines())
    recipe = load_recipe(*_recipe_and_overrides(arguments))
    assert (recipe.target, recipe.eval.min_gain, recipe.time) == ("my model.gguf", 1.2, 1800)
    links = {path.name: os.readlink(path) for path in tmp_path.iterdir() if path.is_symlink()}
    swapped = {"live-head": f"{recipe.output}/head", "previous-head": "first"}
    assert (finished.returncode, links) == ((1, {"live-head": "first"}) if status else (0, swapped))
