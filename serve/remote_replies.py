"""Has another server answer the engine's requests, for the rows that have settings of their own.

The prompt goes to /v1/completions as token ids, so the server's chat template plays no part. Tools reach it as the
grammar that our server would enforce.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ..base.endpoint import Endpoint, EndpointReply
from ..base.errors import UserError
from .request import Request
from .scheduling.reply import ReplyBuilder

_PROBE_WORD, _PROBE_TOKENS = "zq7", 24


class ServerCheck:
    """Refuses the requests that a server would not honour.

    Servers may ignore a field that they do not know, so each kind of constraint is tried on a reply that it dictates.
    """

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._tried: set[str] = set()

    def check(self, where: str, request: Request) -> None:
        """Raise `UserError` unless the server takes this request. `where` names its row."""
        endpoint = self._endpoint
        try:
            if endpoint.is_llama_cpp and request.params.min_tokens:
                raise UserError("llama.cpp has no min_tokens.")
            for name in _constraint(endpoint, request.params.structured_outputs).keys() - self._tried:
                self._try(name, request.prompt)
        except UserError as error:
            raise UserError(
                f"{where} cannot be honoured: {error}\nUse serve-head as the server, or leave the row's field out with "
                "--ignore-fields for eval-head, or data.ignore_fields for train-head."
            ) from None

    def _try(self, name: str, prompt: Sequence[int]) -> None:
        as_json = {"json": {"type": "string", "enum": [_PROBE_WORD]}}
        probe = _constraint(self._endpoint, {"choice": [_PROBE_WORD]} if name == "structured_outputs" else as_json)
        if _PROBE_WORD not in self._endpoint.complete(prompt, _PROBE_TOKENS, **probe).text:
            raise UserError(f"{self._endpoint.url} ignores {name} on its route for completions.")
        self._tried.add(name)


def remote_reply(endpoint: Endpoint, tokenizer: Any, request: Request, **others: Any) -> EndpointReply:
    """Return the server's reply, cut where ours would stop. `others` are added to the request's body."""
    params = request.params
    fields = {
        "presence_penalty": params.presence_penalty,
        "frequency_penalty": params.frequency_penalty,
        "repetition_penalty": None if params.repetition_penalty == 1 else params.repetition_penalty,
        "logit_bias": {str(token): bias for token, bias in (params.logit_bias or {}).items()},
        "min_tokens": params.min_tokens,
        "ignore_eos": params.ignore_eos,
        "stop": list(params.stop_strings),
        "stop_token_ids": list(params.stop_token_ids or ()),
    }
    if params.temperature:
        fields |= {"top_k": params.top_k, "min_p": params.min_p}
        others["top_p"] = params.top_p
    body = {name: value for name, value in fields.items() if value} | _constraint(endpoint, params.structured_outputs)
    seed = request.seed if params.temperature else None
    reply = endpoint.complete(request.prompt, request.max_tokens, params.temperature or 0, seed, **body, **others)
    # A completion has no reasoning or calls, so stop strings that count only in the content are applied here.
    tokens = ReplyBuilder(replace(request, grammar=None), tokenizer).take(reply.token_ids, None, 0).token_ids
    may_be_short = request.grammar or reply.is_retokenized
    if not may_be_short and len(tokens) < min(params.min_tokens, request.max_tokens):
        raise UserError(f"{endpoint.url} ignores min_tokens. Use vLLM or serve-head, or leave that field out.")
    return replace(reply, token_ids=list(tokens))


def _constraint(endpoint: Endpoint, structured_outputs: Any) -> dict[str, Any]:
    """Return the field that asks for this constraint, in the form that most servers know."""
    spec = {key: value for key, value in (structured_outputs or {}).items() if value is not None}
    schema = {"type": "object"} if spec.keys() == {"json_object"} else spec["json"] if spec.keys() == {"json"} else None
    if not spec:
        return {}
    if not isinstance(schema, dict):
        if endpoint.is_llama_cpp:
            raise UserError(
                "llama.cpp takes a JSON schema for the whole reply, but not the grammar that this row's "
                "structured_outputs, tool_choice, strict tools, or response_format after reasoning need."
            )
        return {"structured_outputs": spec}
    if endpoint.is_llama_cpp:
        return {"json_schema": schema}
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}}
