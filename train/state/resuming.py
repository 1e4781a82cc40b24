"""What a run's weights depend on, and so what may not change when it resumes."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from ...base.hardware import choose_device, choose_dtype
from ...base.models.opening import open_model
from ...base.models.source import ModelSource
from ..recipe import Recipe

# Settings beside the recipe's keys. Their names are stored, and shown when they change.
DATA_KEY = "the data or the target's weights"
_TARGET, _DTYPE, _RANKS = "the target's weights or config", "the dtype in use", "ZeRO ranks"
# The weights do not depend on these.
_FREE_KEYS = (
    "output", "trust_remote_code", "wandb.", "eval.", "data.cache_dir", "data.path", "data.max_num_seqs",
    "data.endpoint", "train.precision",
    "train.log_every", "train.save_every", "train.feature_cache_gb", "train.gradient_accumulation_steps",
)  # fmt: skip
# The weights depend on these only through the text, so they may change as long as its key does not.
_TEXT_KEYS = (
    "data.split", "data.subset", "data.column", "data.num_samples", "data.temperature", "data.max_new_tokens",
    "data.max_length", "data.self_prompt_tokens", "data.self_prompt_openers", "data.chat_template_kwargs",
)  # fmt: skip
_NOT_ARCHITECTURE = ("_name_or_path", "transformers_version", "use_cache")  # keys of config.json


def run_settings(recipe: Recipe, data_key: str, ranks: int) -> dict[str, Any]:
    source = open_model(recipe.target, recipe.trust_remote_code, recipe.quantization)
    dtype = choose_dtype(recipe.dtype, choose_device("auto"), source.config)
    return recipe.flat() | {
        _DTYPE: str(dtype).removeprefix("torch."),
        _TARGET: _target_hash(source),
        DATA_KEY: data_key,
        _RANKS: ranks if recipe.deepspeed.stage else 0,
    }


def with_defaults(saved: dict[str, Any]) -> dict[str, Any]:
    """A key that a stored run lacks had its default, or else what runs did before there was such a key."""
    return Recipe(target="").flat() | {"head.extend_vocab": False} | saved


def as_started(recipe: Recipe, saved: dict[str, Any], is_shipped: bool, given: Collection[str]) -> Recipe:
    """Defaults and shipped recipes change between releases, and a run goes on with those that it started with.

    `given` are the keys that the user set.
    """
    ours = set(recipe.flat()) if is_shipped else set()
    if "extend_vocab" not in recipe.head.model_fields_set:
        ours.add("head.extend_vocab")
    then, now = with_defaults(saved), recipe.flat()
    untouched = {key for key in ours - {"target"} if not any(f"{name}.".startswith(f"{key}.") for name in given)}
    changed = {key for key in untouched if not key.startswith(_FREE_KEYS) and then[key] != now[key]}
    return with_keys(recipe, {key: then[key] for key in changed})


def with_keys(recipe: Recipe, changes: dict[str, Any]) -> Recipe:
    """`changes` has dotted keys, and values that are known to be valid."""
    for key, value in changes.items():
        section, _, name = key.rpartition(".")
        update = {section: getattr(recipe, section).model_copy(update={name: value})} if section else {name: value}
        recipe = recipe.model_copy(update=update)
    return recipe


def first_change(saved: dict[str, Any], now: dict[str, Any]) -> str | None:
    """In words, the first difference that matters."""
    saved = with_defaults(saved)
    for key in now:
        if key in saved and _matters(key, saved, now) and _meaning(key, saved) != _meaning(key, now):
            return f"{key} changed from {saved[key]} to {now[key]}"
    return None


def _matters(key: str, saved: dict[str, Any], now: dict[str, Any]) -> bool:
    """False for a key that is free, or whose effect another setting shows to be the same."""
    same_text = saved.get(DATA_KEY) == now[DATA_KEY]
    if key in ("target", "dtype"):
        resolved = _TARGET if key == "target" else _DTYPE
        if resolved in saved:
            return saved[resolved] != now[resolved]
        return not (same_text and now["data.regenerate"])  # the key of generated text covers both
    if key in _TEXT_KEYS:
        return not same_text
    if key == "head.extend_vocab":
        return now["head.init_from"] is not None
    if key == "train.epochs":
        return now["train.max_steps"] is None
    return not key.startswith(_FREE_KEYS)


def _meaning(key: str, settings: dict[str, Any]) -> Any:
    """A value that is the same however it was spelled."""
    value = settings[key]
    if key in ("target", "head.init_from") and value is not None:
        return Path(value).expanduser().resolve()
    if key == "train.optimizer" and value == "auto":
        return "adamw" if settings["deepspeed.stage"] else "muon"
    return value


def _target_hash(source: ModelSource) -> str:
    config = json.loads(source.config_bytes)
    architecture = {key: value for key, value in config.items() if key not in _NOT_ARCHITECTURE}
    weights = source.fingerprint or str(source.folder.resolve())
    return hashlib.sha256(json.dumps([weights, architecture], sort_keys=True).encode()).hexdigest()[:16]
