"""What can be checked of the GPU path without a GPU. meta_device.py does the work, without Triton's interpreter."""

import json
import os
import re
import subprocess
import sys

import pytest
from families import FAMILIES
from paths import ROOT, SUPPORT

pytest.importorskip("triton")


def run_on_meta(*arguments, **environment):
    command = [sys.executable, SUPPORT / "meta_device.py", *arguments]
    settings = {"TRITON_INTERPRET": "0"} | environment
    result = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    return json.loads(result.stdout)


@pytest.mark.slow
def test_ceilings_at_the_8b_shape():
    figures = run_on_meta("count")
    launches, memory = figures["launches"], figures["GiB"]
    assert figures["drafters' rounds"] == 26
    assert 300 < launches["plain"] <= 360
    assert launches["chain of 3"] - launches["plain"] <= 112
    assert launches["32 nodes"] - launches["plain"] <= 160
    assert launches["block"] - launches["plain"] <= 130
    assert 50 < figures["graphs"] <= 110
    assert 20 < figures["variants"] <= 80
    assert figures["under traffic"] == 0
    assert 0.5 < memory["working"] <= 1.6
    assert memory["working, 128 nodes"] <= 1.6
    assert memory["loaded"] > 15
    assert figures["KV tokens"] >= 16384


@pytest.mark.slow
def test_ceilings_of_a_moe_and_a_hybrid():
    figures = run_on_meta("routes")
    for route, ceiling in {"dense": 410, "MoE": 700, "hybrid": 700}.items():
        assert all(350 < figures["launches"][f"{route}, batch {batch}"] <= ceiling for batch in (1, 32))
    hybrid = figures["Qwen3.5-27B on 80 GB"]
    assert hybrid["weights, GiB"] > 50
    assert hybrid["requests"] >= 48
    assert hybrid["KV tokens"] >= 100_000


@pytest.mark.slow
def test_no_family_reads_a_tensor_on_the_host():
    assert run_on_meta("families") == dict.fromkeys([*FAMILIES, "fp8"], True)


@pytest.mark.slow
@pytest.mark.parametrize(
    "architecture",
    ["sm_90", *(pytest.param(name, marks=pytest.mark.extended) for name in ("sm_80", "sm_89", "gfx942"))],
)
def test_every_kernel_compiles(architecture, tmp_path):
    compiled = run_on_meta("compile", architecture, TRITON_CACHE_DIR=str(tmp_path))
    source = "".join(path.read_text() for path in (ROOT / "kernels/gpu").glob("*.py"))
    assert set(compiled["kernels"]) == set(re.findall(r"def (\w+_kernel)\(", source))
    assert compiled["adds bias separately"]
