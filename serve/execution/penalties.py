"""What logit bias, penalties and min_tokens need to know of each running request, kept on the device."""

from __future__ import annotations

import numpy as np
import torch

from ...kernels.records import Penalties
from ..drafting.tree import Accepted
from .records import Admission


def _zeros(rows: int, columns: int, dtype: type, device: torch.device) -> torch.Tensor:
    """On a CPU, a row takes memory only once it is written. PyTorch's own zeros would write them all."""
    return torch.from_numpy(np.zeros((rows, columns), dtype)).to(device)


class PenaltyTables:
    """One row a request index, which only counts while a request that changes its logits holds that index."""

    def __init__(self, rows: int, vocab_size: int, device: torch.device) -> None:
        self.counts = _zeros(rows, vocab_size, np.int32, device)  # in the reply
        self.bias = _zeros(rows, vocab_size, np.float32, device)
        self.in_prompt = _zeros(rows, vocab_size, np.bool_, device)
        self.stops = _zeros(rows, vocab_size, np.bool_, device)

    def admit(self, admission: Admission) -> None:
        row, bias = admission.request_index, admission.params.logit_bias or {}
        prompt, reply, stops, biased = (
            torch.tensor(list(tokens), dtype=torch.long, device=self.counts.device)
            for tokens in (admission.prompt, admission.reply, admission.stop_ids, bias)
        )
        self.counts[row] = reply.bincount(minlength=self.counts.shape[1])
        self.in_prompt[row].zero_()[prompt] = True
        self.stops[row].zero_()[stops] = True
        self.bias[row].zero_()[biased] = self.bias.new_tensor(list(bias.values()))


def count_emitted(penalties: Penalties, accepted: Accepted) -> None:
    depths = torch.arange(accepted.emitted.shape[1], device=accepted.emitted.device)
    is_real = depths <= accepted.counts[:, None]
    cells = penalties.request_indices[:, None] * penalties.counts.shape[1] + accepted.emitted
    penalties.counts.view(-1).scatter_add_(0, cells.flatten(), is_real.flatten().int())
