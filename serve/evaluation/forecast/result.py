"""A forecast's figures and its verdict, as text and as JSON."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ....base.files import write_json
from ..display import aligned
from ..estimate import counted

FORECAST_VERSION = 1
MIN_HEAD_GAIN = 1.1  # a head is worth training if it beats the better of lookup and plain decoding by this factor
MIN_LOOKUP_GAIN = 1.05  # a smaller gain is within the error of the measurement
TRAIN, LOOKUP, PLAIN_DECODING = "train", "lookup", "plain"


@dataclass(frozen=True)
class Prediction:
    acceptance_length: float  # a report's `acceptance.mean`, which is for a chain of 3 without lookup
    speedup: float  # that report's `speedup`, which is for the head together with lookup


@dataclass(frozen=True)
class Outlook:
    """The forecast for one batch size. Every speed-up is over plain decoding, and includes prefill."""

    batch_size: int
    plain_tokens_per_second: float
    prefill_share: float  # of plain decoding's time
    lookup_speedup: float
    best_speedup: float  # if every draft were accepted
    speedups: list[Prediction]  # by rising acceptance length, up to the highest that these replies allow
    good_head: Prediction  # what the verdict assumes

    def speedup_at(self, acceptance_length: float) -> float:
        lengths = [row.acceptance_length for row in self.speedups]
        return float(np.interp(acceptance_length, lengths, [row.speedup for row in self.speedups]))

    @property
    def head_gain(self) -> float:
        """Return a good head's speed over that of the best choice that needs no training."""
        return self.good_head.speedup / max(self.lookup_speedup, 1.0)

    @property
    def verdict(self) -> str:
        if self.head_gain >= MIN_HEAD_GAIN:
            return TRAIN
        return LOOKUP if self.lookup_speedup >= MIN_LOOKUP_GAIN else PLAIN_DECODING

    @property
    def advice(self) -> str:
        """Return the verdict and its reason as one sentence."""
        lookup, head = f"{self.lookup_speedup:.2f}x", f"{self.good_head.speedup:.2f}x"
        where = f" at batch size {self.batch_size}" if self.batch_size > 1 else ""
        if self.verdict == TRAIN:
            good = f"an acceptance length of {self.good_head.acceptance_length:.1f}"
            return f"Train a head: with {good} it would give {head}{where}, where lookup alone gives {lookup}."
        cause = f", since prefill takes {self.prefill_share:.0%} of the time" if self.prefill_share > 0.5 else ""
        if self.verdict == LOOKUP:
            return f"Use lookup alone: it gives {lookup}{where}, and a good head would give {head}{cause}."
        return f"Do not speculate: lookup gives {lookup}{where}, and a good head would give {head}{cause}."

    def to_json(self) -> dict[str, Any]:
        return {"verdict": self.verdict, "advice": self.advice, **asdict(self)}


@dataclass(frozen=True)
class SampleSize:
    """How much of the traffic ran."""

    requests: int
    prompt_tokens: int
    cached_tokens: int  # of the prompt tokens
    reply_tokens: int

    def __str__(self) -> str:
        prompt, reply = self.prompt_tokens / self.requests, self.reply_tokens / self.requests
        return (
            f"{counted(self.requests, 'request')}, on average {prompt:.0f} tokens of prompt "
            f"({self.cached_tokens / self.prompt_tokens:.0%} cached) and {reply:.0f} of reply"
        )


@dataclass(frozen=True)
class Forecast:
    """The forecasts for each batch size. The largest gives the verdict, and its fields can be read from here too."""

    target: str
    prompt_source: str
    head: str  # the architecture whose costs were measured
    sample: SampleSize
    by_batch_size: Sequence[Outlook]
    settings: dict[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    @property
    def outlook(self) -> Outlook:
        return max(self.by_batch_size, key=lambda outlook: outlook.batch_size)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.outlook, name)

    def to_json(self) -> dict[str, Any]:
        saved = asdict(self) | {"by_batch_size": [outlook.to_json() for outlook in self.by_batch_size]}
        return {"format": "drafthead-forecast", "format_version": FORECAST_VERSION, **self.outlook.to_json(), **saved}

    def save_json(self, path: str | Path) -> None:
        write_json(Path(path), self.to_json())

    def __str__(self) -> str:
        setup = [
            ("Target", self.target),
            ("Prompts", self.prompt_source),
            ("Measured on", str(self.sample)),
            ("Head", self.head),
            ("Settings", "; ".join(f"{name} {value}" for name, value in self.settings.items())),
        ]
        lengths = [row.acceptance_length for row in self.outlook.speedups]
        labels = [
            "", "Plain decoding", "Prefill's share of its time", "Speed-up with lookup alone",
            *(f"With a head of acceptance length {length:.2f}" for length in lengths), "If every draft were accepted",
        ]  # fmt: skip
        columns = [
            [
                f"Batch {outlook.batch_size}",
                f"{outlook.plain_tokens_per_second:.1f} tok/s",
                f"{outlook.prefill_share:.0%}",
                f"{outlook.lookup_speedup:.2f}x",
                *(f"{row.speedup:.2f}x" for row in outlook.speedups),
                f"{outlook.best_speedup:.2f}x",
            ]
            for outlook in self.by_batch_size
        ]
        reading = "The acceptance length is the one that eval-head reports, for a chain of 3 without lookup."
        notes = [f"note: {warning}" for warning in self.warnings]
        table = aligned(list(zip(labels, *columns)))
        return "\n".join([*aligned(setup), "", *table, "", reading, *notes, "", self.outlook.advice])
