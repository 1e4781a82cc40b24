"""What a head's config.json records."""

from dataclasses import MISSING, asdict, dataclass, field, fields, make_dataclass
from typing import Any, Literal

from huggingface_hub.dataclasses import strict
from huggingface_hub.errors import StrictDataclassError

from ..base.architecture import FINAL
from ..base.errors import UserError, suggest

FORMAT_VERSION = 1

HeadType = Literal["eagle3", "eagle", "medusa"]
NORM_FLAGS = ("fc_norm", "norm_output", "norm_before_fc", "norm_before_residual")  # EAGLE-3's variants


def default_taps(num_layers: int) -> list[int]:
    """EAGLE-3's usual taps; models too shallow for those get their first, middle and last layer."""
    return [2, num_layers // 2, num_layers - 3] if num_layers > 6 else [0, num_layers // 2, num_layers - 1]


@dataclass(frozen=True)
class HeadConfig:
    head_type: HeadType
    hidden_size: int
    vocab_size: int | None  # the target's
    draft_vocab_size: int | None = None  # rows of the head's own output layer; None: it uses the target's
    target_hidden_size: int | None = None  # when it differs from hidden_size

    # The target it was trained for. Heads from other tools record little of this.
    target: str | None = None
    target_fingerprint: str | None = None
    tokenizer_fingerprint: str | None = None
    taps: list[int] | None = None  # tap i is the residual stream entering layer i; None: the default
    acceptance_length: float | int | None = None  # held out, chain of 3

    # EAGLE and EAGLE-3
    intermediate_size: int = 0
    num_q_heads: int = 0
    num_kv_heads: int = 0
    head_dim: int = 0
    rms_norm_eps: float | int = 1e-6
    rope_parameters: dict[str, Any] = field(default_factory=lambda: {"rope_type": "default", "rope_theta": 10000.0})
    max_position_embeddings: int = 2048
    own_embedding: bool = False
    qkv_bias: bool = False
    fc_bias: bool = False  # on Medusa: the bias of each block

    # EAGLE-3
    fc_norm: bool = False
    norm_output: bool = False
    norm_before_fc: bool = False
    norm_before_residual: bool = False

    # Medusa
    medusa_depth: int = 0
    medusa_layers: int = 1
    shared_lm_head: bool = True

    def __post_init__(self) -> None:
        try:
            _TypedFields(**vars(self))
        except StrictDataclassError as error:
            raise UserError(f"a setting has the wrong type. {error.__cause__}") from None
        if self.head_type == "medusa":
            sizes = ["medusa_depth", "medusa_layers"]
        else:
            sizes = ["intermediate_size", "num_q_heads", "num_kv_heads", "head_dim"]
        for name in ["hidden_size", "vocab_size", "draft_vocab_size", "target_hidden_size", *sizes]:
            if (size := getattr(self, name)) is not None and size < 1:
                raise UserError(f"{name} must be at least 1 for a head of type {self.head_type}.")
        if self.head_type != "medusa" and (self.num_q_heads % self.num_kv_heads or self.head_dim % 2):
            raise UserError("num_q_heads must be a multiple of num_kv_heads, and head_dim must be even.")
        if self.fc_norm and self.norm_before_fc:
            raise UserError("fc_norm and norm_before_fc exclude each other; turn one off.")
        if self.taps is not None and (self.head_type != "eagle3" or not self.taps or min(self.taps) < 0):
            raise UserError("taps must be a list of layer numbers, and only EAGLE-3 heads have them.")

    @property
    def feature_size(self) -> int:
        """The width of one tap."""
        return self.target_hidden_size or self.hidden_size

    def taps_for(self, num_layers: int) -> list[int]:
        return (self.taps or default_taps(num_layers)) if self.head_type == "eagle3" else [FINAL]

    def to_json(self) -> dict[str, Any]:
        return {"format": "drafthead", "format_version": FORMAT_VERSION, **asdict(self)}

    @staticmethod
    def from_json(saved: dict[str, Any]) -> "HeadConfig":
        values = {key: value for key, value in saved.items() if key not in ("format", "format_version")}
        if saved.get("format_version") != FORMAT_VERSION:
            raise UserError(
                f"it has format version {saved.get('format_version')!r}, and this drafthead reads version "
                f"{FORMAT_VERSION}. Upgrade drafthead."
            )
        known = {item.name: item for item in fields(HeadConfig)}
        for key in values.keys() - known.keys():
            raise UserError(f"config.json has an unknown key, {key}. {suggest(key, known)}")
        for key, item in known.items():
            if key not in values and item.default is MISSING and item.default_factory is MISSING:
                raise UserError(f"config.json lacks {key}. Copy or export the head again.")
        return HeadConfig(**values)


# `strict` checks a field as it is assigned, which a frozen dataclass bypasses. So it checks this unfrozen copy.
_TypedFields: Any = strict(make_dataclass("HeadConfig", [(item.name, item.type) for item in fields(HeadConfig)]))
