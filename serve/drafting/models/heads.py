"""The table of the classes that serve each kind of head."""

from __future__ import annotations

from ....heads.modules import Head
from ...targets.protocol import TargetEnds
from .block import ServedBlockHead
from .eagle import ServedEagle
from .medusa import ServedMedusa
from .mtp import ServedMtp
from .protocol import DraftModel
from .served_head import ServedHead

SERVED_HEADS: dict[str, type[ServedHead]] = {
    "eagle3": ServedEagle,
    "eagle": ServedEagle,
    "medusa": ServedMedusa,
    "dflash": ServedBlockHead,
    "dspark": ServedBlockHead,
    "mtp": ServedMtp,
}


def serve_head(head: Head, target: TargetEnds, page_size: int, requests: int, rounded: bool) -> DraftModel:
    """Copy the head onto the target's kernels. `ServedHead` explains the arguments."""
    return SERVED_HEADS[head.config.head_type](head, target, page_size, requests, rounded)
