"""The table of the kinds of head. Recipes and `--help` read it, so it must not import torch."""

from __future__ import annotations

from dataclasses import dataclass, field
from importlib import import_module
from typing import Any, Literal

LayerType = Literal["full_attention", "sliding_attention"]
MAX_BLOCK_SIZE = 64
NATIVE_HEAD = "mtp"  # as the name of a head, this stands for the target's own MTP layer


@dataclass(frozen=True)
class HeadKind:
    """One kind of head. Its classes are given by name, and are imported when they are first needed."""

    title: str  # the name that a model card shows
    module: str  # the file in this folder that defines both classes
    config: str  # a subclass of HeadConfig
    head: str  # a subclass of Head
    recipe_defaults: dict[str, Any] = field(default_factory=dict)  # these replace the defaults of the recipe's `head`
    # These are the recipe's keys that this kind uses, among those that some kinds ignore. None accepts all of them.
    recipe_keys: tuple[str, ...] | None = None
    is_native: bool = False  # whether a target ships with such a head, which training then starts from
    # These dotted keys of the recipe replace both the usual defaults and those of a compact run.
    training_defaults: dict[str, Any] = field(default_factory=dict)
    compact_defaults: dict[str, Any] = field(default_factory=dict)  # these apply to a new head in a compact run

    @property
    def config_class(self) -> Any:
        return getattr(import_module(f".{self.module}", __package__), self.config)

    @property
    def head_class(self) -> Any:
        return getattr(import_module(f".{self.module}", __package__), self.head)


_LAYER_KEYS = ("head.intermediate_size", "head.num_kv_heads", "head.sliding_window", "train.excerpts")
_OUTPUT_KEYS = ("head.draft_vocab_size", "head.output_init", "head.extend_vocab")
_EAGLE_KEYS = (*_LAYER_KEYS, "train.unroll_steps", "train.feature_weight")
_EAGLE3_KEYS = (
    *_LAYER_KEYS, *_OUTPUT_KEYS, "head.taps", "head.fc_norm", "head.norm_output", "head.norm_before_fc",
    "head.norm_before_residual", "head.attention_init", "head.num_layers", "train.unroll_steps",
)  # fmt: skip
_DFLASH_KEYS = (
    *_LAYER_KEYS, *_OUTPUT_KEYS, "head.taps", "head.num_layers", "head.block_size", "head.sample_from_anchor",
    "head.mask_token_id", "head.layer_types", "head.window_from_anchor", "head.causal",
    "train.num_anchors",
)  # fmt: skip
_DSPARK_KEYS = (
    *_DFLASH_KEYS, "head.markov_rank", "head.confidence_head", "head.confidence_head_with_markov",
    "train.confidence_weight",
)  # fmt: skip
_DSPARK_DEFAULTS = {"draft_vocab_size": None, "block_size": 7, "sample_from_anchor": True}
# The layer is trained already, and the rates that suit random weights would undo that. The depths count as in FastMTP.
_MTP_TRAINING = {
    "train.optimizer": "adamw", "train.learning_rate": 1e-4, "train.muon_learning_rate": 1e-4,
    "train.weight_decay": 0.01, "train.unroll_steps": 3, "train.depth_decay": 0.6,
}  # fmt: skip
_COMPACT_EAGLE3 = {"head.attention_init": "copying", "train.loss": "ce_mse"}
_COMPACT_BLOCKS = {"train.depth_decay": 0.6}  # With little text, the first draft position gains the most.

KINDS = {
    "eagle3": HeadKind(
        "EAGLE-3",
        "eagle",
        "Eagle3Config",
        "Eagle3Head",
        {"num_layers": 1},
        _EAGLE3_KEYS,
        compact_defaults=_COMPACT_EAGLE3,
    ),
    "eagle": HeadKind("EAGLE-1", "eagle", "EagleConfig", "EagleHead", {}, _EAGLE_KEYS),
    "medusa": HeadKind("Medusa", "medusa", "MedusaConfig", "MedusaHead", {}, (*_OUTPUT_KEYS, "head.medusa_depth")),
    "dflash": HeadKind(
        "DFlash",
        "block",
        "DFlashConfig",
        "BlockHead",
        {"draft_vocab_size": None},
        _DFLASH_KEYS,
        compact_defaults=_COMPACT_BLOCKS,
    ),
    "dspark": HeadKind(
        "DSpark", "block", "DSparkConfig", "BlockHead", _DSPARK_DEFAULTS, _DSPARK_KEYS, compact_defaults=_COMPACT_BLOCKS
    ),
    "mtp": HeadKind("MTP", "mtp", "MtpConfig", "MtpHead", {}, ("train.unroll_steps",), True, _MTP_TRAINING),
}


def unused_recipe_keys(head_type: str) -> frozenset[str]:
    """Return the dotted keys of a recipe that other kinds of head use, and that have no effect on this one."""
    used = KINDS[head_type].recipe_keys
    particular = frozenset(key for kind in KINDS.values() for key in kind.recipe_keys or ())
    return frozenset() if used is None else particular.difference(used)


def kinds_that_use(key: str) -> list[str]:
    return [head_type for head_type in KINDS if key not in unused_recipe_keys(head_type)]
