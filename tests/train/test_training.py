"""Whole training runs, started in the ways that users start them."""

import json
import os
import signal
from collections import Counter

import pytest
import torch
from launching import run_on_two_ranks
from rigs import engine
from tiny import make_target, quick_recipe
from training_runs import after_step, metrics, weights

from drafthead.base.models.source import ModelSource
from drafthead.base.stats import HeldOutStats
from drafthead.heads import UserError, export_head, load_head
from drafthead.serve import SamplingParams
from drafthead.train import train
from drafthead.train.fitting.loop import Trainer

ADAMW = {"train.optimizer": "adamw", "train.batch_size": 5, "train.save_every": 3}


@pytest.mark.parametrize("kind", ["eagle3", "eagle", "medusa"])
def test_each_head_type_learns_and_exports(trained, tmp_path, kind):
    run = trained(kind)
    losses = [row["train/loss"] for row in metrics(run.head_path.parent) if "train/loss" in row]
    assert losses[-1] < 0.9 * losses[0]
    assert run.report.passed
    files = {"config.json", "model.safetensors", "README.md", "training_facts.json"}
    assert {path.name for path in run.head_path.iterdir()} == files
    assert export_head(run.head_path, "vllm", tmp_path / "out").startswith("vllm serve")


def test_the_best_held_out_step_is_exported(target, tmp_path, monkeypatch):
    accepted, seen = iter([3, 1, 1, 1, 3, 2, 2]), {}
    monkeypatch.setattr(Trainer, "acceptance", lambda _: HeldOutStats(Counter({next(accepted): 1}), max_depth=3))
    after_step(monkeypatch, 4, lambda trainer: seen.update(trainer.weights()))
    head = load_head(train(**quick_recipe(target, tmp_path)).head_path)
    torch.testing.assert_close(head.state_dict(), seen, atol=0, rtol=0)
    assert head.config.acceptance_length == 4


@pytest.mark.slow
def test_every_weight_moves_with_a_16_bit_target(target, tmp_path):
    for name, steps in (("start", 0), ("end", 6)):
        train(**quick_recipe(target, tmp_path / name, max_steps=steps, dtype="bfloat16"))
    start, end = weights(tmp_path / "start"), weights(tmp_path / "end")
    assert [name for name in start if torch.equal(start[name], end[name])] == ["token_ids"]
    assert end["norm.weight"].dtype == torch.float32


@pytest.mark.slow
def test_a_warm_start_may_keep_its_vocabulary(target, tmp_path):
    first = train(**quick_recipe(target, tmp_path / "first") | {"head.draft_vocab_size": 50})
    warm = {"head.init_from": tmp_path / "published", "head.extend_vocab": False}
    export_head(first.head_path, "speculators", tmp_path / "published")
    tuned = make_target(tmp_path / "tuned", seed=1)
    second = train(**quick_recipe(tuned, tmp_path / "second", max_steps=0) | warm)
    torch.testing.assert_close(weights(tmp_path / "second"), weights(tmp_path / "first"), atol=0, rtol=0)
    assert load_head(second.head_path).config.target == tuned
    with pytest.raises(UserError, match="is eagle3"):
        train(target=tuned, output=tmp_path / "third", head={"type": "medusa", "init_from": first.head_path})


@pytest.mark.slow
def test_a_lora_adapter_is_a_target(target, tmp_path):
    import peft

    config = peft.LoraConfig(r=2, lora_alpha=16, target_modules=["v_proj", "down_proj"], init_lora_weights=False)
    model = peft.get_peft_model(ModelSource(target).load_transformers(torch.float32), config)
    model.save_pretrained(tmp_path / "adapter")
    run = train(**quick_recipe(str(tmp_path / "adapter"), tmp_path / "run"))
    expected = model.generate(input_ids=torch.tensor([[5, 6]]), max_new_tokens=12, do_sample=False)[0, 2:].tolist()
    params = SamplingParams(temperature=0, max_tokens=12)
    assert engine(None, run.head_path, num_speculative_tokens=2).generate([5, 6], params)[0].token_ids == expected
    assert engine(target).generate([5, 6], params)[0].token_ids != expected


def test_wandb_gets_one_offline_run_across_a_resume(target, tmp_path, monkeypatch, capfd):
    monkeypatch.delenv("WANDB_MODE")
    monkeypatch.delenv("WANDB_API_KEY", raising=False)
    for name in ("NETRC", "WANDB_DATA_DIR", "WANDB_CACHE_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.setenv("WANDB_MODE", "offline")
    settings = quick_recipe(target, tmp_path / "run") | {
        "wandb.mode": "auto",
        "wandb.artifact": True,
        "train.log_every": 1,
    }
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        after_step(patch, 3, lambda _: os.kill(os.getpid(), signal.SIGINT))
        train(**settings)
    train(**settings, resume=True)
    files = list((tmp_path / "run/wandb").glob("offline-run-*/*.wandb"))
    assert {file.name for file in files} == {f"run-{json.loads((tmp_path / 'run/run.json').read_text())['id']}.wandb"}
    logged = b"".join(file.read_bytes() for file in files)
    keys = [
        "unroll_steps",
        "train/loss",
        "train/accuracy_2",
        "train/tokens_per_second",
        "heldout/acceptance_length",
        "eval/passed",
        "eval/prompts",
    ]
    assert all(key.encode() in logged for key in [*keys, "model.safetensors"])
    assert "less than the current step" not in capfd.readouterr().err


@pytest.mark.extended  # test_ranks.py also trains under DDP and ZeRO, but does not stop and resume.
@pytest.mark.parametrize(
    "mode",
    [
        {},
        {"deepspeed.stage": 2, "train.gradient_accumulation_steps": 2},
        {"deepspeed.stage": 3, "train.shard_target": True},
    ],
    ids=["ddp", "zero2", "zero3"],
)
def test_two_ranks_match_one(target, tmp_path, mode):
    """Each rank is stopped and resumed once, and reports which examples it loaded."""
    (tmp_path / "a.txt").write_text("\n".join(f"prompt {'x' * index}" for index in range(23)))
    settings = quick_recipe(target, tmp_path / "two", data=str(tmp_path / "a.txt")) | ADAMW
    train(**settings | {"output": tmp_path / "one"})
    script = f"""
import json, os, signal
from drafthead.train import train
from drafthead.train.data.batches import Batches
load, seen, rank = Batches.load, [], os.environ["RANK"]
def spy(self, indices, step=None):
    if step is not None:  # Held-out rows are loaded without a step, and by every rank.
        seen.append(indices)
    if step == 1 and rank == "1":
        os.kill(os.getpid(), signal.SIGTERM)
    return load(self, indices, step or 0)
Batches.load = spy
try:
    train(**{settings | mode!r})
except KeyboardInterrupt:
    open(f"seen{{rank}}.json", "w").write(json.dumps(seen))
train(**{settings | mode!r}, resume=True)
"""
    run_on_two_ranks(script, tmp_path)
    first, second = (
        {index for batch in json.loads((tmp_path / f"seen{rank}.json").read_text()) for index in batch} for rank in "01"
    )
    assert first and second and not first & second
    torch.testing.assert_close(weights(tmp_path / "two"), weights(tmp_path / "one"), atol=2e-5, rtol=0)
    two, one = (metrics(tmp_path / name)[1] for name in ("two", "one"))  # The first row is step 0 of the curve.
    assert two["train/loss"] == pytest.approx(one["train/loss"], rel=1e-4)
