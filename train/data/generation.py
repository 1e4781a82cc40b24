"""What a generator of training text must do, and how many samples share it so that its batch stays full.

A head learns the target's raw distribution, so generators sample from that, whatever generation_config.json says.
The exception is a row with settings of its own, which gets the reply that the server would give it.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Generator, Mapping
from functools import cached_property, partial
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

from ...base.data.row_requests import RowRequest
from ...base.errors import UserError
from ...serve.request import Request

T = TypeVar("T")
Keep = Callable[[int, list[int]], Any]  # It receives a prompt's index and the reply to that prompt.
OnReply = Callable[[list[int]], Any]


class ReplyOrder(NamedTuple):
    """One text for the target to generate. A row's own request takes precedence over the settings here."""

    prompt: list[int]
    seed: int
    limit: int
    temperature: float
    request: RowRequest | None = None
    room: int = 0  # the most tokens that the request may ask for
    where: str = ""  # names the row in errors
    kind: Literal["prompts", "replies"] = "replies"


# A sample yields each text that it needs, is sent the target's tokens for it, and at last returns its result.
Sample = Generator[ReplyOrder, list[int], T]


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
        "For an overflow, also set dtype=bfloat16 or float32."
    )


class ReplyStream(ABC):
    """A `TextGenerator` that takes new prompts while others are under way."""

    @abstractmethod
    def add(self, order: ReplyOrder, own: OwnRequest | None, on_reply: OnReply) -> None:
        """Queue a prompt. `own` is the order's request as the server would resolve it. `on_reply` may add more."""

    @abstractmethod
    def advance(self) -> None:
        """Generate until at least one reply has ended."""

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
        replies: dict[int, list[int]] = {}

        def on_reply(index: int, reply: list[int]) -> None:
            replies[index] = reply
            if keep:
                keep(index, reply)
            tick()

        for index, (prompt, seed, limit) in enumerate(zip(prompts, seeds, limits)):
            self.add(ReplyOrder(prompt, seed, limit, temperature), own.get(index), partial(on_reply, index))
        while len(replies) < len(prompts):
            self.advance()
        return [replies[index] for index in range(len(prompts))]


class WholeBatches(ReplyStream):
    """Streams through a generator that finishes each batch before it takes another, as transformers does."""

    def __init__(
        self, start_generator: Callable[[], TextGenerator], announce: Callable[[list[ReplyOrder]], Any] = lambda _: None
    ) -> None:
        """`announce` is told of each batch before the generator is started or called."""
        self._start_generator, self._announce = start_generator, announce
        self._waiting: list[tuple[ReplyOrder, OwnRequest | None, OnReply]] = []

    @cached_property
    def _generator(self) -> TextGenerator:
        return self._start_generator()

    def add(self, order: ReplyOrder, own: OwnRequest | None, on_reply: OnReply) -> None:
        self._waiting.append((order, own, on_reply))

    def advance(self) -> None:
        temperature = self._waiting[0][0].temperature
        orders, requests, receivers = zip(*(each for each in self._waiting if each[0].temperature == temperature))
        self._waiting = [each for each in self._waiting if each[0].temperature != temperature]
        self._announce(list(orders))
        self._generator(
            [order.prompt for order in orders],
            [order.seed for order in orders],
            [order.limit for order in orders],
            temperature=temperature,
            tick=lambda: None,
            keep=lambda index, reply: receivers[index](reply),
            own={index: own for index, own in enumerate(requests) if own},
        )


class SampleRunner:
    """Runs many samples at once. As soon as one of a sample's texts has ended, its next one joins the batch."""

    def __init__(
        self,
        start_generator: Callable[[], TextGenerator],
        resolve: Callable[[ReplyOrder], OwnRequest | None],
        tick: Callable[[], Any],
        find: Callable[[ReplyOrder], list[int] | None] = lambda _: None,
    ) -> None:
        """`find` returns a reply that is already stored. The generator is started only once a reply is missing."""
        self._start_generator, self._resolve, self._tick, self._find = start_generator, resolve, tick, find
        self._stream: ReplyStream | None = None
        self.under_way, self.generated, self.reused = (
            0,
            Counter[str](),
            Counter[str](),
        )  # The texts are counted by kind.

    @property
    def takes_whole_batches(self) -> bool:
        return isinstance(self._stream, WholeBatches)

    def start(
        self,
        sample: Sample[T],
        finish: Callable[[T], Any],
        record: Callable[[ReplyOrder, list[int]], Any] = lambda *_: None,
    ) -> None:
        """`record` gets each reply that is generated for the sample, and `finish` gets the sample's result."""

        def go_on(reply: Any) -> None:
            try:
                while (reply := self._find(order := sample.send(reply))) is not None:
                    self.reused[order.kind] += 1
                    self._tick()
            except StopIteration as end:
                finish(end.value)
            else:
                self._started_stream().add(order, self._resolve(order), partial(on_reply, order))
                self.under_way += 1

        def on_reply(order: ReplyOrder, reply: list[int]) -> None:
            record(order, reply)
            self.under_way -= 1
            self.generated[order.kind] += 1
            self._tick()
            go_on(reply)

        go_on(None)

    def wait(self, most_under_way: int = 0) -> None:
        """Generate until at most this many samples are unfinished."""
        while self.under_way > most_under_way:
            self._started_stream().advance()

    def _started_stream(self) -> ReplyStream:
        if self._stream is None:
            generator = self._start_generator()
            self._stream = generator if isinstance(generator, ReplyStream) else WholeBatches(lambda: generator)
        return self._stream


def replay(sample: Sample[T], find: Callable[[ReplyOrder], list[int] | None]) -> T | None:
    """Return the sample's result if `find` has all the replies that it needs, and otherwise None."""
    try:
        order = next(sample)
        while (reply := find(order)) is not None:
            order = sample.send(reply)
    except StopIteration as end:
        return end.value
    return None
