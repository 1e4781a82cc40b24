"""Reads a recipe from a YAML file or a shipped name, applies the user's overrides, and checks the result."""

from __future__ import annotations

import json
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from pydantic import ValidationError

from ..base.data.chat import check_template_kwargs
from ..base.errors import UserError, suggest
from ..heads.kinds import KINDS
from .recipe import TEMPLATE_KWARGS, Recipe, Settings, flags, flatten


class GivenSettings(NamedTuple):
    """The settings that a command names, before they are validated."""

    shipped: Settings  # those of a shipped recipe
    typed: Settings  # the user's own: flags, overrides and the keys of their recipe file


def load_recipe(name: str | Path | None, overrides: dict[str, Any]) -> Recipe:
    """Load a shipped recipe or a YAML file. `overrides` may use dotted keys, nested dictionaries and flags' names."""
    return build_recipe(*read_settings(name, overrides))


def shipped_recipes() -> dict[str, Any]:
    files = resources.files("drafthead.recipes").iterdir()
    return {file.name.removesuffix(".yaml"): file for file in files if file.name.endswith(".yaml")}


def read_settings(name: str | Path | None, overrides: dict[str, Any]) -> GivenSettings:
    key_of_flag = {flag.name: key for key, flag in flags().items()}
    changes = {key_of_flag.get(key, key): value for key, value in flatten(overrides).items()}
    in_file = flatten(_read_yaml(name)) if name is not None else {}
    # YAML reads a section with nothing under it as null.
    empty_sections = {key for key, value in in_file.items() if value is None and "." not in key and key != "output"}
    in_file = {key: value for key, value in in_file.items() if key not in empty_sections | superseded_keys(changes)}
    if name is not None and Path(name).is_file():
        if TEMPLATE_KWARGS in in_file and changes.get(TEMPLATE_KWARGS) is not None:
            changes[TEMPLATE_KWARGS] = _as_mapping(in_file[TEMPLATE_KWARGS]) | _as_mapping(changes[TEMPLATE_KWARGS])
        return GivenSettings({}, {key: value for key, value in in_file.items() if key not in changes} | changes)
    if changes.get("target", in_file.get("target")) != in_file.get("target"):
        in_file.pop("quantization", None)  # A shipped recipe may quantize its own target, but never the user's.
    kind = KINDS.get(str(changes.get("head.type")))  # A shipped recipe's rates are tuned for its own kind of head.
    in_file = {key: value for key, value in in_file.items() if not kind or key not in kind.training_defaults}
    return GivenSettings(in_file, changes)


def superseded_keys(changes: Settings) -> set[str]:
    """Return the keys of a recipe that give way when the user says how long to train."""
    if changes.get("time") is not None:
        return {"data.num_samples", "train.epochs", "train.max_steps", "eval.num_prompts"}
    return {"time"} if changes.get("train.max_steps") is not None else set()


def build_recipe(base: Settings, changes: Settings) -> Recipe:
    """Validate `base` with `changes` applied, and refuse settings that contradict each other."""
    if not (base | changes).get("target"):
        raise UserError("no target is named. Add --target MODEL, or start with: train-head demo")
    recipe = validate_settings(base, changes)
    if "train.learning_rate" in changes and "train.muon_learning_rate" not in changes:
        recipe = _with_muon_rate_in_proportion(recipe, base)
    if recipe.train.optimizer == "muon" and recipe.deepspeed.stage:
        raise UserError("Muon needs whole matrices, which ZeRO splits. Set train.optimizer=adamw or deepspeed.stage=0.")
    if not recipe.data.regenerate and recipe.data.path is None:
        raise UserError("data.regenerate=false trains on given replies, so it needs --data.")
    if recipe.time is not None and recipe.train.max_steps is not None:
        raise UserError("--time and --max-steps both decide the number of steps. Drop one.")
    own_options = [f"{TEMPLATE_KWARGS}.{name}" for name in _template_kwargs(list(changes.items()))]
    return recipe.with_typed_keys([*changes, *own_options])


def _with_muon_rate_in_proportion(recipe: Recipe, base: Settings) -> Recipe:
    """Scale Muon's learning rate as the user scaled AdamW's. Muon trains most of the weights."""
    base_rate = validate_settings({"target": ""}, base).train.learning_rate
    factor, muon_rate = recipe.train.learning_rate / base_rate, recipe.train.muon_learning_rate
    scaled_rate = muon_rate if factor == 1 else float(f"{muon_rate * factor:.12g}")
    return recipe.with_settings({"train.muon_learning_rate": scaled_rate})


def validate_settings(*layers: Settings) -> Recipe:
    """Check each setting on its own. A later layer overrides an earlier one."""
    pairs = [pair for layer in layers for pair in layer.items()]
    values = {key: value for key, value in pairs if not key.startswith(f"{TEMPLATE_KWARGS}.")}
    try:
        return Recipe(**_nest(values | {TEMPLATE_KWARGS: _template_kwargs(pairs)}))
    except ValidationError as error:
        problem = error.errors()[0]
        key, reason = ".".join(map(str, problem["loc"])), problem["msg"].removeprefix("Value error, ")
        raise UserError(f"{key} cannot be {problem['input']!r}: {reason}.") from None


def _nest(values: Settings) -> dict[str, Any]:
    """Turn dotted keys into sections, and refuse any key that is unknown."""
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


def _template_kwargs(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Collect the chat template's options, given as a mapping or one by one. A later one wins, and null removes one."""
    options: dict[str, Any] = {}
    for key, value in pairs:
        if key == TEMPLATE_KWARGS:
            options = {} if value is None else options | _as_mapping(value)
        elif key.startswith(f"{TEMPLATE_KWARGS}."):
            options = _with_option(options, key.removeprefix(f"{TEMPLATE_KWARGS}.").split("."), _parse_option(value))
    check_template_kwargs(options)
    options = {name: value for name, value in options.items() if value is not None}
    return json.loads(json.dumps(options, default=str))  # YAML reads 2025-01-31 as a date, which must become text.


def _as_mapping(value: Any) -> dict[str, Any]:
    mapping = {} if value is None else _parse_option(value)
    check_template_kwargs(mapping)
    return mapping


def _with_option(options: Any, path: list[str], value: Any) -> dict[str, Any]:
    options = options if isinstance(options, dict) else {}
    name, *rest = path
    return options | {name: _with_option(options.get(name), rest, value) if rest else value}


def _parse_option(value: Any) -> Any:
    """Parse booleans and mappings. No schema converts a template's options, and a template takes "false" as true."""
    if not isinstance(value, str):
        return value
    if value.lower() in ("true", "false"):
        return value.lower() == "true"
    try:
        return yaml.safe_load(value) if value.startswith("{") else value
    except yaml.YAMLError:
        return value


class _UniqueKeyLoader(yaml.SafeLoader):
    """Refuses a repeated key, which PyYAML would silently let replace the first."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        names = [key.value for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            if key.value in names[:index]:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)


def _read_yaml(name: str | Path) -> dict[Any, Any]:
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
