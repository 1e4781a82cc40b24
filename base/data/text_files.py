"""Users' text files, opened so that every error can name its line."""

from __future__ import annotations

import gzip
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from ..errors import UserError

MAX_ROW_CHARS = 2_000_000
Row = tuple[str, Any]  # where it was found, and its value
_UNDECODED = re.compile("[\udc80-\udcff\0]")  # what `surrogateescape` makes of bad bytes, and the NUL of binary files


def column_key(name: Any) -> str:
    return str(name).strip().lower()


def open_text(path: Path) -> IO[str]:
    """UTF-8, UTF-16 or UTF-32, with or without a byte order mark. Bad bytes are left for `check_text` to locate."""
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
    """Joined files leave byte order marks at the start of a line, and DOS tools a Ctrl-Z at the end."""
    number = 0
    while line := file.readline(MAX_ROW_CHARS + 1):
        number += 1
        check_row_size(f"{path}, line {number}", len(line))
        check_text(path, number, line)
        yield line.lstrip("\ufeff").rstrip("\x1a")
