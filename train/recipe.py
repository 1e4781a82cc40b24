"""The recipe: every setting of a training run. docs/training.md explains each key."""

from __future__ import annotations

import json
import re
from importlib import resources
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_validator,
)

from ..base.data.chat import check_template_kwargs
from ..base.errors import UserError, suggest
from ..heads.kinds import MAX_BLOCK_SIZE, HeadType, LayerType
from .durations import parse_duration

# Left alone, a chat model starts most of its own prompts the same way. These first words spread them over more tasks.
OPENERS = [
    "",
    "Write a",
    "",
    "Explain",
    "What",
    "Write a function",
    "",
    "How",
    "If",
    "Describe",
    "A",
    "Given",
    "Imagine",
    "Solve",
    "Why",
    "Rewrite",
]
SHORTCUTS = {
    "head_type": "head.type",
    "data": "data.path",
    "max_steps": "train.max_steps",
    "num_samples": "data.num_samples",
}
TEMPLATE_KWARGS = "data.chat_template_kwargs"  # the one key whose value is a mapping with names of the user's choice
DEFAULTS_BY_HEAD_TYPE: dict[str, dict[str, Any]] = {  # as published, where that differs from HeadRecipe's
    "dflash": {"draft_vocab_size": None},
    "dspark": {"draft_vocab_size": None, "block_size": 7, "sample_from_anchor": True},
}


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)


class HeadRecipe(Section):
    type: HeadType = "eagle3"
    init_from: str | None = None
    extend_vocab: bool = True
    draft_vocab_size: PositiveInt | None = 32000  # None: the whole vocabulary
    taps: list[NonNegativeInt] | None = None
    intermediate_size: PositiveInt | None = None
    num_kv_heads: PositiveInt | None = None
    fc_norm: bool = True
    norm_output: bool = False
    norm_before_fc: bool = False
    norm_before_residual: bool = False
    medusa_depth: int = Field(default=4, ge=1, le=16)
    output_init: Literal["target", "random"] = "target"

    # DFlash and DSpark: docs/block-heads.md
    num_layers: int = Field(default=5, ge=1, le=64)
    block_size: int = Field(default=16, ge=1, le=MAX_BLOCK_SIZE)
    sample_from_anchor: bool = False
    mask_token_id: NonNegativeInt | None = None
    layer_types: list[LayerType] | None = None
    sliding_window: PositiveInt | None = None
    window_from_anchor: bool = False
    causal: bool | None = None
    markov_rank: NonNegativeInt = 256
    confidence_head: bool = True
    confidence_head_with_markov: bool = True

    @model_validator(mode="before")
    @classmethod
    def _with_defaults_of_its_type(cls, values: Any) -> Any:
        return DEFAULTS_BY_HEAD_TYPE.get(str(values.get("type")), {}) | values if isinstance(values, dict) else values


class DataRecipe(Section):
    path: str | None = None
    split: str = "train"
    subset: str | None = None
    column: str | None = None
    chat_template_kwargs: dict[str, JsonValue] = {}
    num_samples: PositiveInt | None = None
    regenerate: bool = True
    endpoint: str | None = None
    endpoint_model: str | None = None
    temperature: float = Field(default=0.0, ge=0, le=100)
    self_prompt_tokens: PositiveInt = 96
    self_prompt_openers: list[str] = Field(default=OPENERS, min_length=1)
    max_new_tokens: PositiveInt = 512
    max_length: int = Field(default=2048, ge=8)
    holdout: PositiveInt = 64
    shard_size: PositiveInt = 1024
    max_num_seqs: PositiveInt = 128
    cache_dir: str | None = None


class TrainRecipe(Section):
    epochs: PositiveInt = 3
    max_steps: NonNegativeInt | None = None
    batch_size: PositiveInt = 16
    gradient_accumulation_steps: PositiveInt = 1
    optimizer: Literal["auto", "muon", "adamw"] = "auto"
    learning_rate: PositiveFloat = 1e-3
    muon_learning_rate: PositiveFloat = 3e-3
    weight_decay: NonNegativeFloat = 0.01
    warmup_steps: NonNegativeInt = 20
    max_grad_norm: PositiveFloat = 1.0
    loss: Literal["ce", "lk"] = "ce"
    unroll_steps: int = Field(default=3, ge=1, le=16)
    depth_decay: float = Field(default=0.8, gt=0, le=1)
    prompt_weight: float = Field(default=0.3, ge=0, le=1)
    feature_weight: NonNegativeFloat = 1.0
    num_anchors: PositiveInt = 512
    confidence_weight: NonNegativeFloat = 1.0
    feature_cache_gb: NonNegativeFloat | None = None
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    shard_target: bool = False
    log_every: PositiveInt = 10
    eval_every: PositiveInt = 500
    save_every: PositiveInt = 500


class DeepSpeedRecipe(Section):
    stage: Literal[0, 1, 2, 3] = 0


class WandbRecipe(Section):
    mode: Literal["auto", "offline", "disabled"] = "auto"
    project: str = "drafthead"
    entity: str | None = None
    name: str | None = None
    artifact: bool = False


class EvalRecipe(Section):
    prompts: str | None = None
    num_prompts: PositiveInt | None = None
    max_tokens: PositiveInt = 128


class Recipe(Section):
    target: str
    output: str | None = None
    time: Annotated[PositiveFloat, BeforeValidator(parse_duration)] | None = None  # seconds
    seed: int = Field(default=0, ge=0, lt=2**31)
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    quantization: Literal["fp8", "int8", "q8_0", "q4_0"] | None = None
    trust_remote_code: bool = False
    head: HeadRecipe = HeadRecipe()
    data: DataRecipe = DataRecipe()
    train: TrainRecipe = TrainRecipe()
    deepspeed: DeepSpeedRecipe = DeepSpeedRecipe()
    wandb: WandbRecipe = WandbRecipe()
    eval: EvalRecipe = EvalRecipe()

    @property
    def folder(self) -> Path:
        name = re.sub(r"[^\w.-]", "-", Path(self.target).resolve().name)
        return Path(self.output or f"runs/{name}-{self.head.type}").expanduser()

    @property
    def uses_muon(self) -> bool:
        return self.train.optimizer != "adamw" and not self.deepspeed.stage

    def flat(self) -> dict[str, Any]:
        return flatten(self.model_dump(mode="json"))


def flatten(values: dict[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Sections become dotted keys. The template's options stay as they are."""
    flat: dict[str, Any] = {}
    for name, value in values.items():
        key = f"{prefix}{name}"
        is_section = isinstance(value, dict) and not key.startswith(TEMPLATE_KWARGS)
        flat |= flatten(value, f"{key}.") if is_section else {key: value}
    return flat


def shipped_recipes() -> dict[str, Any]:
    files = resources.files("drafthead.recipes").iterdir()
    return {file.name.removesuffix(".yaml"): file for file in files if file.name.endswith(".yaml")}


def load_recipe(name: str | Path | None, overrides: dict[str, Any]) -> Recipe:
    """A shipped or YAML recipe. `overrides` may use dotted keys, nested dictionaries and `SHORTCUTS`."""
    changes = {SHORTCUTS.get(key, key): value for key, value in flatten(overrides).items()}
    written = flatten(_read(name)) if name is not None else {}
    # A section with nothing under it reads as null.
    written = {key: value for key, value in written.items() if value is not None or "." in key or key == "output"}
    written = {key: value for key, value in written.items() if key not in _superseded_by(changes)}
    if not Path(name or "").is_file() and changes.get("target", written.get("target")) != written.get("target"):
        written.pop("quantization", None)  # a shipped recipe may round its own target, but never the user's
    template_kwargs = _template_kwargs([*written.items(), *changes.items()])
    values = {key: value for key, value in (written | changes).items() if not key.startswith(f"{TEMPLATE_KWARGS}.")}
    if not values.get("target"):
        raise UserError("no target is named. Add --target MODEL, or start with: train-head demo")
    nested = _in_sections(values | {TEMPLATE_KWARGS: template_kwargs})
    try:
        recipe = Recipe(**nested)
    except ValidationError as error:
        problem = error.errors()[0]
        raise UserError(
            f"{'.'.join(map(str, problem['loc']))} cannot be {problem['input']!r}: {problem['msg']}."
        ) from None
    if recipe.train.optimizer == "muon" and recipe.deepspeed.stage:
        raise UserError("Muon needs whole matrices, which ZeRO splits. Set train.optimizer=adamw or deepspeed.stage=0.")
    if not recipe.data.regenerate and recipe.data.path is None:
        raise UserError("data.regenerate=false trains on given replies, so it needs --data.")
    if recipe.time is not None and recipe.train.max_steps is not None:
        raise UserError("--time and --max-steps both decide the number of steps. Drop one.")
    return recipe


def _superseded_by(changes: dict[str, Any]) -> tuple[str, ...]:
    """A recipe's own idea of how much to train gives way to the user's."""
    if changes.get("time") is not None:
        return "data.num_samples", "train.epochs", "train.max_steps", "eval.num_prompts"
    return ("time",) if changes.get("train.max_steps") is not None else ()


def _in_sections(values: dict[str, Any]) -> dict[str, Any]:
    """The reverse of `flatten`, for known keys."""
    known = Recipe(target="").flat()
    nested: dict[str, Any] = {}
    for key, value in values.items():
        if key not in known:
            matches = [full for full in known if full.endswith(f".{key}") or full.startswith(f"{key}.")]
            raise UserError(f"{key} is not a recipe key. {suggest(key, matches or known)}")
        section, _, field = key.rpartition(".")
        holder = nested.setdefault(section, {}) if section else nested
        holder[field] = str(value) if isinstance(value, Path) else value
    return nested


def _template_kwargs(settings: list[tuple[str, Any]]) -> dict[str, Any]:
    """The template's options, given as a mapping or one by one. A later one wins, and null takes one away."""
    options: dict[str, Any] = {}
    for key, value in settings:
        if key == TEMPLATE_KWARGS and value is None:
            options = {}
        elif key == TEMPLATE_KWARGS:
            mapping = _typed(value)
            check_template_kwargs(mapping)
            options |= mapping
        elif key.startswith(f"{TEMPLATE_KWARGS}."):
            options = _with_option(options, key.removeprefix(f"{TEMPLATE_KWARGS}.").split("."), _typed(value))
    check_template_kwargs(options)
    options = {name: value for name, value in options.items() if value is not None}
    return json.loads(json.dumps(options, default=str))  # YAML reads 2025-01-31 as a date


def _with_option(options: Any, path: list[str], value: Any) -> dict[str, Any]:
    options = options if isinstance(options, dict) else {}
    name, *rest = path
    return options | {name: _with_option(options.get(name), rest, value) if rest else value}


def _typed(value: Any) -> Any:
    """No schema converts a template's option, and to a template the text "false" is true."""
    if not isinstance(value, str):
        return value
    if value.lower() in ("true", "false"):
        return value.lower() == "true"
    try:
        return yaml.safe_load(value) if value.startswith("{") else value
    except yaml.YAMLError:
        return value


class _UniqueKeyLoader(yaml.SafeLoader):
    """PyYAML lets a repeated section silently replace the first."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        names = [key.value for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            if key.value in names[:index]:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)


def _read(name: str | Path) -> dict[Any, Any]:
    shipped = shipped_recipes()
    file = Path(name) if Path(name).is_file() else shipped.get(str(name))
    if file is None:
        raise UserError(f"{name} is neither a recipe file nor a shipped recipe. {suggest(str(name), shipped)}")
    try:
        values = yaml.load(file.read_bytes(), _UniqueKeyLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UserError(f"{name}, line {line}: this is not valid YAML ({error.problem}).") from None
    except yaml.YAMLError:
        raise UserError(f"{name} is not UTF-8 text. Save it as UTF-8.") from None
    if not isinstance(values, dict):
        raise UserError(f"{name} must hold keys and values, such as 'target: MODEL'.")
    return values
