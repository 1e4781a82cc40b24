"""Every ZeRO stage trains on two CPU ranks, with a whole or a sharded target, and with an adapter.

Each launch is slow, so one launch tries several settings. ALL_RANK_SETTINGS=1 tries every combination.
"""

import functools
import itertools
import json
import os

import pytest
import torch
from launching import run_on_two_ranks
from tiny import quick_recipe

from drafthead.base.models.source import ModelSource
from drafthead.heads import load_head
from drafthead.train import train

# Each setting is the ZeRO stage, whether the target is sharded, and whether it is an adapter.
# The extended tests in test_training.py cover ZeRO-2.
SETTINGS = [(3, True, False), (1, True, True), (3, False, True)]
if os.environ.get("ALL_RANK_SETTINGS"):
    SETTINGS = list(itertools.product((0, 1, 2, 3), (False, True), (False, True)))
# A block head samples anchors and tokens, and has parameters that the loss reads directly. Each stage here trains one.
BLOCK_STAGES = (0, 3)
BLOCK_HEAD = {
    "head_type": "dspark", "head.num_layers": 1, "head.block_size": 3, "head.markov_rank": 4,
    "head.draft_vocab_size": 64, "train.num_anchors": 3, "train.sampled_vocab_size": 16, "train.shard_target": False,
}  # fmt: skip

# Adam divides a gradient by its own size plus this. At the default of 1e-8, a gradient that happens to be near zero
# turns the rounding of the ranks' sum into a visible step. A usual gradient here is 1e-4.
ADAM_EPS = 1e-6

EACH_RANK = f"""
import functools, json, os, weakref, torch
from drafthead.train import export, train
from drafthead.train.planning import schedule
from drafthead.train.fitting.loop import Trainer
from drafthead.train.planning.memory import Footprint

fit, evaluate, choose, seen = Trainer.fit, export.evaluate, Footprint.micro_batches, dict()
torch.optim.AdamW.__init__ = functools.partialmethod(torch.optim.AdamW.__init__, eps={ADAM_EPS})

def watched_fit(self, *args):
    model = self.objective.teacher.model
    seen.update(teacher=weakref.ref(model), split=any(hasattr(x, "ds_id") for x in model.parameters()))
    return fit(self, *args)

def watched_evaluate(*args, **options):
    assert seen["teacher"]() is None, "the teacher is still in memory"
    return evaluate(*args, **options)

Trainer.fit, export.evaluate = watched_fit, watched_evaluate
Footprint.micro_batches = lambda *args: choose(*args) + 1  # This happens when memory is short.
schedule.MIN_SAMPLES_TO_ESTIMATE = 1  # The steps that are timed for the estimate must leave no trace.
for settings in json.load(open("settings.json")):
    train(**settings)
    assert seen["split"] == bool(settings["train.shard_target"] and settings["deepspeed.stage"])
"""


@pytest.mark.slow
def test_each_setting_matches_one_process(target, tmp_path, monkeypatch):
    import peft

    adamw = torch.optim.AdamW
    monkeypatch.setattr(adamw, "__init__", functools.partialmethod(adamw.__init__, eps=ADAM_EPS))
    lora = peft.LoraConfig(r=2, lora_alpha=16, target_modules=["v_proj", "down_proj"], init_lora_weights=False)
    peft.get_peft_model(ModelSource(target).load_transformers(torch.float32), lora).save_pretrained(tmp_path / "lora")
    (tmp_path / "a.txt").write_text("\n".join(f"prompt {'x' * index}" for index in range(9)))

    def recipe(name, is_adapter):
        model = str(tmp_path / "lora") if is_adapter else target
        short = {"max_steps": 3, "data.max_new_tokens": 6, "train.optimizer": "adamw", "train.log_every": 1}
        return quick_recipe(model, tmp_path / name, data=str(tmp_path / "a.txt"), **short)

    # DDP comes first, since accelerate leaves DeepSpeed turned on in the environment.
    runs = [recipe(f"block{stage}", False) | BLOCK_HEAD | {"deepspeed.stage": stage} for stage in BLOCK_STAGES]
    runs += [
        recipe(f"stage{stage}-{sharded}-{is_adapter}", is_adapter)
        | {"deepspeed.stage": stage, "train.shard_target": sharded}
        for stage, sharded, is_adapter in SETTINGS
    ]
    (tmp_path / "settings.json").write_text(json.dumps(runs))
    run_on_two_ranks(EACH_RANK, tmp_path)

    def outcome(folder):
        logged = map(json.loads, (tmp_path / folder / "metrics.jsonl").read_text().splitlines())
        first_step = next(metrics for metrics in logged if metrics["step"] == 1)
        return load_head(tmp_path / folder / "head").state_dict(), first_step

    alone = {}
    for is_adapter in (False, True):
        train(**recipe(f"alone-{is_adapter}", is_adapter))
        alone[is_adapter] = outcome(f"alone-{is_adapter}")
    train(**recipe("alone-block", False) | BLOCK_HEAD)
    expected = [outcome("alone-block")] * len(BLOCK_STAGES) + [alone[is_adapter] for _, _, is_adapter in SETTINGS]
    for settings, (expected_weights, expected_metrics) in zip(runs, expected, strict=True):
        weights, metrics = outcome(settings["output"])
        torch.testing.assert_close(weights, expected_weights, atol=2e-5, rtol=0)
        for name in ("train/loss", "train/grad_norm"):
            assert metrics[name] == pytest.approx(expected_metrics[name], rel=1e-4), (name, settings["output"])
