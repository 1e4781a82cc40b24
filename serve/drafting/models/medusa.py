"""Serves a Medusa head."""

from __future__ import annotations

from torch import Tensor

from ....heads.medusa import MedusaHead
from ...batch import DecodeBatch
from ...targets.protocol import TargetEnds
from ..protocol import FinalTokens
from .protocol import Frontier
from .served_head import ServedHead


class ServedMedusa(ServedHead):
    """Keeps no KV. `states` holds the target's final hidden state at the token before each request's root."""

    head: MedusaHead

    def prepare(self, target: TargetEnds) -> None:
        self._move_onto_kernels()

    def observe(self, final: FinalTokens, kv: Tensor) -> None:
        assert final.features is not None
        self.states.index_copy_(0, final.request_indices, final.features.index_select(0, final.last))

    def step(self, batch: DecodeBatch, frontier: Frontier, kv: Tensor) -> tuple[Tensor, None]:
        hidden = self.head(self.states.index_select(0, batch.request_indices), frontier.depth)
        logits = self._logits(hidden, frontier.depth)
        return logits[:, None], None
