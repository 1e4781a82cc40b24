"""Measures prefill and decoding on a GPU within 10 minutes, and writes one report. `make gpu-bench` runs this.

The targets have published models' shapes and random weights, which show what rounds cost but not what they accept.
"""

from __future__ import annotations

import sys

from gpu_check import GIB_PER_TARGET, engine_step, reply_steps
from steps import Run, arguments

TIMED_TARGETS = ("dense", "int8", "moe", "hybrid")
TIMING_SHARE = 0.65  # of the time limit; compiling gets the rest


def main() -> int:
    args = arguments(__doc__, "gpu-bench.json").parse_args()
    run = Run("make gpu-bench", args)
    run.describe_machine()
    # Shallow copies of the targets need the same kernels. They compile them side by side, into Triton's cache.
    run.run(
        run.selected(reply_steps(TIMED_TARGETS[::-1], args.tiny)), run.workers(GIB_PER_TARGET), reserve=TIMING_SHARE
    )
    timed = [engine_step(f"decoding, {name}", f"decoding --target {name}", 130, args.tiny) for name in TIMED_TARGETS]
    timed += [
        engine_step("matmul", "matmul", 60, args.tiny),
        engine_step("drafters, dense", "drafters", 120, args.tiny),
        engine_step("transformers, dense", "transformers", 240, args.tiny),
    ]
    run.run(run.selected(timed))
    return run.finish()


if __name__ == "__main__":
    sys.exit(main())
