"""What a round of any shape will cost at any batch size: measured at start-up, and corrected as the engine runs."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from ..shape import PLAIN, Shape

ROW_COUNTS = (1, 4, 6, 8, 12, 16, 32, 64, 128, 256, 512)
SATURATED = 2.5  # once a pass costs this many single rows, arithmetic sets the pace and the cost is linear
DRAFTED_REQUESTS = (1, 4)
LEARNING_RATE = 0.1
LARGEST_SURPRISE = 0.3  # in the log of a time; beyond it, the machine was probably busy with something else

Timer = Callable[[int, Shape], float]  # requests and a shape -> seconds


@dataclass(frozen=True)
class Curve:
    """Straight lines between measurements, and on from the last two. More work never costs less."""

    sizes: Sequence[int]
    seconds: Sequence[float]

    def __call__(self, size: int) -> float:
        right = next((at for at in range(1, len(self.sizes)) if self.sizes[at] >= size), len(self.sizes) - 1)
        low, high = min(self.seconds[right - 1 :]), min(self.seconds[right:])
        return low + (high - low) * (size - self.sizes[right - 1]) / (self.sizes[right] - self.sizes[right - 1])


class CostModel:
    """A round costs the target's pass, which depends on its rows alone, plus the drafter's time for that shape."""

    def __init__(self, verifying: Curve, drafting: dict[Shape, Curve]) -> None:
        self.verifying, self.drafting = verifying, drafting
        self._measured: dict[tuple[int, Shape], float] = {}
        self._corrections: dict[tuple[int, Shape], float] = defaultdict(float)  # logs, by doubling of the batch
        self._previous: tuple[int, Shape, float] | None = None

    @staticmethod
    def measure(time_round: Timer, time_drafting: Timer, shapes: Iterable[Shape]) -> CostModel:
        seconds: list[float] = []
        for rows in ROW_COUNTS:
            seconds.append(time_round(rows, PLAIN))
            if rows >= 16 and seconds[-1] > SATURATED * seconds[0]:
                break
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
        """Learn from two consecutive rounds that differ in shape alone.

        Only their ratio counts, so a machine that slows down or a context that grows misleads nothing. If drafting was
        to take 1.2 plain rounds and took 1.4, its estimate rises a little, and plain decoding's falls.
        """
        previous, self._previous = self._previous, (requests, shape, seconds)
        if previous is None or previous[0] != requests or previous[1] == shape:
            return
        _, other, other_seconds = previous
        expected = self.seconds(requests, shape) / self.seconds(requests, other)
        surprise = max(-LARGEST_SURPRISE, min(math.log(seconds / other_seconds / expected), LARGEST_SURPRISE))
        self._corrections[requests.bit_length(), shape] += LEARNING_RATE * surprise
        self._corrections[requests.bit_length(), other] -= LEARNING_RATE * surprise
