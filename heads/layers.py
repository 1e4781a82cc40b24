"""What every kind of head is built from."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor, nn

# Unrotated queries, keys and values [..., heads * D] -> attention output. The caller owns positions and the KV.
Attention = Callable[[Tensor, Tensor, Tensor], Tensor]


class RMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.to(self.weight.dtype))  # under autocast, inputs are narrower than master weights
