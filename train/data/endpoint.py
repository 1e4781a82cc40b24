"""Generates the replies on a running server, for data.endpoint."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable
from multiprocessing.pool import ThreadPool
from pathlib import PurePath
from typing import Any

from ...base.data.chat import encode
from ...base.endpoint import Endpoint
from ...base.errors import UserError
from ...base.models.source import ModelSource
from ...serve.remote_replies import ServerCheck, remote_reply
from ..recipe import Recipe
from .examples import up_to_eos
from .generation import NO_REQUESTS, Keep, OwnRequest, OwnRequests, TextGenerator

logger = logging.getLogger(__name__)
_PROBE_TEXT, _PROBE_REPLY_TOKENS = "The days of the week are Monday,", 16


def endpoint_generator(recipe: Recipe, source: ModelSource) -> TextGenerator:
    data = recipe.data
    assert data.endpoint is not None
    endpoint = Endpoint(data.endpoint, data.endpoint_model, source.tokenizer, source.eos_token_ids)
    _check_model(endpoint, source)
    server_check = ServerCheck(endpoint)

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
        def ask(index: int) -> tuple[int, list[int]]:
            if index in own:
                return index, _own_reply(endpoint, source, own[index])
            reply = endpoint.complete(prompts[index], limits[index], temperature, seeds[index])
            _check_vocabulary(reply.token_ids, endpoint, source)
            # The server may know fewer end-of-turn tokens than we do.
            return index, up_to_eos(reply.token_ids[: limits[index]], source.eos_token_ids)

        limits = [own[index].request.max_tokens if index in own else limit for index, limit in enumerate(limits)]
        _check_context(endpoint, max((len(prompt) + limit for prompt, limit in zip(prompts, limits)), default=0))
        for row in own.values():
            server_check.check(row.where, row.request)
        replies: list[list[int]] = [[] for _ in prompts]
        # With concurrent.futures instead, Ctrl-C would have to wait until the threads' replies have ended.
        with ThreadPool(max(1, min(data.max_num_seqs, len(prompts)))) as pool:
            try:
                for index, reply in pool.imap_unordered(ask, range(len(prompts))):
                    replies[index] = reply
                    if keep:
                        keep(index, reply)
                    tick()
            except UserError as error:
                endpoint.close()  # This makes the other threads stop retrying.
                raise UserError(f"{error}\nThe replies so far are kept: add --resume to go on.") from error
        return replies

    return generate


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
