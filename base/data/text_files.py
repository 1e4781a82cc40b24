"""Reads users' text files line by line or as CSV and TSV tables, in such a way that every error names its line."""

from __future__ import annotations

import csv
import gzip
import io
import itertools
import json
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from ..errors import UserError
from .logs import is_log_header
from .rows import Row, column_key

MAX_ROW_CHARS = 2_000_000
# This matches what `surrogateescape` turns invalid bytes into, and the NUL that marks a binary file.
_UNDECODED = re.compile("[\udc80-\udcff\0]")
_DELIMITERS = ",;\t|"
_MAX_HEADER_LINE = 30
_FENCE = re.compile(r"\s*+(?:```+|~~~)\s*+\w*\s*")


def open_text(path: Path) -> IO[str]:
    """Open a file in UTF-8, UTF-16 or UTF-32. Invalid bytes are kept, so that `check_text` can name their line."""
    binary: Any = gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")  # noqa: SIM115
    return io.TextIOWrapper(binary, json.detect_encoding(binary.peek(4)[:4]), errors="surrogateescape")


def check_text(path: Path, first_line: int, text: str) -> None:
    if bad := _UNDECODED.search(text):
        line = first_line + text.count("\n", 0, bad.start())
        raise UserError(f"{path}, line {line}: the text is not UTF-8 or UTF-16. Save the file as UTF-8.")


def check_row_size(where: str, size: int) -> None:
    if size > MAX_ROW_CHARS:
        raise UserError(
            f"{where}: the row is longer than the limit of {MAX_ROW_CHARS:,} characters. Split or remove it."
        )


def read_lines(path: Path, file: IO[str]) -> Iterator[str]:
    """Yield the lines, without the byte order marks of concatenated files or the final Ctrl-Z of DOS tools."""
    number = 0
    while line := file.readline(MAX_ROW_CHARS + 1):
        number += 1
        check_row_size(f"{path}, line {number}", len(line))
        check_text(path, number, line)
        yield line.lstrip("\ufeff").rstrip("\x1a")


def line_rows(path: Path, lines: Iterator[str]) -> Iterator[Row]:
    """Yield each line that is not blank."""
    for number, line in enumerate(lines, 1):
        _check_not_a_fence(f"{path}, line {number}", line)
        if line.strip():
            yield f"{path}, line {number}", line.strip()


def _check_not_a_fence(where: str, line: str) -> None:
    if _FENCE.fullmatch(line):
        raise UserError(f"{where}: this line is a Markdown code fence. Remove the fences and any text around them.")


@dataclass(frozen=True)
class _Header:
    line: int
    delimiter: str
    names: list[str]


def table_rows(path: Path, lines: Iterator[str], columns: Collection[str]) -> Iterator[Row]:
    """Yield a table's rows. Its header is the first line that names one of `columns`, or the columns of a log."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))
    header = _find_header(path, lines, columns)
    if repeated := [name for name in header.names if name in columns and header.names.count(name) > 1]:
        raise UserError(f"{path}, line {header.line}: two columns are named {repeated[0]}. Rename one.")
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True, strict=True)
    while True:
        where = f"{path}, line {header.line + reader.line_num + 1}"
        try:
            stored = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            raise UserError(f"{where}: the row is not valid CSV ({error}). Check its quotes and its size.") from None
        cells = [cell.strip() for cell in stored]
        if any(cells[len(header.names) :]):
            raise UserError(
                f"{where}: the row has more cells than the header. Quote text that contains {header.delimiter!r}."
            )
        if len(cells) == 1:
            _check_not_a_fence(where, cells[0])
        repeats_header = [column_key(cell) for cell in cells] == header.names
        if any(cells) and not repeats_header:
            exact = {name: cell for name, cell in zip(header.names, stored) if name == "stop"}  # It may be "\n".
            yield where, dict(zip(header.names, cells)) | exact


def _find_header(path: Path, lines: Iterator[str], columns: Collection[str]) -> _Header:
    """Skip any title lines. Of the delimiters that reveal a known column, choose the one that gives most cells."""
    start = ""
    for number, line in enumerate(itertools.islice(lines, _MAX_HEADER_LINE), 1):
        _check_not_a_fence(f"{path}, line {number}", line)
        start = start or line.strip()
        readings = [_Header(number, delimiter, _column_keys(line, delimiter)) for delimiter in _DELIMITERS]
        headers = [reading for reading in readings if any(name in columns for name in reading.names)]
        if headers := headers or [reading for reading in readings if is_log_header(reading.names)]:
            return max(headers, key=lambda header: len(header.names))
    raise UserError(
        f"{path}, line 1: no header names a known column (the file starts {start[:80]!r}). "
        f"Name one of {', '.join(columns)}, or give the column's name (data.column, or --column)."
    )


def _column_keys(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    return [column_key(cell) for cell in cells]
