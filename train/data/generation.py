"""What a generator of training text must do, and the journal that keeps its replies when a run stops.

A head learns the target's raw distribution, so generators sample from that, whatever generation_config.json says.
The exception is a row with settings of its own, which gets the reply that the server would give it.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from ...base.errors import UserError
from ...serve.request import Request

Keep = Callable[[int, list[int]], Any]  # It receives a prompt's index and the reply to that prompt.


class OwnRequest(NamedTuple):
    """The request of a row that has settings of its own."""

    request: Request
    where: str  # names the row in errors
    settings: str  # the row's RowRequest, as JSON


OwnRequests = Mapping[int, OwnRequest]  # by the index of the prompt
NO_REQUESTS: OwnRequests = {}


class TextGenerator(Protocol):
    def __call__(
        self,
        prompts: list[list[int]],
        seeds: list[int],
        limits: list[int],
        *,
        temperature: float,
        tick: Callable[[], Any],
        keep: Keep | None = None,
        own: OwnRequests = NO_REQUESTS,
    ) -> list[list[int]]:
        """Return a reply to each prompt, including its final EOS, and call `keep` and `tick` as each reply ends.

        A prompt that has an entry in `own` is generated as that says, whatever its seed, limit and temperature here.
        Raise `UserError` if a reply fails, so that a part of a reply is never mistaken for a whole one.
        """


def generation_failure(cause: str) -> UserError:
    return UserError(
        f"the target could not generate a reply: {cause} The replies so far are kept. Fix the cause and add --resume. "
        "For an overflow, also set dtype=bfloat16 or float32, which generates all the replies again."
    )


class Journal:
    """The finished replies of an unfinished shard, in a file beside that shard.

    Each line holds a hash of a request and the tokens of its reply. Lines are only appended, each in a single write,
    so runs that share a data cache can share a journal too.
    """

    def __init__(self, shard: Path, writable: bool = True) -> None:
        self.path, self.writable = shard.with_suffix(".journal"), writable
        self._replies: dict[str, list[int]] = {}
        with contextlib.suppress(FileNotFoundError), self.path.open("rb") as file:
            for line in file:
                with contextlib.suppress(ValueError, TypeError):  # A kill or a full disk may have cut the line short.
                    request, reply = json.loads(line)
                    self._replies[request] = reply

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
            requests = [
                _hash(*request, temperature, *([own[index].settings] if index in own else []))
                for index, request in enumerate(zip(prompts, seeds, limits))
            ]
            missing = [index for index, request in enumerate(requests) if request not in self._replies]
            for _ in range(len(requests) - len(missing)):
                tick()
            if missing:
                generator(
                    [prompts[index] for index in missing],
                    [seeds[index] for index in missing],
                    [limits[index] for index in missing],
                    temperature=temperature,
                    tick=tick,
                    keep=lambda position, reply: self._record(requests[missing[position]], reply),
                    own={position: own[index] for position, index in enumerate(missing) if index in own},
                )
            replies = [self._replies[request] for request in requests]
            if keep:
                for index, reply in enumerate(replies):
                    keep(index, reply)
            return replies

        return generate

    def move_to(self, shard: Path) -> None:
        """Add the replies to the journal of `shard`, unless that shard is finished, and delete this journal."""
        if not shard.exists():
            destination = Journal(shard)
            for request, reply in self._replies.items():
                destination._record(request, reply)
        self.remove()

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)

    def _record(self, request: str, reply: list[int]) -> None:
        self._replies[request] = reply
        if self.writable:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("ab") as file:  # The line break comes first, to end any line that was cut short.
                file.write(b"\n" + json.dumps([request, reply]).encode())


def _hash(*request: Any) -> str:
    return hashlib.sha256(json.dumps(request).encode()).hexdigest()[:32]
