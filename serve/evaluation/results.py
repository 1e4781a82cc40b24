"""What a report says about one token, and about one reply."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Divergence:
    prompt: int  # counted from 1, like `turn`
    turn: int
    position: int  # in the reply, from 0
    reference_token: int
    token: int
    reference_text: str
    text: str
    reference_probability: float  # both under the reference
    probability: float
    gap: float  # in logprob
    near_tie: bool
    replay: str

    def __str__(self) -> str:
        return (
            f"{'near-tie' if self.near_tie else 'MISMATCH'} in prompt {self.prompt}, turn {self.turn}, "
            f"position {self.position}: "
            f"reference {self.reference_text!r} (id {self.reference_token}, p={self.reference_probability:.6f}), "
            f"ours {self.text!r} (id {self.token}, p={self.probability:.6f}), gap {self.gap:.2g}"
        )


@dataclass(frozen=True)
class Reply:
    prompt: int
    turn: int
    category: str | None
    question: str
    status: str  # identical, near-tie, mismatch, or not compared (with the reference)
    pieces: list[str]
    sources: list[str]
    id: str | None = None  # the row's own, or else its place
    acceptance_length: float | None = None  # in the arm that wrote it
    seconds: float | None = None  # prefill included

    @property
    def label(self) -> str:
        parts = (
            f"prompt {self.prompt}, turn {self.turn}",
            self.id not in (None, str(self.prompt)) and f"id {self.id}",
            self.category,
            self.status,
            self.acceptance_length is not None and f"acceptance length {self.acceptance_length:.2f}",
            self.seconds is not None and f"{len(self.pieces)} tokens in {self.seconds:.2f} s",
        )
        return " · ".join(part for part in parts if part)
