"""generation_config.json, and the options that override it and config.json."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from families import make_family
from gguf_files import write_gguf
from rigs import assert_same, engine
from tiny import EOS, make_head
from transformers import AutoModelForCausalLM, AutoTokenizer

from drafthead.base.models.opening import open_model
from drafthead.base.models.overrides import Overrides
from drafthead.heads import UserError
from drafthead.serve import SamplingParams

PROMPT, LENGTH = [69, 70, 71, 72, 73], 12
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}


@pytest.fixture
def folder(target, tmp_path):
    return Path(shutil.copytree(target, tmp_path / "model"))


def configure(folder, **settings):
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": EOS, "do_sample": False} | settings))
    return folder


def by_transformers(folder):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    length = {} if model.generation_config.max_new_tokens else {"max_new_tokens": LENGTH}
    return model.generate(torch.tensor([PROMPT]), pad_token_id=0, tokenizer=tokenizer, **length)[0, 5:].tolist()


def reply(served, **params):
    return served.generate([PROMPT], SamplingParams(**{"max_tokens": LENGTH} | params))[0].token_ids


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        lambda plain: {"suppress_tokens": [plain[1], 10**6]},
        lambda plain: {"bad_words_ids": [[plain[0]], [EOS]]},
        lambda plain: {"sequence_bias": [[[plain[1]], -50.0], [[77], 2.0]]},
        lambda plain: {"eos_token_id": [EOS, plain[2]], "min_new_tokens": 6},
        lambda plain: {"eos_token_id": [EOS, plain[2]], "min_length": 9},
    ],
)
def test_a_setting_gives_transformers_reply(folder, settings):
    plain = by_transformers(configure(folder))
    expected = by_transformers(configure(folder, **settings(plain)))
    assert expected not in (plain, plain[:3])
    assert reply(engine(folder, make_head(), dtype="float32", num_speculative_tokens=2)) == expected


def test_stop_strings_end_a_reply_even_if_they_are_special_tokens(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    served = engine(configure(folder, stop_strings=["aa", tokenizer.bos_token]))
    for token, length in ((tokenizer.convert_tokens_to_ids("a"), 2), (tokenizer.bos_token_id, 1)):
        assert reply(served, logit_bias={token: 100}, stop="zzz") == [token] * length
        assert reply(served, logit_bias={token: 100}, ignore_eos=True) == [token] * LENGTH


def test_a_request_overrides_the_penalties_and_the_length(folder):
    served = engine(configure(folder, presence_penalty=1.5, frequency_penalty=-2.0, max_new_tokens=7))
    unset, given = (
        served.intake.new_request(PROMPT, params)
        for params in (SamplingParams(), SamplingParams(presence_penalty=0, frequency_penalty=1, max_tokens=9))
    )
    assert (unset.params.presence_penalty, unset.params.frequency_penalty, unset.max_tokens) == (1.5, -2, 7)
    assert (given.params.presence_penalty, given.params.frequency_penalty, given.max_tokens) == (0, 1, 9)
    assert engine(configure(folder, max_length=30)).intake.new_request(PROMPT, SamplingParams()).max_tokens == 25


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("bad_words_ids", [[5, 6]]), ("sequence_bias", [[[5, 6], 1.0]]), ("begin_suppress_tokens", [5]),
        ("no_repeat_ngram_size", 3), ("num_beams", 4), ("typical_p", 0.5), ("forced_bos_token_id", 0),
        ("exponential_decay_length_penalty", [4, 1.1]), ("watermarking_config", {}), ("temperature", "0.7"),
        ("suppress_tokens", "5"), ("min_new_tokens", -1), ("do_sample", "false"), ("eos_token_id", "</s>"),
    ],
)  # fmt: skip
def test_a_setting_that_cannot_be_applied_is_refused_by_name(folder, key, value):
    with pytest.raises(UserError, match=key):
        engine(configure(folder, **{"do_sample": True, key: value}))


def test_overrides_and_settings_without_effect(folder, tmp_path):
    def resolved(**options):
        request = engine(folder, **options).intake.new_request(PROMPT, SamplingParams())
        return request.params.temperature, request.params.top_k, request.stop_ids, request.max_tokens > 20

    neutral = {"num_beams": 1, "no_repeat_ngram_size": 0, "typical_p": 0.5, "max_length": 20, "bad_words_ids": None}
    configure(folder, top_k=5, eos_token_id=7, begin_suppress_tokens=[5], **neutral)
    assert resolved(override_generation_config={"begin_suppress_tokens": None}) == (0, 5, {7, EOS}, True)
    assert resolved(generation_config="vllm") == (1, 0, {7, EOS}, True)
    other = {"generation_config": configure(tmp_path, top_k=9), "override_generation_config": {"temperature": 0.5}}
    assert resolved(**other) == (0.5, 9, {EOS}, True)
    with pytest.raises(UserError, match="auto, vllm or a folder"):
        engine(folder, generation_config="vlm")


def test_an_older_model_keeps_its_settings_in_its_config(folder):
    (folder / "generation_config.json").unlink(missing_ok=True)
    saved = json.loads((folder / "config.json").read_text()) | {"repetition_penalty": 1.3, "top_k": 50, "num_beams": 1}
    (folder / "config.json").write_text(json.dumps(saved))
    assert open_model(folder).generation_config == {"repetition_penalty": 1.3}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("form", "key"), [("llama", "rope_scaling"), ("gguf", "rope_parameters"), ("olmo2", "rope_scaling")]
)
def test_hf_overrides_act_like_an_edited_config(folder, tmp_path, form, key):
    if form == "olmo2":
        folder = Path(make_family(tmp_path / "general", form))
    name = write_gguf(folder, tmp_path / "model.gguf") if form == "gguf" else folder
    params = SamplingParams(temperature=0, max_tokens=8, logprobs=1, ignore_eos=True)
    overridden = engine(name, hf_overrides={key: YARN})
    reference = open_model(name, overrides=Overrides({key: YARN})).load_transformers(torch.float32)
    saved = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(saved | {"rope_parameters": saved["rope_parameters"] | YARN}))
    assert overridden.intake.max_model_len == 1024
    assert_same(overridden.generate([PROMPT], params), engine(folder).generate([PROMPT], params), tolerance=1e-5)
    tokens = torch.tensor([PROMPT])
    torch.testing.assert_close(reference(tokens).logits, AutoModelForCausalLM.from_pretrained(folder)(tokens).logits)


def test_hf_overrides_reach_a_multimodal_models_text_config(tmp_path):
    name = make_family(tmp_path, "gemma3")
    for changes in ({"rope_scaling": YARN}, {"text_config": {"rope_parameters": YARN}}):
        rope = open_model(name, overrides=Overrides(changes)).text_config.rope_parameters
        assert (rope["full_attention"]["factor"], rope["sliding_attention"]["rope_type"]) == (4, "default")
    with pytest.raises(UserError, match="Did you mean max_position_embeddings"):
        engine(name, hf_overrides={"max_position_embedding": 9})
