"""Weights in int8 or FP8, whether rounded at load or stored so, and the formats that transformers dequantizes."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
import torch.nn.functional as F
from families import make_family
from rigs import assert_same, engine, target_of
from safetensors.torch import load_file, save_file
from tiny import make_head, make_target, quick_recipe, random_prompts

from drafthead.base.models.source import ModelSource
from drafthead.base.models.weights import EightBit, round_rows
from drafthead.heads import UserError
from drafthead.serve import SamplingParams, evaluate
from drafthead.train import train

PROMPTS, PARAMS = random_prompts(3, 9, 20), SamplingParams(temperature=0, max_tokens=12, ignore_eos=True, logprobs=1)
FLOAT8 = torch.float8_e4m3fn
BLOCK = (8, 16)
BY_ROW = {"num_bits": 8, "type": "float", "strategy": "channel", "symmetric": True}
STORED = {  # each layout's quantization_config, and the suffix of its scales' names
    "blocks": ({"quant_method": "fp8", "weight_block_size": BLOCK, "activation_scheme": "dynamic"}, "_scale_inv"),
    "tensor": ({"quant_method": "fp8", "activation_scheme": "static"}, "_scale"),
    "rows": ({"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": BY_ROW}}}, "_scale"),
}


def make(folder, family):
    return make_target(folder, mixing=0.1) if family == "llama" else make_family(folder, family)


def rewritten(target, folder, change, **config):
    """Copy the target, and replace each projection of a layer with the tensors from `change(name, tensor)`."""
    folder, tensors = Path(shutil.copytree(target, folder)), {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        tensors |= change(name, tensor) if "_proj" in name and tensor.ndim > 1 else {name: tensor}
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))
    return str(folder)


def stored_dtypes(served):
    parts = target_of(served).parts
    return {matrix.panels[0].dtype for matrix in [parts.linears[0], *(each.experts[0] for each in parts.experts)]}


def test_rounding_by_hand():
    weight = torch.tensor([[1.27, -0.504, 0.006], [0, 0, 0]])
    assert round_rows(weight).values.tolist() == [[127, -50, 1], [0, 0, 0]]
    assert round_rows(weight, "fp8").values.float().tolist() == [[448, -176, 2], [0, 0, 0]]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "dtype"), [("int8", torch.int8), ("fp8", FLOAT8)])
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_rounding_at_load(tmp_path, family, name, dtype):
    target = make(tmp_path / "target", family)
    by_hand = rewritten(target, tmp_path / "rounded", lambda key, weight: {key: round_rows(weight, name).dequantize()})
    rounded = engine(target, dtype="float32", quantization=name)
    results = rounded.generate(PROMPTS, PARAMS)
    assert_same(results, engine(by_hand).generate(PROMPTS, PARAMS), tolerance=1e-4)
    assert (stored_dtypes(rounded), rounded.exact) == ({dtype}, True)
    drafting = engine(target, make_head(), dtype="float32", quantization=name, num_speculative_tokens=3)
    assert_same(drafting.generate(PROMPTS, PARAMS), results, tolerance=0)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "gpt2", "gpt_oss"])
def test_training_and_its_evaluation_use_the_rounded_weights(tmp_path, caplog, family):
    target = make(tmp_path / "target", family)
    recipe = quick_recipe(target, tmp_path / "run", num_samples=8, max_steps=2)
    run = train(**recipe, quantization="fp8")
    assert (run.report.passed, run.report.settings["quantization"], "warning" in caplog.text) == (True, "fp8", False)
    assert not evaluate(target, None, PROMPTS, 40, reference=target, quantization="fp8", device="cpu").passed
    engine(target, run.head_path)
    assert "trained on other weights" in caplog.text
    with pytest.raises(UserError, match="quantization changed"):
        train(**recipe, resume=True, quantization=None)


def to_fp8(weight, layout):
    """Return the weight's FP8 values, its scales as they are stored, and its dequantized values."""
    if layout == "blocks":
        scales = F.max_pool2d(weight.abs()[None], BLOCK, ceil_mode=True)[0] / 448
        spread = torch.kron(scales, torch.ones(BLOCK))[: weight.shape[0], : weight.shape[1]]
    else:
        spread = scales = (weight.abs().amax(1, keepdim=True) if layout == "rows" else weight.abs().max()) / 448
    values = (weight / spread).clamp(-448, 448).to(FLOAT8)
    return values, scales, values.float() * spread


@pytest.mark.slow
@pytest.mark.parametrize("layout", STORED)
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_an_fp8_checkpoint_stays_in_8_bits(tmp_path, family, layout):
    target, (settings, suffix) = make(tmp_path / "target", family), STORED[layout]

    def quantize(name, weight):
        values, scales, _ = to_fp8(weight, layout)
        return {name: values, name + suffix: scales, name.replace("weight", "input_scale"): torch.ones(())}

    stored = rewritten(target, tmp_path / "fp8", quantize, quantization_config=settings)
    by_hand = rewritten(target, tmp_path / "wide", lambda name, weight: {name: to_fp8(weight, layout)[2]})
    served = engine(stored, dtype="float32", quantization="fp8")
    assert_same(served.generate(PROMPTS, PARAMS), engine(by_hand).generate(PROMPTS, PARAMS), tolerance=1e-4)
    assert stored_dtypes(served) == {FLOAT8}
    assert evaluate(stored, None, PROMPTS[:1], 8, device="cpu").passed
    with pytest.raises(UserError, match="quantized already"):
        engine(stored, quantization="int8")


@pytest.mark.parametrize(
    ("scales", "cause"), [(None, "lacks the scale of its FP8 tensor"), (torch.ones(2, 2), "do not explain")]
)
def test_a_damaged_fp8_checkpoint_is_reported(target, tmp_path, scales, cause):
    def quantize(name, weight):
        return {name: weight.to(FLOAT8)} | ({} if scales is None else {f"{name}_scale_inv": scales.clone()})

    with pytest.raises(UserError, match=cause):
        engine(rewritten(target, tmp_path / "fp8", quantize, quantization_config=STORED["blocks"][0]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "algorithm", "place"),
    [
        ("llama", "FP8", "config"),
        ("granite", "FP8", "side file"),
        ("llama", "FP8_PER_CHANNEL_PER_TOKEN", "nested"),
        ("llama", "FP8_PB_WO", "side file"),
        ("llama", "MXFP8", "config"),
    ],
)
def test_model_optimizers_fp8_runs_with_its_scales(tmp_path, family, algorithm, place):
    def quantize(weight):
        if algorithm == "MXFP8":  # a power of two per 32 inputs, stored as a biased exponent
            exponents = 118 + torch.arange(-(-weight.shape[1] // 32)).expand(len(weight), -1) % 2
            spread = (exponents - 127.0).exp2().repeat_interleave(32, 1)[:, : weight.shape[1]]
            values = (weight / spread).clamp(-448, 448).to(FLOAT8)
            return values, exponents.byte(), values.float() * spread
        values, scales, wide = to_fp8(weight, "rows" if "CHANNEL" in algorithm else "tensor")
        return values, scales.view(1, 1, 1, 1) if algorithm == "FP8_PB_WO" else scales.squeeze(), wide

    def stored_tensors(name, weight):
        values, scales, _ = quantize(weight)
        return {name: values, f"{name}_scale": scales, name.replace("weight", "input_scale"): torch.ones(())}

    target, side_file = make(tmp_path / "target", family), {"quantization": {"quant_algo": algorithm}}
    in_config = {"config": {"quant_method": "modelopt", "quant_algo": algorithm}, "nested": side_file}.get(place)
    stored = rewritten(target, tmp_path / "fp8", stored_tensors, quantization_config=in_config)
    if in_config is None:
        Path(stored, "hf_quant_config.json").write_text(json.dumps(side_file))
    by_hand = rewritten(target, tmp_path / "wide", lambda name, weight: {name: quantize(weight)[2]})
    found, wanted = (ModelSource(name).load_transformers(torch.float32).state_dict() for name in (stored, by_hand))
    torch.testing.assert_close(found, wanted, atol=0, rtol=0)
    served = engine(stored, dtype="float32")
    assert_same(served.generate(PROMPTS, PARAMS), engine(by_hand).generate(PROMPTS, PARAMS), tolerance=1e-4)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"quantization": {"group_size": 32, "bits": 4}}, "MLX"),
        ({"quantization_config": {"group_size": 32, "bits": 4}}, "MLX"),
        ({"quantization": {"bits": 4}, "quantization_config": {"quant_method": "mxfp4"}}, "MLX"),
        ({"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}}, "Model-Optimizer's NVFP4"),
        ({"quantization_config": {"quant_method": "unheard-of"}}, "unheard-of"),
        ({"quantization_config": {"bits": 3}}, "has no quant_method"),
    ],
)
def test_a_format_that_cannot_be_read_is_refused_by_name(target, tmp_path, config, cause):
    stored = rewritten(target, tmp_path / "stored", lambda name, weight: {name: weight}, **config)
    for load in (engine, lambda name: ModelSource(name).load_transformers(torch.float32)):
        with pytest.raises(UserError, match=f"quantized with .*{cause}"):
            load(stored)


def test_a_zero_point_that_has_an_effect_is_refused(target, tmp_path):
    def with_zero_point(value):
        def quantize(name, weight):
            values, scales, _ = to_fp8(weight, "rows")
            return {name: values, f"{name}_scale": scales, f"{name}_zero_point": (scales * 0 + value).to(FLOAT8)}

        return rewritten(target, tmp_path / str(value), quantize, quantization_config=STORED["rows"][0])

    engine(with_zero_point(0))
    with pytest.raises(UserError, match="weight_zero_point"):
        engine(with_zero_point(1))


def fp8_by_rows(target, folder, change=lambda name, values: values):
    def quantize(name, weight):
        values, scales, _ = to_fp8(weight, "rows")
        return {name: change(name, values), f"{name}_scale": scales}

    return rewritten(target, folder, quantize, quantization_config=STORED["rows"][0])


def quantized_projections(name):
    readers = ModelSource(name).weights(torch.float32)
    return {key.split(".")[-2] for key, read in readers.items() if isinstance(read(), EightBit)}


def test_an_adapter_leaves_the_other_matrices_of_an_fp8_base_in_8_bits(target, tmp_path):
    base = fp8_by_rows(target, tmp_path / "fp8")
    settings = peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(ModelSource(base).load_transformers(torch.float32), settings)
    adapted.peft_config["default"].base_model_name_or_path = base
    adapted.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    assert len(quantized_projections(base)) == 7
    assert quantized_projections(tmp_path / "adapter") == quantized_projections(base) - {"v_proj"}


def test_an_fp8_matrix_with_nan_is_dequantized(target, tmp_path):
    """The kernels would read an FP8 NaN as a number, which would hide the damage."""

    def with_nan(name, values):
        return torch.full(values.shape, torch.nan).to(FLOAT8) if "o_proj" in name else values

    found = quantized_projections(fp8_by_rows(target, tmp_path / "fp8", with_nan))
    assert found == {"q_proj", "k_proj", "v_proj", "gate_proj", "up_proj", "down_proj"}


def test_mxfp4_loads_dequantized(tmp_path, caplog):
    target = make_family(tmp_path / "target", "gpt_oss", hidden_size=32, intermediate_size=32)
    levels = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])

    def codes(weight):  # [experts, outputs, inputs], with a sign bit and three bits for the level
        return (weight.mT * 1e4).long() % 16

    def pack(name, weight):
        if "experts" not in name or name.endswith("bias"):
            return {name: weight}
        blocks = (codes(weight)[..., ::2] + 16 * codes(weight)[..., 1::2]).byte()[:, :, None]
        return {f"{name}_blocks": blocks, f"{name}_scales": torch.full_like(blocks[..., 0], 127 - 5)}

    def unpacked(name, weight):
        if "experts" not in name or name.endswith("bias"):
            return {name: weight}
        return {name: (torch.cat((levels, -levels))[codes(weight)] / 2**5).mT}

    stored = rewritten(target, tmp_path / "mxfp4", pack, quantization_config={"quant_method": "mxfp4"})
    found = engine(stored, dtype="float32").generate(PROMPTS, PARAMS)
    assert_same(found, engine(rewritten(target, tmp_path / "wide", unpacked)).generate(PROMPTS, PARAMS), tolerance=1e-4)
    assert "quantized with mxfp4, and loads dequantized: that takes 0.0 GiB" in caplog.text


def test_an_unknown_rounding_is_reported(target):
    with pytest.raises(UserError, match="quantization 'awq' is unknown"):
        engine(target, quantization="awq")
