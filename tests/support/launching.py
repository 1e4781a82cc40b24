"""Runs a script on several CPU ranks."""

import os
import subprocess
import sys


def run_on_two_ranks(script, folder):
    run_on_ranks(2, script, folder)


def run_on_ranks(ranks, script, folder):
    (folder / "each_rank.py").write_text(script)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command = [*torchrun, "--nproc-per-node", str(ranks), "each_rank.py"]
    without_gpus = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(command, cwd=folder, env=without_gpus, capture_output=True, text=True, timeout=500)
    assert result.returncode == 0, result.stderr[-6000:]
