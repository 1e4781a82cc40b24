"""Acceptance of recipe variants for equal training time, on replies to prompts that none of them trained on.

python benchmarks/training_defaults.py --prompts FILE [--seconds 75] ["key=value key=value" ...]
"""

from __future__ import annotations

import argparse

import numpy as np
import yaml
from training_runs import Workshop

from drafthead.train.fitting.held_out import measure_acceptance

VARIANTS = [
    "",
    "train.optimizer=adamw train.learning_rate=0.002",
    "head.output_init=random",
    "head.fc_norm=false",
    "head.norm_output=true",
    "train.loss=lk",
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("variants", nargs="*", default=VARIANTS)
    parser.add_argument("--prompts", required=True)
    parser.add_argument("--seconds", type=float, default=75)
    parser.add_argument("--cache", default="runs/benchmark-data")
    args = parser.parse_intermixed_args()
    workshop = Workshop(args.cache)
    for variant in args.variants:
        overrides = {key: yaml.safe_load(value) for key, _, value in (word.partition("=") for word in variant.split())}
        trainer = workshop.train(workshop.plan("demo", **overrides), args.seconds)
        unseen = workshop.batches(workshop.plan("demo", **overrides | {"data": args.prompts, "num_samples": 64}))
        other = measure_acceptance(trainer.model, trainer.objective, unseen, np.arange(len(unseen.lengths)))
        step, held_out = trainer.steps, trainer.acceptance()
        print(
            f"{variant or 'demo recipe':<64} {step:4} steps  held out {held_out.mean_acceptance_length:.3f}  "
            f"prompts {other.mean_acceptance_length:.3f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
