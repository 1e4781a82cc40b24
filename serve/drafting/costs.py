"""The time that a round takes, by shape and batch size. It is measured at start-up and corrected while serving."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from ..shape import PLAIN, Shape

ROW_COUNTS = (1, 2, 4, 6, 8, 16, 32, 64, 128, 256, 512)
SATURATED = 2.5  # a pass that takes this many times as long as one row is compute-bound, so its cost is linear
DRAFTED_REQUESTS = (1, 4)  # the batch sizes at which the drafter is timed
LEARNING_RATE = 0.1
LARGEST_SURPRISE = 0.3  # in log time; a larger error probably means that the machine was busy with something else

Timer = Callable[[int, Shape], float]  # takes a number of requests and a shape, and returns seconds


@dataclass(frozen=True)
class Curve:
    """Interpolates linearly between measurements, and extrapolates from the last two. More work never costs less."""

    sizes: Sequence[int]
    seconds: Sequence[float]

    def __call__(self, size: int) -> float:
        right = next((at for at in range(1, len(self.sizes)) if self.sizes[at] >= size), len(self.sizes) - 1)
        low, high = min(self.seconds[right - 1 :]), min(self.seconds[right:])
        return low + (high - low) * (size - self.sizes[right - 1]) / (self.sizes[right] - self.sizes[right - 1])


class CostModel:
    """Estimates a round as the target's pass, which depends only on the number of rows, plus the drafter's time."""

    def __init__(self, verifying: Curve, drafting: dict[Shape, Curve]) -> None:
        self.verifying, self.drafting = verifying, drafting
        self._measured: dict[tuple[int, Shape], float] = {}
        # These are logarithms of factors. Batch sizes between two powers of two share one correction.
        self._corrections: dict[tuple[int, Shape], float] = defaultdict(float)
        self._previous: tuple[int, Shape, float] | None = None

    @staticmethod
    def measure(time_round: Timer, time_drafting: Timer, shapes: Iterable[Shape]) -> CostModel:
        seconds: list[float] = []
        for rows in ROW_COUNTS:
            seconds.append(time_round(rows, PLAIN))
            if rows >= 16 and seconds[-1] > SATURATED * seconds[0]:
                break
        # The small sizes matter most, so they are timed again in case the machine was busy.
        for index, rows in enumerate(ROW_COUNTS[:4]):
            seconds[index] = min(seconds[index], time_round(rows, PLAIN))
        drafting = {
            shape: Curve(DRAFTED_REQUESTS, [time_drafting(requests, shape) for requests in DRAFTED_REQUESTS])
            for shape in shapes
            if shape.steps
        }
        return CostModel(Curve(ROW_COUNTS[: len(seconds)], seconds), drafting)

    def seconds(self, requests: int, shape: Shape) -> float:
        if (requests, shape) not in self._measured:
            drafting = self.drafting[shape](requests) if shape in self.drafting else 0.0
            self._measured[requests, shape] = self.verifying(requests * shape.nodes) + drafting
        return self._measured[requests, shape] * math.exp(self._corrections[requests.bit_length(), shape])

    def record(self, requests: int, shape: Shape, seconds: float) -> None:
        """Correct the estimates from two consecutive rounds that have the same batch size and different shapes.

        Only the ratio of their times is used, so a machine that slows down or a context that grows does no harm. If a
        round with drafts was expected to take 1.2 plain rounds and took 1.4, its estimate rises a little and the
        estimate for plain decoding falls.
        """
        previous, self._previous = self._previous, (requests, shape, seconds)
        if previous is None or previous[0] != requests or previous[1] == shape:
            return
        _, other, other_seconds = previous
        expected = self.seconds(requests, shape) / self.seconds(requests, other)
        surprise = max(-LARGEST_SURPRISE, min(math.log(seconds / other_seconds / expected), LARGEST_SURPRISE))
        self._corrections[requests.bit_length(), shape] += LEARNING_RATE * surprise
        self._corrections[requests.bit_length(), other] -= LEARNING_RATE * surprise
