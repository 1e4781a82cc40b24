"""Heads are written for llama.cpp, or refused with the cause.

To also compare the drafts with those of llama.cpp's own server, set LLAMA_SERVER to the command that starts it.
"""

import os
import re
import shlex
import time

import gguf
import pytest
import torch
from gguf_files import write_gguf
from llama_server import llama_server
from tiny import VOCAB, make_head, make_target, make_tokenizer, random_prompts
from transformers import AutoModelForCausalLM

from drafthead.heads import UserError, export_head
from drafthead.serve.drafting.models.heads import serve_head
from drafthead.serve.drafting.models.on_known_text import KnownTextDrafter
from drafthead.serve.loading import Models
from drafthead.serve.options import EngineOptions
from drafthead.train.recipe import HeadRecipe

FULL, SLIDING = "full_attention", "sliding_attention"
ROPE = {"rope_theta": 300.0, "factor": 4.0, "original_max_position_embeddings": 16}
LLAMA3 = ROPE | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
NO_MARKOV = {"markov_rank": 0, "confidence_head_with_markov": False}
HEADS = {
    "eagle3": {"norm_before_fc": True},
    "eagle3-residual-full-vocabulary": {"norm_before_residual": True, "draft_vocab_size": None},
    "eagle3-llama3-own-embedding": {"rope_parameters": LLAMA3, "own_embedding": True},
    "eagle3-yarn": {"rope_parameters": ROPE | {"rope_type": "yarn"}},
    "eagle3-linear": {"rope_parameters": {"rope_type": "linear", "rope_theta": 300.0, "factor": 4.0}},
    "dflash": {},
    "dflash-draft-vocabulary-own-embedding": {"draft_vocab_size": 101, "own_embedding": True},
    "dflash-from-anchor-causal": {"sample_from_anchor": True, "causal": True},
    "dflash-sliding": {"layer_types": [SLIDING, SLIDING], "sliding_window": 6},
    "dflash-two-way-mixed": {"layer_types": [SLIDING, FULL], "sliding_window": 6, "causal": False},
    "dspark": {},
    "dspark-draft-vocabulary": {"draft_vocab_size": 101, "sample_from_anchor": False},
    "dspark-plain-confidence": {"confidence_head_with_markov": False},
    "dspark-no-markov": NO_MARKOV | {"sample_from_anchor": False},
}


def head_named(name):
    return make_head(name.split("-")[0], max_position_embeddings=256, **HEADS[name])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return make_target(tmp_path_factory.mktemp("target"), mixing=0.15)


@pytest.fixture(scope="module")
def file(folder):
    tokenizer = make_tokenizer()
    tokens = [*tokenizer.convert_ids_to_tokens(range(len(tokenizer))), "ab", "ac", "ad", "ae"]
    merges = {"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.merges": ["a b"]}  # llama.cpp needs at least one
    return write_gguf(folder, f"{folder}/the target.gguf", metadata=merges)


def read(path):
    reader = gguf.GGUFReader(path)
    tensors = {tensor.name: tensor for tensor in reader.tensors}
    return {key: field.contents() for key, field in reader.fields.items()}, tensors


def test_an_eagle3_head_has_the_keys_and_tensors_that_llama_cpp_reads(file, tmp_path):
    head, output = make_head(norm_before_fc=True, intermediate_size=64), tmp_path / "my head.gguf"
    command = export_head(head, "gguf", output, file)
    flags = ["-m", file, "-md", str(output), "--spec-type", "draft-eagle3", "--spec-draft-n-max", "3"]
    assert shlex.split(command) == ["llama-server", *flags]

    keys, tensors = read(output)
    assert (keys["general.architecture"], keys["eagle3.target_layers"]) == ("eagle3", [0, 1, 2])
    assert (keys["eagle3.norm_before_fc"], keys["eagle3.attention.key_length"]) == (True, 8)
    assert keys["tokenizer.ggml.tokens"] == read(file)[0]["tokenizer.ggml.tokens"]
    assert tensors["d2t"].data.tolist() == head.token_ids.tolist()
    assert tensors["enc.output_norm.weight"].data.tolist() == head.input_norm.weight.tolist()
    assert tensors["blk.0.attn_q.weight"].data[:3].tolist() == head.layer.q_proj.weight[[0, 4, 1]].tolist()
    down = tensors["blk.0.ffn_down.weight"]
    assert down.tensor_type.name == "Q8_0"
    rounded = torch.from_numpy(gguf.dequantize(down.data, down.tensor_type))
    torch.testing.assert_close(rounded, head.layer.down_proj.weight, rtol=0, atol=0.005)


@pytest.mark.parametrize(
    ("name", "spec_type", "drafts"),
    [
        ("dflash", "draft-dflash", 4),
        ("dflash-from-anchor-causal", "draft-dspark", 5),
        ("dspark", "draft-dspark", 5),
        ("dspark-draft-vocabulary", "draft-dspark", 4),
        ("dspark-no-markov", "draft-dflash", 4),
    ],
)
def test_a_block_heads_command_asks_for_its_whole_block(file, tmp_path, name, spec_type, drafts):
    command = export_head(head_named(name), "gguf", tmp_path / "head.gguf", file)
    assert command.endswith(f"--spec-type {spec_type} --spec-draft-n-max {drafts}")
    keys, tensors = read(tmp_path / "head.gguf")
    assert (keys["tokenizer.ggml.mask_token_id"], keys["dflash.sample_from_anchor"]) == (260, drafts == 5)
    assert ("markov_w1.weight" in tensors) == (spec_type == "draft-dspark")


def test_an_eagle3_head_with_a_window_is_exported_with_a_note(file, tmp_path, caplog):
    export_head(make_head(sliding_window=32), "gguf", tmp_path / "head.gguf", file)
    assert "llama.cpp has no sliding window" in caplog.text and (tmp_path / "head.gguf").exists()


def test_tables_are_fitted_to_a_vocabulary_with_other_padding(file, tmp_path):
    export_head(make_head("dspark", vocab_size=VOCAB + 9), "gguf", tmp_path / "head.gguf", file)
    tensors = read(tmp_path / "head.gguf")[1]
    assert len(tensors["markov_w1.weight"].data) == len(tensors["markov_w2.weight"].data) == VOCAB


@pytest.mark.parametrize(
    ("kind", "settings", "cause"),
    [
        ("medusa", {}, "type medusa"),
        ("eagle", {}, "type eagle"),
        ("eagle3", {"fc_norm": True}, "with fc_norm"),
        ("eagle3", {"norm_output": True}, "with norm_output"),
        ("eagle3", {"qk_norm": True}, "with qk_norm"),
        ("eagle3", {"taps": [0, 1]}, "2 taps"),
        ("eagle3", {"num_layers": 2}, "with 2 layers"),
        ("eagle3", {"taps": [0, 1, 3]}, "taps layer 3"),
        ("eagle3", {"hidden_size": 48}, "hidden size 48"),
        ("eagle3", {"tokenizer_fingerprint": "other"}, "another tokenizer"),
        ("dflash", {"layer_types": [SLIDING, FULL], "sliding_window": 6}, "only some layers are causal"),
    ],
)
def test_a_head_that_llama_cpp_cannot_run_is_refused(file, tmp_path, kind, settings, cause):
    with pytest.raises(UserError, match=cause):
        export_head(make_head(kind, **settings), "gguf", tmp_path / "head.gguf", file)
    assert not list(tmp_path.iterdir())


def test_a_target_that_llama_cpp_cannot_draft_for_is_refused(folder, tmp_path):
    granite = write_gguf(folder, tmp_path / "granite.gguf", metadata={"general.architecture": "granite"})
    for target, cause in [(granite, "architecture granite"), (folder, "--target FILE.gguf")]:
        with pytest.raises(UserError, match=cause):
            export_head(make_head(), "gguf", tmp_path / "head.gguf", target)


def test_no_file_is_replaced(file, tmp_path):
    for output, cause in [(file, "already exists"), (tmp_path, "is a folder"), (None, "--output HEAD.gguf")]:
        with pytest.raises(UserError, match=cause):
            export_head(make_head(), "gguf", output, file)


def test_the_default_norm_suits_every_engine_and_gives_way_to_fc_norm(file, tmp_path):
    flags = HeadRecipe().model_dump(include={"fc_norm", "norm_before_fc", "norm_output", "norm_before_residual"})
    for format in ("vllm", "sglang", "gguf"):
        assert export_head(make_head(taps=[2, 2, 2], **flags), format, tmp_path / format, file)
    assert not HeadRecipe(fc_norm=True).norm_before_fc and not HeadRecipe(fc_norm=False).norm_before_fc


@pytest.mark.skipif("LLAMA_SERVER" not in os.environ, reason="opt-in: set LLAMA_SERVER")
@pytest.mark.parametrize("name", HEADS)
@torch.no_grad()
def test_llama_cpp_drafts_the_same_tokens(folder, file, tmp_path, name):
    """Random heads have almost no draft accepted, so the first round's drafts are read from the server's log."""
    head, log, prompts = head_named(name), tmp_path / "log", random_prompts(12, 20, 40)
    command = export_head(head, "gguf", tmp_path / "head.gguf", file)
    depth, model = int(command.split()[-1]), AutoModelForCausalLM.from_pretrained(folder)
    target = Models(folder, None, None, EngineOptions()).target
    same = 0
    with llama_server(os.environ["LLAMA_SERVER"], command, log, "--verbosity", "5", context=256) as complete:
        for prompt in prompts:
            logged = log.stat().st_size
            root = complete(prompt, depth + 3, ignore_eos=True)["tokens"][0]
            time.sleep(0.2)  # the server writes its log on another thread
            theirs = re.findall(rb"draft candidate +0, pos +\d+: +(\d+)", log.read_bytes()[logged:])[:depth]
            tokens = torch.tensor([*prompt, root])
            states = model(tokens[None], output_hidden_states=True).hidden_states
            features = torch.cat([states[tap][0] for tap in head.config.taps], -1)
            drafter = KnownTextDrafter(serve_head(head, target, 64, 1, rounded=False), tokens, features, 64)
            same += drafter.chain(len(prompt), depth) == list(map(int, theirs))
    assert same >= len(prompts) - 2  # llama.cpp keeps keys and values in 16 bits, which decides near-ties
