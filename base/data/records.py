"""The format of the folder that `serve-head --record` writes. It can be read while servers add and delete files.

    records.json                       the format's version, the target and its tokenizer
    20261226T101500-1a2b3c4d.records   a segment, which one server appends to

A segment has one line per finished request:

    {"id": "9f8e", "time": 1798280100.25, "tokens": [1, 50, 2], "reply_start": 1, "request": {"fields": {"seed": 7}}}

`request` is a `RowRequest`. Lines that earlier releases wrote lack it, and those releases ignore it.
"""

from __future__ import annotations

import json
import re
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from ..errors import UserError
from ..files import read_json, write_json
from .folders import DEFAULT_SPLIT
from .row_requests import RowRequest
from .rows import Dropped

FORMAT, FORMAT_VERSION = "drafthead-records", 1
HEADER = "records.json"
SEGMENT = re.compile(r"\d{8}T\d{6}-[0-9a-f]{8}\.records")  # Any other file in the folder is the user's.


@dataclass(frozen=True, slots=True)
class Record:
    id: str
    time: float  # when the reply ended, in Unix seconds
    tokens: Sequence[int]  # the prompt followed by the reply, including any final EOS
    reply_start: int
    request: str | None = None  # a RowRequest, kept as JSON since that takes less memory

    def to_line(self) -> bytes:
        fields = {"id": self.id, "time": self.time, "tokens": list(self.tokens), "reply_start": self.reply_start}
        if self.request:
            fields["request"] = json.loads(self.request)
        return json.dumps(fields, separators=(",", ":")).encode() + b"\n"

    @classmethod
    def from_line(cls, line: bytes) -> Record | None:
        """Parse a line of a segment, or return None if it is damaged."""
        try:
            fields = json.loads(line)
            tokens = array("I", fields["tokens"])
            request = RowRequest.from_json(json.dumps(fields["request"])).to_json() if "request" in fields else None
            record = cls(str(fields["id"]), float(fields["time"]), tokens, fields["reply_start"], request)
        except (ValueError, TypeError, LookupError, OverflowError, RecursionError):
            return None
        return record if type(record.reply_start) is int and 0 < record.reply_start < len(record.tokens) else None


@dataclass(frozen=True)
class RecordsHeader:
    id: str  # identifies this folder, wherever it is moved
    target: str
    weights: str | None  # the target's fingerprint
    tokenizer: str  # the tokenizer's fingerprint

    @classmethod
    def read(cls, folder: Path) -> RecordsHeader:
        path = folder / HEADER
        saved = read_json(path)
        if (version := saved.get("format_version")) != FORMAT_VERSION:
            raise UserError(f"{path} has format version {version!r:.20}, not {FORMAT_VERSION}. Upgrade drafthead.")
        if not all(isinstance(saved.get(name), str) for name in ("id", "target", "tokenizer")):
            raise UserError(f"{path} is damaged: it lacks the folder's id, target or tokenizer. Restore it.")
        return cls(saved["id"], saved["target"], saved.get("weights"), saved["tokenizer"])

    def write(self, folder: Path) -> None:
        write_json(folder / HEADER, {"format": FORMAT, "format_version": FORMAT_VERSION, **asdict(self)})
        (folder / HEADER).chmod(0o600)

    def check_tokenizer(self, fingerprint: str) -> None:
        if fingerprint != self.tokenizer:
            raise UserError(
                f"the records hold token ids of {self.target}, and this target has another tokenizer. "
                "Use that target, or another folder of records."
            )

    def has_other_weights(self, fingerprint: str | None) -> bool:
        """Compare two fingerprints, ignoring the quantization that follows the + in each."""
        return str(self.weights).partition("+")[0] != str(fingerprint).partition("+")[0]


def records_folder(name: str | Path | None) -> Path | None:
    """Return `name` as a path if it holds a server's records. A dataset's own records.json does not count."""
    if name is None or not (folder := Path(name).expanduser()).is_dir():
        return None
    if segments(folder):
        return folder
    if not (folder / HEADER).is_file():
        return None
    with (folder / HEADER).open("rb") as file:
        return folder if f'"{FORMAT}"'.encode() in file.read(256) else None


def check_no_selection(folder: Path, column: str | None, split: str, subset: str | None) -> None:
    if column is not None or subset is not None or split != DEFAULT_SPLIT:
        raise UserError(f"{folder} holds a server's records, which have no column, split or subset. Leave that out.")


def segments(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if SEGMENT.fullmatch(path.name))


def read_records(folder: Path, dropped: Dropped) -> Iterator[tuple[str, Record]]:
    """Yield each record with its file and line. Records from different servers are not ordered by time."""
    for segment in segments(folder):
        try:
            file = segment.open("rb")
        except FileNotFoundError:  # A server has just deleted it to make room.
            continue
        with file:
            for number, line in enumerate(file, 1):
                if not line.endswith(b"\n"):  # The line is still being written, or its server was killed.
                    break
                where = f"{segment}, line {number}"
                if record := Record.from_line(line):
                    yield where, record
                else:
                    dropped.note("that are damaged", where)
