"""The KV of the target and of the drafter, which share page tables, and a hybrid model's recurrent state."""

from __future__ import annotations

from torch import Tensor

from ...kernels.rows import Rows, TreeRows
from ..drafting.tree import Accepted
from ..targets.protocol import KVShape, Target
from ..targets.recurrence import Recurrence


class KVCache:
    def __init__(self, target: Target, drafter_shape: KVShape, requests: int) -> None:
        """Create a cache that has no slots yet. `requests` is the number of request indices."""
        self.kernels, self._device = target.kernels, target.device
        self._layouts = [(target.kv_shape, target.precision.kv_cache), (drafter_shape, target.dtype)]
        self.state = target.recurrent_shape and target.recurrent_shape.empty(requests, target.dtype, target.device)
        self._lender: KVCache | None = None
        self.allocate(0)

    def borrow(self, lender: KVCache) -> None:
        """Use the lender's recurrent state and KV of the target from now on. Only the drafter's KV stays separate."""
        self._lender, self.state = lender, lender.state
        self.allocate(0)

    def allocate(self, num_slots: int) -> None:
        (target_shape, target_dtype), (drafter_shape, drafter_dtype) = self._layouts
        lender, device = self._lender, self._device
        self.target: Tensor = lender.target if lender else target_shape.empty(num_slots, target_dtype, device)
        self.drafter = drafter_shape.empty(num_slots, drafter_dtype, device)
        if lender:  # the lender's cached pages have no KV of this drafter, which must not find NaN there
            self.drafter.zero_()

    def recurrence(self, rows: Rows, request_indices: Tensor) -> Recurrence | None:
        return self.state and Recurrence(self.state, rows, request_indices)

    @property
    def nbytes(self) -> int:
        """Return the size of the KV, without the recurrent state."""
        return self.target.nbytes + self.drafter.nbytes

    def keep(self, rows: TreeRows, accepted: Accepted, recurrence: Recurrence | None) -> None:
        """Move the accepted nodes' KV into consecutive slots: for the path 0, 2, 5, node 2 goes to 1, and 5 to 2."""
        requests, length = accepted.path.shape
        if length > 1:
            slots = rows.slots.view(requests, -1)
            sources = slots.gather(1, accepted.path[:, 1:])
            self.kernels.move_slots(self.target, sources, slots[:, 1:length], accepted.counts)
        if recurrence:
            recurrence.keep(accepted.rows.gather(1, accepted.counts[:, None])[:, 0])
