"""The rows of a CSV or TSV file, as spreadsheets save them."""

from __future__ import annotations

import csv
import itertools
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from ..errors import UserError
from .logs import is_log_header
from .text_files import MAX_ROW_CHARS, Row, column_key

_DELIMITERS = ",;\t|"
_MAX_HEADER_LINE = 30


@dataclass(frozen=True)
class _Header:
    line: int
    delimiter: str
    names: list[str]


def table_rows(path: Path, lines: Iterator[str], columns: Collection[str]) -> Iterator[Row]:
    """The header is the first line that names one of `columns`, or a log's; whatever stands above it is a title."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))
    header = _find_header(path, lines, columns)
    if repeated := [name for name in header.names if name in columns and header.names.count(name) > 1]:
        raise UserError(f"{path}, line {header.line}: two columns are named {repeated[0]}. Rename one.")
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True, strict=True)
    while True:
        where = f"{path}, line {header.line + reader.line_num + 1}"
        try:
            cells = [cell.strip() for cell in next(reader)]
        except StopIteration:
            return
        except csv.Error as error:
            raise UserError(f"{where}: the row is not valid CSV ({error}). Check its quotes and its size.") from None
        if any(cells[len(header.names) :]):
            raise UserError(
                f"{where}: the row has more cells than the header. Quote text that holds {header.delimiter!r}."
            )
        repeats_header = [column_key(cell) for cell in cells] == header.names
        if any(cells) and not repeats_header:
            yield where, dict(zip(header.names, cells))


def _find_header(path: Path, lines: Iterator[str], columns: Collection[str]) -> _Header:
    """Of the delimiters that reveal a known column, the one that gives the most cells wins."""
    start = ""
    for number, line in enumerate(itertools.islice(lines, _MAX_HEADER_LINE), 1):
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
