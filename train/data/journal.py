"""The replies of a shard that is not finished yet, so that stopping a run loses none of them."""

from __future__ import annotations

import contextlib
import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .generation import Keep, Writer


class Journal:
    """A file beside the shard, with a line a reply: [a hash of what was asked, the tokens].

    Lines are only ever appended, each in one write, so runs that share a cache can share it too.
    """

    def __init__(self, shard: Path, writable: bool = True) -> None:
        self.path, self._writable = shard.with_suffix(".journal"), writable
        self._replies: dict[str, list[int]] = {}
        with contextlib.suppress(FileNotFoundError), self.path.open("rb") as file:
            for line in file:
                with contextlib.suppress(ValueError, TypeError):  # a line that a kill or a full disk cut short
                    request, reply = json.loads(line)
                    self._replies[request] = reply

    def around(self, writer: Writer) -> Writer:
        """A writer that asks `writer` only for the replies that the journal lacks, and records those."""

        def write(
            prompts: list[list[int]],
            seeds: list[int],
            limits: list[int],
            *,
            temperature: float,
            tick: Callable[[], Any],
            keep: Keep | None = None,
        ) -> list[list[int]]:
            requests = [_hash(*asked, temperature) for asked in zip(prompts, seeds, limits)]
            lacking = [index for index, request in enumerate(requests) if request not in self._replies]
            for _ in range(len(requests) - len(lacking)):
                tick()
            if lacking:
                writer(
                    [prompts[index] for index in lacking],
                    [seeds[index] for index in lacking],
                    [limits[index] for index in lacking],
                    temperature=temperature,
                    tick=tick,
                    keep=lambda place, reply: self._record(requests[lacking[place]], reply),
                )
            replies = [self._replies[request] for request in requests]
            if keep:
                for index, reply in enumerate(replies):
                    keep(index, reply)
            return replies

        return write

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)

    def _record(self, request: str, reply: list[int]) -> None:
        self._replies[request] = reply
        if self._writable:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("ab") as file:  # the line break comes first, to end a line that was cut short
                file.write(b"\n" + json.dumps([request, reply]).encode())


def _hash(prompt: list[int], seed: int, limit: int, temperature: float) -> str:
    return hashlib.sha256(json.dumps([prompt, seed, limit, temperature]).encode()).hexdigest()[:32]
