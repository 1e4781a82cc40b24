"""The KV of the target and of the drafter. Both are indexed by the same page tables."""

from __future__ import annotations

from ...kernels.rows import TreeRows
from ..drafting.tree import Accepted
from ..targets.protocol import KVShape, Target


class KVCache:
    def __init__(self, target: Target, drafter_shape: KVShape, num_slots: int) -> None:
        self.kernels = target.kernels
        self.target = target.kv_shape.empty(num_slots, target.dtype, target.device)
        self.drafter = drafter_shape.empty(num_slots, target.dtype, target.device)

    @property
    def nbytes(self) -> int:
        return self.target.nbytes + self.drafter.nbytes

    def keep(self, rows: TreeRows, accepted: Accepted) -> None:
        """Move the accepted nodes' KV into consecutive slots: for the path 0, 2, 5, node 2 goes to 1, and 5 to 2."""
        requests, length = accepted.path.shape
        if length > 1:
            slots = rows.slots.view(requests, -1)
            sources = slots.gather(1, accepted.path[:, 1:])
            self.kernels.move_slots(self.target, sources, slots[:, 1:length], accepted.counts)
