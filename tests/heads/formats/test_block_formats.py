"""DFlash and DSpark in other tools' layouts, and weights in shards."""

import json
import shlex

import pytest
import torch
from head_files import read, unroll, write
from huggingface_hub import save_torch_state_dict
from safetensors.torch import load_file
from tiny import VOCAB, make_head, make_target
from transformers import AutoModelForCausalLM, Qwen3Config

from drafthead.heads import UserError, export_head, load_head
from drafthead.heads.formats.checkpoint import is_head, save_head

FULL, SLIDING = "full_attention", "sliding_attention"
WINDOW = {"layer_types": [SLIDING, FULL], "sliding_window": 6}
NO_MARKOV = {"markov_rank": 0, "confidence_head_with_markov": False}
# These configs are written out, and not taken from an export, so that a mistake in both directions cannot cancel.
QWEN3 = {
    "model_type": "qwen3", "hidden_size": 40, "intermediate_size": 28, "num_attention_heads": 6, "head_dim": 8,
    "num_key_value_heads": 3, "num_hidden_layers": 2, "layer_types": [FULL, FULL], "max_window_layers": 2,
    "vocab_size": VOCAB, "rope_theta": 10000, "rope_scaling": None, "sliding_window": None, "attention_bias": False,
    "use_sliding_window": False, "hidden_act": "silu", "rms_norm_eps": 1e-6, "max_position_embeddings": 16,
}  # fmt: skip
IDS = {"target_layer_ids": [-1, 1], "mask_token_id": 260}
MARKOV = {
    "markov_rank": 7, "markov_head_type": "vanilla", "enable_confidence_head": True, "confidence_head_with_markov": True
}  # fmt: skip
FLAT = QWEN3 | {"block_size": 5, "num_target_layers": 3}
Z_LAB = FLAT | {"architectures": ["DFlashDraftModel"], "dflash_config": IDS, "auto_map": {"AutoModel": "dflash.D"}}
SPECFORGE = FLAT | {
    "architectures": ["DSparkDraftModel"],
    "dflash_config": IDS | MARKOV | {"projector_type": "dspark", "confidence_head_alpha": 1.0, "shift_label": False},
}
DEEPSPEC = FLAT | IDS | {"architectures": ["Qwen3DSparkModel"], "num_anchors": 512}
TORCHSPEC = {key: value for key, value in FLAT.items() if key not in ("layer_types", "head_dim")} | IDS | {
    "architectures": ["DFlashDraftModel"], "model_type": "dflash", "num_target_layers": 2,
    "target_num_hidden_layers": 36,
}  # fmt: skip
LEFT_FROM_THE_TARGET = {
    "num_hidden_layers": 36, "layer_types": [FULL] * 36, "intermediate_size": 96, "num_attention_heads": 5,
    "num_key_value_heads": 1, "head_dim": 16, "attention_bias": True, "linear_key_head_dim": 16,
    "quantization_config": {"quant_method": "fp8"},
}  # fmt: skip
SPECULATORS = {
    "speculators_model_type": "dspark", "transformer_layer_config": QWEN3, "aux_hidden_state_layer_ids": [0, 2],
    "block_size": 5, "mask_token_id": 260, "draft_vocab_size": VOCAB, "markov_rank": 7,
}  # fmt: skip


def block_logits(head, target):
    """Return the logits of every slot of a block at each of 20 positions, indexed by the target's token ids."""
    weights, config = load_file(f"{target}/model.safetensors"), head.config
    tokens, features = torch.arange(20)[None] * 7, torch.arange(20 * 80).mul(0.23).cos().view(1, 20, -1)
    outputs = torch.cat(unroll(head, weights["model.embed_tokens.weight"], tokens, features, config.num_slots))
    hidden, previous = outputs.split([config.hidden_size, config.markov_rank], -1)
    own = hidden @ (weights["lm_head.weight"] if head.lm_head is None else head.lm_head.weight).T
    logits = torch.zeros(*own.shape[:2], VOCAB)
    ids = slice(None) if head.token_ids is None else head.token_ids
    logits[..., ids] = own + (head.markov_head.markov_w2(previous) if head.markov_head else 0)
    return logits


@pytest.mark.parametrize(
    ("saved", "kind", "settings"),
    [
        (Z_LAB, "dflash", {}),
        (Z_LAB | {"block_size": None, "dflash_config": IDS | {"block_size": 5}}, "dflash", {}),
        (Z_LAB | {"dflash_config": {"mask_token_id": 260}, "num_target_layers": 36}, "dflash", {"taps": [2, 34]}),
        (Z_LAB | WINDOW | {"use_sliding_window": True}, "dflash", WINDOW),
        (Z_LAB | WINDOW | {"is_causal": False}, "dflash", WINDOW | {"causal": False}),
        (Z_LAB | {"dflash_config": IDS | {"causal": True}}, "dflash", {"causal": True}),
        (
            Z_LAB | {"dflash_config": IDS | {"use_swa": True, "swa_window_size": 6}, "layer_types": None},
            "dflash",
            {"layer_types": [SLIDING] * 2, "sliding_window": 6, "causal": False},
        ),
        (SPECFORGE, "dspark", {}),
        (SPECFORGE | {"dflash_config": SPECFORGE["dflash_config"] | {"attention_mode": "gqa"}}, "dspark", {}),
        (SPECFORGE | {"dflash_config": IDS | {"shift_label": True, "use_confidence_head": True}}, "dspark", {}),
        (Z_LAB | {"architectures": ["QwenDFlashDraftModel"], "attention_backend": "flex_attention"}, "dflash", {}),
        (Z_LAB | LEFT_FROM_THE_TARGET, "dflash", {}),
        (TORCHSPEC, "dflash", {}),
        (TORCHSPEC | {"target_layer_ids": None}, "dflash", {"taps": [2, 34]}),
        (TORCHSPEC | MARKOV, "dspark", {}),
        (DEEPSPEC | MARKOV | {"markov_rank": 256}, "dspark", {"confidence_head_with_markov": False}),
        (DEEPSPEC | MARKOV, "dspark", {}),
        (DEEPSPEC | {"markov_rank": 0, "enable_confidence_head": False}, "dflash", {"sample_from_anchor": True}),
        (SPECULATORS, "dspark", {}),
        (
            SPECULATORS | {"transformer_layer_config": QWEN3 | WINDOW, "sample_from_anchor": False},
            "dspark",
            WINDOW | {"window_from_anchor": True, "sample_from_anchor": False},
        ),
    ],
)
def test_published_layouts_are_read(tmp_path, saved, kind, settings):
    head = make_head(kind, **settings)
    loaded = load_head(write(tmp_path, saved, head.state_dict()))
    assert loaded.config == head.config
    torch.testing.assert_close(loaded.state_dict(), head.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(
    "names",
    [
        {"fc.": "context_proj.", "hidden_norm.": "context_norm.", "norm.": "final_norm."},
        {"markov_head.": "", "confidence_head.proj.": "confidence_proj."},
        {"": "_orig_mod.draft_model."},
    ],
    ids=["TorchSpec", "Model-Optimizer", "wrapped"],
)
def test_other_trainers_tensor_names_are_read(tmp_path, names):
    head = make_head("dspark")
    tensors = {"rotary_emb.inv_freq": torch.ones(4)}
    for name, tensor in head.state_dict().items():
        ours = next((start for start in names if name.startswith(start)), None)
        tensors[name if ours is None else names[ours] + name.removeprefix(ours)] = tensor
    loaded = load_head(write(tmp_path, SPECFORGE, tensors))
    torch.testing.assert_close(loaded.state_dict(), head.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("saved", [Z_LAB, SPECFORGE, DEEPSPEC, TORCHSPEC, SPECULATORS])
def test_a_block_heads_config_is_not_taken_for_a_model(tmp_path, saved):
    (tmp_path / "config.json").write_text(json.dumps(saved))
    assert is_head(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(QWEN3 | {"architectures": ["Qwen3ForCausalLM"]}))
    assert not is_head(tmp_path)


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        (Z_LAB | {"architectures": ["DFlash2DraftModel"]}, "a DFlash2 head"),
        (Z_LAB | {"dflash_config": IDS | {"conv_kernel_size": 2}}, "a DFlash2 head"),
        (SPECULATORS | {"speculators_model_type": "dflash2"}, "a DFlash2 head"),
        (Z_LAB | {"architectures": ["LiLiCorrDraftModel"], "conv_kernel_size": 2}, "a LiLiCorr head"),
        (Z_LAB | {"dflash_config": IDS | {"lilicorr_num_layers": 2}}, "a LiLiCorr head"),
        (Z_LAB | {"dflash_config": IDS | {"projector_type": "domino"}}, "a Domino head"),
        (DEEPSPEC | MARKOV | {"markov_head_type": "gated"}, "of type 'gated'"),
        (SPECULATORS | {"markov_head_type": "rnn"}, "of type 'rnn'"),
        (DEEPSPEC | {"architectures": ["Gemma4DSparkModel"]}, "Gemma4DSparkModel"),
        (Z_LAB | {"architectures": ["QwenDFlareDraftModel"]}, "a DFlare head"),
        (Z_LAB | {"dflash_config": IDS | {"attention_mode": "mla"}}, "attention_mode 'mla'"),
        (Z_LAB | {"dflash_config": IDS | {"attention_modes": ["gqa", "kda"]}}, "attention_mode 'kda'"),
        (SPECULATORS | {"speculators_model_type": "peagle"}, "peagle"),
        (Z_LAB | {"dflash_config": [1]}, "not of the kind"),
    ],
)
def test_other_kinds_are_refused_by_name_before_their_weights_are_read(tmp_path, saved, cause):
    (tmp_path / "config.json").write_text(json.dumps(saved))
    with pytest.raises(UserError, match=cause):
        load_head(tmp_path)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"dflash_config": IDS | {"attention_value_scale": 0.6}}, "attention_value_scale"),
        ({"is_neox_style": False}, "is_neox_style"),
        ({"shift_label": True}, "shift_label"),
        ({"block_size": None}, 'lacks block_size. Add.*"block_size": 16'),
        ({"dflash_config": IDS | {"target_layer_ids": [0, 1, 2]}}, "reads 2 of the target's layers, not 3.*--taps"),
        ({"dflash_config": {"target_layer_ids": [0, 1]}}, "lacks mask_token_id"),
        ({"dflash_config": {"mask_token_id": 1}, "num_target_layers": None}, "--taps"),
        ({"layer_types": [FULL]}, "2 layers, but layer_types lists 1"),
        ({"block_size": "5"}, "block_size"),
    ],
)
def test_settings_that_are_not_implemented_or_missing_are_named(tmp_path, change, cause):
    with pytest.raises(UserError, match=cause):
        load_head(write(tmp_path, Z_LAB | change, make_head("dflash").state_dict()))


@pytest.mark.parametrize(
    ("kind", "format", "settings", "method", "drafts"),
    [
        ("dflash", "vllm", {"draft_vocab_size": 101, "causal": False, **WINDOW}, "dflash", 4),
        ("dflash", "vllm", {"draft_vocab_size": VOCAB, "own_embedding": True}, "dflash", 4),
        ("dflash", "vllm", {"sample_from_anchor": True, "draft_vocab_size": 101}, "dspark", 5),
        ("dspark", "vllm", {"draft_vocab_size": 101, "sample_from_anchor": False}, "dspark", 4),
        ("dflash", "sglang", {"causal": True}, "dflash", 4),
        ("dspark", "sglang", WINDOW, "dspark", 5),
        ("dspark", "sglang", NO_MARKOV, "dspark", 5),
        ("dflash", "speculators", {"window_from_anchor": True, "causal": False, **WINDOW}, "dflash", 4),
        ("dspark", "speculators", {"draft_vocab_size": 101}, "dspark", 5),
    ],
)
def test_exports_round_trip(target, tmp_path, caplog, kind, format, settings, method, drafts):
    head = make_head(kind, target=target, taps=[1, 2], **settings)
    if head.token_ids is not None:
        head.token_ids.copy_(head.token_ids.flip(0))  # a draft vocabulary need not be in order
    words = shlex.split(export_head(head, format, tmp_path))
    loaded, (saved, tensors) = load_head(tmp_path), read(tmp_path)
    torch.testing.assert_close(block_logits(loaded, target), block_logits(head, target), atol=1e-5, rtol=0)
    assert (loaded.config.taps, caplog.text) == ([1, 2], "")
    assert ("d2t" in tensors) == (head.config.draft_vocab_size == 101)
    if "d2t" in tensors:
        assert torch.equal(tensors["t2d"].nonzero()[:, 0], tensors["d2t"] + torch.arange(101))
    if format != "speculators":
        assert saved["dflash_config"]["target_layer_ids"] == saved["target_layer_ids"] == [0, 1]
        assert saved["architectures"] == ["DFlashDraftModel" if method == "dflash" else "Qwen3DSparkModel"]
        assert Qwen3Config.from_pretrained(tmp_path).sliding_window == head.config.sliding_window
    if format == "sglang":
        flags = dict(zip(words[5::2], words[6::2]))
        assert flags.pop("--speculative-draft-model-path") == str(tmp_path)
        assert flags == {"--speculative-algorithm": method.upper(), "--speculative-num-draft-tokens": str(drafts + 1)}
    else:
        assert json.loads(words[4]) == {"method": method, "model": str(tmp_path), "num_speculative_tokens": drafts}


@pytest.mark.parametrize(
    ("format", "settings", "cause"),
    [
        ("sglang", {"draft_vocab_size": 101}, "draft vocabulary of 101.*--format vllm"),
        ("sglang", {"taps": [0, 2]}, "from 1 to 2"),
        ("sglang", {"own_embedding": True}, "its own embed_tokens"),
        ("speculators", {"draft_vocab_size": VOCAB}, "its own lm_head"),
        ("speculators", {"causal": True}, "full layers that are causal"),
        ("vllm", {"taps": [2, 1]}, "shallow to deep"),
    ],
)
def test_what_a_destination_cannot_run_is_refused(target, tmp_path, format, settings, cause):
    with pytest.raises(UserError, match=cause):
        export_head(make_head("dflash", **{"target": target, "taps": [1, 2]} | settings), format, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_deepspecs_copies_of_the_targets_layers_do_not_stop_an_export(target, tmp_path):
    head, weights = make_head("dspark", taps=[1, 2]), load_file(f"{target}/model.safetensors")
    copies = {"embed_tokens.weight": weights["model.embed_tokens.weight"], "lm_head.weight": weights["lm_head.weight"]}
    folder = write(tmp_path / "theirs", DEEPSPEC | MARKOV | {"target_layer_ids": [0, 1]}, head.state_dict() | copies)
    torch.testing.assert_close(block_logits(load_head(folder), target), block_logits(head, target))
    export_head(folder, "sglang", tmp_path / "out", target)
    assert read(tmp_path / "out")[1].keys() == head.state_dict().keys()


def test_an_export_says_where_its_destination_drafts_otherwise(target, tmp_path, caplog):
    export_head(make_head("dflash", target=target, **WINDOW), "speculators", tmp_path)
    assert "Beyond 6 tokens" in caplog.text
    assert "full layers causal too" in caplog.text


def test_an_export_says_when_its_engine_is_not_known_to_run_the_family(tmp_path, caplog):
    gemma = make_target(tmp_path / "gemma", "gemma2")
    export_head(make_head("medusa", target=gemma), "vllm", tmp_path / "medusa")
    assert not caplog.text
    export_head(make_head("dflash", target=gemma), "vllm", tmp_path / "dflash")
    assert "vLLM is not known to run dflash heads for gemma2" in caplog.text
    export_head(make_head("eagle", target=gemma), "sglang", tmp_path / "eagle")
    assert "SGLang is not known to run eagle heads for gemma2" in caplog.text


def in_shards(folder, **options):
    tensors = read(folder)[1]
    (folder / "model.safetensors").unlink()
    save_torch_state_dict(tensors, folder, max_shard_size="12KB", **options)
    (index,) = folder.glob("*.index.json")
    return index


@pytest.mark.parametrize("format", ["drafthead", "vllm"])
@pytest.mark.parametrize("kind", ["eagle3", "eagle", "medusa", "dflash", "dspark"])
def test_sharded_heads_load(target, tmp_path, kind, format):
    export_head(make_head(kind, target=target), format, tmp_path)
    whole = load_head(tmp_path)
    in_shards(tmp_path, safe_serialization=kind != "eagle")
    torch.testing.assert_close(load_head(tmp_path).state_dict(), whole.state_dict(), atol=0, rtol=0)


def test_damaged_shards_are_named(target, tmp_path):
    save_head(make_head("dflash"), tmp_path)
    index = in_shards(tmp_path)
    shard_of = json.loads(index.read_text())["weight_map"]
    (tmp_path / "copy.safetensors").write_bytes((tmp_path / shard_of["fc.weight"]).read_bytes())
    for weight_map, cause in (
        (None, "no weight_map"),
        (shard_of | {"fc.weight": "../other.safetensors"}, "not a weights file beside it"),
        (shard_of | {"fc.weight": "absent.safetensors"}, "lacks its shard absent"),
        (shard_of | {"more": "copy.safetensors"}, "in two shards"),
    ):
        index.write_text(json.dumps({"weight_map": weight_map}))
        with pytest.raises(UserError, match=cause):
            load_head(tmp_path)
    AutoModelForCausalLM.from_pretrained(target).save_pretrained(tmp_path / "model", max_shard_size="20KB")
    with pytest.raises(UserError, match="a whole model"):
        load_head(tmp_path / "model")
