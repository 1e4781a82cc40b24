"""Divides the rows of one text among any number of jobs, which share nothing but its folder.

    .work/jobs/JOB                   is touched every few seconds while the job lives
    .work/000003/3072.0.journal      the first claim on the rows from 3072 on: its job's name, and then their replies
    .work/000003/3072.1.journal      the claim of a job that took those rows over
    .work/000003/3072.arrow          their examples. Once all those of shard 3 are here, they are joined.

This needs only what NFS and Lustre provide: a claim is created exclusively, each file has one writer, and times are
compared by the file system's clock. A job that is wrongly taken for dead causes double work, but never wrong text.
"""

from __future__ import annotations

import contextlib
import hashlib
import math
import os
import platform
import secrets
import shutil
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
from filelock import FileLock

from .shards import read_shard, save_shard, shard_path, shard_samples
from .stored_replies import JOURNAL
from .text_folders import WORK

ROWS_PER_CLAIM = 16
FEWEST_CLAIMS = 4  # Smaller texts have smaller claims, so that they too can be divided.
HEARTBEAT_SECONDS = 5.0
SILENT_SECONDS = 60.0  # After this long without a heartbeat, a job's rows are taken over.


class Claim(NamedTuple):
    shard: int
    samples: range
    journal: Path
    earlier_journals: list[Path]  # those of the dead jobs that had these rows


class RowClaims:
    """One job's part in a text. It holds its claims until its `with` block ends."""

    def __init__(self, folder: Path, size: int, shard_size: int, save: Callable[[Path, pa.Table], None]) -> None:
        """`save` writes a finished shard."""
        self._folder, self._size, self._shard_size, self._save = folder, size, shard_size, save
        self._rows_per_claim = min(ROWS_PER_CLAIM, math.ceil(size / FEWEST_CLAIMS))
        self._jobs, self._name = folder / WORK / "jobs", f"{_machine()}-{secrets.token_hex(8)}"
        self._lock, self._has_ended = self._lock_of(self._name), threading.Event()
        self._heartbeat = threading.Thread(target=self._beat, name="heartbeat", daemon=True)

    def __enter__(self) -> RowClaims:
        with contextlib.suppress(FileNotFoundError):  # Another job has just finished the text.
            self._jobs.mkdir(parents=True, exist_ok=True)
            (self._jobs / self._name).touch()
        with contextlib.suppress(OSError, NotImplementedError):  # Some network file systems have no locks.
            self._lock.acquire()
        self._heartbeat.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._has_ended.set()
        self._heartbeat.join()
        with contextlib.suppress(OSError):
            (self._jobs / self._name).unlink()
        self._lock.release(force=True)

    def _beat(self) -> None:
        while not self._has_ended.wait(HEARTBEAT_SECONDS):
            with contextlib.suppress(OSError):
                (self._jobs / self._name).touch()

    def _lock_of(self, job: str) -> FileLock:
        return FileLock(self._jobs / f"{job}.lock", blocking=False)

    def unsaved(self, shards: list[int]) -> list[int]:
        names = set(os.listdir(self._folder))  # Unlike `exists`, this makes an NFS client ask the server.
        return [shard for shard in shards if shard_path(self._folder, shard).name not in names]

    def claim_in(self, shard: int) -> Iterator[Claim]:
        """Claim the shard's rows that no living job holds, in order, and each only when it is asked for."""
        names = self._names(shard)
        for samples in self._blocks(shard):
            if self._part(shard, samples).name in names:
                continue
            earlier = list[Path]()
            while (journal := self._work(shard) / f"{samples.start}.{len(earlier)}{JOURNAL}").name in names:
                earlier.append(journal)
            if earlier and self._is_held(earlier[-1]):
                continue
            is_ours = self._create(journal)
            if not self.unsaved([shard]):  # Its claims were removed when it was saved.
                shutil.rmtree(self._work(shard), ignore_errors=True)
                return
            if is_ours and not self._part(shard, samples).exists():
                yield Claim(shard, samples, journal, earlier)
            names = self._names(shard)
        self._join_parts(shard)  # The job that finished its last rows may have been killed before it did so.

    def finish(self, claim: Claim, examples: pa.Table) -> None:
        with contextlib.suppress(FileNotFoundError):  # A job that took these rows over has saved their shard.
            save_shard(self._part(claim.shard, claim.samples), examples)
        self._join_parts(claim.shard)

    def _join_parts(self, shard: int) -> None:
        names, blocks = self._names(shard), self._blocks(shard)
        if any(self._part(shard, samples).name not in names for samples in blocks):
            return
        try:
            parts = [read_shard(self._part(shard, samples), samples) for samples in blocks]
        except OSError:
            if self.unsaved([shard]):
                raise
            return
        if self.unsaved([shard]):  # Otherwise another job has saved it, and a run may be reading it.
            self._save(shard_path(self._folder, shard), pa.concat_tables(parts))
        shutil.rmtree(self._work(shard), ignore_errors=True)

    def _create(self, journal: Path) -> bool:
        try:
            journal.parent.mkdir(parents=True, exist_ok=True)
            with journal.open("x") as file:
                file.write(self._name)
        except (FileExistsError, FileNotFoundError):
            return False
        return True

    def _is_held(self, journal: Path) -> bool:
        try:
            with journal.open("rb") as file:
                job = file.readline().strip().decode(errors="replace")
            if job.startswith(_machine()) and self._has_lost_its_lock(job):
                return False
            last_sign = _modified(self._jobs / job if job else journal)  # Its job may not have written its name yet.
            (self._jobs / self._name).touch()
            return _modified(self._jobs / self._name) - last_sign < SILENT_SECONDS
        except OSError:  # The job has ended, or the shard has been saved.
            return False

    def _has_lost_its_lock(self, job: str) -> bool:
        """A lock ends with its process. Only this machine's locks tell, since a mount may keep them local."""
        with contextlib.suppress(OSError, NotImplementedError), self._lock_of(job):
            return True
        return False

    def _blocks(self, shard: int) -> list[range]:
        samples, step = shard_samples(shard, self._size, self._shard_size), self._rows_per_claim
        return [samples[start : start + step] for start in range(0, len(samples), step)]

    def _work(self, shard: int) -> Path:
        return self._folder / WORK / f"{shard:06}"

    def _part(self, shard: int, samples: range) -> Path:
        return self._work(shard) / f"{samples.start}.arrow"

    def _names(self, shard: int) -> set[str]:
        with contextlib.suppress(OSError):
            return set(os.listdir(self._work(shard)))
        return set()


def _machine() -> str:
    """Identify this machine. Containers on different machines may have the same host name."""
    boot = Path("/proc/sys/kernel/random/boot_id")
    return hashlib.sha256(platform.node().encode() + (boot.read_bytes() if boot.exists() else b"")).hexdigest()[:12]


def _modified(path: Path) -> float:
    with path.open("rb") as file:  # Opening a file makes an NFS client refresh its attributes.
        return os.fstat(file.fileno()).st_mtime
