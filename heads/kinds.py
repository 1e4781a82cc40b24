"""The table of the kinds of head. Recipes and `--help` read it, so it must not import torch."""

from __future__ import annotations

from dataclasses import dataclass, field
from importlib import import_module
from typing import Any, Literal

LayerType = Literal["full_attention", "sliding_attention"]
MAX_BLOCK_SIZE = 64


@dataclass(frozen=True)
class HeadKind:
    """One kind of head. Its classes are given by name, and are imported when they are first needed."""

    title: str  # the name that a model card shows
    module: str  # the file in this folder that defines both classes
    config: str  # a subclass of HeadConfig
    head: str  # a subclass of Head
    recipe_defaults: dict[str, Any] = field(default_factory=dict)  # these replace the defaults of the recipe's `head`

    @property
    def config_class(self) -> Any:
        return getattr(import_module(f".{self.module}", __package__), self.config)

    @property
    def head_class(self) -> Any:
        return getattr(import_module(f".{self.module}", __package__), self.head)


KINDS = {
    "eagle3": HeadKind("EAGLE-3", "eagle", "Eagle3Config", "Eagle3Head"),
    "eagle": HeadKind("EAGLE-1", "eagle", "EagleConfig", "EagleHead"),
    "medusa": HeadKind("Medusa", "medusa", "MedusaConfig", "MedusaHead"),
    "dflash": HeadKind("DFlash", "block", "DFlashConfig", "BlockHead", {"draft_vocab_size": None}),
    "dspark": HeadKind(
        "DSpark",
        "block",
        "DSparkConfig",
        "BlockHead",
        {"draft_vocab_size": None, "block_size": 7, "sample_from_anchor": True},
    ),
}
