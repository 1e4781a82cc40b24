"""Heads from other trainers load, and an export is checked before it is written."""

import json
import shlex
import shutil
from unittest import mock

import huggingface_hub
import pytest
import torch
from head_files import draft_logits, read, write
from tiny import make_head, make_target, make_tokenizer
from transformers import LlamaConfig, Qwen3Config
from transformers.models.qwen3.modeling_qwen3 import Qwen3Attention

from drafthead.base.errors import UnavailableError
from drafthead.heads import UserError, export_head, load_head
from drafthead.heads.formats.checkpoint import is_head, save_head

TAPS = "eagle_aux_hidden_state_layer_ids"
LAYER = {"num_q_heads": 4, "num_kv_heads": 2}


def published(target, folder, format="vllm", kind="eagle3", **settings):
    """Return a head, and its config and tensors as another trainer writes them, with no flag at the top level."""
    head = make_head(kind, target=target, **LAYER | settings)
    export_head(head, format, folder)
    config, tensors = read(folder)
    return head, {key: value for key, value in config.items() if "norm" not in key or key == "rms_norm_eps"}, tensors


@pytest.mark.parametrize(
    "keys",
    [
        {"eagle_config": {"next_layer_regular": True, "parallel_draft_step": 1, "parallel_draft_heads_num_layers": 1}},
        {"eagle_config": {"use_last_layernorm": None, "use_mtp_layernorm": False, TAPS: []}},
        {"target_model_type": "qwen3_moe", "decoder_sparse_step": 1, "router_aux_loss_coef": 0.001},
        {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True},
        {"num_aux_hidden_states": 3, "partial_rotary_factor": 1.0, "pad_id": 7, "modal_type": "VLM"},
        {"id2label": {"0": "LABEL_0"}, "max_length": 20, "top_k": 50, "return_dict": True},
        {"rope_parameters": None, "rope_scaling": {"type": "mrope", "mrope_section": [1, 1, 2]}},
        {"num_hidden_layers": 36, "layer_types": ["full_attention"] * 36, "intermediate_size": 96, "hidden_size": 64},
        {"attention_bias": True, "mlp_bias": True, "fc_norm": True, "kv_lora_rank": 512, "draft_vocab_size": 32000},
        {"head_dim": None},
        {"head_dim": 128},
        {"num_key_value_heads": 4},
        {"vocab_size": 101, "draft_vocab_size": None, "target_vocab_size": 263},
    ],
)
def test_irrelevant_keys_are_accepted(target, tmp_path, keys):
    head, config, tensors = published(target, tmp_path)
    assert torch.equal(draft_logits(load_head(write(tmp_path, config | keys, tensors))), draft_logits(head))


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"eagle_config": {"parallel_draft_step": 2}}, "parallel_draft_step"),
        ({"eagle_config": {"eh_proj_before_attn": True}}, "eh_proj_before_attn"),
        ({"eagle_config": {"use_last_layernorm": False}}, "use_last_layernorm"),
        ({"num_aux_hidden_states": 5}, "num_aux_hidden_states is 5"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"eagle_config": [1]}, "not of the kind"),
        ({"hidden_size": "40"}, "hidden_size"),
        ({"head_dim": 8.0}, "head_dim"),
        ({"rms_norm_eps": "small"}, "rms_norm_eps"),
        ({"norm_output": "false"}, "norm_output"),
        ({TAPS: [1, 2]}, "reads 3 of the target's layers, not 2"),
        ({"num_attention_heads": 3, "head_dim": 6}, "multiple of num_kv_heads"),
    ],
)
def test_keys_that_matter_are_still_refused(target, tmp_path, keys, cause):
    _, config, tensors = published(target, tmp_path)
    with pytest.raises(UserError, match=cause):
        load_head(write(tmp_path, config | keys, tensors))


@pytest.mark.parametrize("flag", ["fc_norm", "norm_before_fc", "norm_output", "norm_before_residual"])
@pytest.mark.parametrize(("format", "section"), [("vllm", "eagle_config"), ("speculators", "transformer_layer_config")])
def test_nested_flags_are_read(target, tmp_path, flag, format, section):
    head, config, tensors = published(target, tmp_path, format, own_embedding=True, **{flag: True})
    config[section] = config.get(section, {}) | {flag: True}
    assert torch.equal(draft_logits(load_head(write(tmp_path, config, tensors))), draft_logits(head))


@pytest.mark.parametrize(
    "keys",
    [
        {"rope_scaling": {"rope_type": "linear", "factor": 2.0}, "rope_theta": 500.0},
        {"rope_scaling": {"type": "linear", "factor": 2.0, "rope_theta": 700.0}},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 900.0}, "rope_theta": 500.0},
    ],
)
def test_rotary_settings_are_read_as_transformers_reads_them(target, tmp_path, keys):
    _, config, tensors = published(target, tmp_path)
    ours = load_head(write(tmp_path, config | keys, tensors)).config.rope_parameters
    theirs = LlamaConfig.from_pretrained(tmp_path).rope_parameters
    assert ours == {key: value for key, value in theirs.items() if key != "type"}
    assert ours["rope_theta"] != 10000


def test_rotary_settings_per_type_of_layer(target, tmp_path):
    _, config, tensors = published(target, tmp_path)
    by_type = {"full_attention": {"rope_theta": 700.0}, "sliding_attention": {"rope_theta": 300.0}}
    config |= {"rope_parameters": by_type, "layer_types": ["sliding_attention", "full_attention"]}
    assert load_head(write(tmp_path, config, tensors)).config.rope_parameters["rope_theta"] == 300


@pytest.mark.parametrize(
    "keys", [{"_torchspec_version": "0.1", TAPS: [0, 1, 3]}, {"target_layer_ids": [0, 1, 3], TAPS: None}]
)
def test_torchspec_and_deepspec_count_taps_from_layer_outputs(target, tmp_path, keys):
    _, config, tensors = published(target, tmp_path)
    assert load_head(write(tmp_path, config | keys, tensors)).config.taps == [1, 2, 4]


def test_an_eagle3_head_with_qwen3s_attention(target, tmp_path):
    _, config, tensors = published(target, tmp_path / "theirs")
    qwen = Qwen3Config(hidden_size=80, num_attention_heads=4, num_key_value_heads=2, head_dim=8)
    qwen._attn_implementation = "sdpa"
    theirs = Qwen3Attention(qwen, 0).requires_grad_(False)
    theirs.o_proj = torch.nn.Linear(32, 40, bias=False)
    theirs.q_norm.weight.uniform_(0.5, 1.5)
    theirs.k_norm.weight.uniform_(0.5, 1.5)
    tensors |= {f"midlayer.self_attn.{name}": tensor for name, tensor in theirs.state_dict().items()}
    tensors["midlayer.mlp.down_proj.weight"].zero_()
    config |= {"architectures": ["Qwen3Eagle3Model"], "ttt_length": 7, "target_model_name_or_path": "some/model"}
    save_head(load_head(write(tmp_path / "theirs", config, tensors)), tmp_path / "ours")
    head = load_head(tmp_path / "ours")
    assert head.config.target == "some/model"

    def attention(*qkv):
        q, k, v = (x.unflatten(-1, (-1, 8)).transpose(1, 2) for x in qkv)
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return out.transpose(1, 2).flatten(2)

    x, no_rotation = torch.randn(1, 5, 80), (torch.ones(1, 5, 8), torch.zeros(1, 5, 8))
    torch.testing.assert_close(head.layer(x, 0, attention), theirs(x, no_rotation, None)[0])


def test_an_eagle_head_with_more_layers_is_refused(target, tmp_path):
    _, config, tensors = published(target, tmp_path)
    with pytest.raises(UserError, match=r"later_layers\.0\.down_proj\.weight is missing"):
        load_head(write(tmp_path, config, tensors | {"layers.1.input_layernorm.weight": torch.ones(40)}))


def test_tensors_tell_an_eagle_head_from_a_model(target, tmp_path):
    _, config, tensors = published(target, tmp_path / "head", kind="eagle")
    assert is_head(write(tmp_path / "head", config | {"num_hidden_layers": 3}, tensors))
    assert not is_head(target)
    assert not is_head(make_target(tmp_path / "one layer", num_hidden_layers=1))
    assert not is_head(make_target(tmp_path / "in shards", num_hidden_layers=1, shard="20KB"))


def test_sglangs_names_for_the_tap_norms(target, tmp_path):
    head, config, tensors = published(target, tmp_path, fc_norm=True)
    for tap, name in enumerate(["low", "mid", "high"]):
        tensors[f"aux_norm_{name}.weight"] = tensors.pop(f"fc_norm.{tap}.weight")
    loaded = load_head(write(tmp_path, config | {"use_aux_norm": True}, tensors))
    assert torch.equal(draft_logits(loaded), draft_logits(head))


@pytest.mark.parametrize(
    ("keys", "window"),
    [
        ({}, 64),
        ({"use_sliding_window": True}, 64),
        ({"use_sliding_window": False}, None),
        ({"layer_types": ["sliding_attention", "full_attention"]}, 64),
        ({"layer_types": ["full_attention", "sliding_attention"]}, None),
    ],
    ids=str,
)
def test_a_sliding_window_is_read_if_the_head_uses_it(target, tmp_path, keys, window):
    _, config, tensors = published(target, tmp_path, "speculators", own_embedding=True)
    config["transformer_layer_config"] |= keys | {"sliding_window": 64}
    assert load_head(write(tmp_path, config, tensors)).config.sliding_window == window


def test_later_layers_have_the_names_and_sizes_that_vllm_gives_them(target, tmp_path):
    head, config, tensors = published(target, tmp_path, num_layers=2, sliding_window=9)
    assert (config["num_hidden_layers"], config["layer_types"]) == (2, ["sliding_attention"] * 2)
    assert [tensors[f"layers.{index}.self_attn.q_proj.weight"].shape[1] for index in (0, 1)] == [80, 40]
    tensors["layers.1.hidden_norm.weight"] = torch.rand(40)  # vLLM has this norm, and never uses it
    torch.testing.assert_close(draft_logits(load_head(write(tmp_path, config, tensors))), draft_logits(head))
    assert load_head(tmp_path).config.context_tokens == head.config.context_tokens == 18
    with pytest.raises(UserError, match="only some of its layers"):
        load_head(write(tmp_path, config | {"layer_types": ["sliding_attention", "full_attention"]}, tensors))


@pytest.mark.parametrize("format", ["vllm", "speculators"])
def test_an_export_must_fit_its_target(trained, tmp_path, format):
    misfits = {
        "hidden size 40": {"hidden_size": 48},
        "another tokenizer": {"tokenizer": make_tokenizer(reverse=True)},
        "has 1 layers": {"num_hidden_layers": 1},
    }
    for index, (cause, settings) in enumerate(misfits.items()):
        with pytest.raises(UserError, match=cause):
            export_head(trained().head_path, format, tmp_path / "out", make_target(tmp_path / str(index), **settings))
    with pytest.raises(UserError, match=r"not here.*--target"):
        export_head(make_head(target=str(tmp_path / "moved")), format, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_an_export_for_a_target_out_of_reach_says_that_it_is_unchecked(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert export_head(make_head(target="someone/model"), "vllm", tmp_path / "out").startswith("vllm serve someone/")
    assert "not checked" in caplog.text


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_weights_that_are_not_finite_are_not_exported(target, tmp_path, value):
    head = make_head(target=target)
    head.norm.weight[3] = value
    with pytest.raises(UserError, match=r"norm\.weight holds NaN or infinity"):
        export_head(head, "vllm", tmp_path / "out")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("heads", "padded"), [((6, 3), (8, 4)), ((6, 2), (8, 2)), ((4, 2), (4, 2))])
def test_llama_config_reads_an_export_with_any_number_of_heads(target, tmp_path, heads, padded):
    head = make_head(target=target, num_q_heads=heads[0], num_kv_heads=heads[1])
    export_head(head, "vllm", tmp_path)
    config = LlamaConfig.from_pretrained(tmp_path)
    assert (config.num_attention_heads, config.num_key_value_heads) == padded
    torch.testing.assert_close(draft_logits(load_head(tmp_path)), draft_logits(head), atol=1e-5, rtol=0)


def test_what_llama_config_refuses_is_not_exported(target, tmp_path):
    head = make_head(target=target, rope_parameters={"rope_type": "dynamic", "rope_theta": 1e4})
    with pytest.raises(UserError, match=r"LlamaConfig.*factor"):
        export_head(head, "vllm", tmp_path / "out")


@pytest.mark.parametrize("key", ["dtype", "torch_dtype"])
@pytest.mark.parametrize("kind", ["eagle3", "eagle"])
def test_sglang_is_given_the_targets_dtype(target, tmp_path, kind, key):
    folder = shutil.copytree(target, tmp_path / "target")
    config = json.loads((folder / "config.json").read_text())
    del config["dtype"]
    (folder / "config.json").write_text(json.dumps(config | {key: "bfloat16"}))
    export_head(make_head(kind, taps=[2, 2, 2] if kind == "eagle3" else None), "sglang", tmp_path / "out", str(folder))
    assert LlamaConfig.from_pretrained(tmp_path / "out").dtype == torch.bfloat16


def test_the_command_serves_an_adapter_on_its_base(target, tmp_path):
    adapter = tmp_path / "it's a=b"
    adapter.mkdir()
    settings = {"base_model_name_or_path": target, "peft_type": "LORA", "r": 24}
    (adapter / "adapter_config.json").write_text(json.dumps(settings))
    head = make_head(target=str(adapter), taps=[2, 2, 2])
    vllm, sglang = (shlex.split(export_head(head, format, tmp_path / format)) for format in ("vllm", "sglang"))
    assert vllm[:3] == ["vllm", "serve", target]
    assert vllm[-5:-1] == ["--enable-lora", "--max-lora-rank", "32", "--lora-modules"]
    assert json.loads(vllm[-1]) == {"name": "adapter", "path": str(adapter)}
    assert sglang[3:5] == ["--model-path", target]
    assert sglang[-2:] == ["--lora-paths", f"adapter={adapter}"]
    export_head(head, "speculators", tmp_path / "speculators")
    assert read(tmp_path / "speculators")[0]["speculators_config"]["verifier"]["name_or_path"] == target

    (adapter / "adapter_config.json").write_text(json.dumps(settings | {"use_dora": True}))
    with pytest.raises(UserError, match=r"use_dora.*merge_and_unload"):
        export_head(head, "vllm", tmp_path / "dora")


def test_an_eagle_1_export_gives_vllm_the_offset_of_its_window_or_leaves_it_out(target, tmp_path, monkeypatch, caplog):
    assert published(target, tmp_path / "whole", kind="eagle", sliding_window=9)[1]["target_layer_count"] == 3
    unreachable = mock.Mock(side_effect=UnavailableError("offline"))
    monkeypatch.setattr("drafthead.heads.formats.export_target.find_folder", unreachable)
    assert "layer_types" not in published(target, tmp_path / "offline", kind="eagle", sliding_window=9)[1]
    assert "sliding window is left out" in caplog.text


@pytest.mark.parametrize("format", ["vllm", "speculators"])
def test_a_whole_vocabulary_is_exported_without_the_map_that_vllm_would_refuse(target, tmp_path, format):
    head, _, tensors = published(target, tmp_path, format, draft_vocab_size=263)
    assert not tensors.keys() & {"d2t", "t2d"}
    loaded = load_head(tmp_path)
    assert torch.equal(loaded.token_ids, head.token_ids) and torch.equal(loaded.lm_head.weight, head.lm_head.weight)
