"""Reads what a training run has stored, and interrupts one."""

import json
import os
import signal
from pathlib import Path

import pytest

from drafthead.heads import load_head
from drafthead.train import train
from drafthead.train.fitting.loop import Trainer


def weights(run):
    return load_head(Path(run) / "head").state_dict()


def metrics(run):
    return [json.loads(line) for line in (Path(run) / "metrics.jsonl").read_text().splitlines()]


def after_step(monkeypatch, number, action):
    step = Trainer.step

    def hooked(self, index):
        result = step(self, index)
        if index + 1 == number:
            action(self)
        return result

    monkeypatch.setattr(Trainer, "step", hooked)


def train_until(step, **settings):
    """Start a run, and stop it as Ctrl-C does."""
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        after_step(patch, step, lambda _: os.kill(os.getpid(), signal.SIGINT))
        train(**settings)
