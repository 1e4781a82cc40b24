"""Finds the data files in a folder, and chooses those of a split or a subset.

The naming conventions are the Hub's, since most such folders are downloaded from it, and the patterns for them come
from `datasets`. We match those patterns against our own list of files, because its resolver is case-sensitive and lets
files that are not data decide the splits. Nothing here uses the network.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ..errors import UserError, first_line, suggest

logger = logging.getLogger(__name__)
SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet", ".csv", ".tsv", ".txt")
DEFAULT_SPLIT = "train"
TEXT_INDEX, TEXT_FORMAT = "text.json", "drafthead-text"
Splits = dict[str | None, list[Path]]  # The key None holds the files whose names give no split.
_SHARD = re.compile(r"(\w+)-\d{5}-of-\d{5}")  # such as train_sft-00000-of-00003-0a1b2c3d.parquet
_METADATA_FILE = re.compile(
    r"(readme|licen[cs]e|notice|changelog|citation|requirements)\.(txt|json)"
    r"|(dataset_infos?|dataset_dict|dataset-metadata|config|metadata|manifest|croissant|stats|statistics)\.json"
)


def data_suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def is_saved_dataset(path: Path) -> bool:
    """Return whether `save_to_disk` wrote this folder for one split."""
    return (path / "state.json").is_file() and (path / "dataset_info.json").is_file()


def is_generated_text(path: Path) -> bool:
    """Return whether `train-head --generate-only` writes to this folder. A dataset's own text.json does not count."""
    with contextlib.suppress(OSError), (path / TEXT_INDEX).open("rb") as file:
        start = file.read(256)
        return not start or f'"{TEXT_FORMAT}"'.encode() in start  # It is empty while the first job creates it.
    return False


def split_files(source: Path, split: str, subset: str | None) -> list[Path]:
    """Return the files and saved datasets in `source` that make up a split. `source` may itself be one of them."""
    if source.is_file() or is_saved_dataset(source):
        if subset is not None:
            raise UserError(f"{source} has no subsets. Remove data.subset (or --subset).")
        return _choose_split(source, {None: [source]}, split)
    if is_generated_text(source):
        raise UserError(
            f"{source} is the output of --generate-only, which only train-head --data reads, once it is finished. "
            "To evaluate a head, give it prompts that it has not been trained on."
        )
    if splits := _splits_in_card(source, subset):
        return _choose_split(source, splits, split)
    folder = source if subset is None else _subset_folder(source, subset)
    files = _data_files(folder)
    if not files:
        raise UserError(f"{folder} holds no data files ({', '.join(SUFFIXES)}).")
    if (folder / "dataset_dict.json").is_file():  # Each split is then in a folder with exactly its name.
        return _choose_split(source, {file.name: [file] for file in files if file.is_dir()}, split)
    # A user can also ask for a name that follows no convention, such as red/ or blue.jsonl.
    named = [file for file in files if split in _names(file.relative_to(folder))]
    if named and _standard_split(split) is None:
        return named
    return _choose_split(source, _splits_by_name(folder, files), split)


def _choose_split(source: Path, splits: Splits, split: str) -> list[Path]:
    if split == DEFAULT_SPLIT and len(splits) == 1:
        return next(iter(splits.values()))
    name = split if split in splits else _standard_split(split) or split
    if name in splits:
        if name == DEFAULT_SPLIT and (others := splits.get(None)):
            logger.warning("note: %d files belong to no split and are left out, such as %s.", len(others), others[0])
        return splits[name]
    own_name = Path(source.resolve().name)
    if None in splits and split in (DEFAULT_SPLIT, _split_of(own_name), *_names(own_name)):
        return splits[None]
    if known := sorted(name for name in splits if name):
        raise UserError(f"{source} has no split {split}, only {', '.join(known)}. Set data.split (or --split).")
    raise UserError(f"{source} has no splits, so none named {split}. Remove data.split (or --split).")


def _data_files(folder: Path) -> list[Path]:
    """List the data files, sorted by path. Hidden files, metadata, models and training runs are skipped."""
    found = []
    for parent_name, children, names in os.walk(folder):
        parent = Path(parent_name)
        children[:] = [child for child in children if not child.startswith((".", "__"))]
        if is_saved_dataset(parent):
            found.append(parent)
            children.clear()
        elif parent != folder and any(name == "run.json" or name.endswith(".safetensors") for name in names):
            children.clear()
        else:
            found += [parent / name for name in names if _is_data_file(parent / name)]
    return sorted(found)


def _is_data_file(path: Path) -> bool:
    is_hidden = path.name.startswith((".", "~$"))
    return data_suffix(path) in SUFFIXES and not is_hidden and not _METADATA_FILE.fullmatch(path.name.lower())


def _names(path: Path) -> list[str]:
    """Return the names in a path. For data/train_sft-00000-of-00001.parquet, they are data and train_sft."""
    shard = _SHARD.match(path.name)
    return [*path.parts[:-1], shard[1] if shard else path.name.partition(".")[0]]


def _standard_split(word: str) -> str | None:
    """Return the split that a word stands for, such as "validation" for "dev", or None if it stands for none."""
    from datasets.data_files import SPLIT_KEYWORDS

    return next((str(split) for split, words in SPLIT_KEYWORDS.items() if word in words), None)


def _splits_by_name(folder: Path, files: list[Path]) -> Splits:
    splits: Splits = defaultdict(list)
    for file in files:
        splits[_split_of(file.relative_to(folder))].append(file)
    return splits


def _split_of(path: Path) -> str | None:
    """Return the split that a relative path names. A folder's name takes precedence over the file's.

    A shard is named after its split in full, so train_sft and train_gen are different splits.
    """
    from datasets.data_files import DEFAULT_PATTERNS_SPLIT_IN_DIR_NAME, DEFAULT_PATTERNS_SPLIT_IN_FILENAME

    def first_match(patterns_by_split: dict[Any, list[str]]) -> str | None:
        text = path.as_posix().lower() + "."  # The patterns expect a suffix, which a saved dataset does not have.
        return next((str(split) for split, patterns in patterns_by_split.items() if _matches(text, patterns)), None)

    if split := first_match(DEFAULT_PATTERNS_SPLIT_IN_DIR_NAME):
        return split
    split, shard = first_match(DEFAULT_PATTERNS_SPLIT_IN_FILENAME), _SHARD.match(path.name)
    if shard and (split or path.parent == Path("data")):
        return _standard_split(shard[1]) or shard[1]
    return split


def _matches(path: str, patterns: Iterable[str]) -> bool:
    return any(_compiled(pattern).match(path) for pattern in patterns)


@functools.cache
def _compiled(pattern: str) -> re.Pattern[str]:
    from fsspec.utils import glob_translate

    return re.compile(glob_translate(posixpath.normpath(pattern)))


def _subset_folder(source: Path, subset: str) -> Path:
    for folder in (source / subset, source / "data" / subset):
        if folder.is_dir():
            return folder
    if subset == "default":
        return source
    raise UserError(f"{source} has no subset {subset}: there is no folder of that name in it.")


def _splits_in_card(source: Path, subset: str | None) -> Splits:
    """Return the splits that the `configs` in README.md's header list, with those of their files that exist."""
    card = source / "README.md"
    if not card.is_file():
        return {}
    from huggingface_hub import metadata_load

    try:
        configs = (metadata_load(card) or {}).get("configs") or []
        files = _data_files(source)
        subsets = {str(config["config_name"]): _listed_splits(source, config, files) for config in configs}
        default = next((str(config["config_name"]) for config in configs if config.get("default")), "default")
    except Exception as error:  # The YAML may be invalid, or have another structure.
        logger.warning("note: the header of %s is ignored, as it cannot be read (%s).", card, first_line(error))
        return {}
    present = {name: splits for name, splits in subsets.items() if splits}
    if subset is None and default not in present and len(present) > 1:
        raise UserError(f"{source} has the subsets {', '.join(present)}. Set data.subset (or --subset).")
    if subset is None:
        return present.get(default) or next(iter(present.values()), {})
    if present and subset not in present:
        raise UserError(f"{source} has no files of the subset {subset}. {suggest(subset, present)}")
    return present.get(subset, {})


def _listed_splits(source: Path, config: dict[str, Any], files: list[Path]) -> Splits:
    """Return the files of one subset by split. If its config lists no `data_files`, their names decide."""
    from datasets.data_files import sanitize_patterns

    folder = source / config.get("data_dir", "")
    files = [file for file in files if file.is_relative_to(folder)]
    if config.get("data_files") is None:
        return _splits_by_name(folder, files)
    splits: Splits = {}
    for split, patterns in sanitize_patterns(config["data_files"]).items():
        if listed := [file for file in files if _matches(file.relative_to(folder).as_posix(), patterns)]:
            splits[split] = listed
    return splits
