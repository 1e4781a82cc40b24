"""Chooses the positions of a long example that a head with a sliding window learns from.

The target reads the whole example, so a reply's features have its true context. The head takes only the replies and
what comes shortly before each of them, joined into one sequence:

    example    p p p p p p p p R R p p p p p p p p p R R R      p is a prompt's token, and R a reply's
    excerpt            . . p p R R           . . p p R R R      . is attended to, but not learned

Nothing that is learned can see across a gap, and rotary embeddings depend only on distances. Each learned token
therefore has the same loss as in the whole example.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .examples import IGNORED, REPLY
from .shards import example_lengths, record_batches

WHOLE_UP_TO = 256  # An example of up to this many tokens is cheap enough to take whole.
ROWS_PER_STEP = 2048  # A step takes only a part of a longer excerpt.


@dataclass(frozen=True)
class Excerpts:
    """Without a `context`, every example is taken whole."""

    context: int | None = None  # how many tokens before a token can affect its drafts

    @property
    def before_reply(self) -> int:
        """The tokens that are kept before each reply. The second half of them is learned, as any prompt is."""
        return 2 * (self.context or 0)

    def most_rows(self, longest: int) -> int:
        """Return the most rows that a step takes from an example of up to `longest` tokens."""
        return longest if self.context is None else min(longest, max(ROWS_PER_STEP, 2 * self.before_reply))

    def positions(self, marks: Sequence[int] | np.ndarray) -> np.ndarray | None:
        """Return the positions whose features the head needs, or None if it needs them all."""
        if self.context is None or len(marks) <= WHOLE_UP_TO:
            return None
        everywhere = np.arange(len(marks))
        at_replies = np.where(np.asarray(marks) == REPLY, everywhere, len(marks))
        next_reply = np.minimum.accumulate(at_replies[::-1])[::-1]
        needed = np.flatnonzero(next_reply - everywhere <= self.before_reply)
        return None if len(needed) == len(marks) else needed

    def lengths(self, dataset: Any) -> np.ndarray:
        """Return the number of positions that the head needs of each example."""
        lengths = example_lengths(dataset)
        if self.context is None:
            return lengths
        is_long = lengths > max(WHOLE_UP_TO, self.before_reply)
        lengths, first = lengths.copy(), 0
        for batch in record_batches(dataset) if is_long.any() else ():
            marks = batch.column("marks")
            for row in np.flatnonzero(is_long[first : first + len(batch)]).tolist():
                if (needed := self.positions(marks[row].values.to_numpy())) is not None:
                    lengths[first + row] = len(needed)
            first += len(batch)
        return lengths

    def for_step(self, marks: Sequence[int], seed: int) -> tuple[np.ndarray | None, Sequence[int]]:
        """Return the positions that a step takes, or None for all, and their marks. `seed` chooses among the parts."""
        positions, most = self.positions(marks), self.most_rows(len(marks))
        if self.context is None or (positions is None and most == len(marks)):
            return None, marks
        positions = np.arange(len(marks)) if positions is None else positions
        if len(positions) > most:
            starts = range(0, len(positions) - self.context, most - self.context)
            positions = positions[starts[seed % len(starts)] :][:most]
        rows = np.arange(len(positions))
        after_gap = np.maximum.accumulate(np.where(np.diff(positions, prepend=-1) > 1, rows, -self.context))
        return positions, np.where(rows - after_gap >= self.context, np.asarray(marks)[positions], IGNORED).tolist()


WHOLE_EXAMPLES = Excerpts()
