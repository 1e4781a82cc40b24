"""The losses between a head's logits and the teacher's probabilities.

Recipes read the table of losses before torch is loaded, so the functions here use only the methods of tensors.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor

LK_SHARPNESS = 3.0  # how quickly cross-entropy fades from the LK loss as the acceptance rate rises
LOGIT_ERROR_WEIGHT = 0.2


class Loss(NamedTuple):
    # This takes the head's logits [N, V] and the teacher's probabilities [N, V], and returns the loss of each row [N].
    function: Callable[[Tensor, Tensor], Tensor]
    # If this is true, the teacher's probabilities are scaled to sum to 1 over the draft vocabulary. Otherwise they
    # sum to less than 1 wherever the teacher favours tokens outside that vocabulary.
    renormalised: bool = True


def cross_entropy(logits: Tensor, probabilities: Tensor) -> Tensor:
    return -(probabilities * logits.log_softmax(-1)).sum(-1)


def cross_entropy_and_logit_error(logits: Tensor, probabilities: Tensor) -> Tensor:
    """Add the mean squared error of the centred logits.

    Cross-entropy learns almost only from the teacher's few likely tokens. This learns from all, so it needs less text.
    """
    errors = logits - probabilities.clamp(min=1e-30).log()
    centred = errors - errors.mean(-1, keepdim=True)
    return cross_entropy(logits, probabilities) + LOGIT_ERROR_WEIGHT * centred.square().mean(-1)


def lk_loss(logits: Tensor, probabilities: Tensor) -> Tensor:
    """Return one minus the acceptance rate, blended with cross-entropy.

    The acceptance rate has weak gradients while it is low, so cross-entropy dominates at first and then fades.
    """
    logprobs = logits.log_softmax(-1)
    unnormalised_cross_entropy = -(probabilities * logprobs).sum(-1)
    coverage = probabilities.sum(-1).clamp(min=1e-9)
    acceptance = probabilities.minimum(logprobs.exp()).sum(-1)
    blend = (-LK_SHARPNESS * acceptance.detach()).exp()
    return blend * unnormalised_cross_entropy / coverage + (1 - blend) * (1 - acceptance)


LOSSES = {
    "ce": Loss(cross_entropy),
    "ce_mse": Loss(cross_entropy_and_logit_error),
    "lk": Loss(lk_loss, renormalised=False),  # only then is the overlap of the distributions the true acceptance rate
}
