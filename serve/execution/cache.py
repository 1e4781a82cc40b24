"""The KV of the target and of the drafter, and a hybrid model's recurrent state."""

from __future__ import annotations

import logging
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from ...base.hardware import free_memory
from ...kernels.rows import Rows, TreeRows
from ..drafting.tree import Accepted
from ..options import EngineOptions
from ..targets.protocol import KVShape, Target
from ..targets.recurrence import Recurrence, RecurrentState

logger = logging.getLogger(__name__)
STATES_SHARE = 0.5  # the most that recurrent states take of the memory that they share with the KV cache
GPU_RESERVE = 4 * 2**30  # bytes for the drafter and the working memory, which are measured only after the states exist


def fit_recurrent_states(target: Target, options: EngineOptions) -> EngineOptions:
    """Lower `max_num_seqs` if a hybrid model's recurrent states would leave too little memory for the KV cache."""
    if target.recurrent_shape is None:
        return options
    meta, device = torch.device("meta"), target.device
    state_bytes = sum(tensor.nbytes for tensor in target.recurrent_shape.empty(1, target.dtype, meta))
    free = free_memory(device, options.gpu_memory_utilization) - (0 if device.type == "cpu" else GPU_RESERVE)
    kv_bytes = target.kv_shape.empty(options.kv_cache_tokens or 0, target.precision.kv_cache, meta).nbytes
    budget = min(int(free * STATES_SHARE), free - kv_bytes)
    fitting = max(1, budget // state_bytes - 1)  # padding has a state of its own
    if fitting >= options.max_num_seqs:
        return options
    logger.warning(
        "note: each request's recurrent state takes %.0f MiB, so max_num_seqs is lowered from %d to %d to fit in the "
        "memory of %s. Further requests wait.",
        state_bytes / 2**20, options.max_num_seqs, fitting, device,
    )  # fmt: skip
    return replace(options, max_num_seqs=fitting)


class KVCache:
    def __init__(self, target: Target, drafter_shape: KVShape, requests: int) -> None:
        """Create a cache that has no slots yet. `requests` is the number of request indices."""
        self.kernels, self._device = target.kernels, target.device
        self._layouts = [(target.kv_shape, target.precision.kv_cache), (drafter_shape, target.dtype)]
        self._recurrent_shape, self._requests, self._dtype = target.recurrent_shape, requests, target.dtype
        self._lender: KVCache | None = None
        self.allocate(0, 0)

    @cached_property
    def state(self) -> RecurrentState | None:
        """Allocate the recurrent states on first use. Until then, another cache's can be assigned in their place."""
        return self._recurrent_shape and self._recurrent_shape.empty(self._requests, self._dtype, self._device)

    def borrow(self, lender: KVCache) -> None:
        """Use the lender's recurrent state and KV of the target from now on. Only the drafter's KV stays separate."""
        self._lender, self.state = lender, lender.state
        self.allocate(0, 0)

    def allocate(self, num_slots: int, drafter_slots: int) -> None:
        (target_shape, target_dtype), (drafter_shape, drafter_dtype) = self._layouts
        lender, device = self._lender, self._device
        self.target: Tensor = lender.target if lender else target_shape.empty(num_slots, target_dtype, device)
        self.drafter = drafter_shape.empty(drafter_slots, drafter_dtype, device)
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
