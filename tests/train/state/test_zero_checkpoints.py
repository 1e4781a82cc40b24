"""A run goes on with another number of ranks."""

import functools
import json

import pytest
import torch
from launching import run_on_ranks
from tiny import quick_recipe
from training_runs import metrics, weights

from drafthead.train import train

ADAM_EPS = 1e-6  # tests/train/test_ranks.py says why.
STAGES = (0, 2, 3)  # DDP comes first, since accelerate leaves DeepSpeed turned on in the environment.
EACH_RANK = f"""
import contextlib, functools, json, os, signal, torch
from drafthead.train import train
from drafthead.train.fitting.loop import Trainer

torch.optim.AdamW.__init__ = functools.partialmethod(torch.optim.AdamW.__init__, eps={ADAM_EPS})
step, is_first_launch = Trainer.step, os.environ["WORLD_SIZE"] == "2"

def warned_step(self, index):
    if index == 2 and os.environ["RANK"] == "1":
        os.kill(os.getpid(), signal.SIGUSR1)
    return step(self, index)

Trainer.step = warned_step
for settings in json.load(open("settings.json")):
    with contextlib.suppress(KeyboardInterrupt):
        train(**settings, resume=True)
    if not is_first_launch:  # This loads a checkpoint that was saved after a conversion.
        torch.distributed.barrier()
        train(output=settings["output"], resume=True, num_samples=32)
"""


@pytest.mark.extended
def test_a_run_that_two_ranks_began_is_finished_and_extended_by_three(target, tmp_path, monkeypatch):
    def recipe(name):
        return quick_recipe(target, tmp_path / name, **{"train.optimizer": "adamw", "train.log_every": 1})

    runs = [recipe(f"stage{stage}") | {"deepspeed.stage": stage} for stage in STAGES]
    (tmp_path / "settings.json").write_text(json.dumps(runs))
    run_on_ranks(2, EACH_RANK, tmp_path)
    assert [path.name for path in tmp_path.glob("stage*/checkpoints/*")] == ["step-000000003"] * len(STAGES)
    run_on_ranks(3, EACH_RANK, tmp_path)

    adamw = torch.optim.AdamW
    monkeypatch.setattr(adamw, "__init__", functools.partialmethod(adamw.__init__, eps=ADAM_EPS))
    train(**recipe("alone"))
    train(output=tmp_path / "alone", resume=True, num_samples=32)

    def losses(folder):
        return [row["train/loss"] for row in metrics(folder) if "train/loss" in row]

    for settings in runs:
        assert losses(settings["output"]) == pytest.approx(losses(tmp_path / "alone"), rel=1e-4)
        torch.testing.assert_close(weights(settings["output"]), weights(tmp_path / "alone"), atol=2e-5, rtol=0)
