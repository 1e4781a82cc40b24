"""Measures a training step's time and peak memory at Llama-3.1-8B's shape, with 8,192 tokens and random weights.

python benchmarks/gpu_training.py [--tiny]
"""

from __future__ import annotations

import argparse
import sys

import datasets
import harness
import torch
from gpu_targets import DEVICE, DTYPE, eagle_head, target_config
from transformers import AutoModelForCausalLM

from drafthead.train.data.batches import Batches
from drafthead.train.data.examples import REPLY
from drafthead.train.fitting.loop import Trainer
from drafthead.train.objectives import build_objective
from drafthead.train.ranks import start_accelerator
from drafthead.train.recipe_reader import load_recipe
from drafthead.train.teacher.features import FeatureCache
from drafthead.train.teacher.transformers_model import TeacherModel


def show(name: str, value: float, goal: str) -> None:
    print(f"{name:<66}{value:8.3f}  {goal}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true")
    tiny = parser.parse_args().tiny
    if DEVICE.type != "cuda" and not tiny:
        sys.exit("error: torch sees no GPU. Add --tiny to try the script without one.")
    harness.print_machine(DEVICE)
    config = target_config("dense", tiny)
    with DEVICE:
        model = AutoModelForCausalLM.from_config(config, dtype=DTYPE).eval().requires_grad_(False)
    head = eagle_head(config)
    recipe = load_recipe(
        "llama-3.1-8b", {"train": {"batch_size": 4, "gradient_accumulation_steps": 1}, "wandb.mode": "disabled"}
    )
    teacher, taps, length = (
        TeacherModel(model, DEVICE),
        head.config.taps_for(model.config.num_hidden_layers),
        64 if tiny else 2048,
    )
    tokens = torch.randint(model.config.vocab_size, (5, length))
    dataset = datasets.Dataset.from_dict(
        {"tokens": tokens.tolist(), "marks": [[REPLY] * length] * 5, "length": [length] * 5}
    )
    objective = build_objective(head, teacher, recipe.train)
    trainer = Trainer(
        start_accelerator(recipe, model.dtype),
        recipe,
        objective,
        Batches(dataset, FeatureCache(teacher, taps), 1, 4, 0),
    )
    seconds = harness.median_seconds(
        {"step": lambda: trainer.step(0), "teacher": lambda: teacher.features(tokens[:4].to(DEVICE), taps)}, 5
    )
    show(
        "training step, teacher included, over the teacher's forward pass",
        seconds["step"] / seconds["teacher"],
        "<= 2.2",
    )
    if DEVICE.type == "cuda":
        show("peak memory, GB", torch.cuda.max_memory_allocated() / 1e9, "< 48")


if __name__ == "__main__":
    main()
