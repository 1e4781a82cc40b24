"""Helpers for tests of heads on disk: they read and write a head's folder, and compare heads by their logits."""

import json
from types import SimpleNamespace

import torch
from safetensors.torch import load_file, save_file
from tiny import SHAPE, VOCAB

from drafthead.train.objectives import build_objective
from drafthead.train.recipe import TrainRecipe

H = SHAPE["hidden_size"]


def unroll(head, embedding, tokens, features, depth):
    """Return the hidden states of the head's training-time unroll, without loading a target."""
    teacher = SimpleNamespace(embedding=embedding, device=embedding.device, output_rows=lambda _: None)
    return build_objective(head, teacher, TrainRecipe()).unroll(tokens, features, depth)


def draft_logits(head, embedding=None):
    """Return the logits of three depths on fixed inputs, indexed by the target's token ids."""
    stand_in, output = (torch.arange(VOCAB * H).view(VOCAB, H).mul(rate).sin() for rate in (0.37, 0.11))
    embedding = stand_in if embedding is None else embedding
    features = torch.arange(20 * H * len(head.config.taps_for(9))).mul(0.23).cos().view(1, 20, -1)
    logits = torch.zeros(3, 20, VOCAB)
    for depth, hidden in enumerate(unroll(head, embedding, torch.arange(20)[None] * 7, features, 3)):
        layer = head.output_layer(depth)
        logits[depth, :, slice(None) if layer is None else head.token_ids] = (
            hidden[0] @ (output if layer is None else layer.weight).T
        )
    return logits


def write(folder, config, tensors, name="model.safetensors"):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    (save_file if name.endswith("safetensors") else torch.save)(tensors, folder / name)
    return folder


def read(folder):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    return json.loads((folder / "config.json").read_text()), tensors
