"""Finds the replies that the target has already generated, in finished shards and in the journals of unfinished ones.

For one target, a reply is identified by its prompt's tokens and its sampling settings, and by nothing else.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import math
import sqlite3
from array import array
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ...base.data.row_requests import SAMPLING_FIELDS, RowRequest
from ...base.errors import UserError
from .examples import REPLY
from .generation import NO_REQUESTS, Keep, OwnRequests, ReplyOrder, TextGenerator
from .self_prompts import SELF_PROMPT_SETTINGS
from .shards import read_shard, shard_path, shard_samples
from .text_folders import WORK, TextVersion

JOURNAL = ".journal"
_UNKNOWN_SEED = -1  # No order has this seed, so a reply is then found only if it needs none.
Entries = Iterable[tuple[str, Any]]  # They are pairs of a key and its tokens.


def sample_seed(recipe_seed: int, sample: int) -> int:
    return recipe_seed << 32 | sample


def reply_key(order: ReplyOrder) -> str:
    """Hash what decides a reply. That leaves out a greedy reply's seed, and defaults that the row overrides."""
    fields = order.request.fields if order.request else {}
    temperature = fields.get("temperature") if fields.keys() & SAMPLING_FIELDS else order.temperature
    seed = order.seed if temperature != 0 and fields.get("seed") is None else None
    most, least = fields.get("max_tokens"), fields.get("min_tokens")
    limit = most if isinstance(most, int) else max(order.limit, least if isinstance(least, int) else 0)
    limit = min(limit, order.room or limit)
    settings = _hash(limit, temperature, seed, order.request and order.request.to_json())
    return hashlib.sha256(settings.encode() + np.asarray(order.prompt, np.int32).tobytes()).hexdigest()[:32]


def _exact_key(prompt: list[int], seed: int, limit: int, temperature: float, request: str | None) -> str:
    """Hash all of an order. This is the key in the journal of timed samples, and in those of earlier releases."""
    return _hash(prompt, seed, limit, temperature, *([request] if request else []))


def _self_prompt_key(settings: dict[str, Any], sample: int) -> str:
    names = ("chat_template", "chat_template_kwargs", "max_length", "seed", *SELF_PROMPT_SETTINGS)
    return _hash(sample, *map(settings.get, names))


def _hash(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:32]


def read_journal(path: Path) -> Iterator[tuple[str, list[int]]]:
    """Yield a journal's replies. Each line holds the key and the tokens of one."""
    with contextlib.suppress(FileNotFoundError, PermissionError), path.open("rb") as file:
        for line in file:
            with contextlib.suppress(ValueError, TypeError):  # A kill or a full disk may have cut the line short.
                key, reply = json.loads(line)
                yield key, reply


def append_to_journal(path: Path, key: str, reply: list[int]) -> None:
    with path.open("ab") as file:  # The line break comes first, to end any line that was cut short.
        file.write(b"\n" + json.dumps([key, reply]).encode())


class StoredReplies:
    """An index of replies. It is a temporary database, so it takes little memory however many there are."""

    def __init__(self, versions: Collection[TextVersion], own_folder: Path, timing_journal: Path) -> None:
        """Index the shards of other `versions` of the text, and all journals, including those of `own_folder`."""
        self._database = sqlite3.connect("")
        self._database.execute("CREATE TABLE replies (key TEXT PRIMARY KEY, tokens BLOB)")
        self.is_empty, self._has_exact_keys = True, False
        for version in versions:
            self._add(_entries_in_shards(version))
        for folder in (own_folder, *(version.folder for version in versions)):
            with contextlib.suppress(FileNotFoundError):  # Its jobs may be finishing it.
                self.add_journals(folder.glob(f"{WORK}/*/*{JOURNAL}"))
            for journal in (*folder.glob(f"*{JOURNAL}"), timing_journal):
                self._has_exact_keys |= journal.exists()
                self.add_journals([journal])

    def close(self) -> None:
        self._database.close()

    def add_journals(self, paths: Iterable[Path]) -> None:
        for path in paths:
            self._add(read_journal(path))

    def _add(self, entries: Entries) -> None:
        rows = ((key, np.asarray(tokens, np.int32).tobytes()) for key, tokens in entries)
        try:
            self._database.executemany("INSERT OR IGNORE INTO replies VALUES (?, ?)", rows)
        except sqlite3.OperationalError as error:
            raise UserError(
                f"the stored replies cannot be indexed ({error}). Set TMPDIR to a folder with room."
            ) from error
        self.is_empty = not self._database.total_changes

    def _get(self, key: str) -> list[int] | None:
        found = self._database.execute("SELECT tokens FROM replies WHERE key = ?", [key]).fetchone()
        return None if found is None else array("i", found[0]).tolist()

    def find(self, order: ReplyOrder) -> list[int] | None:
        reply = None if self.is_empty else self._get(reply_key(order))
        if reply is None and self._has_exact_keys:
            request = order.request.to_json() if order.request else None
            return self._get(_exact_key(order.prompt, order.seed, order.limit, order.temperature, request))
        return reply

    def self_prompt(self, settings: dict[str, Any], sample: int) -> list[int] | None:
        """Return the rendered prompt that the target generated for a sample, if a shard has it."""
        return None if self.is_empty else self._get(_self_prompt_key(settings, sample))


def _entries_in_shards(version: TextVersion) -> Entries:
    """Yield each reply under the key of the order that led to it, and each prompt that the target generated."""
    settings = version.manifest
    size, shard_size = settings["size"], settings["shard_size"]
    for index in range(math.ceil(size / shard_size)):
        try:
            table = read_shard(shard_path(version.folder, index), shard_samples(index, size, shard_size))
        except (OSError, UserError):  # It is unfinished or damaged, and its replies are then generated.
            continue
        columns = [table["tokens"].to_numpy(), table["marks"].to_numpy()]
        for tokens, marks, request, sample in zip(*columns, table["request"].to_pylist(), table["sample"].to_pylist()):
            seed = _UNKNOWN_SEED if sample is None else sample_seed(settings["seed"], sample)
            own = RowRequest.from_json(request) if request else None
            edges = np.flatnonzero(np.diff(marks == REPLY, prepend=False, append=False)).tolist()
            for start, end in zip(edges[::2], edges[1::2]):
                room = settings["max_length"] - start
                limit = min(settings["max_new_tokens"], room)
                order = ReplyOrder(tokens[:start], seed, limit, settings["temperature"], own, room)
                yield reply_key(order), tokens[start:end]
            if edges and sample is not None and SELF_PROMPT_SETTINGS[0] in settings:
                yield _self_prompt_key(settings, sample), tokens[: edges[0]]


class TimingJournal:
    """Keeps the replies that are generated to time the target, until the text that takes them over is finished."""

    def __init__(self, path: Path | None) -> None:
        self.path, self.writable = path, True
        self._replies = dict(read_journal(path)) if path else {}

    def around(self, generator: TextGenerator) -> TextGenerator:
        """Wrap `generator` so that it is asked only for the replies that the journal lacks, and record those."""

        def generate(
            prompts: list[list[int]],
            seeds: list[int],
            limits: list[int],
            *,
            temperature: float,
            tick: Callable[[], Any],
            keep: Keep | None = None,
            own: OwnRequests = NO_REQUESTS,
        ) -> list[list[int]]:
            keys = [
                _exact_key(prompt, seed, limit, temperature, own[index].settings if index in own else None)
                for index, (prompt, seed, limit) in enumerate(zip(prompts, seeds, limits))
            ]
            missing = [index for index, key in enumerate(keys) if key not in self._replies]

            def hand_over(index: int) -> None:
                if keep:
                    keep(index, self._replies[keys[index]])
                tick()

            def record(position: int, reply: list[int]) -> None:
                key = keys[missing[position]]
                self._replies[key] = reply
                if self.path and self.writable:
                    append_to_journal(self.path, key, reply)
                hand_over(missing[position])

            for index in sorted(set(range(len(keys))) - set(missing)):
                hand_over(index)
            if missing:
                generator(
                    [prompts[index] for index in missing],
                    [seeds[index] for index in missing],
                    [limits[index] for index in missing],
                    temperature=temperature,
                    tick=lambda: None,
                    keep=record,
                    own={position: own[index] for position, index in enumerate(missing) if index in own},
                )
            return [self._replies[key] for key in keys]

        return generate
