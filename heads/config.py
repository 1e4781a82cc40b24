"""The settings that all heads share, and how a head's settings are stored in its config.json."""

from __future__ import annotations

import functools
from dataclasses import MISSING, asdict, dataclass, field, fields, make_dataclass
from typing import Any, ClassVar, get_type_hints

from huggingface_hub.dataclasses import strict
from huggingface_hub.errors import StrictDataclassError

from ..base.errors import UserError, suggest
from ..base.migrations import migrate_head_config
from ..base.models.architecture import FINAL
from .kinds import KINDS
from .rotary import ROPE_TYPES

NEWEST_FORMAT_VERSION = 3


@dataclass(frozen=True, kw_only=True)
class HeadConfig:
    """The settings that every head has. Each kind of head adds its own in a subclass."""

    head_type: ClassVar[str]  # the kind's key in KINDS
    has_taps: ClassVar[bool] = False  # a head without taps reads only the target's final hidden state
    # A head that predicts the target's final hidden state scales and caps the logits of the target's output layer, as
    # the target does. A head with a final norm of its own learns the scale instead, which other engines also expect.
    predicts_final_state: ClassVar[bool] = True

    hidden_size: int
    vocab_size: int | None  # the size of the target's vocabulary
    draft_vocab_size: int | None = None  # the rows of the head's own output layer, or None if it uses the target's
    target_hidden_size: int | None = None  # set only if it differs from hidden_size
    taps: list[int] | None = None  # tap i is the residual stream that enters layer i; None selects the default

    # These describe the training run. Heads from other tools record few of them.
    target: str | None = None
    target_fingerprint: str | None = None
    tokenizer_fingerprint: str | None = None
    acceptance_length: float | int | None = None  # measured on held-out text, with a chain of 3 drafts

    own_embedding = False  # a kind of head that can store an embedding makes this a field

    def __post_init__(self) -> None:
        config_class: Any = type(self)
        try:
            _type_checker(config_class)(**vars(self))
        except StrictDataclassError as error:
            raise UserError(f"a setting has the wrong type. {error.__cause__}") from None
        self._check_positive("hidden_size", "vocab_size", "draft_vocab_size", "target_hidden_size")
        if self.taps is not None and not self.has_taps:
            raise UserError(f"a head of type {self.head_type} has no taps. It reads the target's final hidden state.")
        if self.taps is not None and (not self.taps or min(self.taps) < 0):
            raise UserError("taps must be a list of layer numbers.")

    def _check_positive(self, *names: str) -> None:
        for name in names:
            size = getattr(self, name)
            if size is not None and size < 1:
                raise UserError(f"{name} must be at least 1 for a head of type {self.head_type}.")

    @property
    def feature_size(self) -> int:
        """Return the width of one tap, which is the target's hidden size."""
        return self.target_hidden_size or self.hidden_size

    @property
    def target_quantization(self) -> str | None:
        """Return the format that the target was rounded to for training, which its fingerprint ends with."""
        return (self.target_fingerprint or "").partition("+")[2] or None

    @property
    def max_depth(self) -> int | None:
        """Return the longest chain of drafts that the head can produce, or None if there is no limit."""
        return None

    @property
    def lookahead(self) -> int:
        """Return the number of KV entries that the head writes from the root on, however small the round's tree is."""
        return 0

    @property
    def context_tokens(self) -> int | None:
        """Return how many tokens before the root can affect a draft, or None if the head has no sliding window."""
        return None

    def taps_for(self, num_layers: int) -> list[int]:
        """Return the taps that the head reads from a target with this many layers."""
        return self.taps or [FINAL]

    def misfit(self, target: Any) -> str | None:
        """Return a reason, particular to this kind, why the head cannot serve a target with this transformers config.

        The reason continues a sentence that starts with the head's name. None means that there is no such reason.
        """
        return None

    @property
    def format_version(self) -> int:
        """Return the oldest version that can describe this head, so that as many releases as possible open it."""
        return 2

    def to_json(self) -> dict[str, Any]:
        header = {"format": "drafthead", "format_version": self.format_version, "head_type": self.head_type}
        return header | asdict(self)

    @staticmethod
    def from_json(saved: dict[str, Any]) -> HeadConfig:
        """Build the config of the kind that `saved` names. Unknown and missing keys are errors."""
        version, head_type = saved.get("format_version"), saved.get("head_type")
        if version not in range(1, NEWEST_FORMAT_VERSION + 1):
            raise UserError(
                f"it has format version {version!r}, and this drafthead reads versions 1 to {NEWEST_FORMAT_VERSION}. "
                "Upgrade drafthead."
            )
        if not isinstance(head_type, str) or head_type not in KINDS:
            raise UserError(f"its head_type is {head_type!r}, and this drafthead knows only {', '.join(KINDS)}.")
        config_class = KINDS[head_type].config_class
        known = {item.name: item for item in fields(config_class)}
        values = {key: value for key, value in saved.items() if key not in ("format", "format_version", "head_type")}
        values = migrate_head_config(values, known)
        for key in values.keys() - known.keys():
            raise UserError(f"config.json has an unknown key, {key}. {suggest(key, known)}")
        for key, item in known.items():
            if key not in values and item.default is MISSING and item.default_factory is MISSING:
                raise UserError(f"config.json lacks {key}. Copy or export the head again.")
        return config_class(**values)


@dataclass(frozen=True, kw_only=True)
class LayeredConfig(HeadConfig):
    """The settings of a head that is built from transformer layers."""

    intermediate_size: int
    num_q_heads: int
    num_kv_heads: int
    head_dim: int
    rms_norm_eps: float | int = 1e-6
    rope_parameters: dict[str, Any] = field(default_factory=lambda: {"rope_type": "default", "rope_theta": 10000.0})
    max_position_embeddings: int = 2048
    own_embedding: bool = False  # whether it stores an embedding; otherwise it uses the target's

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_positive("intermediate_size", "num_q_heads", "num_kv_heads", "head_dim")
        if self.num_q_heads % self.num_kv_heads or self.head_dim % 2:
            raise UserError("num_q_heads must be a multiple of num_kv_heads, and head_dim must be even.")


def layer_settings(target: Any) -> dict[str, Any]:
    """Size a head's layers like the target's. If the target has no attention or MLP, as in Mamba, use common sizes."""
    hidden_size = target.hidden_size
    if num_q_heads := getattr(target, "num_attention_heads", None):
        head_dim = getattr(target, "head_dim", None) or hidden_size // num_q_heads
    else:
        num_q_heads, head_dim = max(1, hidden_size // 64), 64
    intermediate_size = getattr(target, "intermediate_size", None)
    layer = {
        "intermediate_size": intermediate_size if isinstance(intermediate_size, int) else 3 * hidden_size,
        "num_q_heads": num_q_heads,
        "num_kv_heads": getattr(target, "num_key_value_heads", None) or num_q_heads,
        "head_dim": head_dim,
        "rms_norm_eps": getattr(target, "rms_norm_eps", 1e-6),
        "max_position_embeddings": getattr(target, "max_position_embeddings", 2048),
    }
    rope = getattr(target, "rope_parameters", None) or {}
    if rope.get("rope_type") in ROPE_TYPES:
        layer["rope_parameters"] = {key: rope[key] for key in rope if key not in ("partial_rotary_factor", "type")}
    return layer


@functools.cache
def _type_checker(config_class: Any) -> Any:
    """Return a class with the same fields, whose constructor checks their types.

    `strict` checks a field when it is assigned. A frozen dataclass bypasses that, so this copy is not frozen.
    """
    types = get_type_hints(config_class)
    return strict(make_dataclass("HeadConfig", [(item.name, types[item.name]) for item in fields(config_class)]))
