"""Counts the GPU memory that training needs for the 8B models, without a GPU and without their weights.

python benchmarks/training_memory.py [--free GIB]

For each run it prints the estimate by which train-head decides, and the peak of the tensors that a step allocates on
PyTorch's fake and meta devices. For a run that does not fit, it prints the settings that train-head suggests.
"""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path

import harness  # noqa: F401 (it puts the tests' rigs on the path)
from step_memory import LLAMA_8B, QWEN3_8B, allocated_bytes, plan_on_a_gpu

from drafthead.train.planning.memory import GIB
from drafthead.train.planning.smaller_settings import ways_to_save_memory

RUNS = [
    ("Qwen3-8B, no flags", QWEN3_8B, None, False),
    ("Qwen3-8B, --data", QWEN3_8B, None, True),
    ("Llama-3.1-8B, no flags", LLAMA_8B, None, False),
    ("Llama-3.1-8B, --data", LLAMA_8B, None, True),
    ("qwen3-8b", QWEN3_8B, "qwen3-8b", False),
    ("llama-3.1-8b", LLAMA_8B, "llama-3.1-8b", False),
    ("qwen3-8b-dflash", QWEN3_8B, "qwen3-8b-dflash", False),
    ("qwen3-8b-dspark", QWEN3_8B, "qwen3-8b-dspark", False),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--free", type=float, default=21.8, help="the GiB that a run may use (default: 97%% of 22.5)")
    free_bytes = int(parser.parse_args().free * GIB)
    print(f"{'GiB, one example at a time':<28}{'tokens':>7}{'usual':>7}{'low-memory':>12}{'allocated':>11}")
    for label, target, recipe, has_data in RUNS:
        with tempfile.TemporaryDirectory() as folder:
            plan = plan_on_a_gpu(Path(folder), target, recipe, has_data)
            length, footprint = plan.longest_example, plan.footprint(low_memory=True)
            usual, needed = plan.footprint().total(length), footprint.total(length)
            allocated = footprint.target + allocated_bytes(plan.recipe, target, 1, length, low_memory=True)
            print(f"{label:<28}{length:>7}{usual / GIB:>7.1f}{needed / GIB:>12.1f}{allocated / GIB:>11.1f}")
            if needed > free_bytes:
                print("  " + ways_to_save_memory(plan, 1, free_bytes, has_weights=False).replace("\n", "\n  "))


if __name__ == "__main__":
    main()
