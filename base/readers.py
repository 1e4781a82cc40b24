"""Rows from users' data, one at a time. Shared by training and evaluation.

Text formats are parsed here rather than by `datasets`, which cannot name a bad line or hold a column whose type
varies between rows.
"""

from __future__ import annotations

import codecs
import csv
import gzip
import io
import itertools
import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO, Any

from .errors import UserError, first_line

MAX_ROW_CHARS = 2_000_000
SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet", ".csv", ".tsv", ".txt")
Row = tuple[str, Any]  # where it was found, and its value
_SPACE = re.compile(r"[\s\ufeff\x1a]*")
_UNDECODED = re.compile("[\udc80-\udcff\0]")


def column_key(name: Any) -> str:
    return str(name).strip().lower()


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
            _check_size(where, len(str(row)))
            yield where, row
    except UserError:
        raise
    except Exception as error:  # from the Hub client, Arrow or the system
        what = "is not a file or folder, and the Hub did not provide it" if kind == "hub" else "cannot be read"
        raise UserError(f"{name} {what}: {first_line(error)}") from error


def _check_size(where: str, size: int) -> None:
    if size > MAX_ROW_CHARS:
        raise UserError(
            f"{where}: the row is longer than the limit of {MAX_ROW_CHARS:,} characters. Split or remove it."
        )


def _open_text(path: Path) -> IO[str]:
    binary: Any = gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")  # noqa: SIM115
    start = binary.peek(4)[:4]
    marks = [(codecs.BOM_UTF32_LE, "utf-32"), (codecs.BOM_UTF16_LE, "utf-16"), (codecs.BOM_UTF16_BE, "utf-16")]
    unmarked = "utf-16-le" if start[1:2] == b"\0" else "utf-16-be" if start[:1] == b"\0" else "utf-8-sig"
    encoding = next((name for mark, name in marks if start.startswith(mark)), unmarked)
    return io.TextIOWrapper(binary, encoding, errors="surrogateescape")


def _check_text(path: Path, line: int, text: str) -> str:
    if bad := _UNDECODED.search(text):
        line += text.count("\n", 0, bad.start())
        raise UserError(f"{path}, line {line}: the text is not UTF-8 or UTF-16. Save the file as UTF-8.")
    return text


def _lines(path: Path, file: IO[str]) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARS + 1), ""), 1):
        _check_size(f"{path}, line {number}", len(line))
        yield _check_text(path, number, line).lstrip("\ufeff").rstrip("\x1a")


def _text_rows(path: Path, columns: Collection[str]) -> Iterator[Row]:
    try:
        with _open_text(path) as file:
            if _suffix(path) in (".csv", ".tsv"):
                yield from _table_rows(path, _lines(path, file), columns)
            elif _suffix(path) == ".txt":
                lines = enumerate(_lines(path, file), 1)
                yield from ((f"{path}, line {number}", line.strip()) for number, line in lines if line.strip())
            else:
                yield from _json_rows(path, file)
    except (UnicodeError, EOFError, gzip.BadGzipFile) as error:
        raise UserError(f"{path} is cut short or damaged ({error}). Save it again as UTF-8.") from error


def _json_rows(path: Path, file: IO[str]) -> Iterator[Row]:
    """Values one after another, as in JSON Lines, or the items of one array, without holding the whole file."""
    decoder, text, at, line, ended = json.JSONDecoder(strict=False), "", 0, 1, False
    in_array: bool | None = None
    while True:
        if not ended and len(text) - at <= MAX_ROW_CHARS:
            more = _check_text(path, line + text.count("\n", at), file.read(MAX_ROW_CHARS + 1))
            text, at, ended = text[at:] + more, 0, not more
            continue
        start = _SPACE.match(text, at).end()  # type: ignore[union-attr]
        if start > at:
            line, at = line + text.count("\n", at, start), start
            continue
        if at == len(text):
            if in_array:
                raise UserError(f"{path}, line {line}: the file ends before its closing ]. It may be cut short.")
            return
        if in_array is None:
            in_array = text[at] == "[" and (
                _suffix(path) == ".json" or not re.match(r'\[\s*{\s*"(role|from|content)"', text[at : at + 99])
            )
            at += in_array
        elif text[at] == "," or (in_array and text[at] == "]"):
            in_array, at = in_array and text[at] == ",", at + 1
        else:
            try:
                value, end = decoder.raw_decode(text, at)
            except (ValueError, RecursionError) as error:
                if not isinstance(error, json.JSONDecodeError):
                    raise UserError(
                        f"{path}, line {line}: the row is nested too deeply or holds a huge number."
                    ) from None
                reached = len(text) if error.msg.startswith("Unterminated") else error.pos
                _check_size(f"{path}, line {line}", reached - at)
                raise UserError(
                    f"{path}, line {line}: the row is not valid JSON ({error.msg}). Repair or remove it."
                ) from None
            _check_size(f"{path}, line {line}", end - at)
            yield f"{path}, line {line}", value
            line, at = line + text.count("\n", at, end), end


def _table_rows(path: Path, lines: Iterator[str], columns: Collection[str]) -> Iterator[Row]:
    """The header is the first line that names a known column; whatever stands above it is a title."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))
    first = ""
    for header_line, line in enumerate(itertools.islice(lines, 30), 1):  # noqa: B007
        first = first or line.strip()
        splits = {
            mark: [column_key(cell) for cell in next(csv.reader([line], delimiter=mark, skipinitialspace=True), [])]
            for mark in ",;\t|"
        }
        if found := [mark for mark, cells in splits.items() if any(cell in columns for cell in cells)]:
            break
    else:
        raise UserError(
            f"{path}, line 1: no header names a known column (the file starts {first[:80]!r}). "
            f"Name one of {', '.join(columns)}, or give the column's name (data.column, or --column)."
        )
    delimiter = max(found, key=lambda mark: len(splits[mark]))
    header = splits[delimiter]
    if repeated := [name for name in header if name in columns and header.count(name) > 1]:
        raise UserError(f"{path}, line {header_line}: two columns are named {repeated[0]}. Rename one.")
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        where = f"{path}, line {header_line + reader.line_num + 1}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise UserError(f"{where}: the row is not valid CSV ({error}). Check its quotes and its size.") from None
        if cells is None:
            return
        if any(cell.strip() for cell in cells[len(header) :]):
            raise UserError(f"{where}: the row has more cells than the header. Quote text that holds {delimiter!r}.")
        if any(cell.strip() for cell in cells) and [column_key(cell) for cell in cells] != header:
            yield where, {name: cell.strip() for name, cell in zip(header, cells)}
