"""The routes."""

from __future__ import annotations

import asyncio
import hmac
import time
from collections.abc import Callable, Sequence
from importlib import resources
from typing import Any, TypeVar

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from ...base.errors import UserError
from .bodies import (
    ApiError,
    B,
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    GenerationBody,
    MessagesBody,
    TokenizeBody,
    parse_json,
    read_bytes,
    validate,
)
from .prompts import PromptEncoder
from .replies import ReplyFormatter, token_bytes_of
from .responses import JobResponse, json_response
from .worker import Job, Worker

T = TypeVar("T")
QUICK_BODY_BYTES = 4096  # smaller bodies are handled sooner than a thread could be woken
PAGE_POLICY = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; connect-src 'self'"


class Server:
    def __init__(self, worker: Worker, names: Sequence[str], api_keys: Sequence[str], max_queued: int) -> None:
        self.worker, self.core, self.encoder = worker, worker.core, PromptEncoder(worker.core)
        self.names = list(names) or [worker.metrics.model_name]
        self.api_keys = [key.encode() for key in api_keys]
        self.room = worker.core.options.max_num_seqs + max_queued
        self.token_bytes, self.started = token_bytes_of(worker.core.tokenizer), int(time.time())

    def app(self) -> FastAPI:
        app = FastAPI(openapi_url=None)
        for kind in (ApiError, UserError, HTTPException, ClientDisconnect):
            app.add_exception_handler(kind, _error_response)
        app.get("/")(self.page)
        app.get("/health")(self.health)
        private = APIRouter(dependencies=[Depends(self.authorize)])
        private.post("/v1/chat/completions")(self.chat)
        private.post("/v1/completions")(self.complete)
        private.get("/v1/models")(self.models)
        private.get("/v1/models/{name:path}")(self.model)
        private.post("/tokenize")(self.tokenize)
        private.post("/detokenize")(self.detokenize)
        private.get("/metrics")(self.metrics)
        app.include_router(private)
        return app

    async def authorize(self, request: Request) -> None:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        matches = [hmac.compare_digest(key.encode("latin-1"), known) for known in self.api_keys]
        if self.api_keys and not (scheme.lower() == "bearer" and any(matches)):
            raise ApiError(401, "a valid API key is needed, as 'Authorization: Bearer KEY'.", code="invalid_api_key")

    async def page(self) -> Response:
        html = (resources.files(__package__) / "playground.html").read_bytes()
        return Response(html, media_type="text/html", headers={"content-security-policy": PAGE_POLICY})

    async def health(self) -> Response:
        self._check_engine()
        return Response()

    async def metrics(self) -> Response:
        return Response(generate_latest(self.worker.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def models(self) -> Response:
        return json_response({"object": "list", "data": [self._card(name) for name in self.names]})

    async def model(self, name: str) -> Response:
        return json_response(self._card(self._served(name)))

    async def chat(self, request: Request) -> Response:
        return await self._generate(request, ChatBody)

    async def complete(self, request: Request) -> Response:
        return await self._generate(request, CompletionBody)

    async def tokenize(self, request: Request) -> Response:
        def work(values: dict[str, Any]) -> list[int]:
            if "messages" in values:
                return self.encoder.chat(self._body(MessagesBody, values))
            body = self._body(TokenizeBody, values)
            return self.encoder.text(body.prompt, body.add_special_tokens)

        tokens = await _with_json(request, work)
        return json_response({"count": len(tokens), "max_model_len": self.encoder.limit, "tokens": tokens})

    async def detokenize(self, request: Request) -> Response:
        def work(values: dict[str, Any]) -> str:
            return self.core.tokenizer.decode(
                self.core.check_tokens("tokens", self._body(DetokenizeBody, values).tokens)
            )

        return json_response({"prompt": await _with_json(request, work)})

    async def _generate(self, request: Request, kind: type[GenerationBody]) -> Response:
        def work(values: dict[str, Any]) -> tuple[GenerationBody, Any]:
            body = self._body(kind, values)
            return body, self.encoder.requests(body)

        self._check_engine()
        self._check_room(1)
        body, requests = await _with_json(request, work)
        if len(requests) > self.room:
            raise ApiError(
                400, f"the request has {len(requests)} choices, and this server holds {self.room} at most.", "n"
            )
        self._check_room(len(requests))
        formatter = ReplyFormatter(body, requests, self._served(body.model), self.token_bytes)
        return JobResponse(self.worker, Job(requests, body.stream), formatter)

    def _body(self, kind: type[B], values: dict[str, Any]) -> B:
        body = validate(kind, values)
        self._served(body.model)
        return body

    def _served(self, name: str | None) -> str:
        if name and name not in self.names:
            raise ApiError(
                404, f"the model {name[:200]!r} is not served here; use {self.names[0]!r}.", "model", "model_not_found"
            )
        return name or self.names[0]

    def _card(self, name: str) -> dict[str, Any]:
        card = {"id": name, "object": "model", "created": self.started, "owned_by": "drafthead"}
        return card | {"max_model_len": self.encoder.limit, "chat": bool(self.core.tokenizer.chat_template)}

    def _check_engine(self) -> None:
        if self.worker.failure is not None:
            raise ApiError(503, self.worker.failure)

    def _check_room(self, choices: int) -> None:
        if (held := self.worker.open_choices) + choices > self.room:
            raise ApiError(429, f"the server already holds {held} requests, and its queue is full. Try again shortly.")


async def _with_json(request: Request, work: Callable[[dict[str, Any]], T]) -> T:
    body = await read_bytes(request)
    if len(body) <= QUICK_BODY_BYTES:
        return work(parse_json(body))
    return await asyncio.to_thread(lambda: work(parse_json(body)))


async def _error_response(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, error.detail)
    elif not isinstance(error, ApiError):
        error = ApiError(400, str(error))
    return json_response(error.body(), error.status, {"retry-after": "1"} if error.status == 429 else None)
