"""--record: keeping finished requests to train on. base/data/records.py has the format."""

from __future__ import annotations

import contextlib
import fcntl
import logging
import math
import os
import queue
import secrets
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from ...base.data.records import HEADER, Record, RecordsHeader, records_folder, segments
from ...base.errors import UserError, first_line
from ...base.models.source import ModelSource
from ..request import Delta, Request

logger = logging.getLogger(__name__)
MAX_QUEUED_TOKENS = 4_000_000  # past that, a slow disk costs records rather than memory or speed
SEGMENTS = 32  # of a full folder: making room deletes about this share of it
SECONDS_BETWEEN_WARNINGS = 60
CLOSING_SECONDS = 10


class Recorder:
    """The engine's thread calls `observe`, which never waits. A thread of the recorder's own does all the writing."""

    def __init__(self, store: RecordStore) -> None:
        self._store = store
        self._replies: dict[Request, list[int]] = {}
        self._queue: queue.SimpleQueue[Record | None] = queue.SimpleQueue()
        self._tokens_put = self._tokens_done = 0  # each has one thread that writes it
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
        if self._tokens_put - self._tokens_done + len(prompt) + len(reply) > MAX_QUEUED_TOKENS:
            self._lose(1, "the disk is too slow")
            return
        self._tokens_put += len(prompt) + len(reply)
        self._queue.put(Record(secrets.token_hex(8), time.time(), (*prompt, *reply), len(prompt)))

    def close(self) -> None:
        """Write what is queued, unless the disk hangs."""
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
            self._tokens_done += sum(len(record.tokens) for record in records)
            if len(records) < len(taken):
                return

    def _lose(self, count: int, cause: str) -> None:
        with self._loss_lock:
            self.lost += count
            if time.monotonic() - self._warned_at < SECONDS_BETWEEN_WARNINGS:
                return
            self._warned_at = time.monotonic()
        logger.warning("warning: not recorded in %s: %d requests so far (%s).", self._store.folder, self.lost, cause)


def _in_groups(lines: list[bytes], most_bytes: int) -> Iterator[list[bytes]]:
    """A longer line is a group of its own."""
    group, size = list[bytes](), 0
    for line in lines:
        if group and size + len(line) > most_bytes:
            yield group
            group, size = [], 0
        group.append(line)
        size += len(line)
    if group:
        yield group


class RecordStore:
    """One server's share of a folder. It appends only to segments that it began, and deletes anyone's oldest."""

    def __init__(self, folder: Path, max_bytes: int, source: ModelSource) -> None:
        """Refuses a folder that holds other files or another model's records. Needs none of the weights in memory."""
        self.folder, self._max_bytes, self.segment_bytes = folder, max_bytes, max_bytes // SEGMENTS
        self._header = RecordsHeader(
            secrets.token_hex(8), source.recorded_name, source.fingerprint, source.tokenizer_fingerprint
        )
        self._segment: Path | None = None
        try:
            with self._locked():
                self._claim()
                folder.chmod(0o700)
        except OSError as error:
            raise UserError(f"cannot record in {folder}: {error.strerror}. Give --record another folder.") from None

    def append(self, lines: bytes) -> None:
        """All of `lines`, or none."""
        with self._locked():
            self._claim()  # someone may have emptied the folder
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
                self._segment = None  # nothing may follow half a line, should it stay
                with contextlib.suppress(OSError):
                    os.truncate(segment, sizes[segment]) if segment in sizes else segment.unlink()
                raise

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """Against other servers, so that together they keep to the cap. Readers take no lock."""
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        descriptor = os.open(self.folder, os.O_RDONLY)
        try:
            with contextlib.suppress(OSError):  # some network file systems have no locks
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            os.close(descriptor)

    def _claim(self) -> None:
        if records_folder(self.folder) is None:
            if any(not name.startswith(".") and name != "lost+found" for name in os.listdir(self.folder)):
                raise UserError(f"{self.folder} holds other files than records. Give --record a new or empty folder.")
            self.folder.chmod(0o700)
            self._header.write(self.folder)
        found = RecordsHeader.read(self.folder)
        if found.tokenizer != self._header.tokenizer or found.has_other_weights(self._header.weights):
            raise UserError(
                f"{self.folder} holds the replies of another model, or of other weights ({found.target}). "
                "Give --record another folder."
            )
        self._header = found

    def _make_room(self, needed: int) -> dict[Path | None, int]:
        """Returns the size of each segment that stays."""
        room = self._max_bytes - (self.folder / HEADER).stat().st_size - needed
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
