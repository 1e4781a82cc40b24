"""Checks the kernels, the graphs and equal bits on a GPU within 10 minutes, and writes one report.

`make gpu-check` runs this. It needs only torch, Triton, transformers and pytest, and downloads nothing.
"""

from __future__ import annotations

import itertools
import sys
from collections.abc import Sequence

from steps import Run, Step, arguments

CHECKED_TARGETS = ("hybrid", "moe", "dense", "int8", "fp8")  # the slowest first
TESTS = ("tests/serve/execution/test_gpu.py", "tests/serve/test_startup.py", "tests/kernels")
TINY_TESTS = "test_place_tree or test_verifier"  # Triton's interpreter is slow, and `make test` runs them all
PYTEST = ("-m", "pytest", "-q", "-p", "no:cacheprovider", "--tb=short")
CASES_PER_STEP = 6
GIB_PER_TARGET, GIB_PER_TEST = 10, 3
TESTS_SHARE = 0.55  # of the time limit; the targets get the rest


def engine_step(name: str, flags: str, time_limit: float, tiny: bool) -> Step:
    return Step(name, ["benchmarks/gpu_steps.py", *flags.split(), *["--tiny"] * tiny], time_limit)


def reply_steps(targets: Sequence[str], tiny: bool) -> list[Step]:
    """Return steps that compare replies at the targets' full widths, with four layers.

    Small and large batches are separate steps, which compile different kernels at the same time.
    """
    return [
        engine_step(
            f"replies, {target}, batches of {small} and {large}",
            f"replies --target {target} --layers 4 --batches {small} {large}",
            240,
            tiny,
        )
        for small, large in ((32, 128), (1, 8))
        for target in targets
    ]


def pytest_steps(listing: str) -> list[Step]:
    """Divide the tests that pytest has listed into steps, and leave out those of the CPU's kernels.

    An error on a GPU can spoil all later work of its process, so a step holds a few cases of only one test.
    """
    cases = [line for line in listing.splitlines() if line.startswith("tests/") and "::" in line]
    cases = [case for case in cases if not case.startswith("tests/kernels") or "triton" in case.partition("[")[2]]
    steps = []
    for test, grouped in itertools.groupby(cases, lambda case: case.partition("[")[0]):
        own = list(grouped)
        count = -(-len(own) // CASES_PER_STEP)
        for part in range(count):
            name = test if count == 1 else f"{test}, part {part + 1} of {count}"
            steps.append(Step(name, [*PYTEST, *own[part::count]], 200))
    return steps


def main() -> int:
    args = arguments(__doc__, "gpu-check.json").parse_args()
    run = Run("make gpu-check", args)
    run.describe_machine()
    run.run(run.selected(reply_steps(CHECKED_TARGETS, args.tiny)), run.workers(GIB_PER_TARGET), reserve=TESTS_SHARE)
    listing = Step("listing the tests", [*PYTEST, "--collect-only", *TESTS, *["-k", TINY_TESTS] * args.tiny], 90)
    run.run([listing])
    run.run(run.selected(pytest_steps(listing.output)), run.workers(GIB_PER_TEST))
    return run.finish()


if __name__ == "__main__":
    sys.exit(main())
