"""The server's routes, and the steps from a request's arrival to its job."""

from __future__ import annotations

import asyncio
import hashlib
import hmac
import json
import os
import secrets
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib import resources
from typing import Any, TypeVar

from fastapi import APIRouter, Depends, FastAPI, Response
from fastapi import Request as HttpRequest
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from ...base.data.dialect import Dialect
from ...base.errors import UserError
from ...base.package import version
from ..openai.bodies import (
    B,
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    GenerationBody,
    MessagesBody,
    TokenizeBody,
    validate,
)
from ..openai.errors import ApiError
from ..openai.prompts import EncodedBody, PromptEncoder
from ..openai.replies import ReplyFormatter, token_bytes_of
from ..openai.validation import parse_json
from ..request import Request
from .access_log import AccessLog, entry_of
from .errors import AnswerFailures, answer_refusal, client_left
from .guards import RefuseOtherSites
from .job_response import JobResponse, json_response, until_disconnect
from .options import ServerOptions
from .uploads import LARGE_BODY_BYTES, Uploads
from .worker import Job, Worker

T = TypeVar("T")
# A body up to this size is handled on the event loop, because that takes less time than waking a thread.
QUICK_BODY_BYTES = 4096
# Grammars compile on threads of their own, so that a slow schema delays only other schemas.
GRAMMAR_THREADS = 2
PAGE_POLICY = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; connect-src 'self'"


class Server:
    """The handlers of the routes, with the checks of API keys, model names and the queue limit."""

    def __init__(self, worker: Worker, options: ServerOptions, dialect: Dialect | None = None) -> None:
        self.worker, self.engine, self.options = worker, worker.engine, options
        self.encoder = PromptEncoder(worker.engine.intake, dialect or Dialect(worker.engine.tokenizer))
        self.names = list(options.served_model_name) or [worker.metrics.model_name]
        self.api_keys = [os.fsencode(key) for key in options.api_key]
        self.max_open_choices = worker.engine.options.max_num_seqs + options.max_num_queued_reqs
        self.uploads = Uploads()
        self._template_defaults = dict(options.default_chat_template_kwargs or {})
        for name in self._template_defaults.keys() & self.encoder.reserved_template_names:
            raise UserError(f"--default-chat-template-kwargs cannot set {name}. Leave that key out.")
        self.token_bytes, self.started = token_bytes_of(worker.engine.tokenizer), int(time.time())
        self._body_threads, self._large_body_thread = ThreadPoolExecutor(), ThreadPoolExecutor(1)
        self._grammar_threads = ThreadPoolExecutor(GRAMMAR_THREADS)
        self._compiling = 0  # This counts the requests that are on those threads or waiting for them.

    def app(self, logs_monitoring: bool = False) -> FastAPI:
        app, options = FastAPI(openapi_url=None), self.options
        app.add_middleware(AnswerFailures)
        if origins := options.allowed_origins:
            app.add_middleware(CORSMiddleware, allow_origins=origins, allow_methods=["*"], allow_headers=["*"])
        app.add_middleware(RefuseOtherSites, bool(self.api_keys), options.host, options.allowed_hosts, origins)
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
        (app.router if options.public_metrics else private).get("/metrics")(self.metrics)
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
            body = self._checked_body(kind, values)
            encoded = self.encoder.encode_body(body, self._cache_salt(body, request.state.api_key))
            return encoded, None if encoded.params.structured_outputs else self.encoder.requests(encoded)

        self._check_engine()
        self._check_room(1)
        encoded, requests = await self._with_json(request, work)
        requests = requests or await self._compile(request, encoded)
        if len(requests) > self.max_open_choices:
            message = (
                f"the request asks for {len(requests)} choices, but this server can hold only "
                f"{self.max_open_choices} at a time. Lower n or send fewer prompts."
            )
            raise ApiError(400, message, "n")
        self._check_room(len(requests))
        model, request_id = self._served_name(encoded.body.model), entry_of(request.scope).id
        shows_cache_hits = self.options.enable_prompt_tokens_details
        formatter = ReplyFormatter(encoded, requests, model, request_id, self.token_bytes, shows_cache_hits)
        return JobResponse(self.worker, Job(requests, encoded.body.stream), formatter)

    def _cache_salt(self, body: GenerationBody, api_key: bytes | None) -> str:
        """Return the salt that decides who shares this request's caches. No client can forge another key's."""
        if body.return_token_sources and not self.options.shared_token_sources:
            return secrets.token_hex(16)  # The sources would spell out what lookup has learned from other replies.
        end_user = None if self.options.share_across_users else [body.user, body.safety_identifier]
        tenant = json.dumps([api_key and api_key.hex(), body.cache_salt, end_user])
        return hashlib.sha256(tenant.encode()).hexdigest()

    async def _compile(self, request: HttpRequest, encoded: EncodedBody) -> list[Request]:
        """Compile the grammar on another thread, which may take seconds. The request holds a place in the queue."""
        self._check_room(1)
        self._compiling += 1
        try:
            return await _while_connected(request, self._grammar_threads, lambda: self.encoder.requests(encoded))
        finally:
            self._compiling -= 1

    async def _with_json(self, request: HttpRequest, work: Callable[[dict[str, Any]], T]) -> T:
        """Read the body and pass its JSON to `work`, on a thread that depends on the body's size."""
        async with self.uploads.body_of(request) as body:
            if len(body) <= QUICK_BODY_BYTES:
                return work(parse_json(body))
            # Large bodies share one thread, so that their memory does not add up and others do not wait behind them.
            threads = self._large_body_thread if len(body) > LARGE_BODY_BYTES else self._body_threads
            return await _while_connected(request, threads, lambda: work(parse_json(body)))

    def _checked_body(self, kind: type[B], values: dict[str, Any]) -> B:
        body = validate(kind, values)
        self._served_name(body.model)
        if self._template_defaults and isinstance(body, MessagesBody):
            requested = body.template_options()  # This includes the variables that reasoning_effort stands for.
            defaults = {name: value for name, value in self._template_defaults.items() if name not in requested}
            body.chat_template_kwargs = defaults | body.chat_template_kwargs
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
            "head": heads.to_json() if (heads := self.worker.metrics.heads) else None,
        }

    def _check_engine(self) -> None:
        if self.worker.failure is not None:
            raise ApiError(503, self.worker.failure)

    def _check_room(self, choices: int) -> None:
        held = self.worker.open_choices + self._compiling
        if held + choices > self.max_open_choices:
            raise ApiError(429, f"the server's queue is full, with {held} open requests. Try again shortly.")


async def _while_connected(request: HttpRequest, threads: ThreadPoolExecutor, work: Callable[[], T]) -> T:
    """Run `work` on one of the threads. If the client leaves first, stop waiting, and drop work that has not begun."""
    unstarted = [work]  # A cancelled call stays in the executor's queue, so it must not hold the request itself.
    result = asyncio.wrap_future(threads.submit(lambda: unstarted.pop()()))
    leaving: asyncio.Future[Any] = asyncio.create_task(until_disconnect(request.receive))
    try:
        await asyncio.wait([result, leaving], return_when=asyncio.FIRST_COMPLETED)
        if leaving.done():
            raise client_left()
        return result.result()
    finally:
        leaving.cancel()
        result.cancel()
        unstarted.clear()
        del result  # It may hold an error whose traceback leads back here, and that cycle would keep the body alive.
