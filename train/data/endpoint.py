"""Generates the replies on a running server, for data.endpoint."""

from __future__ import annotations

import logging
import re
import threading
from collections import deque
from pathlib import PurePath
from queue import SimpleQueue

from ...base.data.chat import encode
from ...base.endpoint import Endpoint
from ...base.errors import UserError
from ...base.models.source import ModelSource
from ...serve.remote_replies import ServerCheck, remote_reply
from ..recipe import Recipe
from .examples import up_to_eos
from .generation import OnReply, OwnRequest, ReplyOrder, ReplyStream

logger = logging.getLogger(__name__)
_PROBE_TEXT, _PROBE_REPLY_TOKENS = "The days of the week are Monday,", 16


class EndpointGenerator(ReplyStream):
    """Keeps up to data.max_num_seqs requests open. Its threads are daemons, so Ctrl-C does not wait for them."""

    def __init__(self, recipe: Recipe, source: ModelSource) -> None:
        data, self._source = recipe.data, source
        assert data.endpoint is not None
        self._endpoint = Endpoint(data.endpoint, data.endpoint_model, source.tokenizer, source.eos_token_ids)
        _check_model(self._endpoint, source)
        self._server_check, self._free_places = ServerCheck(self._endpoint), data.max_num_seqs
        self._waiting: deque[tuple[ReplyOrder, OwnRequest | None, OnReply]] = deque()
        self._ended: SimpleQueue[tuple[OnReply, list[int] | Exception]] = SimpleQueue()

    def add(self, order: ReplyOrder, own: OwnRequest | None, on_reply: OnReply) -> None:
        _check_context(self._endpoint, len(order.prompt) + (own.request.max_tokens if own else order.limit))
        if own:
            self._server_check.check(own.where, own.request)
        self._waiting.append((order, own, on_reply))

    def advance(self) -> None:
        while self._waiting and self._free_places:
            self._free_places -= 1
            threading.Thread(target=self._ask, args=self._waiting.popleft(), daemon=True).start()
        on_reply, outcome = self._ended.get()
        self._free_places += 1
        if not isinstance(outcome, Exception):
            on_reply(outcome)
            return
        self._endpoint.close()  # This makes the other threads stop retrying.
        if isinstance(outcome, UserError):
            raise UserError(f"{outcome}\nThe replies so far are kept: add --resume to go on.") from outcome
        raise outcome

    def _ask(self, order: ReplyOrder, own: OwnRequest | None, on_reply: OnReply) -> None:
        try:
            self._ended.put((on_reply, _own_reply(self._endpoint, self._source, own) if own else self._reply(order)))
        except Exception as error:  # The main thread raises it.
            self._ended.put((on_reply, error))

    def _reply(self, order: ReplyOrder) -> list[int]:
        tokens = self._endpoint.complete(order.prompt, order.limit, order.temperature, order.seed).token_ids
        _check_vocabulary(tokens, self._endpoint, self._source)
        # The server may know fewer end-of-turn tokens than we do.
        return up_to_eos(tokens[: order.limit], self._source.eos_token_ids)


def _own_reply(endpoint: Endpoint, source: ModelSource, row: OwnRequest) -> list[int]:
    try:
        tokens = remote_reply(endpoint, source.tokenizer, row.request).token_ids
    except UserError as error:
        raise UserError(f"{row.where}: {error}") from None
    _check_vocabulary(tokens, endpoint, source)
    return tokens


def _check_model(endpoint: Endpoint, source: ModelSource) -> None:
    """Refuse a server with another tokenizer. Another name only gets a warning, since a model can have any name."""
    reply = endpoint.complete(encode(source.tokenizer, _PROBE_TEXT), _PROBE_REPLY_TOKENS)
    _check_vocabulary(reply.token_ids, endpoint, source)
    ours, theirs = _letters(source.tokenizer.decode(reply.token_ids, skip_special_tokens=True)), _letters(reply.text)
    if reply.is_retokenized:
        logger.warning(
            "note: %s gives no token ids, so its text is tokenized again, and special tokens in it are lost.",
            endpoint.url,
        )
    elif not (ours.startswith(theirs) or theirs.startswith(ours)):  # A server's text omits the stop token.
        raise _another_tokenizer(endpoint, source)
    names = [endpoint.model, str(endpoint.card.get("root") or endpoint.model)]
    if not any(_letters(PurePath(source.recorded_name).name).lower() in _letters(name).lower() for name in names):
        logger.warning(
            "warning: %s serves %r, and the target is %s. A head learns little from another model's replies.",
            endpoint.url, names[-1], source.name,
        )  # fmt: skip


def _letters(text: str) -> str:
    """Keep only letters and digits, since detokenizers differ on spaces and on incomplete characters."""
    return re.sub("[^A-Za-z0-9]", "", text)


def _check_vocabulary(tokens: list[int], endpoint: Endpoint, source: ModelSource) -> None:
    if not all(0 <= token < source.text_config.vocab_size for token in tokens):
        raise _another_tokenizer(endpoint, source)


def _another_tokenizer(endpoint: Endpoint, source: ModelSource) -> UserError:
    return UserError(
        f"{endpoint.url} serves {endpoint.model!r}, whose tokens are not those of {source.name}. "
        "Serve the target there, or choose it with data.endpoint_model."
    )


def _check_context(endpoint: Endpoint, needed: int) -> None:
    context = endpoint.card.get("max_model_len")
    if isinstance(context, int) and needed > context:
        raise UserError(
            f"a prompt and its reply may take {needed} tokens, and {endpoint.url} allows {context}. "
            f"Set data.max_length={context}, or raise the server's --max-model-len."
        )
