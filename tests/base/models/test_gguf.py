"""GGUF files as targets: reading them, running them, training heads for them, and refusing bad ones."""

import json
import shutil
import struct
from pathlib import Path

import gguf
import httpx
import numpy as np
import pytest
import torch
from families import make_family
from gguf_files import WIDE, encode, write_gguf
from rigs import assert_same, engine, target_of
from servers import running_server
from tiny import make_target, make_tokenizer, quick_recipe, random_prompts
from transformers import AutoModelForCausalLM
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from drafthead.base.models.gguf.blocks import read_blocks
from drafthead.base.models.opening import open_model
from drafthead.base.models.weights import SCHEMES, round_blocks
from drafthead.heads import UserError, export_head, load_head
from drafthead.heads.formats.export_target import ExportTarget
from drafthead.serve import Engine, SamplingParams, evaluate
from drafthead.serve.targets.llama import LlamaTarget
from drafthead.train import train

PROMPTS, PARAMS = random_prompts(3, 9, 20), SamplingParams(temperature=0, max_tokens=12, ignore_eos=True, logprobs=1)
MIX = {
    "attn_q": "Q4_K",
    "attn_k": "Q4_K",
    "attn_v": "Q6_K",
    "attn_output": "Q5_K",
    "ffn_gate": "Q4_0",
    "ffn_up": "Q5_0",
}
MIX |= {"ffn_down": "Q8_0", "token_embd": "Q4_K", "output": "Q6_K"}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 8192}


def make_wide(folder, family="llama", **config):
    """Make a target whose logits are about as spread out as a real model's, as the evaluation's tolerance assumes."""
    make_target(folder, family, **WIDE | config)
    model = AutoModelForCausalLM.from_pretrained(folder)
    for name, parameter in model.named_parameters():
        parameter.data *= 0.2 if "q_proj" in name or "k_proj" in name else 0.4 if "lm_head" in name else 1
    model.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return make_wide(tmp_path_factory.mktemp("wide"))


@pytest.fixture(scope="module")
def mixed(wide, tmp_path_factory):
    """Write a file that has every scheme that stays quantized."""
    return write_gguf(wide, tmp_path_factory.mktemp("mixed") / "mixed.gguf", kinds=MIX)


def replies(name, **options):
    return engine(name, **{"dtype": "float32"} | options).generate(PROMPTS, PARAMS)


def largest_error(results, model):
    """Return the largest difference between the engine's logprobs and a transformers model's, for the same tokens."""
    errors = []
    for prompt, result in zip(PROMPTS, results):
        logprobs = model(torch.tensor([prompt + result.token_ids])).logits[0, len(prompt) - 1 :].log_softmax(-1)
        errors += [abs(entry.logprob - row[entry.token_id].item()) for entry, row in zip(result.logprobs, logprobs)]
    return max(errors)


@pytest.mark.parametrize("name", SCHEMES)
def test_blocks_dequantize_as_in_the_gguf_package(name):
    raw = encode(np.random.default_rng(0).normal(size=(5, 512)).astype(np.float32), name)
    weight = read_blocks(
        torch.from_numpy(raw).unflatten(1, (512 // SCHEMES[name].block, -1)), SCHEMES[name], torch.float32
    )
    assert np.array_equal(weight.dequantize().numpy(), gguf.dequantize(raw, gguf.GGMLQuantizationType[name]))


@pytest.mark.parametrize("name", ["q8_0", "q4_0"])
def test_rounding_at_load_equals_that_of_llama_cpp(name):
    weight = torch.randn(40, 96, generator=torch.Generator().manual_seed(0)).bfloat16().float()
    weight[0] = 0
    weight[1, :4] = torch.tensor([127, 0.5, -1.5, 2.5])
    kind = gguf.GGMLQuantizationType[name.upper()]
    assert np.array_equal(
        round_blocks(weight, name).dequantize(), gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind)
    )


@pytest.mark.parametrize(
    ("family", "config"),
    [("llama", {"attention_bias": True}), ("mistral", {"sliding_window": None}), ("qwen2", {}), ("qwen3", {})],
)
def test_a_float_file_equals_its_original_on_the_fused_route(tmp_path, family, config):
    folder = make_target(tmp_path, family, tie_word_embeddings=family == "qwen3", **config)
    served = engine(write_gguf(folder, tmp_path / "model.gguf"), dtype="float32")
    assert isinstance(target_of(served), LlamaTarget)
    assert served.generate(PROMPTS, PARAMS) == replies(folder)


@pytest.mark.parametrize(("name", "kinds"), [("q8_0", None), ("q4_0", {"token_embd": "Q8_0", "output.weight": "Q8_0"})])
def test_a_file_has_the_bits_of_its_original_rounded_at_load(wide, tmp_path, name, kinds):
    kinds = kinds and {"attn_output": "Q4_0"} | kinds
    expected = replies(wide, quantization=name)
    assert replies(write_gguf(wide, tmp_path / "rounded.gguf", name.upper(), kinds)) == expected
    assert replies(write_gguf(wide, tmp_path / "float.gguf"), quantization=name) == expected
    assert expected != replies(wide)


def test_every_scheme_stays_quantized_and_agrees_with_transformers(mixed, caplog):
    served = engine(mixed, dtype="float32")
    target, stored = target_of(served), {tensor.name: tensor.n_bytes for tensor in gguf.GGUFReader(mixed).tensors}
    assert (served.exact, target.precision.kv_cache, caplog.text) == (True, torch.float16, "")
    assert target.layers[0].qkv.nbytes == sum(stored[f"blk.0.attn_{part}.weight"] for part in "qkv")
    assert target.embed.__self__.nbytes <= stored["token_embd.weight"] * 288 / 263  # the last panel is padded
    by_transformers = AutoModelForCausalLM.from_pretrained(
        Path(mixed).parent, gguf_file="mixed.gguf", dtype=torch.float32
    )
    assert 1e-4 < largest_error(served.generate(PROMPTS, PARAMS), by_transformers) < 0.15
    assert largest_error(replies(mixed, kernels="reference"), by_transformers) < 1e-4


def test_a_file_without_a_suffix_or_in_parts_is_the_same_model(wide, mixed, tmp_path):
    blob = shutil.copy(mixed, tmp_path / "sha256-0123")
    first = write_gguf(wide, tmp_path / "split.gguf", kinds=MIX, tensors_per_part=8)
    last = tmp_path / "split-00003-of-00003.gguf"
    (tmp_path / "adapter_config.json").write_text("files beside it are not its own")
    (tmp_path / "chat_template.jinja").write_text("files beside it are not its own")
    expected, whole = replies(mixed), open_model(mixed)
    for name in (blob, first, last):
        source = open_model(name)
        assert (source.fingerprint, source.config_bytes) == (whole.fingerprint, whole.config_bytes)
        assert source.tokenizer.chat_template == whole.tokenizer.chat_template
        assert replies(name) == expected
    found, wanted = (each.load_transformers(torch.float32).state_dict() for each in (open_model(first), whole))
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)


def test_other_types_are_dequantized_with_one_note(wide, tmp_path, caplog):
    name = write_gguf(wide, tmp_path / "model.gguf", "Q8_0", {"attn_v": "Q4_1", "ffn_down": "Q5_1", "attn_k": "BF16"})
    results = replies(name)
    (line,) = caplog.messages
    assert "the Q4_1, Q5_1 tensors" in line
    assert "reads 1 MiB of them instead of 0 MiB" in line
    assert largest_error(results, open_model(name).load_transformers(torch.float32)) < 0.15


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "config", "options"),
    [
        ("qwen3_moe", {"moe_intermediate_size": 32}, {}),
        ("gemma3_text", {"tie_word_embeddings": True, "query_pre_attn_scalar": 16}, {}),
        ("llama", {}, {"model_impl": "transformers"}),
    ],
)
def test_the_general_route_keeps_the_matrices_quantized(tmp_path, family, config, options):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16} | config
    if family == "gemma3_text":
        sizes["layer_types"] = ["sliding_attention"] * 3
    folder = make_family(tmp_path, family, **sizes)
    served = engine(write_gguf(folder, tmp_path / "model.gguf", "Q8_0"), dtype="float32", **options)
    assert (served.exact, isinstance(target_of(served), LlamaTarget)) == (True, False)
    assert [name for name, each in target_of(served).decoder.named_parameters() if each.numel() > 6 * 64] == []
    checked = [linear for linear in target_of(served).parts.linears if linear.outputs != 6]  # a router stays in floats
    assert {panels.dtype for linear in checked for panels in linear.panels} == {torch.uint8}
    float_file = write_gguf(folder, tmp_path / "float.gguf")
    assert_same(replies(float_file, **options), replies(folder, **options), tolerance=1e-4)
    assert served.generate(PROMPTS, PARAMS) == replies(float_file, quantization="q8_0", **options)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama3", "linear", "yarn"])
def test_rotary_scaling_is_read_although_transformers_skips_it(tmp_path, kind):
    yarn = {"original_max_position_embeddings": 64} if kind == "yarn" else {}
    rope = LLAMA3 if kind == "llama3" else {"rope_type": kind, "rope_theta": 1e4, "factor": 4.0, **yarn}
    folder = make_target(tmp_path, rope_parameters=rope, max_position_embeddings=16384 if kind == "llama3" else 256)
    if kind == "llama3":
        scaled = ROPE_INIT_FUNCTIONS["llama3"](open_model(folder).config, "cpu")[0]
        extra = {"more_tensors": {"rope_freqs.weight": (5e5 ** -(torch.arange(6) / 6) / scaled).numpy()}}
    else:
        stated = {"type": kind, "factor": 4.0, "original_context_length": 64 if yarn else None}
        extra = {"metadata": {f"llama.rope.scaling.{key}": value for key, value in stated.items()}}
    name = write_gguf(folder, tmp_path / "model.gguf", **extra)
    assert_same(replies(name, max_model_len=64), replies(folder, max_model_len=64), tolerance=1e-5)
    assert largest_error(replies(folder, max_model_len=64), open_model(name).load_transformers(torch.float32)) < 1e-4


def test_the_tokenizer_equals_the_original_one(tmp_path):
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(["<｜User｜>", "<end_of_turn>"], special_tokens=True)
    tokenizer.add_tokens(["<think>"])
    folder = make_target(tmp_path, tokenizer=tokenizer)
    metadata = {"general.sampling.temp": 0.6, "general.sampling.top_k": 20, "tokenizer.ggml.add_bos_token": True}
    original, source = open_model(folder), open_model(write_gguf(folder, tmp_path / "model.gguf", metadata=metadata))
    text = "<｜User｜>é [PAD262] <|endoftext|><think>\n<|im_end|>"
    ids = source.tokenizer.encode(text)
    assert ids == [0, *original.tokenizer.encode(text)]
    assert source.tokenizer.decode(ids, skip_special_tokens=True) == "é [PAD262] <|endoftext|><think>\n"
    assert source.tokenizer_fingerprint == original.tokenizer_fingerprint
    assert source.generation_config == {"temperature": 0.6, "top_k": 20, "eos_token_id": [2, 260]}


def test_the_files_rule_for_splitting_text(target, tmp_path, caplog):
    def pieces(rule):
        name = write_gguf(target, tmp_path / f"{rule}.gguf", metadata={"tokenizer.ggml.pre": rule})
        return [
            piece for piece, _ in open_model(name).tokenizer.backend_tokenizer.pre_tokenizer.pre_tokenize_str("a 12")
        ]

    assert (pieces("smollm"), pieces("gpt-2"), caplog.text) == (["a", "Ġ", "1", "2"], ["a", "Ġ12"], "")
    pieces("of-the-future")
    assert "does not know how" in caplog.text


@pytest.mark.slow
def test_a_head_is_trained_for_a_file_served_and_exported(mixed, tmp_path, caplog):
    run = train(**quick_recipe(mixed, tmp_path / "run", num_samples=8, max_steps=2))
    assert run.report.passed
    assert (run.report.settings["exact"], run.report.settings["matmul_inputs"]) == (True, "int8")
    assert "warning" not in caplog.text
    assert "features differ" not in caplog.text
    assert train(**quick_recipe(mixed, tmp_path / "run", num_samples=8, max_steps=2), resume=True).report == run.report
    assert replies(None, head=run.head_path, num_speculative_tokens=3) == replies(mixed)
    export_head(run.head_path, "speculators", tmp_path / "exported")
    config = json.loads((tmp_path / "exported/config.json").read_text())
    assert config["speculators_config"]["verifier"]["architectures"] == ["LlamaForCausalLM"]
    embedding = ExportTarget(mixed, "head", load_head(run.head_path).config).read_embedding()
    assert torch.equal(embedding, open_model(mixed).load_transformers(torch.float32).get_input_embeddings().weight)


@pytest.mark.slow
def test_a_head_for_the_original_drafts_for_its_file(tmp_path, caplog):
    folder = make_target(tmp_path / "model", hidden_size=64, intermediate_size=64, head_dim=16)
    head = train(**quick_recipe(folder, tmp_path / "run", num_samples=8, max_steps=2)).head_path
    name = write_gguf(folder, tmp_path / "model.gguf", "Q8_0")
    served = engine(name, head, dtype="float32", num_speculative_tokens=2)
    assert served.generate(PROMPTS, PARAMS) == replies(name)
    assert served.stats.drafts
    assert "other weights" not in caplog.text


@pytest.mark.slow
def test_the_server_takes_a_file_as_its_first_argument(mixed, tmp_path):
    with running_server(shutil.copy(mixed, tmp_path / "blob")) as server:
        body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 5, "temperature": 0}
        reply = httpx.post(f"{server.url}/v1/chat/completions", json=body, timeout=60).raise_for_status().json()
    expected = Engine(mixed).chat(body["messages"], SamplingParams(temperature=0, max_tokens=5))[0]
    assert reply["choices"][0]["message"]["content"] == expected.text


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["nibbles", "minimums", "rotation"])
def test_the_evaluation_catches_a_file_that_is_misread(mixed, monkeypatch, fault):
    from drafthead.base.models.gguf import blocks, source

    assert evaluate(mixed, None, PROMPTS, 24, device="cpu").passed
    unpack, factors = blocks._unpack, blocks._six_bit_factors
    if fault == "nibbles":  # read Q4_0 and Q5_0 as if neighbouring weights shared a byte
        monkeypatch.setattr(blocks, "_unpack", lambda packed, bits, run: unpack(packed, bits, 1 if run == 16 else run))
    elif fault == "minimums":
        monkeypatch.setattr(blocks, "_six_bit_factors", lambda packed: factors(packed).flip(-1))
    else:
        monkeypatch.setattr(source.GgufWeights, "_read", lambda _, tensor, dtype: tensor.read(dtype))
    report = evaluate(mixed, None, PROMPTS, 24, device="cpu")
    assert (report.passed, report.mismatches > 0) == (False, True)


def with_huge_array(data):
    at = data.index(b"tokenizer.ggml.token_type") + len("tokenizer.ggml.token_type") + 8
    return data[:at] + struct.pack("<Q", 2**40) + data[at + 8 :]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:20],
        lambda data: data[:3000],
        lambda data: data[: len(data) // 2],
        lambda data: data[:-40],
        lambda data: b"version https://git-lfs.github.com/spec/v1\n",
        lambda data: data[:4] + b"\x63\0\0\0" + data[8:],
        with_huge_array,
        lambda data: data[:-2000] + b"\xff" * 2000,
    ],
    ids=["empty", "header", "vocabulary", "half", "last-tensor", "pointer", "version", "length", "nan-scales"],
)
def test_a_damaged_file_is_reported(mixed, tmp_path, damage):
    (tmp_path / "model.gguf").write_bytes(damage(Path(mixed).read_bytes()))
    with pytest.raises(UserError, match=r"model\.gguf is a truncated or damaged GGUF file"):
        Engine(tmp_path / "model.gguf")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"metadata": {"general.architecture": "clip"}}, r"multimodal projector \(mmproj\)"),
        ({"metadata": {"general.type": "adapter", "adapter.type": "lora"}}, "is a LoRA adapter"),
        ({"metadata": {"general.architecture": "unheard-of"}}, "a GGUF of the architecture unheard-of"),
        ({"metadata": {"llama.expert_count": 8}}, "mixture of experts"),
        ({"metadata": {"llama.rope.dimension_count": 6}}, "only a part of each"),
        ({"metadata": {"tokenizer.ggml.tokens": None, "llama.vocab_size": 263}}, "has no tokenizer"),
        ({"more_tensors": {"rope_freqs.weight": np.arange(1, 7, dtype=np.float32)}}, "is not Llama 3's"),
        ({"more_tensors": {"blk.1.ffn_up.weight": None}}, "mlp.up_proj.weight is missing"),
        ({"more_tensors": {"blk.1.mystery.weight": np.ones(3, np.float32)}}, "blk.1.mystery.weight"),
    ],
)
def test_a_file_that_cannot_run_is_refused_with_the_cause(target, tmp_path, changes, cause):
    with pytest.raises(UserError, match=cause):
        Engine(write_gguf(target, tmp_path / "model.gguf", **changes))


def test_missing_parts_and_wrong_names(target, mixed, tmp_path):
    first = write_gguf(target, tmp_path / "m.gguf", tensors_per_part=12)
    renamed = shutil.copy(first, tmp_path / "renamed.gguf")
    later = shutil.move(tmp_path / "m-00002-of-00003.gguf", tmp_path / "later.gguf")
    for name, cause in (
        (first, "m-00002-of-00003.gguf is missing"),
        (renamed, "one of 3 parts"),
        (later, "If it is a later part"),
        (tmp_path, "folder of GGUF files. Name one"),
        ("models/absent.gguf", "absent.gguf does not exist"),
    ):
        with pytest.raises(UserError, match=cause):
            Engine(name)
    with pytest.raises(UserError, match="quantized already"):
        Engine(mixed, quantization="q8_0")
