"""What a head's config.json records."""

from dataclasses import MISSING, asdict, dataclass, field, fields, make_dataclass
from typing import Any, NamedTuple

from huggingface_hub.dataclasses import strict
from huggingface_hub.errors import StrictDataclassError

from ..base.errors import UserError, suggest
from ..base.models.architecture import FINAL
from .kinds import MAX_BLOCK_SIZE, HeadType, LayerType

FORMAT_VERSION = 2  # which added block heads. The other kinds are still written as version 1, for older releases

BLOCK_TYPES = ("dflash", "dspark")
NORM_FLAGS = ("fc_norm", "norm_output", "norm_before_fc", "norm_before_residual")  # EAGLE-3's variants
BLOCK_KEYS = (
    "layer_types", "sliding_window", "window_from_anchor", "causal", "block_size", "mask_token_id",
    "sample_from_anchor", "markov_rank", "confidence_head", "confidence_head_with_markov",
)  # fmt: skip


def default_taps(num_layers: int) -> list[int]:
    """EAGLE-3's usual taps; models too shallow for those get their first, middle and last layer."""
    return [2, num_layers // 2, num_layers - 3] if num_layers > 6 else [0, num_layers // 2, num_layers - 1]


def default_block_taps(num_layers: int, count: int) -> list[int]:
    """DFlash's taps, evenly spread: five of 36 layers are 2, 10, 18, 26 and 34. A shallow model may have fewer."""
    if count == 1:
        return [min(num_layers // 2 + 1, num_layers - 1)]
    first, last = (1, num_layers - 3) if num_layers > 6 else (-1, num_layers - 2)  # layers whose output is read
    return sorted({round(first + index * (last - first) / (count - 1)) + 1 for index in range(count)})


class BlockView(NamedTuple):
    """What row k of a block at position a sees in one layer."""

    causal: bool  # of its own block: rows 0 to k, or else all
    window: int  # of the context: positions from a + k - window + 1 on. 0 is all
    window_from_anchor: bool  # positions from a - window on instead, whatever the row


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

    # All but Medusa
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

    # DFlash and DSpark
    layer_types: list[LayerType] = field(default_factory=list)  # one a layer
    sliding_window: int | None = None
    window_from_anchor: bool = False  # see BlockView. speculators trains with it, SpecForge without
    causal: bool | None = None  # within the block. None: sliding layers are, and full ones see both ways
    block_size: int = 0  # rows, the anchor's included
    mask_token_id: int | None = None
    sample_from_anchor: bool = False  # whether row k predicts the token after its position, not the one at it
    markov_rank: int = 0  # 0: no Markov head
    confidence_head: bool = False
    confidence_head_with_markov: bool = False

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
        if self.taps is not None and (self.head_type in ("eagle", "medusa") or not self.taps or min(self.taps) < 0):
            raise UserError("taps must be a list of layer numbers, and EAGLE-1 and Medusa heads have none.")
        if self.is_block:
            self._check_block()
        elif given := [key for key in BLOCK_KEYS if getattr(self, key)]:
            raise UserError(f"only DFlash and DSpark heads have {given[0]}.")

    def _check_block(self) -> None:
        if not self.layer_types or self.taps is None or self.vocab_size is None:
            raise UserError(f"a head of type {self.head_type} needs layer_types, taps and vocab_size.")
        if self.block_drafts < 1 or self.block_size > MAX_BLOCK_SIZE:
            raise UserError(
                f"block_size must leave room for a draft and be at most {MAX_BLOCK_SIZE}, not {self.block_size}."
            )
        if self.mask_token_id is None or not 0 <= self.mask_token_id < self.vocab_size:
            raise UserError(f"mask_token_id must be one of the {self.vocab_size} tokens, not {self.mask_token_id}.")
        if "sliding_attention" in self.layer_types and (self.sliding_window or 0) < self.block_size:
            raise UserError(f"sliding layers need a sliding_window of at least block_size, {self.block_size}.")
        if self.markov_rank < 0:
            raise UserError("markov_rank cannot be negative; 0 leaves the Markov head out.")
        if self.head_type == "dflash" and (self.markov_rank or self.confidence_head):
            raise UserError("a head with a Markov or a confidence head is of type dspark, not dflash.")
        if self.confidence_head_with_markov and not (self.confidence_head and self.markov_rank):
            raise UserError("confidence_head_with_markov needs both a confidence head and a markov_rank.")
        if given := [key for key in ("qkv_bias", "fc_bias", *NORM_FLAGS) if getattr(self, key)]:
            raise UserError(f"a head of type {self.head_type} cannot have {given[0]}.")

    @property
    def is_block(self) -> bool:
        return self.head_type in BLOCK_TYPES

    @property
    def block_drafts(self) -> int:
        """How many tokens a block predicts. They are its last rows, the *slots*."""
        return self.block_size if self.sample_from_anchor else self.block_size - 1

    @property
    def block_views(self) -> list[BlockView]:
        """One a layer."""
        sliding = BlockView(self.causal is not False, self.sliding_window or 0, self.window_from_anchor)
        full = BlockView(self.causal is True, window=0, window_from_anchor=False)
        return [sliding if kind == "sliding_attention" else full for kind in self.layer_types]

    @property
    def feature_size(self) -> int:
        """The width of one tap."""
        return self.target_hidden_size or self.hidden_size

    def taps_for(self, num_layers: int) -> list[int]:
        return self.taps or (default_taps(num_layers) if self.head_type == "eagle3" else [FINAL])

    def to_json(self) -> dict[str, Any]:
        values = {key: value for key, value in asdict(self).items() if self.is_block or key not in BLOCK_KEYS}
        return {"format": "drafthead", "format_version": FORMAT_VERSION if self.is_block else 1, **values}

    @staticmethod
    def from_json(saved: dict[str, Any]) -> "HeadConfig":
        values = {key: value for key, value in saved.items() if key not in ("format", "format_version")}
        if saved.get("format_version") not in (1, FORMAT_VERSION):
            raise UserError(
                f"it has format version {saved.get('format_version')!r}, and this drafthead reads versions "
                f"1 and {FORMAT_VERSION}. Upgrade drafthead."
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
