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
        """A function that redoes `function`'s work on the tensors it used, and returns the same tensors each time."""


def capture_for(device: torch.device) -> Capture:
    return replay.capture if device.type == "cpu" else CudaCapture(device)


class CudaCapture:
    """All graphs share one memory pool, which is safe because each result is read before the next replay.

    The function's kernels must have been compiled already.
    """

    def __init__(self, device: torch.device) -> None:
        self.pool, self.stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)

    def __call__(self, function: Callable[[], T]) -> Callable[[], T]:
        graph, was_collecting = torch.cuda.CUDAGraph(), gc.isenabled()
        gc.disable()  # collecting an old graph in the middle of a capture voids the new one
        try:
            # The outer context restores the stream, which the inner one fails to do if the capture does.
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
