"""The speculators library computes the same draft logits as we do. To run this, set SPECULATORS_PYTHON."""

import json
import os
import subprocess

import pytest
import torch
from head_files import unroll
from paths import SUPPORT
from safetensors.torch import load_file, save_file
from tiny import VOCAB, make_head, make_target

from drafthead.heads import export_head, load_head

pytestmark = pytest.mark.skipif("SPECULATORS_PYTHON" not in os.environ, reason="opt-in: set SPECULATORS_PYTHON")
LENGTH, TAPS = 24, [2, 4, 6]
ROPE = {"rope_type": "default", "rope_theta": 300.0}
FULL, SLIDING = "full_attention", "sliding_attention"

EAGLE3_FLAGS = [{"fc_norm": True}, {"norm_before_fc": True, "norm_before_residual": True, "norm_output": True}]
WINDOW = {"sliding_window": 7, "window_from_anchor": True}
NO_MARKOV = {"markov_rank": 0, "confidence_head_with_markov": False}
OUR_BLOCKS = [
    ("dflash", {}),
    ("dflash", {"draft_vocab_size": 101, "num_q_heads": 4, "num_kv_heads": 2}),
    ("dflash", {"sample_from_anchor": True}),
    ("dflash", {"layer_types": [SLIDING, FULL], **WINDOW}),
    ("dflash", {"layer_types": [SLIDING, SLIDING], "causal": True, **WINDOW}),
    ("dflash", {"layer_types": [FULL, SLIDING], "causal": False, **WINDOW}),
    ("dflash", {"rope_parameters": ROPE | {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 8}}),
    ("dspark", {}),
    ("dspark", {"draft_vocab_size": 101, "sample_from_anchor": False}),
    ("dspark", {"confidence_head_with_markov": False, "layer_types": [SLIDING, FULL], **WINDOW}),
    ("dspark", {"confidence_head": False, "confidence_head_with_markov": False}),
    ("dspark", NO_MARKOV),
]
THEIR_BLOCKS = [
    ("dflash", [FULL, FULL], {}),
    ("dflash", [SLIDING, SLIDING], {"draft_vocab_size": 101}),
    ("dflash", [SLIDING, FULL], {"sample_from_anchor": True}),
    ("dflash", [FULL, SLIDING], {"sliding_window_non_causal": True}),
    ("dspark", [FULL, FULL], {}),
    ("dspark", [SLIDING, FULL], {"draft_vocab_size": 101, "sample_from_anchor": False}),
    ("dspark", [SLIDING], {"confidence_head_with_markov": False, "sliding_window_non_causal": True}),
    ("dspark", [FULL], {"enable_confidence_head": False}),
    ("dspark", [FULL], NO_MARKOV),
]


def our_eagle3(flags, target):
    return make_head(target=target, taps=TAPS, num_q_heads=4, num_kv_heads=2, rope_parameters=ROPE, **flags)


def our_block(kind, settings, target):
    return make_head(kind, **{"target": target, "taps": TAPS, "rope_parameters": ROPE} | settings)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Run speculators_side.py, which loads our exports and makes heads of its own, and return its folder."""
    folder = tmp_path_factory.mktemp("speculators")
    target = make_target(folder / "target", num_hidden_layers=9)
    for index, flags in enumerate(EAGLE3_FLAGS):
        export_head(our_eagle3(flags, target), "speculators", folder / f"our-eagle3-{index}")
    for index, (kind, settings) in enumerate(OUR_BLOCKS):
        export_head(our_block(kind, settings, target), "speculators", folder / f"our-block-{index}")
    (folder / "wanted.json").write_text(json.dumps(THEIR_BLOCKS))
    inputs = {"tokens": torch.randint(259, (1, LENGTH)), "features": torch.randn(1, LENGTH, 120)}
    save_file(inputs, folder / "inputs")
    command = [os.path.abspath(os.environ["SPECULATORS_PYTHON"]), SUPPORT / "speculators_side.py"]
    eager = os.environ | {"TORCH_COMPILE_DISABLE": "1"}
    result = subprocess.run(command, cwd=folder, env=eager, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    return folder


def hidden_states_of(head, folder, depth):
    given, weights = load_file(folder / "inputs"), load_file(folder / "target/model.safetensors")
    return torch.cat(unroll(head, weights["model.embed_tokens.weight"], given["tokens"], given["features"], depth))


@pytest.mark.parametrize("index", range(len(EAGLE3_FLAGS)))
def test_eagle3_logits_are_equal(folder, index):
    theirs = load_file(folder / f"our-eagle3-{index}.outputs")
    for ours in (our_eagle3(EAGLE3_FLAGS[index], "target"), load_head(folder / f"our-eagle3-{index}.saved-again")):
        logits = ours.lm_head(hidden_states_of(ours, folder, 3))
        torch.testing.assert_close(theirs["logits"][:, :-3], logits[:, :-3], atol=1e-4, rtol=0)
        assert torch.equal(theirs["ids"], ours.token_ids)


def assert_same_block(head, folder, name):
    """Their outputs [anchors, rows, ...] start at anchor 0. Ours start at anchor 1, the first that has a context."""
    theirs, config = load_file(folder / f"{name}.outputs"), head.config
    anchors, slots = len(theirs["logits"]), config.num_slots
    assert anchors == LENGTH - config.block_size
    outputs = hidden_states_of(head, folder, slots).transpose(0, 1)[: anchors - 1]
    hidden, previous = outputs.split([config.hidden_size, config.markov_rank], -1)
    target_rows = load_file(folder / "target/model.safetensors")["lm_head.weight"]
    logits = hidden @ (target_rows if head.lm_head is None else head.lm_head.weight).T
    if head.markov_head is not None:
        logits += head.markov_head.markov_w2(previous)
    torch.testing.assert_close(theirs["logits"][1:, -slots:], logits, atol=1e-4, rtol=0)
    assert theirs["first_slot"] == config.block_size - slots
    assert torch.equal(theirs["ids"], torch.arange(VOCAB) if head.token_ids is None else head.token_ids)
    assert ("confidence" in theirs) == config.confidence_head
    if config.confidence_head:
        confidence = head.confidence_head(hidden, previous)
        torch.testing.assert_close(theirs["confidence"][1:, -slots:], confidence, atol=1e-4, rtol=0)


@pytest.mark.parametrize("index", range(len(OUR_BLOCKS)))
def test_speculators_runs_our_block_heads(folder, index):
    assert_same_block(our_block(*OUR_BLOCKS[index], "target"), folder, f"our-block-{index}")


@pytest.mark.parametrize("index", range(len(THEIR_BLOCKS)))
def test_we_run_its_block_heads(folder, index):
    head = load_head(folder / f"their-block-{index}")
    assert (head.config.taps, head.config.layer_types) == (TAPS, THEIR_BLOCKS[index][1])
    assert_same_block(head, folder, f"their-block-{index}")
