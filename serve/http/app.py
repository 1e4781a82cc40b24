"""The server's routes, and the uvicorn server that runs them."""

from __future__ import annotations

import asyncio
import hmac
import signal
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib import resources
from typing import Any, TypeVar

import uvicorn
from fastapi import APIRouter, Depends, FastAPI, Response
from fastapi import Request as HttpRequest
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from uvicorn.protocols.http.auto import AutoHTTPProtocol

from ...base.data.dialect import Dialect
from ...base.errors import UserError
from ...base.package import version
from ..request import Request
from . import access_log
from .access_log import AccessLog, entry_of
from .job_response import JobResponse, json_response
from .openai.bodies import (
    B,
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    GenerationBody,
    MessagesBody,
    TokenizeBody,
    validate,
)
from .openai.errors import AnswerFailures, ApiError, answer_refusal
from .openai.prompts import EncodedBody, PromptEncoder
from .openai.replies import ReplyFormatter, token_bytes_of
from .openai.validation import parse_json, read_body
from .worker import Job, Worker

T = TypeVar("T")
# A body up to this size is handled on the event loop, because that takes less time than waking a thread.
QUICK_BODY_BYTES = 4096
# Larger bodies share one thread, so that their memory does not add up and smaller ones do not wait behind them.
LARGE_BODY_BYTES = 2**18
# Grammars compile on threads of their own, so that a slow schema delays only other schemas.
GRAMMAR_THREADS = 2
# After the engine fails, this is long enough to answer every open request whose client is still reading.
FAILURE_DRAIN_SECONDS = 2
PAGE_POLICY = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; connect-src 'self'"


class Server:
    """The handlers of the routes, with the checks of API keys, model names and the queue limit."""

    def __init__(
        self,
        worker: Worker,
        names: Sequence[str],
        api_keys: Sequence[str],
        max_queued: int,
        public_metrics: bool = False,
        dialect: Dialect | None = None,
    ) -> None:
        self.worker, self.engine = worker, worker.engine
        self.encoder = PromptEncoder(worker.engine.intake, dialect or Dialect(worker.engine.tokenizer))
        self.names = list(names) or [worker.metrics.model_name]
        self.api_keys, self.public_metrics = [key.encode() for key in api_keys], public_metrics
        self.max_open_choices = worker.engine.options.max_num_seqs + max_queued
        self.token_bytes, self.started = token_bytes_of(worker.engine.tokenizer), int(time.time())
        self._large_body_thread = ThreadPoolExecutor(1)
        self._grammar_threads = ThreadPoolExecutor(GRAMMAR_THREADS)
        self._compiling = 0  # This counts the requests that are on those threads or waiting for them.

    def app(self, logs_monitoring: bool = False) -> FastAPI:
        app = FastAPI(openapi_url=None)
        app.add_middleware(AnswerFailures)
        app.add_middleware(AccessLog, logs_monitoring=logs_monitoring)
        for kind in (ApiError, UserError, HTTPException):
            app.add_exception_handler(kind, answer_refusal)
        app.get("/")(self.playground)
        app.get("/health")(self.health)
        app.get("/version")(self.version)
        for path in ("/v1/responses", "/v1/responses/{rest:path}"):
            app.add_route(path, self.responses_api, ["GET", "POST", "DELETE"])
        private = APIRouter(dependencies=[Depends(self.authorize)])
        private.post("/v1/chat/completions")(self.chat)
        private.post("/v1/completions")(self.complete)
        private.get("/v1/models")(self.models)
        private.get("/v1/models/{name:path}")(self.model)
        private.post("/tokenize")(self.tokenize)
        private.post("/detokenize")(self.detokenize)
        (app.router if self.public_metrics else private).get("/metrics")(self.metrics)
        app.include_router(private)
        return app

    async def authorize(self, request: HttpRequest) -> None:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        matches = [hmac.compare_digest(key.encode("latin-1"), known) for known in self.api_keys]
        if self.api_keys and not (scheme.lower() == "bearer" and any(matches)):
            message = "the API key is missing or wrong. Send it in the header 'Authorization: Bearer KEY'."
            raise ApiError(401, message, code="invalid_api_key")
        request.state.api_key = self.api_keys[matches.index(True)] if self.api_keys else None

    async def playground(self) -> Response:
        html = (resources.files(__package__) / "playground.html").read_bytes()
        return Response(html, media_type="text/html", headers={"content-security-policy": PAGE_POLICY})

    async def health(self) -> Response:
        self._check_engine()
        return Response()

    async def version(self) -> Response:
        return json_response({"version": version()})

    async def responses_api(self, request: HttpRequest) -> Response:
        raise ApiError(404, "the Responses API is not served here. Use /v1/chat/completions.", code="unsupported_api")

    async def metrics(self) -> Response:
        return Response(generate_latest(self.worker.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def models(self) -> Response:
        return json_response({"object": "list", "data": [self._model_card(name) for name in self.names]})

    async def model(self, name: str) -> Response:
        return json_response(self._model_card(self._served_name(name)))

    async def chat(self, request: HttpRequest) -> Response:
        return await self._generate(request, ChatBody)

    async def complete(self, request: HttpRequest) -> Response:
        return await self._generate(request, CompletionBody)

    async def tokenize(self, request: HttpRequest) -> Response:
        def work(values: dict[str, Any]) -> list[int]:
            body: MessagesBody | TokenizeBody
            if values.get("messages") is not None:
                body = self._checked_body(MessagesBody, values)
                text = self.encoder.render(body, body.toolset().for_model(self.encoder.dialect))
            else:
                body = self._checked_body(TokenizeBody, values)
                text = body.prompt
            return self.encoder.encode(text, body.add_special_tokens, self.encoder.max_text_tokens)

        tokens = await self._with_json(request, work)
        return json_response({"count": len(tokens), "max_model_len": self.encoder.max_model_len, "tokens": tokens})

    async def detokenize(self, request: HttpRequest) -> Response:
        def work(values: dict[str, Any]) -> str:
            tokens, limit = self._checked_body(DetokenizeBody, values).tokens, self.encoder.max_text_tokens
            if len(tokens) > limit:
                raise ApiError(400, f"tokens has {len(tokens)} ids, but the limit is {limit}.", "tokens")
            return self.engine.tokenizer.decode(self.engine.intake.check_tokens("tokens", tokens))

        return json_response({"prompt": await self._with_json(request, work)})

    async def _generate(self, request: HttpRequest, kind: type[GenerationBody]) -> Response:
        """Check and encode the body, then return a response that generates the reply while it is being sent."""

        def work(values: dict[str, Any]) -> tuple[EncodedBody, list[Request] | None]:
            encoded = self.encoder.encode_body(self._checked_body(kind, values), request.state.api_key)
            return encoded, None if encoded.params.structured_outputs else self.encoder.requests(encoded)

        self._check_engine()
        self._check_room(1)
        encoded, requests = await self._with_json(request, work)
        requests = requests or await self._compile(encoded)
        if len(requests) > self.max_open_choices:
            message = (
                f"the request asks for {len(requests)} choices, but this server can hold only "
                f"{self.max_open_choices} at a time. Lower n or send fewer prompts."
            )
            raise ApiError(400, message, "n")
        self._check_room(len(requests))
        model, request_id = self._served_name(encoded.body.model), entry_of(request.scope).id
        formatter = ReplyFormatter(encoded, requests, model, request_id, self.token_bytes)
        return JobResponse(self.worker, Job(requests, encoded.body.stream), formatter)

    async def _compile(self, encoded: EncodedBody) -> list[Request]:
        """Compile the grammar on another thread, which may take seconds. The request holds a place in the queue."""
        self._check_room(1)
        self._compiling += 1
        try:
            return await asyncio.wrap_future(self._grammar_threads.submit(self.encoder.requests, encoded))
        finally:
            self._compiling -= 1

    async def _with_json(self, request: HttpRequest, work: Callable[[dict[str, Any]], T]) -> T:
        """Read the body and pass its JSON to `work`, on a thread that depends on the body's size."""
        body = await read_body(request)
        if len(body) <= QUICK_BODY_BYTES:
            return work(parse_json(body))
        executor = self._large_body_thread if len(body) > LARGE_BODY_BYTES else None
        return await asyncio.get_running_loop().run_in_executor(executor, lambda: work(parse_json(body)))

    def _checked_body(self, kind: type[B], values: dict[str, Any]) -> B:
        body = validate(kind, values)
        self._served_name(body.model)
        return body

    def _served_name(self, name: str | None) -> str:
        """Return the model name to put in a reply. Refuse a name that this server does not serve."""
        if name and name not in self.names:
            message = f"the model is not served here: {name[:200]!r}. Use {self.names[0]!r}."
            raise ApiError(404, message, "model", "model_not_found")
        return name or self.names[0]

    def _model_card(self, name: str) -> dict[str, Any]:
        return {
            "id": name,
            "object": "model",
            "created": self.started,
            "owned_by": "drafthead",
            "root": self.worker.target_name,  # Clients load the tokenizer by this name.
            "parent": None,
            "max_model_len": self.encoder.max_model_len,
            "chat": bool(self.engine.tokenizer.chat_template),
        }

    def _check_engine(self) -> None:
        if self.worker.failure is not None:
            raise ApiError(503, self.worker.failure)

    def _check_room(self, choices: int) -> None:
        held = self.worker.open_choices + self._compiling
        if held + choices > self.max_open_choices:
            raise ApiError(429, f"the server's queue is full, with {held} open requests. Try again shortly.")


class HttpServer(uvicorn.Server):
    """A uvicorn server that also stops when the engine fails, and that answers malformed HTTP with a JSON error."""

    def __init__(self, server: Server, shutdown_timeout: int, log_level: str, logs_access: bool) -> None:
        config = uvicorn.Config(
            server.app(logs_monitoring=log_level in ("info", "debug", "trace")),
            http=_JsonErrorProtocol,
            ws="none",
            lifespan="off",
            log_level=log_level,
            access_log=False,
            timeout_graceful_shutdown=shutdown_timeout,
        )
        super().__init__(config)
        access_log.logger.disabled = not logs_access  # This comes after the config, which enables every logger.
        self._worker = server.worker

    def stop_on_signals(self) -> None:
        """Make SIGINT and SIGTERM stop the server cleanly.

        Uvicorn raises the signal again once the open requests have finished. The default handler would then kill the
        process before the records are written.
        """
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: setattr(self, "should_exit", True))

    async def on_tick(self, counter: int) -> bool:
        """Return True if the server should stop. A failed engine stops it, so that a supervisor can restart it."""
        if self._worker.failure is not None:
            self.config.timeout_graceful_shutdown = FAILURE_DRAIN_SECONDS
            return True
        return await super().on_tick(counter)


class _JsonErrorProtocol(AutoHTTPProtocol):  # type: ignore[misc, valid-type]
    def send_400_response(self, msg: str) -> None:
        """Answer bytes that uvicorn cannot parse as a request. Its own answer would be plain text."""
        message = "the request is not valid HTTP/1.1, or its headers are too long."
        entry = access_log.AccessEntry()
        entry.note_failure(message)
        entry.write(client=self.client and self.client[0], status=400)
        body = ApiError(400, message).response().body
        head = "HTTP/1.1 400 Bad Request\r\ncontent-type: application/json\r\nconnection: close\r\n"
        self.transport.write(f"{head}content-length: {len(body)}\r\n\r\n".encode() + body)
        self.transport.close()
