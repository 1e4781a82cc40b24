"""Which files of a folder hold data, and which of those belong to a split or a subset.

The conventions are the Hub's, since most such folders are downloaded from it.
"""

from __future__ import annotations

import logging
import os
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from ..errors import UserError, first_line, suggest

logger = logging.getLogger(__name__)
SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet", ".csv", ".tsv", ".txt")
DEFAULT_SPLIT = "train"
_SPLIT_OF_WORD = {
    "train": "train", "training": "train",
    "validation": "validation", "valid": "validation", "val": "validation", "dev": "validation",
    "test": "test", "testing": "test", "eval": "test", "evaluation": "test",
}  # fmt: skip
_SHARD = re.compile(r"(\w+)-\d{5}-of-\d{5}")  # train_sft-00000-of-00003-0a1b2c3d.parquet
_PAPERWORK = re.compile(
    r"(readme|licen[cs]e|notice|changelog|citation|requirements)\.(txt|json)"
    r"|(dataset_infos?|dataset_dict|dataset-metadata|config|metadata|manifest|croissant|stats|statistics)\.json"
)


def data_suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def is_saved_dataset(path: Path) -> bool:
    """Whether `save_to_disk` wrote this folder for one split."""
    return (path / "state.json").is_file() and (path / "dataset_info.json").is_file()


def split_files(source: Path, split: str, subset: str | None) -> list[Path]:
    """The files and saved datasets of `source` that make up a split. `source` may be one of those itself."""
    if source.is_file() or is_saved_dataset(source):
        if subset is not None:
            raise UserError(f"{source} has no subsets. Remove data.subset (or --subset).")
        return _choose_split(source, {None: [source]}, split)
    if splits := _splits_in_card(source, subset):
        return _choose_split(source, splits, split)
    folder = source if subset is None else _subset_folder(source, subset)
    files = _data_files(folder)
    if not files:
        raise UserError(f"{folder} holds no data files ({', '.join(SUFFIXES)}).")
    if (folder / "dataset_dict.json").is_file():  # each split is in a folder of its exact name
        return _choose_split(source, {file.name: [file] for file in files if file.is_dir()}, split)
    # Names that follow no convention, such as red/ and blue.jsonl, can still be asked for.
    if split not in _SPLIT_OF_WORD and (named := [file for file in files if split in _names(file.relative_to(folder))]):
        return named
    splits = defaultdict(list)
    for file in files:
        splits[_split_of(file.relative_to(folder))].append(file)
    return _choose_split(source, splits, split)


def _choose_split(source: Path, splits: dict[str | None, list[Path]], split: str) -> list[Path]:
    """The key None holds the files whose names give no split."""
    for name in (split, _SPLIT_OF_WORD.get(split, split)):
        if name in splits:
            if name == DEFAULT_SPLIT and (others := splits.get(None)):
                logger.warning("note: %d files of no split are left out, such as %s.", len(others), others[0])
            return splits[name]
    own_name = Path(source.resolve().name)
    if None in splits and split in (DEFAULT_SPLIT, _split_of(own_name), *_names(own_name)):
        return splits[None]
    if split == DEFAULT_SPLIT and len(splits) == 1:
        return next(iter(splits.values()))
    if known := sorted(name for name in splits if name):
        raise UserError(f"{source} has no split {split}, only {', '.join(known)}. Set data.split (or --split).")
    raise UserError(f"{source} has no splits, so none named {split}. Remove data.split (or --split).")


def _data_files(folder: Path) -> list[Path]:
    """In the order of their paths. Hidden files, paperwork, models and training runs are not data."""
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
    return data_suffix(path) in SUFFIXES and not is_hidden and not _PAPERWORK.fullmatch(path.name.lower())


def _names(path: Path) -> list[str]:
    """data/train_sft-00000-of-00001.parquet has the names data and train_sft."""
    shard = _SHARD.match(path.name)
    return [*path.parts[:-1], shard[1] if shard else path.name.partition(".")[0]]


def _split_of(path: Path) -> str | None:
    """A shard's name is its split in full, so train_sft and train_gen stay apart. Elsewhere one word decides."""
    shard = _SHARD.match(path.name)
    for part in path.parts:
        words = re.split(r"[-._ \d]+", part.lower())
        if split := next((_SPLIT_OF_WORD[word] for word in words if word in _SPLIT_OF_WORD), None):
            is_shard_name = shard is not None and part == path.name
            return _SPLIT_OF_WORD.get(shard[1], shard[1]) if shard and is_shard_name else split
    return shard[1] if shard and path.parent == Path("data") else None


def _subset_folder(source: Path, subset: str) -> Path:
    for folder in (source / subset, source / "data" / subset):
        if folder.is_dir():
            return folder
    if subset == "default":
        return source
    raise UserError(f"{source} has no subset {subset}: there is no folder of that name in it.")


def _splits_in_card(source: Path, subset: str | None) -> dict[str | None, list[Path]]:
    """The downloaded files of each split that the `configs` of README.md list, if it has any."""
    card = source / "README.md"
    if not card.is_file():
        return {}
    from huggingface_hub import metadata_load

    try:
        configs = (metadata_load(card) or {}).get("configs") or []
        files = _data_files(source)
        subsets = {str(config["config_name"]): _listed_splits(source, config, files) for config in configs}
        default = next((str(config["config_name"]) for config in configs if config.get("default")), "default")
    except Exception as error:  # from YAML, or from a list of another shape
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


def _listed_splits(source: Path, config: dict[str, Any], files: list[Path]) -> dict[str | None, list[Path]]:
    """`data_files` is a pattern, a list of patterns, or a list of {split, path}; without it, names decide."""
    folder, entries = source / config.get("data_dir", ""), config.get("data_files")
    splits: dict[str | None, list[Path]] = defaultdict(list)
    if entries is None:
        for file in filter(lambda file: file.is_relative_to(folder), files):
            splits[_split_of(file.relative_to(folder))].append(file)
        return splits
    for entry in entries if isinstance(entries, list) else [entries]:
        split, patterns = (entry["split"], entry["path"]) if isinstance(entry, dict) else (DEFAULT_SPLIT, entry)
        for pattern in patterns if isinstance(patterns, list) else [patterns]:
            matches = set(folder.glob(re.sub(r"\*\*$", "**/*", pattern)))
            if listed := [file for file in files if file in matches]:
                splits[str(split)] += listed
    return splits
