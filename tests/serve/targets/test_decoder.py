"""The Llama family's variants compared with transformers, and the checkpoints that are refused."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from rigs import engine, target_of
from safetensors.torch import load_file, save_file
from tiny import make_head, make_target, make_tokenizer, random_prompts
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from drafthead.base.models.architecture import FINAL
from drafthead.heads import UserError
from drafthead.kernels.rows import CausalRows
from drafthead.serve import SamplingParams

SCALED = {"rope_theta": 500.0, "factor": 4.0}
ORIGINAL = {"original_max_position_embeddings": 64}
FAMILIES = {
    "llama": {},
    "llama-tied-sharded": {"tie_word_embeddings": True, "shard": "20KB"},
    "llama-biases": {"attention_bias": True, "mlp_bias": True},
    "llama-linear": {"rope_parameters": SCALED | {"rope_type": "linear"}},
    "llama-llama3": {
        "rope_parameters": SCALED | ORIGINAL | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    },
    "llama-yarn": {"rope_parameters": SCALED | ORIGINAL | {"rope_type": "yarn"}},
    "llama-gelu": {"hidden_act": "gelu"},  # the fused decoder runs neither of these two
    "llama-dynamic": {"rope_parameters": SCALED | {"rope_type": "dynamic"}},
    "mistral": {"sliding_window": 128},
    "mistral-window": {"sliding_window": 7},
    "qwen2-window": {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1},
    "qwen2": {"shard": "20KB"},
    "qwen3": {"tie_word_embeddings": True},
}


def edited(target, tmp_path, **changes):
    folder = Path(shutil.copytree(target, tmp_path / "edited"))
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_family_matches_transformers(tmp_path, name):
    target = make_target(tmp_path, name.split("-")[0], mixing=0.2, **FAMILIES[name])
    prompt, params = (
        random_prompts(1, 90, 90)[0],
        SamplingParams(temperature=0, max_tokens=12, ignore_eos=True, logprobs=0),
    )
    result = engine(target, dtype="float32", max_num_batched_tokens=37).generate([prompt], params)[0]
    logits = AutoModelForCausalLM.from_pretrained(target)(torch.tensor([prompt + result.token_ids])).logits
    best = logits[0, len(prompt) - 1 : -1].log_softmax(-1).max(-1)
    assert result.token_ids == best.indices.tolist()
    assert_close(torch.tensor([entry.logprob for entry in result.logprobs]), best.values, atol=2e-4, rtol=0)


def test_features_equal_transformers_at_every_boundary(target):
    decoder, tokens = target_of(engine(target)), torch.arange(5, 17)
    rows = CausalRows.build(torch.tensor([[1, 2, 3]]), [0], [12], 4)
    kv = decoder.kv_shape.empty(16, decoder.dtype, decoder.device)
    features = decoder(tokens, rows, kv, [0, 1, 2, 3, FINAL])[1].chunk(5, -1)
    model, last = AutoModelForCausalLM.from_pretrained(target, dtype=torch.float64), []
    model.model.norm.register_forward_pre_hook(lambda _, inputs: last.append(inputs[0]))
    states = model(tokens[None], output_hidden_states=True).hidden_states
    assert_close(torch.stack(features), torch.cat([*states[:3], *last, states[3]]), atol=1e-5, rtol=0)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_stays_close(target, dtype):
    params = SamplingParams(temperature=0, max_tokens=6, logprobs=0)
    exact = engine(target).generate("Hello", params)[0].logprobs[0].logprob
    rough = engine(target, make_head(), dtype=dtype, num_speculative_tokens=2).generate("Hello", params)[0]
    assert abs(rough.logprobs[0].logprob - exact) < 0.1


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"quantization_config": {"quant_method": "gptq"}}, "quantized with gptq"),
        ({"num_hidden_layers": 4}, "model.layers.3.input_layernorm.weight is missing"),
        ({"num_hidden_layers": 2}, "has tensor model.layers.2"),
        ({"intermediate_size": 64}, "gate_proj.weight has shape"),
    ],
)
def test_unsupported_config_is_reported(target, tmp_path, changes, cause):
    with pytest.raises(UserError, match=cause):
        engine(edited(target, tmp_path, **changes))


def test_a_pickled_target_loads_through_transformers(target, tmp_path):
    folder, params = edited(target, tmp_path), SamplingParams(temperature=0, max_tokens=5)
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    assert engine(folder).generate("a", params) == engine(target).generate("a", params)


def test_a_sliding_window_does_not_bound_the_context(tmp_path):
    target = make_target(tmp_path, "mistral", sliding_window=16, max_position_embeddings=40)
    assert len(engine(target).generate([[5] * 10], SamplingParams(ignore_eos=True))[0].token_ids) == 30
    with pytest.raises(UserError, match="max_position_embeddings"):
        engine(target, max_model_len=41)


def test_linear_scaling_extends_the_context(tmp_path):
    target = make_target(tmp_path, max_position_embeddings=8, **FAMILIES["llama-linear"])
    assert len(engine(target).generate([[5] * 10], SamplingParams(ignore_eos=True))[0].token_ids) == 22


def test_damaged_targets_are_reported(target, tmp_path):
    with pytest.raises(UserError, match="does not exist"):
        engine(tmp_path / "nothing")
    weights = edited(target, tmp_path) / "model.safetensors"
    save_file(
        {name: x for name, x in load_file(Path(target) / weights.name).items() if name != "lm_head.weight"}, weights
    )
    with pytest.raises(UserError, match=r"lm_head\.weight is missing"):
        engine(weights.parent)
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(UserError, match="truncated"):
        engine(weights.parent)


@pytest.mark.slow
def test_draft_model_may_be_padded_differently_but_not_permuted(target, tmp_path):
    params = SamplingParams(temperature=1, seed=1, max_tokens=30, logit_bias={261: 6})
    expected = engine(target).generate("Hi", params)
    assert 261 in expected[0].token_ids
    for vocab_size in (259, 300):
        small = make_target(tmp_path / str(vocab_size), vocab_size=vocab_size, num_hidden_layers=1)
        assert engine(target, draft_model=small, num_speculative_tokens=2).generate("Hi", params) == expected
    with pytest.raises(UserError, match="different vocabularies"):
        engine(target, draft_model=make_target(tmp_path / "permuted", tokenizer=make_tokenizer(reverse=True)))
