"""The recorder behind --record, which saves finished requests for training. base/data/records.py has the format."""

from __future__ import annotations

import contextlib
import logging
import math
import os
import queue
import secrets
import threading
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock

from ...base.data.records import HEADER, Record, RecordsHeader, records_folder, segments
from ...base.data.row_requests import RowRequest
from ...base.errors import UserError, first_line
from ...base.files import atomic
from ...base.models.source import ModelSource
from ..params import DEFAULTS
from ..request import Delta, Request

logger = logging.getLogger(__name__)
# Records beyond this are dropped, so that a slow disk costs neither memory nor speed.
MAX_QUEUED_TOKENS = 4_000_000
# A full folder has about this many segments. The oldest segment is deleted whole to make room.
SEGMENTS = 32
LOCK_FILE = ".lock"
# This file holds the last --record-max-size, so that a server which is started without that flag deletes no more.
LIMIT_FILE = ".max-size"
DEFAULT_MAX_BYTES = 2**30
SECONDS_BETWEEN_WARNINGS = 60
CLOSING_SECONDS = 10


class _Finished(NamedTuple):
    """A record whose request still lacks the settings that the server filled in."""

    record: Record
    sampling: dict[str, Any]

    @property
    def size(self) -> int:
        """Return its size in tokens. A token takes about as much memory as eight characters."""
        return len(self.record.tokens) + len(self.record.request or "") // 8

    def to_line(self) -> bytes:
        asked = self.record.request
        request = asked and RowRequest.from_json(asked).with_fields(self.sampling).to_json()
        return replace(self.record, request=request).to_line()


def _sampling_in_force(request: Request) -> dict[str, Any]:
    """Return the settings that repeat the reply, whatever the defaults of whoever reads the record."""
    settings = {name: getattr(request.params, name) for name in DEFAULTS}
    if request.params.temperature:
        return settings | {"seed": request.seed}
    return {name: value for name, value in settings.items() if name not in ("top_p", "top_k", "min_p")}


class Recorder:
    """A queue of finished requests and a thread that writes them, so that the engine never waits for the disk."""

    def __init__(self, store: RecordStore) -> None:
        self._store = store
        self._replies: dict[Request, list[int]] = {}
        self._queue: queue.SimpleQueue[_Finished | None] = queue.SimpleQueue()
        self._tokens_put = self._tokens_done = 0  # These need no lock, since only one thread changes each.
        self.lost, self._warned_at, self._loss_lock = 0, -math.inf, threading.Lock()
        self._thread = threading.Thread(target=self._main, name="recorder", daemon=True)
        self._thread.start()

    def observe(self, delta: Delta) -> None:
        self._replies.setdefault(delta.request, []).extend(delta.token_ids)
        if delta.finish_reason is None:
            return
        prompt, reply = delta.request.prompt, self._replies.pop(delta.request)
        if delta.finish_reason not in ("stop", "length") or not reply:
            return
        record = Record(secrets.token_hex(8), time.time(), (*prompt, *reply), len(prompt), delta.request.origin)
        finished = _Finished(record, _sampling_in_force(delta.request))
        if self._tokens_put - self._tokens_done + finished.size > MAX_QUEUED_TOKENS:
            self._lose(1, "the disk is too slow")
            return
        self._tokens_put += finished.size
        self._queue.put(finished)

    def close(self) -> None:
        """Write the queued records, but give up after a while if the disk hangs."""
        self._queue.put(None)
        self._thread.join(CLOSING_SECONDS)

    def _main(self) -> None:
        while True:
            taken = [self._queue.get(), *(self._queue.get() for _ in range(self._queue.qsize()))]
            records = [record for record in taken if record is not None]
            for lines in _in_groups([record.to_line() for record in records], self._store.segment_bytes):
                try:
                    self._store.append(b"".join(lines))
                except (OSError, UserError) as error:
                    self._lose(len(lines), first_line(error))
            self._tokens_done += sum(record.size for record in records)
            if None in taken:  # `close` was called.
                return

    def _lose(self, count: int, cause: str) -> None:
        with self._loss_lock:
            self.lost += count
            if time.monotonic() - self._warned_at < SECONDS_BETWEEN_WARNINGS:
                return
            self._warned_at = time.monotonic()
        logger.warning(
            "warning: %d requests so far were not recorded in %s (%s).", self.lost, self._store.folder, cause
        )


def _in_groups(lines: list[bytes], max_bytes: int) -> Iterator[list[bytes]]:
    """Yield groups of lines of up to `max_bytes` each. A line that is longer than that gets a group of its own."""
    group, size = list[bytes](), 0
    for line in lines:
        if group and size + len(line) > max_bytes:
            yield group
            group, size = [], 0
        group.append(line)
        size += len(line)
    if group:
        yield group


class RecordStore:
    """One server's access to a folder of records, which other servers may share.

    It appends only to segments that it created itself. To make room it deletes the oldest ones, whoever wrote them.
    """

    def __init__(self, folder: Path, max_bytes: int | None, source: ModelSource) -> None:
        """Open the folder, and refuse it if it holds other files or another model's records. No weights are loaded.

        `max_bytes` becomes the folder's limit, for every server that records there. None keeps the limit that it has.
        """
        self.folder, self._given_bytes, self.max_bytes = folder, max_bytes, max_bytes or DEFAULT_MAX_BYTES
        self._header = RecordsHeader(
            secrets.token_hex(8), source.recorded_name, source.fingerprint, source.tokenizer_fingerprint
        )
        self._segment: Path | None = None
        try:
            with self._locked():
                self._claim()
                folder.chmod(0o700)
                if max_bytes is not None:
                    self._write_limit(max_bytes)
                self._read_limit()
        except OSError as error:
            raise UserError(f"cannot record in {folder}: {error.strerror}. Give --record another folder.") from None

    @property
    def segment_bytes(self) -> int:
        return self.max_bytes // SEGMENTS

    def append(self, lines: bytes) -> None:
        """Append all of `lines`. If that fails, none of them are kept."""
        with self._locked():
            self._claim()  # Someone may have emptied the folder since the last call.
            self._read_limit()
            sizes = self._make_room(len(lines))
            if self._segment not in sizes or sizes[self._segment] + len(lines) > self.segment_bytes:
                began = time.strftime("%Y%m%dT%H%M%S", time.gmtime())
                self._segment = self.folder / f"{began}-{secrets.token_hex(4)}.records"
            segment = self._segment
            assert segment is not None
            try:
                with open(segment, "ab", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                    file.write(lines)
            except OSError:
                self._segment = None  # Start a new segment, in case the partial line cannot be removed from this one.
                with contextlib.suppress(OSError):
                    if segment in sizes:
                        os.truncate(segment, sizes[segment])
                    else:
                        segment.unlink()
                raise

    def _locked(self) -> FileLock:
        """Return the lock that servers share so that together they stay within the size limit. Readers take no lock."""
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        # This check comes first, so that a folder that is refused is not left with a lock file in it.
        has_files = any(not name.startswith(".") and name != "lost+found" for name in os.listdir(self.folder))
        if has_files and records_folder(self.folder) is None:
            raise UserError(f"{self.folder} holds files that are not records. Give --record a new or empty folder.")
        return FileLock(self.folder / LOCK_FILE, mode=0o600)

    def _claim(self) -> None:
        """Write the header if the folder has none, and check that the header describes this server's model."""
        if records_folder(self.folder) is None:
            self.folder.chmod(0o700)
            self._header.write(self.folder)
        found = RecordsHeader.read(self.folder)
        if found.tokenizer != self._header.tokenizer or found.has_other_weights(self._header.weights):
            raise UserError(
                f"{self.folder} holds the replies of another model, or of other weights ({found.target}). "
                "Give --record another folder."
            )
        self._header = found

    def _write_limit(self, max_bytes: int) -> None:
        with atomic(self.folder / LIMIT_FILE) as partial:
            partial.write_text(str(max_bytes))
            partial.chmod(0o600)
        if (excess := self._used_bytes() - max_bytes) > 0:
            logger.warning(
                "warning: %s is %d bytes over --record-max-size, so its oldest records will be deleted once a request "
                "is recorded.", self.folder, excess,
            )  # fmt: skip

    def _read_limit(self) -> None:
        """Take the folder's limit. If it has none and is past the default, a larger limit filled it, so refuse it."""
        path = self.folder / LIMIT_FILE
        saved = path.read_bytes().strip() if path.exists() else b""
        if saved.isdigit():
            self.max_bytes = int(saved)
        elif self._given_bytes is not None:  # Someone has emptied the folder.
            self.max_bytes = self._given_bytes
            self._write_limit(self._given_bytes)
        elif (used := self._used_bytes()) > DEFAULT_MAX_BYTES:
            raise UserError(
                f"{self.folder} holds {used} bytes of records, and the default limit of {DEFAULT_MAX_BYTES} would "
                f"delete the oldest. Set the limit, such as --record-max-size {math.ceil(2 * used / 2**30)}G."
            )

    def _used_bytes(self) -> int:
        return sum(segment.stat().st_size for segment in segments(self.folder))

    def _make_room(self, needed: int) -> dict[Path | None, int]:
        """Delete the oldest segments until `needed` more bytes fit, and return the size of each remaining segment."""
        other_bytes = (self.folder / HEADER).stat().st_size + len(str(self.max_bytes))  # with the limit's file
        room = self.max_bytes - other_bytes - needed
        if room < 0:
            raise UserError("a request is larger than --record-max-size")
        stats = {segment: segment.stat() for segment in segments(self.folder)}
        sizes: dict[Path | None, int] = {segment: stat.st_size for segment, stat in stats.items()}
        used = sum(sizes.values())
        for segment in sorted(stats, key=lambda segment: stats[segment].st_mtime_ns):
            if used <= room:
                break
            segment.unlink(missing_ok=True)
            used -= sizes.pop(segment)
        return sizes
