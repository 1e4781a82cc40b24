"""Our own format, and the EAGLE and Medusa layouts in both directions."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from head_files import draft_logits, read, write
from paths import STORED
from rigs import engine
from safetensors.torch import load_file
from tiny import VOCAB, make_head, make_target, make_tokenizer
from transformers import AutoModelForCausalLM

from drafthead.heads import UserError, export_head, load_head
from drafthead.heads.formats.checkpoint import save_head
from drafthead.serve import SamplingParams

LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8,
}


@pytest.fixture(scope="module")
def deep_target(tmp_path_factory):
    return make_target(tmp_path_factory.mktemp("deep"), num_hidden_layers=9)


@pytest.mark.parametrize(
    ("kind", "format", "settings"),
    [
        ("eagle3", "vllm", {"fc_norm": True, "norm_before_residual": True, "rope_parameters": LLAMA3}),
        ("eagle3", "vllm", {"draft_vocab_size": None, "own_embedding": True}),
        ("eagle3", "sglang", {"taps": [2, 4, 6], "norm_output": True}),
        ("eagle3", "sglang", {"taps": [2, 5, 8], "norm_before_fc": True}),
        ("eagle3", "speculators", {"norm_before_fc": True, "norm_output": True, "rope_parameters": LLAMA3}),
        ("eagle3", "vllm", {"sliding_window": 3, "num_layers": 3}),
        ("eagle3", "sglang", {"sliding_window": 3, "num_layers": 2, "taps": [2, 4, 6]}),
        ("eagle3", "speculators", {"sliding_window": 3, "num_layers": 2}),
        ("eagle", "vllm", {"sliding_window": 3}),
        ("eagle", "vllm", {}),
        ("eagle", "sglang", {}),
        ("eagle", "sglang", {"fc_bias": True}),
        ("medusa", "vllm", {"shared_lm_head": False, "medusa_layers": 2, "draft_vocab_size": VOCAB, "fc_bias": False}),
    ],
)
def test_exports_round_trip(deep_target, tmp_path, kind, format, settings):
    head = make_head(kind, target=deep_target, **settings)
    command = shlex.split(export_head(head, format, tmp_path / "it's out"))
    loaded = load_head(tmp_path / "it's out")
    embedding = load_file(f"{deep_target}/model.safetensors")["model.embed_tokens.weight"]
    torch.testing.assert_close(draft_logits(loaded, embedding), draft_logits(head, embedding), atol=1e-5, rtol=0)
    assert (loaded.config.taps, loaded.config.context_tokens) == (head.config.taps, head.config.context_tokens)
    assert ("--speculative-draft-window-size 3" in shlex.join(command)) == (
        format == "sglang" and "num_layers" in settings
    )
    if format == "sglang":
        assert command[command.index("--speculative-draft-model-path") + 1] == str(tmp_path / "it's out")
    else:
        assert command[:4] == ["vllm", "serve", deep_target, "--speculative-config"]
        assert json.loads(command[4])["method"] == kind


@pytest.mark.parametrize("shared", [True, False])
def test_a_medusa_export_fills_its_vocabulary_with_tokens_that_are_never_drafted(target, tmp_path, shared):
    head = make_head("medusa", target=target, shared_lm_head=shared)
    export_head(head, "vllm", tmp_path)
    ours, whole = draft_logits(head)[..., head.token_ids], draft_logits(load_head(tmp_path))
    torch.testing.assert_close(whole[..., head.token_ids], ours, atol=1e-5, rtol=0)
    assert torch.equal(whole.argmax(-1), head.token_ids[ours.argmax(-1)])
    config, tensors = read(tmp_path)
    assert "token_map" not in tensors
    write(tmp_path, config | {"truncated_vocab_size": 101}, tensors | {"token_map": head.token_ids})
    assert torch.equal(draft_logits(load_head(tmp_path)), draft_logits(head))


def test_the_speculators_export_holds_the_targets_embedding(target, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(target)
    model.save_pretrained(tmp_path / "sharded", max_shard_size="20KB")
    for number, folder in enumerate((target, str(tmp_path / "sharded"))):
        export_head(make_head(target=folder), "speculators", tmp_path / str(number))
        assert torch.equal(read(tmp_path / str(number))[1]["embed_tokens.weight"], model.model.embed_tokens.weight)
    model.config.save_pretrained(tmp_path / "bare")
    with pytest.raises(UserError, match="has none"):
        export_head(make_head(target=str(tmp_path / "bare")), "speculators", tmp_path / "out")


def test_an_export_follows_an_adapter_to_its_base(target, tmp_path):
    head, adapter = make_head(target=target), tmp_path / "adapter_config.json"
    adapter.write_text("{}")
    with pytest.raises(UserError, match="no base_model_name_or_path"):
        export_head(head, "speculators", tmp_path / "out", target=str(tmp_path))
    adapter.write_text(json.dumps({"base_model_name_or_path": target}))
    export_head(head, "speculators", tmp_path / "out", target=str(tmp_path))
    embedding = load_file(f"{target}/model.safetensors")["model.embed_tokens.weight"]
    assert torch.equal(read(tmp_path / "out")[1]["embed_tokens.weight"], embedding)


def test_the_eagle3_export_has_the_published_names(deep_target, tmp_path):
    head = make_head(target=deep_target, taps=[2, 4, 6])
    export_head(head, "sglang", tmp_path / "out")
    config, tensors = read(tmp_path / "out")
    layer = [f"self_attn.{x}_proj" for x in "qkvo"] + [f"mlp.{x}_proj" for x in ("gate", "up", "down")]
    layer += ["input_layernorm", "hidden_norm", "post_attention_layernorm"]
    assert set(tensors) == {
        "d2t",
        "t2d",
        "fc.weight",
        "norm.weight",
        "lm_head.weight",
        *(f"midlayer.{x}.weight" for x in layer),
    }
    assert torch.equal(tensors["d2t"] + torch.arange(101), head.token_ids)
    assert torch.equal(tensors["t2d"].nonzero()[:, 0], head.token_ids)
    assert (config["architectures"], config["tie_word_embeddings"]) == (["LlamaForCausalLMEagle3"], False)
    assert config["norm_before_residual"] is False
    assert "eagle_config" not in config


@pytest.mark.parametrize(
    ("kind", "format", "settings", "cause"),
    [
        ("eagle3", "sglang", {"norm_before_residual": True}, "norm_before_residual"),
        ("eagle3", "sglang", {"taps": [3, 4, 5]}, "taps"),
        ("eagle3", "vllm", {"taps": [3, 4]}, "2 taps"),
        ("eagle3", "vllm", {"qk_norm": True}, "qk_norm"),
        ("eagle", "vllm", {"fc_bias": True}, "fc_bias"),
        ("eagle", "speculators", {}, "type eagle"),
        ("eagle3", "speculators", {"draft_vocab_size": None}, "output layer"),
        ("medusa", "sglang", {}, "type medusa"),
    ],
)
def test_what_a_layout_cannot_express_is_refused(deep_target, tmp_path, kind, format, settings, cause):
    with pytest.raises(UserError, match=cause):
        export_head(make_head(kind, target=deep_target, **settings), format, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_export_does_not_overwrite(target, tmp_path):
    (tmp_path / "mine.txt").touch()
    with pytest.raises(UserError, match="already exists"):
        export_head(make_head(target=target), "vllm", tmp_path)


def test_original_eagle_layouts(deep_target, tmp_path):
    """They have pickled weights, the old rotary keys, no taps, and a bias that the config does not mention."""
    for kind, settings in (("eagle3", {"taps": None}), ("eagle", {"fc_bias": True, "own_embedding": True})):
        head = make_head(kind, target=deep_target, rope_parameters=LLAMA3, **settings)
        export_head(head, "sglang", tmp_path / kind)
        config, tensors = read(tmp_path / kind)
        config = {key: value for key, value in config.items() if key != "rope_parameters" and value is not False}
        folder = write(
            tmp_path / f"original-{kind}",
            config | {"architectures": ["LlamaForCausalLM"]},
            tensors,
            "pytorch_model.bin",
        )
        assert torch.equal(draft_logits(load_head(folder)), draft_logits(head))
        params = SamplingParams(temperature=0, max_tokens=5)
        assert engine(deep_target, folder, num_speculative_tokens=2).generate("a", params) == engine(
            deep_target
        ).generate("a", params)
    moved = load_head(tmp_path / "original-eagle3", taps=[1, 2, 3], rope_theta=1e4).config
    assert (moved.taps, moved.rope_parameters) == ([1, 2, 3], LLAMA3 | {"rope_theta": 1e4})


def test_specforge_counts_taps_from_layer_outputs(deep_target, tmp_path):
    export_head(make_head(target=deep_target, taps=None), "vllm", tmp_path)
    config, tensors = read(tmp_path)
    nested = {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 3, 5], "use_aux_hidden_state": True}}
    assert load_head(write(tmp_path, config | nested, tensors)).config.taps == [2, 4, 6]


@pytest.mark.parametrize("version", [1, 2])
def test_original_medusa_layouts(target, tmp_path, version):
    head = make_head(
        "medusa",
        **({"shared_lm_head": False, "draft_vocab_size": VOCAB} if version == 1 else {"draft_vocab_size": None}),
    )
    tensors = {
        f"{k}.0.linear.{name}": x.data for k, block in enumerate(head.blocks) for name, x in block[0].named_parameters()
    }
    tensors |= {f"{k}.1.weight": layer.weight.data for k, layer in enumerate(head.lm_heads or ())}
    config = {"medusa_num_heads": 2, "medusa_num_layers": 1, "base_model_name_or_path": target}
    write(tmp_path, config, tensors, "medusa_lm_head.pt" if version == 1 else "medusa_lm_head.safetensors")
    assert torch.equal(draft_logits(load_head(tmp_path)), draft_logits(head))
    assert (
        engine(None, tmp_path, num_speculative_tokens=4)
        .generate("a", SamplingParams(max_tokens=3, ignore_eos=True))[0]
        .finish_reason
        == "length"
    )


@pytest.mark.slow
@pytest.mark.parametrize("format", ["drafthead", "vllm"])
@pytest.mark.parametrize("kind", ["eagle3", "eagle", "medusa", "dspark"])
def test_loading_is_strict(target, tmp_path, kind, format):
    head, folder = make_head(kind, target=target), tmp_path / "head"
    save_head(head, folder) if format == "drafthead" else export_head(head, format, folder)
    config, tensors = read(folder)
    for name in tensors.keys() - {"t2d"}:
        word = [part for part in name.split(".") if part not in ("weight", "bias")][0 if "blocks" in name else -1]
        for broken in (
            {key: x for key, x in tensors.items() if key != name},
            tensors | {name: tensors[name][..., :-1].clone()},
        ):
            with pytest.raises(UserError, match=word):
                load_head(write(folder, config, broken))
    with pytest.raises(UserError, match="tensor surprise is unknown"):
        load_head(write(folder, config, tensors | {"surprise": torch.ones(1)}))
    with pytest.raises(UserError, match="parallel_drafting"):
        load_head(write(folder, config | {"parallel_drafting": True}, tensors))


def test_damaged_heads_are_named(tmp_path):
    folder = tmp_path / "head"
    save_head(make_head(), folder)
    config, tensors = read(folder)
    for change, cause in (
        ({"format_version": 4}, "Upgrade"),
        ({"fc_norm": "yes"}, "fc_norm"),
        ({"vocab_size": 50}, "outside"),
    ):
        with pytest.raises(UserError, match=cause):
            load_head(write(folder, config | change, tensors))
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-9])
    with pytest.raises(UserError, match="truncated"):
        load_head(folder)
    (folder / "model.safetensors").unlink()
    with pytest.raises(UserError, match="has no weights"):
        load_head(folder)
    with pytest.raises(UserError, match="more than tensors"):
        load_head(write(folder, config, {"fc.weight": Path("not a tensor")}, "pytorch_model.bin"))


@pytest.mark.slow
def test_a_head_must_fit_the_target(trained, tmp_path):
    misfits = {
        "hidden size 40": {"hidden_size": 48},
        "another tokenizer": {"tokenizer": make_tokenizer(reverse=True)},
        "has 1 layers": {"num_hidden_layers": 1},
    }
    for index, (cause, settings) in enumerate(misfits.items()):
        with pytest.raises(UserError, match=f"{cause}.*\nTrain one for it"):
            engine(make_target(tmp_path / str(index), **settings), trained().head_path)


@pytest.mark.slow
def test_the_self_check_names_the_cause(target, trained, tmp_path, caplog):
    head = trained().head_path
    with pytest.raises(UserError, match=r"self-check.*taps \[0, 1, 1\]"):
        engine(target, head, taps=[0, 1, 1])
    with pytest.raises(UserError, match=r"self-check.*rotary"):
        engine(target, head, rope_theta=100)
    engine(shutil.copytree(target, tmp_path / "moved"), head, dtype="bfloat16")
    assert not [record for record in caplog.records if record.name.endswith("self_check")]
    engine(make_target(tmp_path / "tuned", mixing=0.05), head)
    assert "other weights" in caplog.text
    assert "%" not in caplog.text  # the probe is too short for a figure, or for advice to train again
    assert "train-head" not in caplog.text


def test_format_version_1_still_loads(tmp_path):
    """tests/stored is never regenerated, since it stands for what users have on disk."""
    head = load_head(STORED / "run-v1/head")
    torch.testing.assert_close(
        draft_logits(head)[:, -1], load_file(STORED / "head-v1-logits.safetensors")["logits"], atol=1e-4, rtol=0
    )
    assert head.probe is not None
    assert (
        engine(STORED / "target", head, num_speculative_tokens=2)
        .generate("a", SamplingParams(max_tokens=3, ignore_eos=True))[0]
        .token_ids
    )
