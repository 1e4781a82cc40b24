"""The size of the trees in a round."""

from __future__ import annotations

from typing import NamedTuple

MAX_ROWS = 512  # the most nodes in one round, over all requests; verification stops being free well before this


class Shape(NamedTuple):
    """The depth and size of a round's trees. How the nodes are connected is data, and differs between requests."""

    depth: int
    drafts: int  # the number of nodes besides the root
    tail: int = 0  # how many of the last depths are filled by the n-gram draft alone

    @property
    def nodes(self) -> int:
        return self.drafts + 1

    @property
    def steps(self) -> int:
        """Return the number of depths that each cost a pass of the head or the draft model."""
        return self.depth - self.tail

    @property
    def is_chain(self) -> bool:
        return self.drafts == self.steps

    @property
    def beam(self) -> int:
        """Return how many nodes a drafter expands at each depth."""
        return 1 if self.is_chain else min(8, max(2, self.drafts // 3))

    @property
    def fan(self) -> int:
        """Return how many children a drafter keeps for each expanded node."""
        return 1 if self.is_chain else self.drafts

    @property
    def lookahead(self) -> int:
        """Return how many KV entries the target or a drafter may write in a round."""
        return 1 + max(self.drafts, (self.steps - 1) * self.beam)


PLAIN = Shape(0, 0)
