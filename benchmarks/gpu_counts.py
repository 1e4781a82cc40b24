"""Count the work of the GPU path at real shapes, on a machine without a GPU.

The bytes that one layer's matmuls read are given over the size of its weights, in bfloat16 on an H100.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/support"))
import torch
from matmul_traffic import LAYERS, layer_traffic, times_read
from meta_device import launches_by_route


def print_traffic(model: str) -> None:
    print(f"\n{model}: bytes read over the weights' size, and each matrix's programs and tile (rows x outputs)\n")
    print(f"| Rows | Weights | With inputs | With partial sums | {' | '.join(LAYERS[model])} |")
    print("|---" * (4 + len(LAYERS[model])) + "|")
    kinds = ("weights", "inputs", "partials")
    for rows in (1, 16, 32, 64, 128, 256, 512, 2048):
        launches = layer_traffic(model, rows).values()
        ratios = [f"{times_read(launches, *kinds[:count]):.2f}" for count in (1, 2, 3)]
        programs = [f"{launch.programs} of {launch.tile[0]}x{launch.tile[1]}" for launch in launches]
        print(f"| {rows} | {' | '.join(ratios + programs)} |")


@torch.no_grad()
def print_launches() -> None:
    print("\nLaunches in a plain round, at the depths of Qwen3-8B, Qwen3-30B-A3B and Qwen3.5-9B\n")
    print("| Target | Launches |\n|---|---|")
    for route, count in launches_by_route().items():
        print(f"| {route} | {count} |")


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    for name in LAYERS:
        print_traffic(name)
    print_launches()
