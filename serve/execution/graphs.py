"""Recording a function once and replaying it: as a CUDA graph on a GPU, and as a list of C calls on a CPU."""

from __future__ import annotations

import gc
from collections.abc import Callable
from typing import Protocol, TypeVar

import torch

from ...kernels.cpu import replay

T = TypeVar("T")


class Capture(Protocol):
    def __call__(self, function: Callable[[], T]) -> Callable[[], T]:
        """Return a function that repeats `function`'s work on the same input tensors and into the same outputs."""


def capture_for(device: torch.device) -> Capture:
    return replay.capture if device.type == "cpu" else CudaCapture(device)


class CudaCapture:
    """Captures CUDA graphs. A function's kernels must have been compiled before it is captured.

    All graphs share one memory pool. That is safe because nothing is replayed between the stages of a round, and a
    round's results are read before the next replay.
    """

    def __init__(self, device: torch.device) -> None:
        self.pool, self.stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)

    def __call__(self, function: Callable[[], T]) -> Callable[[], T]:
        graph, was_collecting = torch.cuda.CUDAGraph(), gc.isenabled()
        gc.disable()  # collecting an old graph in the middle of a capture invalidates the new one
        try:
            # The outer context restores the stream, because the inner one does not if the capture fails.
            with (
                torch.cuda.stream(self.stream),
                torch.cuda.graph(graph, pool=self.pool, stream=self.stream, capture_error_mode="thread_local"),
            ):
                result = function()
        finally:
            if was_collecting:
                gc.enable()

        def run_again() -> T:
            graph.replay()
            return result

        return run_again
