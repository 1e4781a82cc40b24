"""The other half of test_speculators.py. It runs in the Python that has `speculators`, in the test's folder."""

import json
import sys
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import load_file, save_file
from speculators import SpeculatorModel, SpeculatorModelConfig
from transformers import Qwen3Config

torch.set_grad_enabled(False)
given = load_file("inputs")
tokens, features = given["tokens"], given["features"]


def load(folder):
    config = SpeculatorModelConfig.from_pretrained(folder)
    config.transformer_layer_config._attn_implementation = "eager"
    return SpeculatorModel.from_pretrained(folder, config=config).float().eval()


def token_ids(model):
    rows = torch.arange(model.draft_vocab_size)
    return rows if model.d2t is None else rows + model.d2t


def run_eagle3(model):
    logits = []
    model.lm_head.register_forward_hook(lambda module, inputs, output: logits.append(output[0]))
    model(features, tokens.roll(-1, 1), torch.zeros_like(tokens), ttt_steps=3)
    return {"logits": torch.stack(logits), "ids": token_ids(model)}


def run_block(model):
    """Run a block at every position that has room for one, and return what the model passes to its loss."""
    anchors, final = tokens.shape[1] - model.block_size, torch.zeros(*tokens.shape, model.hidden_size)
    with mock.patch.object(sys.modules[type(model).__module__], "compute_metrics", return_value=(0, {})) as loss:
        model(features, tokens, torch.ones_like(tokens), final, torch.zeros_like(tokens), max_anchors=anchors)
    logits, _, *confidence, is_trained, _ = loss.call_args.args
    outputs = {"logits": logits.view(anchors, model.block_size, -1), "first_slot": is_trained[0].argmax()}
    if confidence and confidence[0] is not None:
        outputs["confidence"] = confidence[0].view(anchors, -1)
    return outputs | {"ids": token_ids(model)}


def new_block_head(kind, layer_types, flags):
    """Build a random head in the way that speculators' trainer does."""
    layers = Qwen3Config(
        hidden_size=40, intermediate_size=28, num_attention_heads=4, num_key_value_heads=2, head_dim=6, vocab_size=263,
        num_hidden_layers=len(layer_types), layer_types=layer_types, use_sliding_window=True, sliding_window=7,
        rope_parameters={"rope_type": "default", "rope_theta": 200.0}, rms_norm_eps=1e-3,
    )  # fmt: skip
    settings = {
        "verifier_name_or_path": str(Path("target").absolute()), "target_layer_ids": [2, 4, 6], "block_size": 4,
        "mask_token_id": 261, "draft_vocab_size": 263, "markov_rank": 5, "draft_attn_impl": "eager",
    } | flags  # fmt: skip
    ids = torch.randperm(263)[: settings["draft_vocab_size"]].sort().values
    t2d, d2t = torch.zeros(263, dtype=torch.bool).index_fill(0, ids, True), ids - torch.arange(len(ids))
    model = SpeculatorModel.registry[kind].from_training_args(layers, t2d, d2t, **settings)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            parameter.uniform_(0.5, 1.5) if "norm" in name else parameter.normal_(0, 0.15)
    return model.eval()


for folder in sorted(Path().glob("our-eagle3-*")):
    model = load(folder)
    save_file(run_eagle3(model), f"{folder}.outputs")
    model.save_pretrained(f"{folder}.saved-again")
for folder in sorted(Path().glob("our-block-*")):
    save_file(run_block(load(folder)), f"{folder}.outputs")
for index, wanted in enumerate(json.loads(Path("wanted.json").read_text())):
    torch.manual_seed(index)
    model = new_block_head(*wanted)
    save_file(run_block(model), f"their-block-{index}.outputs")
    model.save_pretrained(f"their-block-{index}", max_shard_size="20KB" if index % 2 else "1GB")
