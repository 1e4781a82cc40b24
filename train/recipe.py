"""The recipe, which holds every setting of a training run. docs/training.md explains each key.

Each setting is declared once, as a field below. Its annotation may add a `Flag`, which gives it a flag of train-head
and a keyword of `train`, and an `Affects`, which says whether it may change when a run resumes.
"""

from __future__ import annotations

import enum
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    PrivateAttr,
    model_validator,
)

from ..heads.kinds import KINDS, MAX_BLOCK_SIZE, LayerType
from ..serve.options import DTYPES, QUANTIZATIONS, name_or_none
from .fitting.rates import SCHEDULES
from .losses import LOSSES

Settings = dict[str, Any]  # Its keys are dotted, as in "train.epochs".
TEMPLATE_KWARGS = "data.chat_template_kwargs"  # This is the only key whose value is a mapping.
TARGET_DTYPES = [name for name in dict.fromkeys(DTYPES.values()) if name != "float64"]
# Left alone, a chat model starts most of its own prompts the same way. These first words spread them over more tasks.
OPENERS = [
    "", "Write a", "", "Explain", "What", "Write a function", "", "How",
    "If", "Describe", "A", "Given", "Imagine", "Solve", "Why", "Rewrite",
]  # fmt: skip
LONGEST_AUTO_WINDOW = 512
_SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_DURATION_PART = re.compile(r"(\d+(?:\.\d+)?)\s*([smhd])\s*")


class Affects(enum.Enum):
    """What depends on a setting. A setting without this mark affects the weights, so it cannot change on resuming."""

    TEXT = enum.auto()  # It may change as long as the training text stays the same.
    NOTHING = enum.auto()  # It may change freely.


@dataclass(frozen=True, eq=False)
class Flag:
    """A short name for a setting: `max_steps` becomes the flag --max-steps and the keyword max_steps=."""

    name: str
    help: str
    metavar: str | None = None
    parse: Callable[[str], Any] = str
    choices: Collection[str] | None = None


def _one_of(names: Collection[str]) -> AfterValidator:
    """Check a name against a table when a recipe is read, so that rows added to the table later count too."""

    def check(name: str) -> str:
        if name not in names:
            raise ValueError(f"it must be one of {', '.join(names)}")
        return name

    return AfterValidator(check)


def _parse_duration(value: Any) -> Any:
    """Return the seconds in "90s", "20m" or "1h30m". A number means seconds, but the text "20" is ambiguous."""
    if not isinstance(value, str):
        return value
    text = value.strip().lower()
    if not text or _DURATION_PART.sub("", text):
        raise ValueError("give it with a unit, as in 90s, 20m or 2h")
    return sum(float(amount) * _SECONDS_PER_UNIT[unit] for amount, unit in _DURATION_PART.findall(text))


def _parse_window(value: Any) -> Any:
    if value not in (None, "auto") and not (str(value).isdecimal() and int(value) > 0):
        raise ValueError("give a number of tokens, auto, or null for no window")
    return value


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)


class HeadRecipe(Section):
    type: Annotated[str, _one_of(KINDS), Flag("head_type", "Train a head of this kind.", choices=KINDS)] = "eagle3"
    init_from: str | None = None
    extend_vocab: bool = True
    draft_vocab_size: PositiveInt | None = 32000  # None means the whole vocabulary.
    taps: list[NonNegativeInt] | None = None
    intermediate_size: PositiveInt | None = None
    num_kv_heads: PositiveInt | None = None
    fc_norm: bool = False
    norm_output: bool = False
    norm_before_fc: bool = True  # vLLM, SGLang and llama.cpp all run this norm, but llama.cpp has no fc_norm.
    norm_before_residual: bool = False
    medusa_depth: int = Field(default=4, ge=1, le=16)
    output_init: Literal["target", "random"] = "target"
    attention_init: Literal["random", "copying"] = "random"
    num_layers: int = Field(default=5, ge=1, le=64)  # EAGLE-3's default is 1.
    sliding_window: Annotated[int | Literal["auto"] | None, BeforeValidator(_parse_window)] = "auto"

    # These apply to DFlash and DSpark.
    block_size: int = Field(default=16, ge=1, le=MAX_BLOCK_SIZE)
    sample_from_anchor: bool = False
    mask_token_id: NonNegativeInt | None = None
    layer_types: list[LayerType] | None = None
    window_from_anchor: bool = False
    causal: bool | None = None
    markov_rank: NonNegativeInt = 256
    confidence_head: bool = True
    confidence_head_with_markov: bool = True

    @property
    def start(self) -> str | None:
        """Name the trained weights that the run starts from, or return None if it starts from random ones."""
        return self.init_from or ("the target's own MTP layer" if KINDS[self.type].is_native else None)

    @property
    def longest_window(self) -> int | None:
        """Return the window to plan for. An automatic one is shortened once the text's lengths are known."""
        return LONGEST_AUTO_WINDOW if self.sliding_window == "auto" else self.sliding_window

    @model_validator(mode="before")
    @classmethod
    def _with_defaults_of_its_kind(cls, values: Any) -> Any:
        kind = (
            KINDS.get(str(values.get("type", cls.model_fields["type"].default))) if isinstance(values, dict) else None
        )
        return {**kind.recipe_defaults, **values} if kind else values

    @model_validator(mode="before")
    @classmethod
    def _with_one_feature_norm(cls, values: Any) -> Any:
        """The two norms of the features exclude each other, so a recipe that sets fc_norm has made its choice."""
        return {"norm_before_fc": False, **values} if isinstance(values, dict) and "fc_norm" in values else values


class DataRecipe(Section):
    path: Annotated[
        str | None,
        Affects.NOTHING,  # The rows themselves are compared, wherever they come from.
        Flag(
            "data",
            "Learn from these prompts, conversations, logs, records or generated text. (default: the target "
            "generates the prompts)",
            "FILE|FOLDER|HUB_ID",
        ),
    ] = None
    split: Annotated[str, Affects.TEXT] = "train"
    subset: Annotated[str | None, Affects.TEXT] = None
    column: Annotated[str | None, Affects.TEXT] = None
    chat_template_kwargs: Annotated[dict[str, JsonValue], Affects.TEXT] = {}
    ignore_fields: Annotated[list[str], Affects.TEXT] = []
    num_samples: Annotated[
        PositiveInt | None,
        Affects.TEXT,
        Flag("num_samples", "Use this many rows of the data, or generate this many prompts.", "N", int),
    ] = None
    regenerate: bool = True
    endpoint: Annotated[str | None, Affects.NOTHING] = None
    endpoint_model: Annotated[str | None, Affects.NOTHING] = None
    quantization: Annotated[str, _one_of(QUANTIZATIONS)] | None = None  # It affects the features too.
    temperature: Annotated[float, Affects.TEXT] = Field(default=0.0, ge=0, le=100)
    self_prompt_tokens: Annotated[PositiveInt, Affects.TEXT] = 96
    self_prompt_openers: Annotated[list[str], Affects.TEXT] = Field(default=OPENERS, min_length=1)
    max_new_tokens: Annotated[PositiveInt, Affects.TEXT] = 512
    max_length: Annotated[int, Affects.TEXT] = Field(default=2048, ge=8)
    holdout: PositiveInt = 64
    shard_size: PositiveInt = 1024
    max_num_seqs: Annotated[PositiveInt, Affects.NOTHING] = 128
    cache_dir: Annotated[str | None, Affects.NOTHING] = None


class TrainRecipe(Section):
    epochs: PositiveInt = 3
    max_steps: Annotated[NonNegativeInt | None, Flag("max_steps", "Train for exactly this many steps.", "N", int)] = (
        None
    )
    batch_size: PositiveInt = 16
    gradient_accumulation_steps: Annotated[PositiveInt, Affects.NOTHING] = 1
    optimizer: Literal["auto", "muon", "adamw"] = "auto"
    learning_rate: PositiveFloat = 1e-3
    muon_learning_rate: PositiveFloat = 3e-3
    muon_momentum: float = Field(default=0.95, ge=0, lt=1)
    muon_rows: PositiveInt | None = None
    weight_decay: NonNegativeFloat = 0.01
    schedule: Annotated[str, _one_of(SCHEDULES)] = "linear"
    warmup_steps: NonNegativeInt = 20
    max_grad_norm: PositiveFloat = 1.0
    loss: Annotated[str, _one_of(LOSSES)] = "ce"
    sampled_vocab_size: PositiveInt | None = None
    unroll_steps: int = Field(default=3, ge=1, le=16)
    depth_decay: float = Field(default=0.8, gt=0, le=1)
    prompt_weight: float = Field(default=0.3, ge=0, le=1)
    excerpts: bool = True
    feature_weight: NonNegativeFloat = 1.0
    num_anchors: PositiveInt = 512
    confidence_weight: NonNegativeFloat = 1.0
    feature_cache_gb: Annotated[NonNegativeFloat | None, Affects.NOTHING] = None
    precision: Annotated[Literal["auto", "float32", "bfloat16"], Affects.NOTHING] = "auto"
    shard_target: bool = False
    log_every: Annotated[PositiveInt, Affects.NOTHING] = 10
    eval_every: PositiveInt = 500
    save_every: Annotated[PositiveInt, Affects.NOTHING] = 500


class DeepSpeedRecipe(Section):
    stage: Literal[0, 1, 2, 3] = 0


class WandbRecipe(Section):
    mode: Literal["auto", "offline", "disabled"] = "auto"
    project: str = "drafthead"
    entity: str | None = None
    name: str | None = None
    artifact: bool = False
    text: bool = False


class EvalRecipe(Section):
    prompts: str | None = None
    num_prompts: PositiveInt | None = None
    max_tokens: PositiveInt = 128
    min_gain: float | None = Field(default=None, ge=0, le=100)


class Recipe(Section):
    target: Annotated[
        str, Flag("target", "Train for this model: a Hub name, a folder, a GGUF file or a LoRA adapter.", "MODEL")
    ]
    output: Annotated[
        str | None, Affects.NOTHING, Flag("output", "Keep the run in this folder. (default: runs/TARGET-TYPE)", "DIR")
    ] = None
    time: Annotated[  # in seconds
        Annotated[PositiveFloat, BeforeValidator(_parse_duration)] | None,
        Flag("time", "Choose the samples and steps so that the whole run takes this long.", "90s|20m|2h"),
    ] = None
    size: Literal["auto", "compact", "full"] = "auto"
    seed: int = Field(default=0, ge=0, lt=2**31)
    dtype: Annotated[str, _one_of(TARGET_DTYPES)] = "auto"
    quantization: Annotated[
        Annotated[str, _one_of(QUANTIZATIONS)] | None,
        Flag(
            "quantization",
            f"Learn from the target as quantized to this format: {', '.join(QUANTIZATIONS)} or none.",
            "FORMAT",
            name_or_none,
        ),
    ] = None
    trust_remote_code: Annotated[bool, Affects.NOTHING] = False
    head: HeadRecipe = HeadRecipe()
    data: DataRecipe = DataRecipe()
    train: TrainRecipe = TrainRecipe()
    deepspeed: DeepSpeedRecipe = DeepSpeedRecipe()
    wandb: Annotated[WandbRecipe, Affects.NOTHING] = WandbRecipe()
    eval: Annotated[EvalRecipe, Affects.NOTHING] = EvalRecipe()
    _typed_keys: frozenset[str] = PrivateAttr(frozenset())

    @property
    def typed_keys(self) -> frozenset[str]:
        """Return the keys that the user set, as opposed to a default, a shipped recipe or a stored run."""
        return self._typed_keys

    def with_typed_keys(self, keys: Collection[str]) -> Recipe:
        recipe = self.model_copy()
        recipe._typed_keys = frozenset(keys)
        return recipe

    @property
    def folder(self) -> Path:
        name = re.sub(r"[^\w.-]", "-", Path(self.target).resolve().name)
        return Path(self.output or f"runs/{name}-{self.head.type}").expanduser()

    @property
    def uses_muon(self) -> bool:
        return self.train.optimizer != "adamw" and not self.deepspeed.stage

    def flat(self) -> Settings:
        return flatten(self.model_dump(mode="json"))

    def with_settings(self, changes: Settings) -> Recipe:
        """Return a copy with these changes, which must be keys of a section and are not validated."""
        recipe = self
        for key, value in changes.items():
            section, name = key.split(".")
            recipe = recipe.model_copy(update={section: getattr(recipe, section).model_copy(update={name: value})})
        return recipe


def _marks() -> Iterator[tuple[str, Any]]:
    """Yield each key together with each mark in its annotation. A section's marks apply to all its keys."""
    for name, field in Recipe.model_fields.items():
        if isinstance(field.default, Section):
            for inner_name, inner in type(field.default).model_fields.items():
                yield from ((f"{name}.{inner_name}", mark) for mark in field.metadata + inner.metadata)
        else:
            yield from ((name, mark) for mark in field.metadata)


def flags() -> dict[str, Flag]:
    return {key: mark for key, mark in _marks() if isinstance(mark, Flag)}


def keys_that_affect(what: Affects) -> set[str]:
    return {key for key, mark in _marks() if mark is what}


def flatten(values: dict[Any, Any], prefix: str = "") -> Settings:
    """Turn sections into dotted keys, but leave the chat template's options as they are."""
    flat: Settings = {}
    for name, value in values.items():
        key = f"{prefix}{name}"
        is_section = isinstance(value, dict) and not key.startswith(TEMPLATE_KWARGS)
        flat |= flatten(value, f"{key}.") if is_section else {key: value}
    return flat
