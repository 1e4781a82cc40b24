"""A CPU gives equal bits at every reduced precision, and the options choose those precisions."""

import pytest
import torch
from families import make_family
from gguf_files import WIDE, write_gguf
from rigs import Oracle, engine, executor_of, poison, threads
from tiny import make_head, make_target, quick_recipe, random_prompts

from drafthead.base import hardware
from drafthead.heads import UserError
from drafthead.serve import SamplingParams, evaluate
from drafthead.serve.loading import Models
from drafthead.serve.options import EngineOptions
from drafthead.serve.targets.precision import check_kv_cache_dtype
from drafthead.train import train
from drafthead.train.recipe_reader import load_recipe

MODES = {
    "q8_0": {"quantization": "q8_0"},
    "q4_0": {"quantization": "q4_0"},
    "q8_0-float32-kv": {"quantization": "q8_0", "kv_cache_dtype": "float32"},
    "bfloat16": {"dtype": "bfloat16"},
    "float16-kv": {"kv_cache_dtype": "float16"},
    "all-at-once": {"quantization": "q8_0", "dtype": "bfloat16", "kv_cache_dtype": "float16"},
}
CASES = [("llama", mode) for mode in MODES] + [("k-quants", "q8_0")]
CASES += [(family, mode) for family in ("gemma3_text", "qwen3_moe", "qwen3_5_text") for mode in ("q8_0", "bfloat16")]
CASES += [("gpt2", "q4_0"), ("gpt_oss", "all-at-once")]


@pytest.mark.slow
@pytest.mark.parametrize(("family", "mode"), CASES)
def test_a_reply_has_the_same_bits_however_it_is_computed(target, tmp_path, family, mode):
    options, head = {"dtype": "float32", "device": "cpu", "max_model_len": 128} | MODES[mode], make_head()
    if family == "k-quants":
        kinds = {"attn_v": "Q6_K", "ffn_down": "Q5_K", "ffn_up": "Q5_0"}
        target = write_gguf(make_target(tmp_path, **WIDE), tmp_path / "model.gguf", "Q4_K", kinds)
        options["quantization"] = head = None
    elif family != "llama":
        target = make_family(tmp_path, family)
    models = Models(target, head, None, EngineOptions(**options))
    prompts = random_prompts(8, 1, 70)
    prompts[4:6] = [prompts[0] + prompt[:3] for prompt in prompts[4:6]]
    params = [SamplingParams(temperature=seed % 2, seed=seed, max_tokens=20, logprobs=5) for seed in range(8)]
    alone = engine(models, num_speculative_tokens=0, enable_prefix_caching=False)
    expected = [alone.generate([prompt], each)[0] for prompt, each in zip(prompts, params)]
    assert alone.exact

    oracle = Oracle([prompt + result.token_ids for prompt, result in zip(prompts, expected)], wrong_at=2)
    pressure = {"kv_cache_tokens": 200, "max_num_batched_tokens": 37, "num_speculative_tokens": 3}
    tree = poison(engine(models, drafter=oracle, **pressure, tree_nodes=7))
    with threads(3):
        assert tree.generate(prompts, params) == expected
    assert tree.stats.preemptions > 0
    assert tree.stats.accepted_by_position[1] > 0
    assert tree.stats.cached_tokens > 0 or models.target.recurrent_shape
    chain = poison(engine(models, num_speculative_tokens=3, lookup=True))
    assert chain.generate(prompts, params) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mode", "kv_cache", "tolerance"),
    [
        ("q8_0", torch.float16, 1.0),
        ("q8_0-float32-kv", torch.float32, 1.0),
        ("bfloat16", torch.bfloat16, 1.0),
        ("float16-kv", torch.float16, 0.125),
    ],
)
def test_a_mode_sets_the_cache_and_the_evaluations_tolerance(target, mode, kv_cache, tolerance):
    served = engine(target, **{"dtype": "float32"} | MODES[mode])
    assert executor_of(served).cache.target.dtype == kv_cache
    report = evaluate(target, None, ["Hello"], 16, device="cpu", **MODES[mode])
    assert (report.passed, report.settings["kernels"], report.settings["tolerance"]) == (True, "C", tolerance)


def test_rounding_is_never_the_default(target):
    precision = Models(target, None, None, EngineOptions(device="cpu")).precision
    assert (precision.integer_inputs, precision.kv_cache) == (False, torch.float32)
    assert load_recipe("demo", {}).quantization == "q8_0"
    assert load_recipe("demo", {"target": target}).quantization is None
    assert load_recipe("demo", {"target": target, "quantization": "q4_0"}).quantization == "q4_0"


@pytest.mark.slow
def test_a_head_for_the_rounded_model_also_drafts_for_the_original(target, tmp_path, caplog):
    run = train(**quick_recipe(target, tmp_path, num_samples=8, max_steps=2), quantization="q8_0")
    assert (run.report.passed, run.report.settings["quantization"]) == (True, "q8_0")
    engine(target, run.head_path, dtype="float32")
    assert "warning" not in caplog.text


def test_an_unsupported_cache_dtype_is_refused(target):
    with pytest.raises(UserError, match="kv_cache_dtype 'fp8' is unknown"):
        engine(target, kv_cache_dtype="fp8")
    with pytest.raises(UserError, match="on a GPU"):
        check_kv_cache_dtype("float16", torch.bfloat16, torch.device("cuda"))


@pytest.mark.parametrize(
    ("own", "files", "expected"),
    [
        ("0::/", {"cpu.max": "150000 100000\n"}, 2),
        ("0::/", {"cpu.max": "max 100000\n"}, 4),
        ("0::/pods/a", {"pods/a/cpu.max": "max 100000\n", "pods/cpu.max": "50000 100000\n"}, 1),
        ("3:cpu,cpuacct:/docker/a", {"cpu/cpu.cfs_quota_us": "300000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 3),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 4),
        ("0::/", {"cpu.max": "800000 100000\n"}, 4),
    ],
)
def test_threads_stay_within_the_containers_quota(target, tmp_path, monkeypatch, own, files, expected):
    for name, text in (files | {"own": own}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(hardware, "CGROUPS", tmp_path)
    monkeypatch.setattr(hardware, "OWN_CGROUPS", tmp_path / "own")
    with threads(4):
        Models(target, None, None, EngineOptions(device="cpu"))
        assert torch.get_num_threads() == expected


def test_a_suggested_command_trains_for_the_rounded_model(tmp_path):
    wider = make_target(tmp_path, hidden_size=48)
    with pytest.raises(UserError, match=f"train-head --target {wider} --quantization q8_0$"):
        engine(wider, make_head(), quantization="q8_0")
