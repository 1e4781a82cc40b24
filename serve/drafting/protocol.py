"""The interface between the engine and a drafter."""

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
    """Tokens that have become part of a request's text, through prefill or by being accepted."""

    rows: Rows
    tokens: Tensor  # [T]
    next_tokens: Tensor  # [T]
    features: Tensor | None  # [T, taps * H]; None if the drafter has no taps, or is catching up
    last: Tensor  # [B] each request's last final row
    request_indices: Tensor  # [B]


class Drafter(ABC):
    """Proposes trees on the device. It holds no reference to the engine, and its output is always verified.

    `kv` is the drafter's part of the KV cache, which shares the target's page tables unless `context_tokens` is set.
    `propose` and `observe` must not read a tensor on the host, because rounds are recorded and replayed.
    """

    taps: Sequence[int] = ()  # the layers of the target whose features it needs
    kv_shape = NO_KV
    max_depth = MAX_DEPTH
    lookahead = 0  # how many KV entries it writes from the root on, however small the round's shape is
    context_tokens: int | None = None  # how many tokens before the root it needs the KV of; None means all
    branches = False  # whether it can fill a tree without n-gram drafts
    drafts_block = False  # whether one pass drafts all depths, so that deep trees cost little

    @abstractmethod
    def propose(self, batch: DecodeBatch, kv: Tensor) -> Drafts:
        """Return `batch.shape.drafts` nodes per request, best first."""

    def prefill(self, final: FinalTokens, kv: Tensor) -> None:  # noqa: B027
        """Process a chunk of a prompt, or tokens that the drafter has to catch up on."""

    def observe(  # noqa: B027
        self, batch: DecodeBatch, tree: Tree, accepted: Accepted, features: Tensor | None, kv: Tensor
    ) -> None:
        """Process a round's accepted path. `features` has a row for every node of the tree."""

    def keeps_up(self, shape: Shape) -> bool:
        """Return whether the drafter's KV is up to date after a round of this shape.

        If it is not, the engine passes it the missed tokens through `prefill` before it drafts again.
        """
        return True

    def finish(self, tokens: list[int], pages: Sequence[int], count: int, kv: Tensor) -> None:  # noqa: B027
        """See a finished request while it still holds its `pages`. The first `count` of its tokens have KV.

        This runs outside a round, so it may read tensors on the host.
        """
