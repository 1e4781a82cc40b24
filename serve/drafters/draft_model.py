"""A smaller model with the target's tokenizer, as a drafter."""

from __future__ import annotations

import torch
from torch import Tensor

from ...kernels.rows import Rows
from ..batch import Batch
from ..decoder import Decoder
from ..tree import Shape
from .grow import Frontier, ModelDrafter
from .protocol import Observed


class DraftModelDrafter(ModelDrafter):
    """Observing costs a whole forward pass, so it sleeps through rounds without drafts and is caught up later."""

    def __init__(self, model: Decoder, target_vocab_size: int, page_size: int) -> None:
        shared = torch.arange(min(model.vocab_size, target_vocab_size), device=model.device)  # padding may differ
        super().__init__(model.kernels, shared, page_size)
        self.model = model

    @property
    def can_lag(self) -> bool:
        return True

    def allocate(self, num_slots: int, seats: int) -> list[Tensor]:
        return [self.model.allocate(num_slots)]

    def observes(self, shape: Shape) -> bool:
        return shape.steps > 0

    def observe(self, observed: Observed) -> None:
        self._run(observed.tokens, observed.rows)

    def step(self, batch: Batch, frontier: Frontier) -> tuple[Tensor, None]:
        rows = self.kernels.place_tree(
            batch.tables, batch.prefix, frontier.parents, frontier.first, frontier.depth, self.page_size
        )
        logits = self.model.logits(self._run(frontier.tokens.flatten(), rows))
        return logits[:, : len(self.token_ids)].unflatten(0, frontier.tokens.shape).contiguous(), None

    def _run(self, tokens: Tensor, rows: Rows) -> Tensor:
        return self.model(tokens.clamp(max=self.model.vocab_size - 1), rows)[0]
