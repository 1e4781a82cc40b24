"""The hardware that a plan is made for, which is this machine or GPUs that the user describes with --hardware."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ...base.errors import UserError
from ...base.hardware import USABLE_GPU_SHARE, WEIGHTS_SHARE, choose_device, choose_dtype, total_memory

VISIBLE_SHARE = 15 / 16  # A card that is sold as 24 GB may show only 22.5 GiB.
MOST_GPUS, MOST_GIGABYTES = 65536, 4096
_DESCRIPTION = re.compile(
    r"(?:(?P<count>\d+)\s*[X\N{MULTIPLICATION SIGN}]\s*)?"
    r"(?P<name>[A-Z][A-Z\d]*)?"
    r"(?:(?(name)[-\s])(?P<gigabytes>\d+(?:\.\d+)?)\s*(?:G|GB|GIB))?"
)


class Card(NamedTuple):
    """A kind of GPU, with the peak figures that its maker states."""

    name: str
    gigabytes: float
    teraflops: float  # of dense matmuls in bfloat16
    terabytes_per_second: float  # the memory's bandwidth


# Where several cards have the same memory or the same name, the first is assumed.
CARDS = [
    Card("A10", 24, 125, 0.6),
    Card("L4", 24, 121, 0.3),
    Card("RTX4090", 24, 165, 1.0),
    Card("L40S", 48, 362, 0.86),
    Card("H100", 80, 989, 3.35),
    Card("A100", 80, 312, 2.04),
    Card("A100", 40, 312, 1.56),
    Card("H200", 141, 989, 4.8),
    Card("B200", 180, 2250, 7.7),
    Card("MI300X", 192, 1307, 5.3),
]


@dataclass(frozen=True)
class Hardware:
    """Defaults may depend on the device and its memory, but not on `count`, since a run may resume on another."""

    device: torch.device  # A described GPU is not here, so no tensor may be put on it.
    memory: int  # the bytes that one device has in all
    count: int  # the described GPUs, or the devices that this process sees
    card: Card | None = None  # the card whose speed stands for that of the described GPUs

    @staticmethod
    def of_this_machine() -> Hardware:
        device = choose_device("auto")
        return Hardware(device, total_memory(device), max(1, torch.cuda.device_count()))

    @staticmethod
    def parse(text: str) -> Hardware:
        """Read a description such as "16x80GB", "8xH100" or "4xA100-40GB"."""
        parts = _DESCRIPTION.fullmatch(text.strip().upper())
        if parts is None or not (parts["name"] or parts["gigabytes"]):
            raise UserError(
                f"--hardware {text!r:.60} does not describe GPUs. Give their number and the memory of each, as in "
                "16x80GB, or name the card, as in 8xH100 or 4xA100-40GB."
            )
        cards = [card for card in CARDS if parts["name"] in (None, card.name)]
        if not cards:
            names = ", ".join(sorted({card.name for card in CARDS}))
            raise UserError(
                f"--hardware {text!r:.60} names none of these cards: {names}. For other GPUs, give only their number "
                "and memory, as in 16x80GB. To plan for this machine, leave out --hardware."
            )
        count, gigabytes = float(parts["count"] or 1), float(parts["gigabytes"] or cards[0].gigabytes)
        if not 1 <= count <= MOST_GPUS or not 1 <= gigabytes <= MOST_GIGABYTES:
            raise UserError(
                f"--hardware {text!r:.60} is out of range. Give 1 to {MOST_GPUS} GPUs, with 1 to {MOST_GIGABYTES} GB "
                "each, as in 16x80GB."
            )
        nearest = min(cards, key=lambda card: abs(card.gigabytes - gigabytes))
        return Hardware.of_cards(int(count), nearest._replace(gigabytes=gigabytes))

    @staticmethod
    def of_cards(count: int, card: Card) -> Hardware:
        return Hardware(torch.device("cuda"), int(card.gigabytes * 2**30 * VISIBLE_SHARE), count, card)

    @property
    def is_described(self) -> bool:
        """Whether the plan is for another machine. Such a plan must neither download nor read the target's weights."""
        return self.card is not None

    @property
    def free_when_idle(self) -> int:
        """The bytes that a run would find free on one of these GPUs if nothing else used it."""
        return int(self.memory * USABLE_GPU_SHARE)

    def is_too_small_for(self, weight_bytes: int) -> bool:
        return weight_bytes > WEIGHTS_SHARE * self.memory

    def choose_dtype(self, name: str, config: Any) -> torch.dtype:
        return choose_dtype(name, self.device, config, assume_bfloat16=self.is_described)
