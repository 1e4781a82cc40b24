"""Running rounds: eagerly, or on a GPU as replays of CUDA graphs."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from ..kernels.cpu import replay
from .batch import Batch, Layout, pack
from .drafters.lookup import Hint
from .request import Request
from .runner import Runner
from .tree import Shape

Replay = Callable[[], Tensor]


class EagerRounds:
    def __init__(self, runner: Runner) -> None:
        self.runner = runner

    def fit(self, layout: Layout) -> Layout:
        """The layout that will serve a round of this size."""
        return layout

    def time_round(self, requests: int, shape: Shape) -> float:
        return self._time(self.runner.run_round, requests, shape)

    def time_drafting(self, requests: int, shape: Shape) -> float:
        return self._time(self.runner.drafter.propose, requests, shape)

    def _time(self, work: Callable[[Batch], object], requests: int, shape: Shape) -> float:
        layout = Layout(requests, shape.lookahead // self.runner.page_size + 1, shape)
        batch = Batch(layout, pack(layout, [], [], self.runner.spare_seat).to(self.runner.target.device))
        times = []
        for _ in range(3):
            started = time.perf_counter()
            work(batch)
            times.append(time.perf_counter() - started)
        return min(times)

    def is_ready(self, layout: Layout) -> bool:
        """Whether a round with this layout takes its usual time."""
        return True

    def run(self, layout: Layout, requests: list[Request], hints: list[Hint]) -> list[list[float]]:
        buffer = pack(layout, requests, hints, self.runner.spare_seat)
        return self.runner.run_round(Batch(layout, buffer.to(self.runner.target.device))).tolist()


class GraphRounds(EagerRounds):
    """One graph a layout, captured on first use. A round is one copy in, one replay and one copy out."""

    def __init__(self, runner: Runner, capture: Callable[[Replay], Replay] | None = None) -> None:
        super().__init__(runner)
        self.capture = capture or (
            replay.capture if runner.target.device.type == "cpu" else CudaCapture(runner.target.device)
        )
        self.graphs: dict[Layout, tuple[Tensor, Replay]] = {}

    def fit(self, layout: Layout) -> Layout:
        requests = _power_of_two(layout.requests) if layout.requests <= 16 else -(-layout.requests // 16) * 16
        if self.capture is replay.capture:
            requests = layout.requests
        return replace(layout, requests=requests, pages=_power_of_two(max(layout.pages, 2048 // self.runner.page_size)))

    def is_ready(self, layout: Layout) -> bool:
        return layout in self.graphs

    def run(self, layout: Layout, requests: list[Request], hints: list[Hint]) -> list[list[float]]:
        if self.capture is replay.capture and layout.requests > 4:
            return super().run(layout, requests, hints)
        if layout not in self.graphs:
            # Capture runs the round for real, so it is given padding only.
            buffer = pack(layout, [], [], self.runner.spare_seat).to(self.runner.target.device)
            batch = Batch(layout, buffer)
            self.graphs[layout] = buffer, self.capture(lambda: self.runner.run_round(batch))
        buffer, run_again = self.graphs[layout]
        buffer.copy_(pack(layout, requests, hints, self.runner.spare_seat))
        return run_again()[: len(requests)].tolist()


class CudaCapture:
    """All graphs share one memory pool, which is safe because each result is read before the next replay."""

    def __init__(self, device: torch.device) -> None:
        self.pool, self.stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)

    def __call__(self, function: Replay) -> Replay:
        function()  # compiles the kernels, which cannot happen during capture
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self.pool, stream=self.stream, capture_error_mode="thread_local"):
            result = function()

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay


def _power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()
