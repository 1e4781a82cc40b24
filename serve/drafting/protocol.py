"""What the engine asks of a drafter."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from ...kernels.rows import Rows
from ..batch import DecodeBatch
from ..options import MAX_DEPTH
from ..shape import Shape
from ..targets.protocol import KVShape
from .tree import Accepted, Drafts, Tree

NO_KV = KVShape(0, 0, 0)


@dataclass(frozen=True)
class FinalTokens:
    """Tokens that have become final, by prefill or by acceptance."""

    rows: Rows
    tokens: Tensor  # [T]
    next_tokens: Tensor  # [T]
    features: Tensor | None  # [T, taps * H]; None if the drafter has no taps, or is catching up
    last: Tensor  # [B] each request's last final row
    request_indices: Tensor  # [B]


class Drafter(ABC):
    """Proposes trees on the device. It holds no reference to the engine, and is never trusted.

    `kv` is the drafter's part of the KV cache, which shares the target's page tables. No method may read a tensor on
    the host, since rounds are replayed.
    """

    taps: Sequence[int] = ()  # the target's features that it needs
    kv_shape = NO_KV
    max_depth = MAX_DEPTH
    lookahead = 0  # KV entries that it writes from the root on, however small the round's shape
    branches = False  # whether it can fill a tree without hints

    @abstractmethod
    def propose(self, batch: DecodeBatch, kv: Tensor) -> Drafts:
        """`batch.shape.drafts` nodes a request, best first."""

    def prefill(self, final: FinalTokens, kv: Tensor) -> None:  # noqa: B027
        """Take in a chunk of a prompt, or tokens that it has to catch up on."""

    def observe(  # noqa: B027
        self, batch: DecodeBatch, tree: Tree, accepted: Accepted, features: Tensor | None, kv: Tensor
    ) -> None:
        """Take in a round's accepted path. `features` has a row for every node."""

    def keeps_up(self, shape: Shape) -> bool:
        """Whether its KV is current after a round of this shape. If not, it is caught up before it drafts again."""
        return True

    def finish(self, tokens: list[int], pages: Sequence[int], count: int, kv: Tensor) -> None:  # noqa: B027
        """See a finished request while it still holds its `pages`. The first `count` of its tokens have KV.

        This runs outside a round, so it may read tensors on the host.
        """
