"""The size of a round's trees."""

from __future__ import annotations

from typing import NamedTuple

MAX_ROWS = 512  # nodes of all requests in one round: far past the point where verifying stops being free


class Shape(NamedTuple):
    """A round's constants. The topology within them is data."""

    depth: int
    drafts: int  # nodes besides the root
    tail: int = 0  # the last depths, which only the lookup's hint fills

    @property
    def nodes(self) -> int:
        return self.drafts + 1

    @property
    def steps(self) -> int:
        """The depths that cost a run of the head or the draft model."""
        return self.depth - self.tail

    @property
    def is_chain(self) -> bool:
        return self.drafts == self.steps

    @property
    def beam(self) -> int:
        """Nodes that a drafter expands at each depth."""
        return 1 if self.is_chain else min(8, max(2, self.drafts // 3))

    @property
    def fan(self) -> int:
        """Children that a drafter keeps of each node."""
        return 1 if self.is_chain else self.drafts

    @property
    def lookahead(self) -> int:
        """KV entries that the target or a drafter writes in a round."""
        return 1 + max(self.drafts, (self.steps - 1) * self.beam)


PLAIN = Shape(0, 0)
