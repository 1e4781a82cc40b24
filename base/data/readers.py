"""Reads rows one at a time from any source of users' data, for both training and evaluation.

Text formats are not read through `datasets`, because it cannot name a bad line, and cannot hold a column whose type
varies between rows.
"""

from __future__ import annotations

import glob
import gzip
import itertools
import json
import re
import zlib
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

from ..errors import UserError, first_line
from .folders import DEFAULT_SPLIT, SUFFIXES, data_suffix, split_files
from .json_rows import json_rows
from .rows import Row, column_key, from_arrow
from .text_files import check_row_size, line_rows, open_text, read_lines, table_rows

_SLICED_SPLIT = re.compile(r"(?P<split>[^\[\]]+)(\[(?P<start>-?\d+%?)?:(?P<stop>-?\d+%?)?\])?")
_PARQUET_BATCH_ROWS = 256


def read_rows(
    name: str | Path,
    columns: Collection[str],
    split: str = DEFAULT_SPLIT,
    subset: str | None = None,
    *,
    other_columns: Collection[str] | None = None,
    stream: bool = False,
) -> Iterator[Row]:
    """Yield the rows of a file, a folder of files, a `save_to_disk` folder or a Hub dataset.

    One of `columns` holds the prompt. If `other_columns` is given, columnar formats read only those columns besides.
    A caller that stops early should set `stream`, so that a Hub dataset is not downloaded whole.
    """
    path = Path(name).expanduser()
    if path.exists():

        def rows_of(whole_split: str) -> Iterator[Row]:
            for file in split_files(path, whole_split, subset):
                yield from _file_rows(file, columns, other_columns)

        for part in split.split("+"):
            yield from _sliced_rows(part.strip(), rows_of)
    elif data_suffix(path) in SUFFIXES or path.is_absolute() or str(name).startswith(".") or len(path.parts) > 2:
        raise UserError(f"{name} does not exist. Give a file, a folder or the name of a dataset on the Hub.")
    else:
        import datasets

        # A stream cannot be sliced or joined.
        options = {"streaming": True} if stream and not set(split) & set("[+") else {}
        yield from _dataset_rows(
            name,
            lambda: _selected(datasets.load_dataset(str(name), subset, split=split, **options), columns, other_columns),
            "is not a file or folder, and the Hub did not provide it",
        )


def _file_rows(path: Path, columns: Collection[str], other_columns: Collection[str] | None = None) -> Iterator[Row]:
    """Return the rows of one file, or of one split that `save_to_disk` wrote."""
    if path.is_dir():
        return _dataset_rows(path, lambda: _saved_rows(path, columns, other_columns))
    if data_suffix(path) == ".parquet":
        return _dataset_rows(path, lambda: _open_parquet(path, columns, other_columns))
    if data_suffix(path) in SUFFIXES:
        return _text_rows(path, columns)
    raise UserError(f"{path} is not a kind of file that can be read. Save it as one of {', '.join(SUFFIXES)}.")


def _sliced_rows(split: str, rows_of: Callable[[str], Iterator[Row]]) -> Iterator[Row]:
    """Return the rows of a split, or of a slice in the Hub's notation, such as train[:100] or train[-10%:]."""
    asked = _SLICED_SPLIT.fullmatch(split)
    if asked is None:
        raise UserError(f"{split!r} is not a split. Write it like train, train[:100] or train[:10%]+test.")
    needs_total = any(bound and not bound.isdigit() for bound in (asked["start"], asked["stop"]))
    total = sum(1 for _ in rows_of(asked["split"])) if needs_total else 0

    def position(bound: str | None) -> int | None:
        if bound is None:
            return None
        count = round(int(bound[:-1]) * total / 100) if bound.endswith("%") else int(bound)
        return max(total + count, 0) if bound.startswith("-") else count

    return itertools.islice(rows_of(asked["split"]), position(asked["start"]), position(asked["stop"]))


def _useful_columns(
    names: list[str] | None, columns: Collection[str], other_columns: Collection[str] | None
) -> list[str] | None:
    """Return the columns to read, or None for all. Without a prompt column all are read, for the error to list."""
    if names is None or other_columns is None or not any(column_key(name) in columns for name in names):
        return None
    return [name for name in names if column_key(name) in (*columns, *other_columns)]


def _selected(dataset: Any, columns: Collection[str], other_columns: Collection[str] | None) -> Any:
    useful = _useful_columns(getattr(dataset, "column_names", None), columns, other_columns)
    return dataset if useful is None else dataset.select_columns(useful)


def _saved_rows(folder: Path, columns: Collection[str], other_columns: Collection[str] | None) -> Iterator[Any]:
    """Read a split batch by batch. `load_from_disk` maps its files, and is killed if one of them is cut short."""
    import datasets
    import pyarrow

    for listed in json.loads((folder / "state.json").read_bytes())["_data_files"]:
        with (folder / listed["filename"]).open("rb") as file:
            for batch in pyarrow.ipc.open_stream(file):
                rows = datasets.Dataset(pyarrow.Table.from_batches([batch]), fingerprint="batch")
                yield from _selected(rows, columns, other_columns)


def _open_parquet(path: Path, columns: Collection[str], other_columns: Collection[str] | None) -> Any:
    import datasets
    import pyarrow.parquet

    useful = _useful_columns(pyarrow.parquet.read_schema(path).names, columns, other_columns)
    return datasets.IterableDataset.from_parquet(glob.escape(str(path)), columns=useful, batch_size=_PARQUET_BATCH_ROWS)


def _dataset_rows(name: str | Path, load: Callable[[], Any], failure: str = "cannot be read") -> Iterator[Row]:
    try:
        for number, row in enumerate(load(), 1):
            where = f"{name}, row {number}"
            check_row_size(where, len(str(row)))
            yield where, from_arrow(row)
    except UserError:
        raise
    except Exception as error:  # It may come from the Hub client, Arrow or the system.
        raise UserError(f"{name} {failure}: {first_line(error)}") from error


def _text_rows(path: Path, columns: Collection[str]) -> Iterator[Row]:
    suffix = data_suffix(path)
    try:
        with open_text(path) as file:
            if suffix in (".csv", ".tsv"):
                yield from table_rows(path, read_lines(path, file), columns)
            elif suffix == ".txt":
                yield from line_rows(path, read_lines(path, file))
            else:
                yield from json_rows(path, file, is_json_lines=suffix != ".json")
    except UnicodeError as error:
        raise UserError(f"{path} is cut short or damaged ({error}). Save it again as UTF-8.") from error
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise UserError(f"{path} is cut short or damaged ({error}). Copy or compress it again.") from error
