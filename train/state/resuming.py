"""Which recipe a resumed run follows, and which of its settings may change.

A run stores every key of its recipe. When it resumes, only what the user typed is applied on top of those keys, so a
new release's defaults and shipped recipes never affect it.
"""

from __future__ import annotations

import hashlib
import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ...base.hardware import choose_device, choose_dtype
from ...base.models.opening import open_model
from ...base.models.source import ModelSource
from ..recipe import Affects, Recipe, Settings, keys_that_affect
from ..recipe_reader import build_recipe, superseded_keys, validate_settings
from .extension import LENGTH_KEYS, Extension

# A run stores these beside the recipe's keys. An error shows the name of the one that has changed.
DATA_KEY = "the data or the target's weights"
_TARGET_HASH = "the target's weights or config"
_DTYPE = "the dtype in use"
_PATH_KEYS = ("target", "head.init_from", "data.path", "data.cache_dir", "eval.prompts")
_IRRELEVANT_CONFIG_KEYS = ("_name_or_path", "transformers_version", "use_cache")


@dataclass(frozen=True)
class StoredRun:
    """The contents of run.json."""

    id: str
    text_rules: int  # the version of the code that turned the run's rows into text
    split_rules: int  # the version of the code that chose its held-out examples
    working_folder: str | None  # where its command ran, and so where its relative paths start
    settings: Settings
    extension: Extension | None = None

    def seen_from_here(self) -> StoredRun:
        """Return the run with paths that work from the current folder, if its command ran in another."""
        if self.working_folder in (None, str(Path.cwd())):
            return self
        paths = {
            key: Path(str(self.working_folder), self.settings[key]) for key in _PATH_KEYS if self.settings.get(key)
        }
        found_there = {key: str(path) for key, path in paths.items() if path.exists()}
        return replace(self, settings=self.settings | found_there)

    @property
    def data_key(self) -> str:
        return str(self.settings.get(DATA_KEY))

    def resumed_recipe(self, typed: Settings, has_weights: bool, is_shipped: bool) -> Recipe:
        """Return the stored recipe with the typed settings applied. `is_shipped` says if a shipped recipe was named."""
        known, typed = Recipe(target="").flat(), dict(typed)
        stored = {key: value for key, value in self.settings.items() if key in known}
        if stored.get("time") is not None and typed.get("data.num_samples", 0) is None:
            del typed["data.num_samples"]  # This leaves the number to the time budget, which has already chosen it.
        before, after = validate_settings(stored), validate_settings(stored, typed)
        if stored.get("head.type") == known["head.type"]:
            del stored["head.type"]  # The user may not have chosen it, and then a warm start's own type applies.
        if after.time != before.time or after.train.max_steps != before.train.max_steps:
            stored = {key: value for key, value in stored.items() if key not in superseded_keys(typed)}
        adds_epochs = has_weights and after.train.epochs > before.train.epochs and "train.max_steps" not in typed
        if adds_epochs:
            stored.pop("train.max_steps", None)
        if not has_weights and (after.time, after.head.type) != (before.time, before.head.type):
            # Both bring defaults of their own, which apply only to keys that are not set.
            defaults = validate_settings({"target": "", "head.type": before.head.type}).flat()
            stored = {key: value for key, value in stored.items() if value != defaults[key] or key == "head.type"}
        if not has_weights and is_shipped and after.target != before.target:
            stored.pop("quantization", None)  # A shipped recipe may quantize its own target, but never the user's.
        recipe = build_recipe(stored, typed)
        # What the run has already accepted is not checked again, so a release that refuses more cannot stop it.
        now, earlier = recipe.flat(), before.flat()
        changed = {key for key in recipe.typed_keys if now.get(key) != earlier.get(key)}
        # More epochs also extend a run whose time budget would have left them without effect.
        return recipe.with_typed_keys(changed - {"train.epochs"} if adds_epochs else changed)

    def asks_for_same_text(self, recipe: Recipe) -> bool:
        """Return whether `recipe` has the stored value for every key that the text depends on."""
        others = {"target", "quantization", "dtype", "seed", "data.path", "data.regenerate", "data.shard_size"}
        now = recipe.flat()
        keys = (keys_that_affect(Affects.TEXT) | others) & self.settings.keys()
        return all(_normalized(key, self.settings) == _normalized(key, now) for key in keys)

    def first_change(self, now: Settings, step: int = 0) -> str | None:
        """Describe the first change that would alter the weights and how to undo it, or return None."""
        stored = validate_settings({"target": "", "head.type": self.settings["head.type"]}).flat() | self.settings
        for key in now:
            if key in stored and _normalized(key, stored) != _normalized(key, now) and _matters(key, stored, now):
                return f"{key} changed from {stored[key]} to {now[key]}. {_how_to_undo(key, stored, step)}"
        return None

    def without_extension(self, now: Settings, has_grown: bool) -> Settings:
        """Return `now` with the stored value of every key that an extension may change."""
        keys = [*LENGTH_KEYS, *([DATA_KEY, "data.num_samples"] if has_grown else [])]
        if now["time"] is None:  # --max-steps replaces a time budget.
            keys.append("time")
        return now | {key: self.settings[key] for key in keys if key in self.settings}


def run_settings(recipe: Recipe, data_key: str) -> Settings:
    """Return what run.json stores: the recipe's keys, and what they resolve to on this machine."""
    source = open_model(recipe.target, recipe.trust_remote_code, recipe.quantization)
    dtype = choose_dtype(recipe.dtype, choose_device("auto"), source.config)
    return recipe.flat() | {
        _DTYPE: str(dtype).removeprefix("torch."),
        _TARGET_HASH: _target_hash(source),
        DATA_KEY: data_key,
    }


def _how_to_undo(key: str, stored: Settings, step: int) -> str:
    if key in ("time", *LENGTH_KEYS):
        steps = max(step, stored["train.max_steps"] or 0)
        return (
            f"To extend the run, give a --max-steps above {steps} or a larger --num-samples. Otherwise change it back"
        )
    remedies = {
        DATA_KEY: (
            "Give it the rows that it began with (if rows were only added at the end, --num-samples omits them, or "
            "extends the run with them)"
        ),
        _TARGET_HASH: "Give it the model that it began with as --target",
        _DTYPE: f"Set dtype={stored.get(_DTYPE)}",
    }
    return remedies.get(key, "Change it back")


def _matters(key: str, stored: Settings, now: Settings) -> bool:
    """Return whether a change to this key alters the weights. Another setting may show that its effect is the same."""
    same_text = stored.get(DATA_KEY) == now[DATA_KEY]
    if key in ("target", "dtype"):
        resolved = _TARGET_HASH if key == "target" else _DTYPE
        if resolved in stored:
            return bool(stored[resolved] != now[resolved])
        return not (same_text and now["data.regenerate"])  # The key of generated text covers the target and its dtype.
    if key in keys_that_affect(Affects.TEXT):
        return not same_text
    if key == "head.extend_vocab":
        return now["head.init_from"] is not None
    if key == "train.epochs":
        return now["train.max_steps"] is None
    return key not in keys_that_affect(Affects.NOTHING)


def _normalized(key: str, settings: Settings) -> Any:
    """Return a setting's value in a form that does not depend on how it was spelled."""
    value = settings[key]
    if key in ("target", "head.init_from", "data.path") and value is not None:
        return Path(value).expanduser().resolve()
    if key == "train.optimizer" and value == "auto":
        return "adamw" if settings["deepspeed.stage"] else "muon"
    return value


def _target_hash(source: ModelSource) -> str:
    config = json.loads(source.config_bytes)
    architecture = {key: value for key, value in config.items() if key not in _IRRELEVANT_CONFIG_KEYS}
    weights = source.fingerprint or str(source.folder.resolve())
    return hashlib.sha256(json.dumps([weights, architecture], sort_keys=True).encode()).hexdigest()[:16]
