"""Reads the rows of a JSON Lines file or of one JSON array, without loading the whole file.

The standard library parses each row, but we step from row to row ourselves, because the streaming libraries refuse
files that users have: rows that span several lines, NaN, trailing commas, or half of a surrogate pair.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from ..errors import UserError
from .rows import Row
from .text_files import MAX_ROW_CHARS, check_row_size, check_text

_DECODER = json.JSONDecoder(strict=False)  # allows raw tabs and line breaks in strings
_SPACE = re.compile(r"[\s\ufeff\x1a]+")
_LIST_OF_MESSAGES = re.compile(r'\[\s*{\s*"(role|from|content)"')


def json_rows(path: Path, file: IO[str], is_json_lines: bool) -> Iterator[Row]:
    """Yield the rows. A leading `[` opens an array of rows, except in JSON Lines whose rows are lists of messages."""
    cursor = _Cursor(path, file)
    in_array = cursor.peek() == "[" and not (is_json_lines and cursor.is_at(_LIST_OF_MESSAGES))
    if in_array:
        cursor.advance(1)
    while character := cursor.peek():
        if character == ",":
            cursor.advance(1)
        elif character == "]" and in_array:
            cursor.advance(1)
            in_array = False
        else:
            where = cursor.where
            yield where, cursor.take_value()
    if in_array:
        raise UserError(f"{cursor.where}: the file ends before its closing ]. It may be cut short.")


class _Cursor:
    """A position in a file. After `peek`, the buffer holds the whole next row, unless that row exceeds the limit."""

    def __init__(self, path: Path, file: IO[str]) -> None:
        self._path, self._file = path, file
        self._text, self._offset, self._line = "", 0, 1
        self._file_ended = False

    @property
    def where(self) -> str:
        return f"{self._path}, line {self._line}"

    def peek(self) -> str:
        """Skip whitespace and return the next character, or an empty string at the end of the file."""
        self._read_ahead()
        while space := _SPACE.match(self._text, self._offset):
            self.advance(space.end() - self._offset)
            self._read_ahead()
        return self._text[self._offset : self._offset + 1]

    def is_at(self, pattern: re.Pattern[str]) -> bool:
        return pattern.match(self._text, self._offset) is not None

    def advance(self, count: int) -> None:
        self._line += self._text.count("\n", self._offset, self._offset + count)
        self._offset += count

    def take_value(self) -> Any:
        try:
            value, end = _DECODER.raw_decode(self._text, self._offset)
        except json.JSONDecodeError as error:
            # A row that exceeds the limit is only partly in the buffer, so it also fails to parse.
            reached = len(self._text) if error.msg.startswith("Unterminated") else error.pos
            check_row_size(self.where, reached - self._offset)
            raise UserError(f"{self.where}: the row is not valid JSON ({error.msg}). Repair or remove it.") from None
        except (ValueError, RecursionError):
            raise UserError(f"{self.where}: the row is nested too deeply or holds a huge number.") from None
        check_row_size(self.where, end - self._offset)
        self.advance(end - self._offset)
        return value

    def _read_ahead(self) -> None:
        while not self._file_ended and len(self._text) - self._offset <= MAX_ROW_CHARS:
            unread, more = self._text[self._offset :], self._file.read(MAX_ROW_CHARS + 1)
            check_text(self._path, self._line + unread.count("\n"), more)
            self._text, self._offset, self._file_ended = unread + more, 0, not more
