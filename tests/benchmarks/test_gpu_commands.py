"""`make gpu-check` and `make gpu-bench`: their steps, their time limits and their report."""

import json
import os
import signal
import subprocess
import sys

import gpu_steps
import pytest
import steps
import torch
from gpu_check import pytest_steps
from paths import ROOT
from steps import Run, Step

TARGETS = ["dense", "int8", "moe", "hybrid"]
BATCHES = [1, 8, 32, 128]


def new_run(folder, *flags):
    return Run("a test", steps.arguments("", str(folder / "report.json")).parse_args(flags))


def python(name, code, time_limit=20):
    return Step(name, ["-S", "-c", code], time_limit)


def read(folder):
    return {step["name"]: step for step in json.loads((folder / "report.json").read_text())["steps"]}


@pytest.mark.parametrize("workers", [1, 3])
def test_every_kind_of_failure_is_recorded_and_the_rest_still_run(tmp_path, workers):
    figure = """print('figure: {"name": "speed", "value": 3}'); """
    run = new_run(tmp_path)
    run.run(
        [
            python("fails", figure + "raise ValueError('the cause')"),
            python("crashes", "import os; os.kill(os.getpid(), 11)"),
            python("hangs", "import time; time.sleep(60)", time_limit=0.5),
            python("fills the card", "raise RuntimeError('CUDA out of memory')"),
            python(
                "passes", f"print('warning: slow'); assert 'fails' in open({str(tmp_path / 'report.json')!r}).read()"
            ),
        ],
        workers,
    )
    assert run.finish() == 1
    report = read(tmp_path)
    results = [step["result"].split(" (")[0] for step in report.values()]
    assert results == ["failed", "crashed", "timed out after 0 s", "out of memory", "passed"]
    assert report["fails"]["output"][-1] == "ValueError: the cause"
    assert report["fails"]["figures"] == [{"name": "speed", "value": 3}]
    assert report["passes"]["warnings"] == ["warning: slow"]
    assert [path.name for path in tmp_path.iterdir()] == ["report.json"]


def test_steps_that_hang_share_the_time_limit_and_leave_no_process(tmp_path):
    late = tmp_path / "late"
    stubborn = "import os, signal, time; signal.signal(6, signal.SIG_IGN); os.fork(); "
    stubborn += f"time.sleep(2.3); open({str(late)!r}, 'w')"
    run = new_run(tmp_path, "--time-limit", "3.5")
    run.run([python("first", stubborn), *(python(name, "import time; time.sleep(60)") for name in "abc")])
    results = [step["result"] for step in read(tmp_path).values()]
    assert results[0].startswith("timed out") and results[1].startswith("timed out")
    assert results[-1] == "not run, for lack of time"
    assert not late.exists()


def test_the_report_holds_no_secret(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_abcdefghij")
    monkeypatch.setenv("HOME", "/home/ada")
    monkeypatch.setenv("SOME_PROXY", "http://ada:swordfish@proxy")
    code = "import os; raise OSError(os.getenv('HF_TOKEN'), os.getenv('SOME_PROXY') + os.getenv('HOME') + '/x')"
    new_run(tmp_path).run([python("leaks", code)])
    text = (tmp_path / "report.json").read_text()
    assert "<HF_TOKEN>" in text and "proxy~/x" in text
    assert not any(secret in text for secret in ("hf_abcdefghij", "swordfish", "/home/ada"))


def test_an_interrupted_run_keeps_its_report(tmp_path):
    run = new_run(tmp_path)
    interrupts = f"import os, time; time.sleep(0.1); os.kill({os.getpid()}, {signal.SIGINT}); time.sleep(60)"
    with pytest.raises(SystemExit, match="1"):
        run.run([python("first", "pass"), python("second", interrupts), python("third", "pass")])
    assert [step["result"] for step in read(tmp_path).values()] == ["passed", "interrupted", "not run"]


def test_the_listed_tests_are_divided_into_steps_without_those_of_the_cpus_kernels():
    on_gpu = [f"tests/kernels/test_a.py::test_matmul[triton-{rows}]" for rows in range(8)] + [
        "tests/serve/b.py::test_b"
    ]
    on_cpu = ["tests/kernels/test_a.py::test_matmul[c-1]", "tests/kernels/test_a.py::test_triton_gets_a_cache"]
    found = pytest_steps("\n".join([*on_cpu, *on_gpu, "", "11 tests collected"]))
    cases = [[argument for argument in step.arguments if "::" in argument] for step in found]
    assert cases == [on_gpu[0:8:2], on_gpu[1:8:2], on_gpu[8:]]


def figures_of(capsys):
    lines = [line.removeprefix(steps.FIGURE) for line in capsys.readouterr().out.splitlines()]
    return {figure["name"]: figure["value"] for figure in map(json.loads, lines)}


def assert_complete(figures, batches=BATCHES):
    equal, compared = figures["replies equal in bits, with and without drafts"].split(" of ")
    assert equal == compared != "0"
    assert figures["plain: prefill of 64 tokens, ms"] > 0
    for batch in batches:
        assert figures[f"chain of 3, batch {batch}: round over plain step"] > 0
        assert 0 <= figures[f"chain of 3, batch {batch}: the device's idle share"] < 1


@pytest.mark.slow
def test_a_decoding_step_gives_every_figure(capsys):
    gpu_steps.main(["decoding", "--tiny", "--target", "int8", "--batches", "1", "4"])
    assert_complete(figures := figures_of(capsys), [1, 4])
    assert figures["plain, batch 1: share of memory bandwidth"] > 0


@pytest.mark.slow
def test_a_reply_that_drafts_change_fails_its_step(monkeypatch, capsys):
    generate = gpu_steps.replies_at

    def changed(engine, *arguments):
        replies = generate(engine, *arguments)
        replies[0].logprobs[-1].top[-1] = 0.0 if engine.max_depth else 1.0
        return replies

    monkeypatch.setattr(gpu_steps, "replies_at", changed)
    with pytest.raises(AssertionError, match=r"^chain of 3: 1 of 2 replies differ"):
        gpu_steps.main(["replies", "--tiny", "--target", "hybrid", "--batches", "2"])
    assert figures_of(capsys)["replies equal in bits, with and without drafts"] == "4 of 6"


def make(command, folder, flags):
    variables = [f"GPU_PYTHON={sys.executable}", f"ARGS={flags} --report {folder / 'report.json'}"]
    return subprocess.run(["make", command, *variables], cwd=ROOT, capture_output=True, text=True)


@pytest.mark.extended
@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
def test_a_machine_without_a_gpu_gets_an_error_and_a_report(tmp_path):
    result = make("gpu-check", tmp_path, "")
    assert result.returncode and "torch sees no GPU" in result.stdout
    assert list(read(tmp_path)) == ["machine"]


@pytest.mark.extended
@pytest.mark.parametrize("command", ["gpu-check", "gpu-bench"])
def test_the_whole_command_at_toy_sizes(tmp_path, command):
    result = make(command, tmp_path, "--tiny --time-limit 1800")
    assert result.returncode == 0, result.stdout + result.stderr
    report = read(tmp_path)
    assert all(f"replies, {target}, batches of 32 and 128" in report for target in TARGETS)
    if command == "gpu-check":
        assert "passed" in report["tests/kernels/test_kernels.py::test_place_tree"]["output"][0]
    for target in TARGETS if command == "gpu-bench" else ():
        assert_complete({figure["name"]: figure["value"] for figure in report[f"decoding, {target}"]["figures"]})
