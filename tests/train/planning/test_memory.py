"""Checks, without a GPU, how training would use one: its memory, its devices and its attention backend."""

import gc
import re
import weakref
from unittest import mock

import accelerate
import datasets
import pytest
import torch
import torch.fx.experimental._config as fx_config
import torch.nn.functional as F
from accelerate.state import AcceleratorState
from step_memory import (
    LLAMA_8B,
    META,
    QWEN3_8B,
    PeakBytes,
    allocated_bytes,
    plan_on_a_gpu,
    reading_no_positions,
    tensors_in,
)
from tiny import NEW_KINDS, make_head, quick_recipe
from torch.utils._python_dispatch import TorchDispatchMode

from drafthead.base.errors import run_command
from drafthead.base.models.architecture import matrices
from drafthead.base.models.source import ModelSource
from drafthead.heads import UserError, load_head
from drafthead.heads.modules import build_head
from drafthead.train import export as ending
from drafthead.train import ranks, train
from drafthead.train.data.batches import Batches
from drafthead.train.data.corpus import Corpus
from drafthead.train.data.examples import REPLY
from drafthead.train.fitting.loop import Trainer
from drafthead.train.fitting.new_head import new_config
from drafthead.train.objectives import OBJECTIVES, build_objective
from drafthead.train.planning.memory import GIB, estimate_footprint
from drafthead.train.planning.plan import make_plan
from drafthead.train.planning.smaller_settings import ways_to_save_memory
from drafthead.train.recipe_reader import load_recipe
from drafthead.train.teacher.features import FeatureCache
from drafthead.train.teacher.transformers_model import TeacherModel

GPU, PARAMETERS_8B = torch.device("cuda"), 8_030_261_248
CARD_24_GB = int(0.97 * 22.5 * GIB)  # what `free_memory` allows on the smallest of these cards


class OneDevice(TorchDispatchMode):
    """Refuses an operation on tensors of two devices, as a GPU would. Copies and scalars are allowed."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        devices = {tensor.device for tensor in tensors_in(args, kwargs) if tensor.ndim or not tensor.is_cpu}
        assert len(devices) <= 1 or function is torch.ops.aten.copy_.default, f"{function} mixes devices"
        return function(*args, **kwargs or {})


@pytest.fixture
def meta_trainer(target, monkeypatch):
    """Return a function that builds a trainer whose teacher, head, batches and optimizers are on the meta device."""
    monkeypatch.setattr(TeacherModel, "_measure_logit_scaling", lambda _: (2.0, 0.0))
    adamw = torch.optim.AdamW  # whose fused kernel refuses the meta device
    monkeypatch.setattr(torch.optim, "AdamW", lambda *args, **options: adamw(*args, **options | {"fused": False}))

    def build(kind, **settings):
        recipe = load_recipe(None, {"target": target} | settings)
        teacher = TeacherModel(ModelSource(target).load_transformers(torch.float32).to(META), META)
        head = make_head(kind).requires_grad_().to(META)
        rows = [{"tokens": [5] * length, "marks": [REPLY] * length, "length": length} for length in (7, 9, 8, 6)]
        batches = Batches(datasets.Dataset.from_list(rows), FeatureCache(teacher, head.config.taps_for(3)), 1, 3, 0)
        AcceleratorState._reset_state(reset_partial_state=True)
        accelerator = accelerate.Accelerator(cpu=True, device_placement=False, gradient_accumulation_steps=2)
        return Trainer(accelerator, recipe, build_objective(head, teacher, recipe.train), batches)

    with fx_config.patch(meta_nonzero_assume_all_nonzero=True), reading_no_positions():
        yield build
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["ce", "lk"])
@pytest.mark.parametrize("kind", NEW_KINDS)
def test_a_step_stays_on_its_device(meta_trainer, kind, loss):
    trainer = meta_trainer(kind, **{"train.loss": loss})
    with OneDevice():
        update = trainer.update(trainer.batches.indices(0), 1.0)
        drafts = trainer.model(trainer.batches.load([0, 1]), depth=2)
    assert {tensor.device for tensor in (*vars(update).values(), drafts)} == {META}
    stepped = [parameter for optimizer in trainer.optimizers for parameter in optimizer.state]
    assert len(stepped) == len(list(trainer.objective.parameters()))


def test_a_stray_cpu_tensor_fails_that_check(meta_trainer, monkeypatch):
    trainer = meta_trainer("eagle3")
    monkeypatch.setattr(trainer.objective, "_angles_for", lambda length: torch.ones(length, 1, 2, 8))
    with OneDevice(), pytest.raises(AssertionError, match="mixes devices"):
        trainer.update(trainer.batches.indices(0), 1.0)


def footprint_at_8b(recipe, **options):
    head = new_config(recipe.head, LLAMA_8B)
    return estimate_footprint(recipe, head, LLAMA_8B, PARAMETERS_8B, torch.bfloat16, GPU, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "examples"),
    [
        ({}, 1),
        ({}, 16),
        ({"train.unroll_steps": 5, "train.loss": "lk", "train.optimizer": "adamw"}, 4),
        ({"head.type": "eagle"}, 8),
        ({"head.type": "medusa"}, 16),
        ({"head.type": "dflash"}, 2),
    ],
)
def test_the_estimate_bounds_a_step_at_8b(settings, examples):
    recipe = load_recipe(None, {"target": "8B"} | settings)
    footprint = footprint_at_8b(recipe)
    estimate = footprint.total(2048, examples) - footprint.target
    allocated = allocated_bytes(recipe, LLAMA_8B, examples, 2048)
    assert allocated <= estimate <= 1.35 * allocated


@pytest.mark.slow
@pytest.mark.parametrize("target", [QWEN3_8B, LLAMA_8B], ids=["qwen3", "llama"])
def test_the_default_head_for_an_8b_trains_on_a_24_gb_card(target, tmp_path):
    plan = plan_on_a_gpu(tmp_path, target, has_data=True)  # Self-prompted examples are shorter.
    assert plan.step_layout(1, plan.longest_example, CARD_24_GB) == (16, True)
    footprint = plan.footprint(low_memory=True)
    allocated = footprint.target + allocated_bytes(plan.recipe, target, 1, plan.longest_example, low_memory=True)
    assert allocated <= footprint.total(plan.longest_example) <= CARD_24_GB


@pytest.mark.parametrize("recipe", ["qwen3-8b-dflash", pytest.param("qwen3-8b-dspark", marks=pytest.mark.extended)])
def test_a_recipe_that_is_too_large_prints_settings_that_fit(recipe, tmp_path):
    advice = ways_to_save_memory(plan_on_a_gpu(tmp_path, QWEN3_8B, recipe), 1, CARD_24_GB, has_weights=False)
    suggestions = re.findall("if you add: (.*)", advice)
    assert len(suggestions) == 2
    for words in suggestions:
        plan = plan_on_a_gpu(tmp_path, QWEN3_8B, recipe, **dict(word.split("=") for word in words.split()))
        assert plan.footprint(low_memory=True).total(plan.longest_example) <= CARD_24_GB


@pytest.mark.parametrize("kind", ["eagle3", "eagle"])
def test_low_memory_mode_lowers_a_real_steps_peak_and_keeps_its_bits(target, kind):
    recipe = load_recipe(None, {"target": target, "head.type": kind, "train.batch_size": 2})
    source, cpu, length = ModelSource(target), torch.device("cpu"), 200
    teacher, config = TeacherModel.load(source, torch.float32, cpu), new_config(recipe.head, source.text_config)
    tokens = torch.randint(100, (3, length), generator=torch.Generator().manual_seed(0)).tolist()
    rows = datasets.Dataset.from_list([{"tokens": row, "marks": [REPLY] * length, "length": length} for row in tokens])
    batches = Batches(rows, FeatureCache(teacher, config.taps_for(3)), 1, 2, 0)
    peaks, heads = [], []
    for low_memory in (False, True):
        torch.manual_seed(0)
        with PeakBytes() as memory:
            head = build_head(config)
            for parameter in head.parameters():
                torch.nn.init.normal_(parameter, std=0.1)
            objective = build_objective(head, teacher, recipe.train, low_memory)
            trainer = Trainer(ranks.start_accelerator(recipe, torch.float32), recipe, objective, batches)
            for _ in range(2):
                trainer.update([0, 1], 1.0)
        footprint = estimate_footprint(recipe, config, source.text_config, 0, torch.float32, cpu, low_memory=low_memory)
        assert memory.peak <= footprint.total(length, 2)
        peaks.append(memory.peak)
        heads.append(head.state_dict())
    assert peaks[1] < 0.8 * peaks[0]
    torch.testing.assert_close(*heads, atol=0, rtol=0)


@pytest.mark.parametrize("quantization", ["int8", "fp8", "q4_0"])
def test_a_narrow_teacher_gives_the_same_features_without_its_wide_matrices(target, quantization):
    source, tokens = ModelSource(target, quantization=quantization), torch.arange(20)[None]
    wide, narrow = (TeacherModel.load(source, torch.float32, tokens.device, narrow=each) for each in (False, True))
    for _ in range(2):
        torch.testing.assert_close(narrow.features(tokens, [1, 2]), wide.features(tokens, [1, 2]), atol=0, rtol=0)
    assert {matrix.parameter.untyped_storage().nbytes() for matrix in matrices(narrow.model.model)} == {4}


def test_larger_cards_take_as_many_examples_at_once_as_fit():
    recipe = load_recipe(None, {"target": "8B"})
    footprint = footprint_at_8b(recipe)
    with pytest.raises(UserError, match=r"16\.0 GiB is free: 15\.0 for 8B"):
        footprint.check_fits(16 * GIB, 650, "8B")
    for free in (38 * GIB, 46 * GIB, 77 * GIB):
        footprint.check_fits(free, 2048, "8B")
        parts = footprint.micro_batches(free, 16, 2048)
        assert footprint.total(-(-16 // parts) * 2048) <= free
        assert parts == 1 or footprint.total(-(-16 // (parts - 1)) * 2048) > free
    assert footprint.micro_batches(46 * GIB, 16, 2048) > 1
    sharded = load_recipe(None, {"target": "8B", "deepspeed.stage": 3})
    footprint_at_8b(sharded, ranks=4, target_shards=4).check_fits(23 * GIB, 2048, "8B")


def test_a_run_that_cannot_fit_is_refused_before_it_generates(target, tmp_path, monkeypatch):
    settings = quick_recipe(target, tmp_path / "run")
    plan = make_plan(load_recipe(None, settings))
    monkeypatch.setattr(ranks, "free_memory", lambda _: plan.footprint(low_memory=True).total(plan.longest_example) - 1)
    monkeypatch.setattr(Corpus, "write", None)
    with pytest.raises(UserError, match=r"(?s)training needs about.*if you add: head\."):
        train(**settings)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_a_small_memory_cuts_the_batch_and_keeps_the_result(target, tmp_path, monkeypatch):
    settings = quick_recipe(target, tmp_path / "whole", **{"train.optimizer": "adamw", "train.feature_cache_gb": 1})
    settings |= {"max_steps": 8, "data.cache_dir": str(tmp_path / "data")}
    sizes, forward = [], OBJECTIVES["eagle3"].score

    def recording(self, batch, total_weights):
        sizes.append(len(batch.tokens))
        return forward(self, batch, total_weights)

    monkeypatch.setattr(OBJECTIVES["eagle3"], "score", recording)
    whole = train(**settings)
    assert max(sizes) == 4

    sizes.clear()
    plan = make_plan(load_recipe(None, settings))
    monkeypatch.setattr(ranks, "free_memory", lambda _: plan.footprint().total(plan.longest_example))
    monkeypatch.setattr(FeatureCache, "fill", None)  # there is no room for them
    cut = train(**settings | {"output": tmp_path / "cut"})
    assert max(sizes) == 1
    found, expected = (load_head(result.head_path).state_dict() for result in (cut, whole))
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=0)

    monkeypatch.setattr(ranks, "free_memory", lambda _: 0)  # a finished run needs none
    assert train(**settings, resume=True) == whole


def allocate_too_much(*_):
    torch.empty(2**60, dtype=torch.uint8)


def test_a_failed_allocation_gets_a_plain_error(target, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(Trainer, "update", allocate_too_much)
    with pytest.raises(UserError, match=r"ran out of memory.*gradient_accumulation_steps above 1"):
        train(**quick_recipe(target, tmp_path, num_samples=4))

    monkeypatch.setattr("drafthead.base.errors.logging", mock.Mock())  # a command would take over the logger
    with pytest.raises(SystemExit, match="2"):
        run_command(allocate_too_much)
    assert "error: out of memory" in capsys.readouterr().err
    with pytest.raises(RuntimeError, match="size"):
        run_command(lambda: torch.ones(2) + torch.ones(3))


def test_training_is_collected_before_the_evaluation(target, tmp_path, monkeypatch):
    """Under mixed precision, as on a GPU, accelerate leaves the model in a reference cycle."""
    held, alive, fit, accelerator = {}, {}, Trainer.fit, accelerate.Accelerator

    def watched_fit(self, *args):
        objective, optimizer = self.objective, self.optimizers[0].optimizer
        parts = {"teacher": objective.teacher.model, "head": objective.head, "optimizer": optimizer}
        held.update({name: weakref.ref(part) for name, part in parts.items()})
        return fit(self, *args)

    def look(*_, **__):
        alive.update({name: reference() is not None for name, reference in held.items()})
        raise KeyboardInterrupt

    monkeypatch.setattr(
        accelerate, "Accelerator", lambda **options: accelerator(**options | {"mixed_precision": "bf16"})
    )
    monkeypatch.setattr(Trainer, "fit", watched_fit)
    monkeypatch.setattr(ending, "evaluate", look)
    gc.disable()
    try:
        with pytest.raises(KeyboardInterrupt):
            train(**quick_recipe(target, tmp_path, dtype="bfloat16", max_steps=1, num_samples=4))
    finally:
        gc.enable()
    assert alive == {"teacher": False, "head": False, "optimizer": False}


def test_no_attention_in_training_may_use_cudnn(target, tmp_path, monkeypatch):
    """A sharded target's replies come from transformers, so this covers generation too."""
    allowed, attend = [], F.scaled_dot_product_attention

    def recording(q, *args, **options):
        allowed.append((q.requires_grad, torch.backends.cuda.cudnn_sdp_enabled()))
        return attend(q, *args, **options)

    monkeypatch.setattr(F, "scaled_dot_product_attention", recording)
    train(**quick_recipe(target, tmp_path / "run", max_steps=1, num_samples=4, **{"train.shard_target": True}))
    assert set(allowed) == {(False, False), (True, False)}
    assert torch.backends.cuda.cudnn_sdp_enabled()
