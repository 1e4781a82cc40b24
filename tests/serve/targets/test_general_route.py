"""How the general route loads: a layer at a time, with fused modules, and within the memory that is free."""

import importlib
import json
import shutil
import sys
import types

import pytest
import torch
from families import make_family
from rigs import assert_same, engine, executor_of, target_of
from safetensors.torch import load_file, save_file
from tiny import make_head, random_prompts

from drafthead.base.models.deferred import DeferredTensor
from drafthead.base.models.state_dicts import LazyTensor
from drafthead.serve import SamplingParams
from drafthead.serve.execution import cache
from drafthead.serve.targets.general import fusions
from drafthead.serve.targets.general.inspection import ModelTrace, _pytorch_version_of
from drafthead.serve.targets.general.packing import Packer

PARAMS, PROMPTS = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logprobs=1), random_prompts(4, 9, 40)
QUICK = {"dtype": "float32", "num_speculative_tokens": 0, "enforce_eager": True}


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return make_family(tmp_path_factory.mktemp("hybrid"), "qwen3_5_moe_text")


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    return make_family(tmp_path_factory.mktemp("moe"), "qwen3_moe", mlp_only_layers=[1], attention_bias=True)


@pytest.mark.parametrize("model", ["moe", "hybrid"])
def test_fused_modules_change_no_bits(request, model, caplog):
    folder = request.getfixturevalue(model)
    fused, unfused = (engine(folder, model_impl=name, **QUICK) for name in ("auto", "transformers"))
    assert ["forward" in vars(target_of(each).layers[0]) for each in (fused, unfused)] == [True, False]
    assert_same(fused.generate(PROMPTS, PARAMS), unfused.generate(PROMPTS, PARAMS), tolerance=0)
    assert "warning" not in caplog.text


def test_a_fused_module_that_differs_from_transformers_is_dropped(moe, monkeypatch, caplog):
    expected = engine(moe, **QUICK).generate(PROMPTS, PARAMS)
    monkeypatch.setattr(fusions, "_swiglu_mlp", lambda module, kernels, gate_up, x: x)
    assert_same(engine(moe, **QUICK).generate(PROMPTS, PARAMS), expected, tolerance=0)
    assert "Loading it again" in caplog.text


def stored_in_fp8(target, folder):
    shutil.copytree(target, folder)
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        tensors |= {name: tensors[name].to(torch.float8_e4m3fn), f"{name}_scale": torch.ones(())}
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": {"quant_method": "fp8"}}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("weights", ["plain", "rounded at load", "stored in FP8"])
def test_the_host_holds_one_layers_matrices_at_a_time(moe, tmp_path, monkeypatch, weights):
    target = stored_in_fp8(moe, tmp_path / "fp8") if weights == "stored in FP8" else moe
    decoders, held = [], []
    trace, convert = ModelTrace.__init__, Packer.convert

    def count_and_convert(packer, part):
        matrices = [each for each in decoders[0].layers.parameters() if each.ndim > 1]
        held.append(sum(each.untyped_storage().nbytes() > each.itemsize for each in matrices))
        convert(packer, part)

    monkeypatch.setattr(ModelTrace, "__init__", lambda *given: decoders.append(given[1]) or trace(*given))
    monkeypatch.setattr(Packer, "convert", count_and_convert)
    engine(target, quantization="fp8" if weights == "rounded at load" else None, **QUICK)
    assert held == [7, 7, 7, 0]  # attention has four matrices, and an MLP or a router with its experts has three


def test_a_deferred_tensor_is_read_only_when_its_values_are_needed():
    values, reads = torch.arange(6.0).view(2, 3), []
    deferred = DeferredTensor((2, 3), torch.float32, lambda: reads.append(1) or values.clone())

    def rearrange(x):
        return torch.stack([x[...], x * 2]).mT.to(torch.float64).contiguous().view(6, 2).chunk(2)[1]

    result = rearrange(deferred)
    assert (isinstance(result, LazyTensor), reads) == (True, [])
    assert torch.equal(result.read(), rearrange(values))
    assert torch.equal(deferred + values, 2 * values)
    assert torch.equal(deferred.add_(1).read(), values + 1)


def test_packages_that_need_a_gpu_stay_out_of_the_check(hybrid, monkeypatch):
    from transformers.integrations import hub_kernels

    def needs_a_gpu(*_, **__):
        raise RuntimeError("Expected x.is_cuda() to be true")

    family = importlib.import_module("transformers.models.qwen3_5_moe.modeling_qwen3_5_moe")
    monkeypatch.setitem(sys.modules, "gpu_only", types.SimpleNamespace(run=needs_a_gpu))
    for name in ("causal_conv1d_fn", "torch_chunk_gated_delta_rule"):
        bind = hub_kernels.use_kernel_func_from_hub_with_fallback("run", "gpu_only")
        monkeypatch.setattr(family, name, bind(_pytorch_version_of(getattr(family, name))))
    assert engine(hybrid, **QUICK).exact
    with pytest.raises(RuntimeError, match="is_cuda"):  # the packages are back, for models that do run on a GPU
        family.causal_conv1d_fn(torch.zeros(1, 1, 1), torch.zeros(1, 1))


def test_recurrent_states_fit_the_free_memory_and_survive_a_swap(hybrid, monkeypatch, caplog):
    roomy = engine(hybrid, **QUICK)
    state_bytes = sum(tensor[:, 0].nbytes for tensor in executor_of(roomy).cache.state)
    assert "max_num_seqs" not in caplog.text
    monkeypatch.setattr(cache, "free_memory", lambda *_: 6 * state_bytes)
    tight = engine(hybrid, **QUICK | {"num_speculative_tokens": 2, "kv_cache_tokens": None})
    assert "max_num_seqs is lowered from 64 to 2" in caplog.text
    states = executor_of(tight).cache.state
    assert states.memories.shape[1] == 3
    tight.load_head(make_head())
    assert executor_of(tight).cache.state is states
    assert_same(tight.generate(PROMPTS, PARAMS), roomy.generate(PROMPTS, PARAMS), tolerance=0)
