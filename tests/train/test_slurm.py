"""The shipped Slurm scripts, under a real Slurm with two nodes on this machine. `pytest --extended` runs these."""

import os
import re
import sys
from pathlib import Path

import pytest
import torch
from local_slurm import local_slurm, wait_for, why_slurm_cannot_run
from paths import ROOT
from training_runs import metrics, weights

from drafthead.train import train

pytestmark = pytest.mark.extended
GENERATE, TRAIN = (ROOT / "recipes/slurm" / name for name in ("generate.sbatch", "train.sbatch"))
PATH = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
TEXT = ["--num-samples", "48", "data.max_new_tokens=16", "data.self_prompt_tokens=6"]
STEPS = 300
TRAINING = [
    "--max-steps", STEPS, "train.batch_size=4", "train.unroll_steps=1", "train.log_every=1", "wandb.mode=disabled",
    "eval.num_prompts=1", "eval.max_tokens=6",
]  # fmt: skip

# This takes the place of train-head and torchrun, and like them it needs a moment to save after a signal.
STAND_IN = """#!/bin/bash
trap 'trap "" USR1 TERM; sleep 1; touch saved; exit {stopped_status}' USR1 TERM
[[ -e saved ]] && exit 0
[[ $* == *failure && $SLURM_NODEID == 0 ]] && sleep 1 && exit 2
touch "started$SLURM_NODEID"
while :; do sleep 0.2; done
"""


@pytest.fixture(scope="module")
def slurm():
    if reason := why_slurm_cannot_run():
        pytest.skip(f"Slurm cannot run: {reason}")
    with local_slurm() as started:
        yield started


def preempt(slurm, folder):
    slurm.submit(folder, "--partition=urgent", "--nodes=2", "--exclusive", "--wrap=true")


def log_in(folder):
    return "".join(path.read_text() for path in folder.glob("drafthead-*.log"))


@pytest.mark.parametrize(
    ("event", "end", "restarts"),
    [
        ("scancel --signal=USR1 --batch", "COMPLETED", 1),
        ("scancel --signal=USR1", "COMPLETED", 1),
        ("preemption", "COMPLETED", 1),
        ("scancel", "CANCELLED", 0),
        ("failure", "FAILED", 0),
    ],
)
@pytest.mark.parametrize("script", [GENERATE, TRAIN], ids=lambda script: script.stem)
def test_only_a_warning_or_a_preemption_requeues_a_job(slurm, tmp_path, script, event, end, restarts):
    for name, status in (("train-head", 130), ("torchrun", 1)):
        (tmp_path / name).write_text(STAND_IN.format(stopped_status=status))
        (tmp_path / name).chmod(0o755)
    array, nodes = (["--array=0"], 1) if script == GENERATE else ([], 2)
    job = slurm.submit(tmp_path, *array, "--partition=graceful", script, event, PATH=f"{tmp_path}{os.pathsep}{PATH}")
    if event != "failure":
        wait_for(lambda: len(list(tmp_path.glob("started*"))) == nodes, 60)
        if event == "preemption":
            preempt(slurm, tmp_path)
        else:
            slurm.run(*event.split(), job)
        wait_for((tmp_path / "saved").exists, 60)
    if restarts:  # The script ends a moment before Slurm shows its job as pending.
        wait_for(lambda: slurm.restarts(job), 60, pause=1)
    assert (slurm.wait_for_end(job), slurm.restarts(job)) == ({end}, restarts), log_in(tmp_path)


def test_training_that_is_warned_and_twice_preempted_gives_the_weights_of_an_unbroken_run(slurm, target, tmp_path):
    array = slurm.submit(tmp_path, "--array=0-1", GENERATE, "--target", target, "--output", "text", *TEXT, PATH=PATH)

    def submit(name):
        arguments = ["--target", target, "--data", "text", "--output", name, *TRAINING]
        return slurm.submit(tmp_path, f"--dependency=afterok:{array}", TRAIN, *arguments, PATH=PATH)

    def step():
        """Return the last step that was logged. The job must not have ended, or the test would wait for ever."""
        assert not slurm.states(job) & {"FAILED", "COMPLETED"}, log_in(tmp_path)
        file = tmp_path / "broken/metrics.jsonl"
        return max(map(int, re.findall(r'"step": (\d+),', file.read_text() if file.exists() else "")), default=0)

    job, stops = submit("broken"), [0]
    assert slurm.wait_for_end(array) == {"COMPLETED"}, log_in(tmp_path)
    for event in ("warning", "preemption", "preemption"):
        wait_for(lambda: step() > stops[-1], pause=0.5)
        if event == "warning":
            slurm.run("scancel", "--signal=USR1", "--batch", job)  # This is what the script's --signal asks for.
        else:
            preempt(slurm, tmp_path)
        wait_for(lambda: slurm.restarts(job) == len(stops) and slurm.states(job) != {"COMPLETING"}, pause=1)
        (checkpoint,) = (tmp_path / "broken/checkpoints").iterdir()
        stops.append(int(checkpoint.name.removeprefix("step-")))
        assert stops[-2] < stops[-1] == step() < STEPS, log_in(tmp_path)  # No step was lost.
    assert slurm.wait_for_end(job) == slurm.wait_for_end(submit("unbroken")) == {"COMPLETED"}, log_in(tmp_path)

    broken, unbroken = tmp_path / "broken", tmp_path / "unbroken"
    torch.testing.assert_close(weights(broken), weights(unbroken), atol=0, rtol=0)
    losses = [[row["train/loss"] for row in metrics(run) if "train/loss" in row] for run in (broken, unbroken)]
    assert losses[0] == losses[1] and len(losses[0]) == STEPS
    assert train(output=broken, resume=True).report.passed
