"""Checks, without a GPU, how training would use one: its memory, its devices and its attention backend."""

import functools
import gc
import weakref
from unittest import mock

import accelerate
import datasets
import pytest
import torch
import torch.fx.experimental._config as fx_config
import torch.nn.functional as F
from accelerate.state import AcceleratorState
from tiny import make_head, quick_recipe
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForCausalLM, LlamaConfig

from drafthead.base.errors import run_command
from drafthead.base.models.source import ModelSource
from drafthead.heads import UserError, load_head
from drafthead.heads.modules import build_head
from drafthead.train import export as ending
from drafthead.train import ranks, train
from drafthead.train.data.batches import Batches, TrainBatch
from drafthead.train.data.corpus import Corpus
from drafthead.train.data.examples import REPLY
from drafthead.train.fitting.loop import Trainer
from drafthead.train.fitting.new_head import new_config
from drafthead.train.fitting.optimizers import build_optimizers
from drafthead.train.objectives import OBJECTIVES, build_objective, chunked_loss
from drafthead.train.planning.memory import GIB, estimate_footprint
from drafthead.train.planning.plan import make_plan
from drafthead.train.recipe_reader import load_recipe
from drafthead.train.teacher.features import FeatureCache
from drafthead.train.teacher.transformers_model import TeacherModel

META, GPU = torch.device("meta"), torch.device("cuda")
LLAMA_8B = LlamaConfig(
    hidden_size=4096, intermediate_size=14336, num_attention_heads=32, num_key_value_heads=8, vocab_size=128256
)
PARAMETERS_8B = 8_030_261_248


def tensors_in(*trees):
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, torch.Tensor)]


class OneDevice(TorchDispatchMode):
    """Refuses an operation on tensors of two devices, as a GPU would. Copies and scalars are allowed."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        devices = {tensor.device for tensor in tensors_in(args, kwargs) if tensor.ndim or not tensor.is_cpu}
        assert len(devices) <= 1 or function is torch.ops.aten.copy_.default, f"{function} mixes devices"
        return function(*args, **kwargs or {})


def read_no_positions(monkeypatch):
    """transformers reads the positions on the host to look for packed sequences, which a meta tensor cannot give."""
    monkeypatch.setattr("transformers.masking_utils.find_packed_sequence_indices", lambda _: None)


@pytest.fixture
def meta_trainer(target, monkeypatch):
    """Return a function that builds a trainer whose teacher, head, batches and optimizers are on the meta device."""
    read_no_positions(monkeypatch)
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

    with fx_config.patch(meta_nonzero_assume_all_nonzero=True):
        yield build
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["ce", "lk"])
@pytest.mark.parametrize("kind", OBJECTIVES)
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


class PeakBytes(TorchDispatchMode):
    """Records the peak of the bytes held by the tensors that are created inside it."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = {}, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        given = {id(tensor.untyped_storage()) for tensor in tensors_in(args, kwargs)}
        for storage in (tensor.untyped_storage() for tensor in tensors_in(result)):
            if id(storage) not in given and id(storage) not in self.live:
                self.live[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, id(storage))
        self.peak = max(self.peak, sum(self.live.values()))
        return result


def head_for_8b(recipe):
    return new_config(recipe.head, LLAMA_8B)


def footprint_at_8b(recipe, dtype=torch.bfloat16, **options):
    return estimate_footprint(recipe, head_for_8b(recipe), LLAMA_8B, PARAMETERS_8B, dtype, GPU, **options)


def allocated_at_8b(recipe, examples, length, monkeypatch, dtype=torch.bfloat16):
    """Measure the peak bytes of a second micro-batch, on tensors without data. The target's weights do not count."""
    # Every chunk of the loss allocates the same, so two chunks of a GPU's size stand for all of them.
    monkeypatch.setattr(chunked_loss, "LOGITS_AT_ONCE", 16 * chunked_loss.LOGITS_AT_ONCE)
    monkeypatch.setattr(chunked_loss, "range", lambda *bounds: range(*bounds)[:2], raising=False)
    monkeypatch.setattr(torch.Tensor, "nonzero", lambda x, as_tuple: (torch.empty(x.numel(), dtype=torch.long),) * 2)
    read_no_positions(monkeypatch)
    config = head_for_8b(recipe)
    with FakeTensorMode(allow_non_fake_inputs=True):
        teacher = TeacherModel.__new__(TeacherModel)
        matrix = torch.empty(128256, 4096, dtype=dtype)
        vars(teacher).update(device=matrix.device, embedding=matrix, weight=matrix, bias=None, _cap=0, logit_scale=1)
        with PeakBytes() as memory:
            objective = build_objective(build_head(config), teacher, recipe.train)
            optimizers = [optimizer for optimizer, _ in build_optimizers(objective.head, recipe, dtype)]
            for parameter in objective.parameters():
                parameter.grad = torch.zeros_like(parameter)
            for optimizer in optimizers:
                optimizer.step()
            resident = sum(memory.live.values())
            tokens = torch.empty(examples, length, dtype=torch.long)
            features = torch.empty(examples, length, len(config.taps_for(32)) * 4096, dtype=dtype)
            batch = TrainBatch(tokens, tokens, features, torch.empty(examples, length, 4096, dtype=dtype))
            with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16):
                loss, _ = objective(batch, torch.empty(objective.depth))
            loss.backward()
    return max(memory.peak, resident + examples * teacher_pass_at_8b(length))


@functools.cache
def teacher_pass_at_8b(length):
    with META:
        model = AutoModelForCausalLM.from_config(LLAMA_8B, dtype=torch.bfloat16)
    # The meta device has no fused attention, which allocates only its result.
    fused = mock.patch.object(F, "scaled_dot_product_attention", lambda q, *_, **__: torch.empty_like(q))
    with fused, torch.no_grad(), PeakBytes() as memory:
        model.model(torch.empty(1, length, dtype=torch.long, device=META), output_hidden_states=True, use_cache=False)
    return memory.peak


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
def test_the_estimate_bounds_a_step_at_8b(settings, examples, monkeypatch):
    recipe = load_recipe(None, {"target": "8B"} | settings)
    footprint = footprint_at_8b(recipe)
    estimate = footprint.total(2048, examples) - footprint.target
    allocated = allocated_at_8b(recipe, examples, 2048, monkeypatch)
    assert allocated <= estimate <= 1.35 * allocated


def test_which_cards_train_an_8b_head():
    recipe = load_recipe(None, {"target": "8B"})
    footprint = footprint_at_8b(recipe)
    with pytest.raises(UserError, match=r"23\.0 GiB is free: 15\.0 for 8B"):
        footprint.check_fits(23 * GIB, 650, "8B")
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
    monkeypatch.setattr(ranks, "free_memory", lambda _: plan.footprint().total(plan.longest_example) - 1)
    monkeypatch.setattr(Corpus, "write", None)
    with pytest.raises(UserError, match=r"(?s)training needs about.*data\.max_length"):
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
