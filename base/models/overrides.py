"""Changing a model's config and its generation settings as the user asks, without changing its files."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import UserError, first_line, suggest
from ..files import read_json

GENERATION_FILE = "generation_config.json"
_ROPE_KEYS = ("rope_parameters", "rope_scaling", "rope_theta")


@dataclass(frozen=True)
class Overrides:
    """The values of the engine's options hf_overrides, generation_config and override_generation_config."""

    config: Mapping[str, Any] | None = None
    generation_source: str = "auto"  # the model's own settings, "vllm" for none, or a folder
    generation: Mapping[str, Any] | None = None

    def apply_to_config(self, config: Any) -> Any:
        if not self.config:
            return config
        changed = _merged(config.to_dict(), self.config)
        try:
            rebuilt = type(config).from_dict(changed)
        except Exception as error:  # a config's validators raise many kinds of error
            raise UserError(f"hf_overrides gives a config that transformers refuses: {first_line(error)}") from error
        rebuilt.name_or_path = config.name_or_path
        return rebuilt

    def apply_to_generation(self, own: Mapping[str, Any]) -> dict[str, Any]:
        """Return the settings in force, given the model's own. Its EOS tokens stay unless others are named."""
        settings = dict(own)
        if self.generation_source != "auto":
            settings = {key: own[key] for key in ("bos_token_id", "eos_token_id", "pad_token_id") if key in own}
        if self.generation_source not in ("auto", "vllm"):
            if not (path := Path(self.generation_source).expanduser() / GENERATION_FILE).exists():
                raise UserError(f"generation_config must be auto, vllm or a folder, but {path} does not exist.")
            settings |= read_json(path)
        asked = self.generation or {}
        if asked.get("temperature") is not None:  # or else the file's do_sample=false would cancel it
            settings.pop("do_sample", None)
        return {key: value for key, value in (settings | dict(asked)).items() if value is not None}


def _merged(saved: dict[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Apply `changes` to a config's dictionary. A key that only the text model's config has is changed there."""
    merged = dict(saved)
    for key, value in changes.items():
        known_as = "rope_parameters" if key in _ROPE_KEYS else "dtype" if key == "torch_dtype" else key
        if known_as not in merged and isinstance(merged.get("text_config"), dict):
            merged["text_config"] = _merged(merged["text_config"], {key: value})
        elif known_as not in merged and key != "quantization_config":
            raise UserError(f"hf_overrides has {key}, which this model's config lacks. {suggest(key, merged)}")
        elif key in _ROPE_KEYS:
            merged[known_as] = _merged_rope(merged[known_as] or {}, key, value)
        elif isinstance(value, Mapping) and isinstance(merged.get(key), dict) and "model_type" in merged[key]:
            merged[key] = _merged(merged[key], value)
        else:
            merged[known_as] = value
    return merged


def _merged_rope(rope: dict[str, Any], key: str, value: Any) -> dict[str, Any]:
    """Change the rotary settings. A new kind of scaling replaces the old one, but keeps the base frequency."""
    changes = {key: value} if key == "rope_theta" else {"rope_type": "default"} if value is None else value
    if not isinstance(changes, Mapping):
        raise UserError(f"{key} in hf_overrides must be a JSON object, not {value!r:.60}.")
    if "full_attention" in rope:  # each type of layer has its own settings, and only full attention is ever scaled
        by_type = changes if changes.keys() <= rope.keys() else {"full_attention": changes}
        return rope | {kind: _merged_rope(rope[kind], "rope_parameters", own) for kind, own in by_type.items()}
    changes = {"rope_type" if name == "type" else name: each for name, each in changes.items()}
    if changes.get("rope_type", rope.get("rope_type")) != rope.get("rope_type"):
        unscaled = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")
        rope = {name: each for name, each in rope.items() if name in unscaled}
    return rope | changes
