"""Turns a row of users' data into the engine's request, by the steps that the server takes for the same body.

The evaluation and training render the prompt themselves, with the server's renderer, and hand in its tokens.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

from ...base.data.conversations import Dialogue
from ...base.data.dialect import default_dialect
from ...base.data.row_requests import SAMPLING_FIELDS, RowRequest
from ...base.errors import UserError
from ..params import SamplingParams
from ..request import Request
from ..scheduling.intake import Intake
from .bodies import ChatBody, CompletionBody, validate
from .errors import ApiError
from .prompts import PromptEncoder, choice_seed


def row_request(
    intake: Intake, prompt: list[int], row: RowRequest, defaults: SamplingParams, longest: int | None = None
) -> Request:
    """Return the request for a row's prompt. Its reply has at most `longest` tokens, whatever the row asks for.

    `defaults` gives the token limit and the seed of a row that has none, and the temperature of one that says nothing
    about sampling. Everything else that the row leaves unset is the model's, as it is on the server.
    """
    try:
        body = _body(row)
        params = body.sampling_params(defaults.cache_salt)
        limit = body.asked_tokens() or max(defaults.max_tokens or intake.max_model_len, body.min_tokens)
        limit = min(limit, longest or limit)
        seed = choice_seed(params.seed, row.choice) if row.choice else params.seed
        params = replace(
            params,
            max_tokens=limit,
            min_tokens=min(params.min_tokens, limit),
            seed=defaults.seed if seed is None else seed,
            temperature=params.temperature if row.fields.keys() & SAMPLING_FIELDS else defaults.temperature,
        )
        encoder = PromptEncoder(intake, default_dialect(intake.source.tokenizer))
        return encoder.requests(encoder.with_tokens(body.model_copy(update={"n": 1}), prompt, params))[0]
    except ApiError as error:
        raise _FieldError(str(error), error.param) from None


def check_fields(dialogue: Dialogue) -> None:
    """Refuse a row that no model's server would take."""
    if dialogue.request is not None:
        with _naming_the_row(dialogue):
            body = _body(dialogue.request)
            body.sampling_params(None)
            if isinstance(body, ChatBody):
                body.toolset()


class RowChecker:
    """Refuses the rows that cannot be honoured for one model, such as one whose schema does not compile."""

    def __init__(self, intake: Intake) -> None:
        self._intake = intake
        self._passed: set[int] = set()  # the hashes of requests, which often repeat

    def check(self, dialogue: Dialogue) -> Request | None:
        """Return a request with the row's settings and a stand-in prompt, unless it has none or they passed before."""
        if dialogue.request is None:
            return None
        check_fields(dialogue)
        if (key := hash(dialogue.request.with_fields({"seed": None}).to_json())) in self._passed:
            return None
        with _naming_the_row(dialogue):
            request = row_request(self._intake, [0], dialogue.request, SamplingParams(), longest=1)
        self._passed.add(key)
        return request

    def check_all(self, dialogues: Iterable[Dialogue]) -> list[tuple[str, Request]]:
        """Return a stand-in request for each distinct set of settings, with the first row that has it."""
        return [(dialogue.where, request) for dialogue in dialogues if (request := self.check(dialogue))]


class _FieldError(UserError):
    def __init__(self, message: str, field: str | None) -> None:
        super().__init__(message)
        self.field = field


def _body(row: RowRequest) -> ChatBody | CompletionBody:
    """Return the body of the row's request, with a stand-in for its prompt."""
    if not row.is_chat:
        return validate(CompletionBody, {**row.fields, "prompt": ""})
    last = {"role": "assistant", "content": row.continued or ""}
    return validate(ChatBody, {**row.fields, "messages": [last], "continue_final_message": row.continued is not None})


@contextlib.contextmanager
def _naming_the_row(dialogue: Dialogue) -> Iterator[None]:
    assert dialogue.request is not None
    try:
        yield
    except (ApiError, UserError) as error:
        message = str(error).replace(" by this server. Leave it out", "")
        stated = error.param if isinstance(error, ApiError) else getattr(error, "field", None)
        named = (word for word in re.findall(r"\w+", message) if word in dialogue.request.fields)
        field = stated or next(named, "all")
        raise UserError(
            f"{dialogue.where}: {message}\nChange the row, or leave the field out of every row with "
            f"--ignore-fields {field} for eval-head, or data.ignore_fields=[{field}] for train-head."
        ) from None
