"""Rows from users' data, one at a time. Shared by training and evaluation.

Text formats are parsed here rather than by `datasets`, which cannot name a bad line or hold a column whose type
varies between rows.
"""

from __future__ import annotations

import gzip
from collections.abc import Collection, Iterator
from pathlib import Path

from .errors import UserError, first_line
from .json_rows import json_rows
from .table_rows import table_rows
from .text_files import MAX_ROW_CHARS as MAX_ROW_CHARS
from .text_files import Row, check_row_size, open_text, read_lines

SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet", ".csv", ".tsv", ".txt")


def read_rows(
    name: str | Path, columns: Collection[str], split: str = "train", subset: str | None = None
) -> Iterator[Row]:
    """Rows of a file, a folder of files, a `save_to_disk` folder or a Hub dataset. `columns` identify a CSV header."""
    path = Path(name).expanduser()
    if (path / "state.json").exists() or (path / "dataset_dict.json").exists():
        yield from _dataset_rows(path, "disk", split, subset)
    elif path.is_dir():
        files = [file for file in sorted(path.rglob("*")) if _is_data(file.relative_to(path)) and file.is_file()]
        if not files:
            raise UserError(f"{name} holds no data files ({', '.join(SUFFIXES)}).")
        for file in files:
            yield from read_rows(file, columns)
    elif not path.exists():
        if _suffix(path) in SUFFIXES or path.is_absolute() or str(name).startswith(".") or len(path.parts) > 2:
            raise UserError(f"{name} does not exist. Give a file, a folder or the name of a dataset on the Hub.")
        yield from _dataset_rows(name, "hub", split, subset)
    elif _suffix(path) == ".parquet":
        yield from _dataset_rows(path, "parquet", split, subset)
    elif _suffix(path) in SUFFIXES:
        yield from _text_rows(path, columns)
    else:
        raise UserError(f"{name} is not a kind of file that can be read. Save it as one of {', '.join(SUFFIXES)}.")


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _is_data(path: Path) -> bool:
    ignored = any(part.startswith((".", "__MACOSX", "~$")) for part in path.parts)
    return _suffix(path) in SUFFIXES and not ignored and path.stem.lower() not in ("readme", "license", "dataset_infos")


def _dataset_rows(name: str | Path, kind: str, split: str, subset: str | None) -> Iterator[Row]:
    import datasets

    try:
        if kind == "disk":
            data = datasets.load_from_disk(str(name))
        elif kind == "parquet":
            data = datasets.IterableDataset.from_parquet(str(name))
        else:
            data = datasets.load_dataset(str(name), subset, split=split)
        if isinstance(data, dict):
            if split not in data and len(data) > 1:
                raise KeyError(f"it has no split {split}, only {', '.join(data)}; set data.split")
            data = data[split if split in data else next(iter(data))]
        for number, row in enumerate(data, 1):
            where = f"{name}, row {number}"
            check_row_size(where, len(str(row)))
            yield where, row
    except UserError:
        raise
    except Exception as error:  # from the Hub client, Arrow or the system
        what = "is not a file or folder, and the Hub did not provide it" if kind == "hub" else "cannot be read"
        raise UserError(f"{name} {what}: {first_line(error)}") from error


def _text_rows(path: Path, columns: Collection[str]) -> Iterator[Row]:
    suffix = _suffix(path)
    try:
        with open_text(path) as file:
            if suffix in (".csv", ".tsv"):
                yield from table_rows(path, read_lines(path, file), columns)
            elif suffix == ".txt":
                lines = enumerate(read_lines(path, file), 1)
                yield from ((f"{path}, line {number}", line.strip()) for number, line in lines if line.strip())
            else:
                yield from json_rows(path, file, is_json_lines=suffix != ".json")
    except (UnicodeError, EOFError, gzip.BadGzipFile) as error:
        raise UserError(f"{path} is cut short or damaged ({error}). Save it again as UTF-8.") from error
