"""The folders that hold stored text. A cache (DIR/data, data.cache_dir or the --output of --generate-only) has these:

KEY/000000.arrow     a shard of one version of the text. KEY is a hash of its settings, its rows and their number.
KEY/manifest.json    those settings, once the text is finished
KEY/.work/           until then, the settings and the jobs' claims
text.json            only from --generate-only: the version that was finished last
README.md, dataset_dict.json, train/    likewise: they lead `datasets` to that version
"""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from ...base.data.folders import TEXT_FORMAT, TEXT_INDEX, is_generated_text
from ...base.errors import UserError
from ...base.files import atomic, read_json, write_json
from ..state.privacy import restrict_contents
from .self_prompts import SELF_PROMPT_SETTINGS
from .shards import FORMAT_VERSION, MANIFEST, shard_path

WORK = ".work"
UNFINISHED_MANIFEST = f"{WORK}/settings.json"
_INDEX_FORMAT = {"format": TEXT_FORMAT, "format_version": FORMAT_VERSION}
_KEY = re.compile(r"[0-9a-f]{16}")
# A manifest's entries that say which target generated the text, and what a message calls them.
TARGET_SETTINGS = {
    "tokenizer": "the tokenizer",
    "target": "the target's weights or quantization",
    "target_config": "the target's config",
    "eos": "the target's end-of-turn tokens",
}
_RECIPE_SETTINGS = ("chat_template_kwargs", "temperature", "max_new_tokens", "max_length", *SELF_PROMPT_SETTINGS)
_SETTING_NAMES = {
    **TARGET_SETTINGS,
    "chat_template": "the chat template",
    **{name: f"data.{name}" for name in _RECIPE_SETTINGS},
    "seed": "seed",
}
_CARD = """---
configs:
- config_name: default
  data_files:
  - split: train
    path: "{key}/*.arrow"
---
This is training text for draft heads: {size} samples, as token ids of {target}.
In `marks`, 2 is a token of a reply, 1 is a token of a prompt, and 0 is not learned.
Train on it with `train-head --data FOLDER`.
"""


class TextVersion(NamedTuple):
    folder: Path
    manifest: dict[str, Any]
    is_finished: bool

    @staticmethod
    def read(folder: Path) -> TextVersion | None:
        """Return None if the folder holds no stored text, or if it is closed to this user."""
        for name in (MANIFEST, UNFINISHED_MANIFEST):
            with contextlib.suppress(OSError, UserError):
                manifest = read_json(folder / name)
                if manifest.keys() >= {"format_version", "size", "shard_size", "tokenizer", "rows", "max_length"}:
                    return TextVersion(folder, manifest, name == MANIFEST)
        return None

    def describe(self) -> str:
        return f"{self.folder} holds {'' if self.is_finished else 'a part of '}{self.manifest['size']} samples"

    def differences(self, settings: dict[str, Any], seed_matters: bool = True) -> list[str]:
        """Name each setting that decides replies, and in which this text differs from `settings`."""
        found, theirs = [], self.manifest
        ignored = set() if seed_matters else {"seed"}
        ignored |= set(SELF_PROMPT_SETTINGS) - (theirs.keys() & settings.keys())  # One side has the user's prompts.
        for key, name in _SETTING_NAMES.items():
            if key not in ignored and theirs.get(key) != settings.get(key):
                is_hash = key in ("tokenizer", "target_config", "chat_template")
                values = [f"{json.dumps(each.get(key)):.60}" for each in (theirs, settings)]
                found.append(name if is_hash else f"{name} ({values[0]} there, {values[1]} here)")
        return found

    def has_replies_of(self, settings: dict[str, Any]) -> bool:
        """Return whether the target of `settings` generated this text, and by today's rules."""
        manifest = self.manifest
        # In the first release, only the engine left generation_config.json out of the replies.
        is_raw = "text_rules" in manifest or str(manifest.get("generator")).startswith("engine")
        return is_raw and all(manifest.get(key) == settings[key] for key in (*TARGET_SETTINGS, "format_version"))


def versions_in(caches: Iterable[Path]) -> list[TextVersion]:
    folders = sorted({folder for cache in caches for folder in cache.glob("*") if _KEY.fullmatch(folder.name)})
    return [version for folder in folders if (version := TextVersion.read(folder))]


def compare_with_closest(versions: list[TextVersion], settings: dict[str, Any], seed_matters: bool) -> str:
    """Say what text with these settings can take from the version that is most like it, or why it cannot."""
    compared = [(version.differences(settings, seed_matters), version) for version in versions]
    differences, closest = min(compared, key=lambda pair: (len(pair[0]), -pair[1].manifest["size"]))
    if differences:
        cause = f"it differs in {', and in '.join(differences)}, so the replies that this affects are generated"
    elif not closest.has_replies_of(settings):
        cause = "an earlier release sampled them by other rules, so they are generated"
    else:
        return f"{closest.describe()} with the same settings, so only the replies that it lacks are generated."
    return f"note: {closest.describe()}, but {cause} again."


def _holds_only_text(cache: Path) -> bool:
    names = [name for name in os.listdir(cache) if not name.startswith(".")]
    return all(map(_KEY.fullmatch, names)) or is_generated_text(cache)


def stored_versions(name: str | None) -> list[TextVersion]:
    """Return the finished versions of the text that --data names, the current one first. Other data have none."""
    if name is None or not (folder := Path(name).expanduser()).is_dir():
        return []
    cache = folder / "data" if (folder / "run.json").is_file() and (folder / "data").is_dir() else folder
    if version := TextVersion.read(folder):
        versions = [version]
    else:
        versions = versions_in([cache]) if _holds_only_text(cache) else []
    finished = [version for version in versions if version.is_finished]
    if versions and not finished:
        raise UserError(f"the text in {folder} is not finished. Run the command that generates it until it ends.")
    current = read_json(cache / TEXT_INDEX).get("current") if finished and is_generated_text(cache) else None
    if len(finished) > 1 and current not in [version.folder.name for version in finished]:
        choices = "; ".join(version.describe() for version in finished)
        raise UserError(f"{folder} has several versions of the text. Give one of them as --data: {choices}.")
    return sorted(finished, key=lambda version: version.folder.name != current)


def check_output(cache: Path) -> None:
    if cache.is_file() or (cache.is_dir() and not _holds_only_text(cache)):
        raise UserError(f"{cache} exists and holds something other than generated text. Choose another --output.")


def start_index(cache: Path) -> None:
    cache.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(FileExistsError), (cache / TEXT_INDEX).open("x") as file:
        json.dump(_INDEX_FORMAT, file)


def publish(folder: Path, is_private: bool) -> None:
    """Make this finished version the one that --data, `load_dataset` and `load_from_disk` find in its cache."""
    cache, manifest = folder.parent, read_json(folder / MANIFEST)
    with atomic(cache / "README.md") as card:
        target = Path(manifest.get("target_name", "the target")).name
        card.write_text(_CARD.format(key=folder.name, size=manifest["size"], target=target), encoding="utf-8")
    files = [{"filename": str(shard_path(Path("..", folder.name), index))} for index in range(manifest["shards"])]
    formatting: dict[str, Any] = {
        "_format_columns": None,
        "_format_kwargs": {},
        "_format_type": None,
        "_output_all_columns": False,
    }
    write_json(
        cache / "train/state.json", {"_data_files": files, "_fingerprint": folder.name, "_split": None} | formatting
    )
    write_json(cache / "train/dataset_info.json", {})
    write_json(cache / "dataset_dict.json", {"splits": ["train"]})
    write_json(cache / TEXT_INDEX, _INDEX_FORMAT | {"current": folder.name})
    if is_private:
        restrict_contents(cache)
