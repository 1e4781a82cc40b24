"""A client for an OpenAI-compatible server. It sends token ids, so the server's chat template is not used."""

from __future__ import annotations

import logging
import os
import random
import threading
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import httpx
import tenacity

from .data.chat import encode
from .errors import UserError, first_line, suggest

logger = logging.getLogger(__name__)
KEY_VARIABLE = "OPENAI_API_KEY"
RETRIES, RETRIES_BEFORE_FIRST_ANSWER = 8, 2
BACKOFF = tenacity.wait_exponential(multiplier=0.5, max=30)  # The eight pauses add up to about 90 seconds.
MAX_RETRY_AFTER_SECONDS = 60
_TIMEOUT = httpx.Timeout(1800, connect=10)  # A request may wait for a long time in the server's queue.
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
# These fields extend OpenAI's API. Without the last three, a server takes their values from generation_config.json.
_EXTENSIONS = {"return_token_ids": True, "top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0}
# A retry may cure these. It cannot cure a 501, which llama.cpp answers on a route that is turned off.
_TEMPORARY_STATUSES = {408, 429, *range(500, 600)} - {501}
_LLAMA_CPP_FINISH_REASONS = {"eos": "stop", "word": "stop", "limit": "length"}


class EndpointRefusal(UserError):
    """The server refused a request, and a retry would get the same answer."""

    def __init__(self, message: str, status: int, cause: str) -> None:
        super().__init__(message)
        self.status, self.cause = status, cause


class _TemporaryFailure(UserError):
    """A request failed in a way that a retry may cure."""

    def __init__(self, message: str, retry_after: str = "") -> None:
        super().__init__(message)
        self.requested_pause = min(float(retry_after), MAX_RETRY_AFTER_SECONDS) if retry_after.isdecimal() else 0.0


def _pause_seconds(state: tenacity.RetryCallState) -> float:
    """Back off, or wait as long as the server asked. Jitter keeps threads from all retrying at once."""
    failure = state.outcome.exception() if state.outcome else None
    assert isinstance(failure, _TemporaryFailure)
    return max(failure.requested_pause, BACKOFF(state) * random.uniform(0.75, 1.25))


class DraftTimings(NamedTuple):
    """The token counts that llama.cpp gives in a reply's `timings`."""

    generated: int
    drafted: int
    accepted: int


@dataclass(frozen=True)
class EndpointReply:
    token_ids: list[int]  # includes the final EOS, if there is one
    text: str
    finish_reason: str  # stop or length
    is_retokenized: bool  # The server gave no ids, so we tokenized its text. It may have sampled other tokens.
    timings: DraftTimings | None = None


def server_root(url: str) -> str:
    """Reduce http://host:8000/v1/ to http://host:8000. Errors never quote `url`, since it may contain a secret."""
    try:
        parts = urlsplit(url.strip())
        is_url = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
        httpx.URL(url.strip())
    except (ValueError, httpx.InvalidURL):
        is_url = False
    if not is_url:
        raise UserError("the server's URL is not valid. Write it like http://127.0.0.1:8000/v1.")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise UserError(
            f"the server's URL must not contain a user, password or query. Put the API key in ${KEY_VARIABLE}."
        )
    path = parts.path.rstrip("/").removesuffix("/chat/completions").removesuffix("/completions").removesuffix("/v1")
    return f"{parts.scheme}://{parts.netloc}{path}"


def _for_llama_cpp(body: dict[str, Any]) -> dict[str, Any]:
    """Restate a request in llama.cpp's terms. It ignores fields that it does not know, and applies its own defaults."""
    body = {"top_k": 0, "min_p": 0.0, "presence_penalty": 0.0, "frequency_penalty": 0.0} | body
    body |= {
        "return_tokens": True,
        "n_predict": body["max_tokens"],
        "repeat_penalty": body.pop("repetition_penalty", 1.0),
        "repeat_last_n": len(body["prompt"]) + body["max_tokens"],  # Its default covers only 64 tokens.
        "samplers": ["penalties", "temperature", "top_k", "top_p", "min_p"],  # By default, the temperature is last.
    }
    if body.pop("cache_salt", None):  # It has no salts, but a request can do without the cache.
        body["cache_prompt"] = False
    if "seed" in body:
        body["seed"] %= 2**31  # Its seeds have 32 bits, and the largest means a random one.
    return body


def _read_completion(answer: Any) -> tuple[str, Any, Any]:
    """Return a reply's text, its finish reason, and its token ids or None."""
    if "choices" not in answer:  # This is llama.cpp's own format.
        reason = _LLAMA_CPP_FINISH_REASONS.get(answer["stop_type"], answer["stop_type"])
        return str(answer["content"]), reason, answer.get("tokens") or None
    choice = answer["choices"][0]
    token_ids = choice.get("token_ids")
    if token_ids is None:  # Asked to be verbose, a recent llama.cpp adds the reply in its own format.
        token_ids = answer.get("__verbose", {}).get("tokens") or None
    return str(choice["text"]), choice.get("finish_reason"), token_ids


def _read_timings(answer: dict[str, Any]) -> DraftTimings | None:
    timings = answer.get("timings")
    if not isinstance(timings, dict):
        return None
    counts = [timings.get(name, 0) for name in ("predicted_n", "draft_n", "draft_n_accepted")]
    return DraftTimings(*counts) if counts[0] and all(type(count) is int for count in counts) else None


class Endpoint:
    """A connection to one server, which threads may share. Nothing is sent until a method needs the server."""

    def __init__(
        self, url: str, model: str | None = None, tokenizer: Any = None, eos_token_ids: Collection[int] = ()
    ) -> None:
        """`model` may be left out if the server has only one.

        `tokenizer` and `eos_token_ids` are needed only for servers that do not return token ids.
        """
        self.url, self._asked_model = server_root(url), model
        self._tokenizer, self._eos = tokenizer, eos_token_ids
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise UserError(f"${KEY_VARIABLE} holds characters that no API key has. Set it again.")
        self._client = httpx.Client(
            headers={"authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=_TIMEOUT,
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=None),
            trust_env=urlsplit(self.url).hostname not in _LOOPBACK,  # A proxy cannot reach our loopback address.
        )
        self._extensions = dict(_EXTENSIONS)
        self._has_answered = False
        self._has_native_route = True  # until llama.cpp's /completion turns out to be missing
        self._closed = threading.Event()

    def close(self) -> None:
        """Close the connection. Other threads that are waiting to retry give up."""
        self._closed.set()
        self._client.close()

    def __enter__(self) -> Endpoint:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @cached_property
    def card(self) -> dict[str, Any]:
        """Fetch the model's entry in /v1/models. vLLM and serve-head add the keys `root` and `max_model_len`."""
        try:
            cards = {str(card["id"]): card for card in self._json("GET", "/v1/models")["data"]}
        except (LookupError, TypeError):
            raise self._not_openai("/v1/models") from None
        if not cards:
            raise UserError(f"{self.url} serves no model. Load one there.")
        if self._asked_model is not None:
            if self._asked_model not in cards:
                raise UserError(f"{self.url} does not serve {self._asked_model}. {suggest(self._asked_model, cards)}")
            return cards[self._asked_model]
        loaded_models = {str(card.get("root") or name) for name, card in cards.items()}  # One may have several names.
        if len(loaded_models) > 1:
            raise UserError(
                f"{self.url} serves several models: {', '.join(cards):.300}. Name one, with --server-model NAME for "
                "eval-head or data.endpoint_model=NAME for train-head."
            )
        return next(iter(cards.values()))

    @property
    def model(self) -> str:
        return str(self.card["id"])

    @property
    def is_llama_cpp(self) -> bool:
        return self.card.get("owned_by") == "llamacpp"

    @property
    def context(self) -> int | None:
        """Return the most tokens that a prompt and its reply may have together, if the server says."""
        meta = self.card.get("meta")  # llama.cpp's
        context = self.card.get("max_model_len") or (meta.get("n_ctx") if isinstance(meta, dict) else None)
        return context if isinstance(context, int) and context > 0 else None

    def metrics(self) -> str | None:
        """Return the text of the server's /metrics, or None if it has no such route."""
        try:
            return self._send("GET", "/metrics").text
        except EndpointRefusal:
            return None

    def complete(
        self, prompt: Sequence[int], max_tokens: int, temperature: float = 0.0, seed: int | None = None, **fields: Any
    ) -> EndpointReply:
        """Sample a continuation from the model's raw distribution. `fields` are added to the request's body."""
        body = {"model": self.model, "prompt": list(prompt), "max_tokens": max_tokens, "temperature": temperature}
        body |= {"top_p": 1.0} | ({} if seed is None else {"seed": seed}) | fields
        answer = self._post_to_llama_cpp(body) if self.is_llama_cpp else self._post_completion(body)
        try:
            text, reason, token_ids = _read_completion(answer)
            timings = _read_timings(answer)
        except (LookupError, TypeError, AttributeError):
            raise self._not_openai("/v1/completions") from None
        if reason not in ("stop", "length"):
            raise UserError(f"{self.url} broke off a reply (finish_reason is {reason!r:.40}). See its log.")
        if token_ids is None:
            return EndpointReply(self._retokenized(text, reason)[:max_tokens], text, reason, True, timings)
        if not isinstance(token_ids, list) or not all(type(token) is int for token in token_ids):
            raise self._not_openai("/v1/completions")
        return EndpointReply(token_ids[:max_tokens], text, reason, False, timings)

    def _post_to_llama_cpp(self, body: dict[str, Any]) -> Any:
        """Post to llama.cpp's own route, which returns token ids in every version. A gateway may not pass it on."""
        body = _for_llama_cpp(body)
        if self._has_native_route:
            try:
                return self._json("POST", "/completion", body)
            except EndpointRefusal as refusal:
                if refusal.status not in (404, 405, 501):
                    raise
                self._has_native_route = False
        return self._json("POST", "/v1/completions", body | {"verbose": True})

    def _post_completion(self, body: dict[str, Any]) -> Any:
        """Post a completion. If the server refuses an extension by name, leave it out of all further requests."""
        while True:
            extensions = self._extensions
            try:
                return self._json("POST", "/v1/completions", extensions | body)
            except EndpointRefusal as refusal:
                refused = [name for name in extensions if name in refusal.cause]
                if refusal.status not in (400, 422) or not refused:
                    raise
                if refused[0] in self._extensions:
                    logger.warning(
                        "note: %s does not accept %s, so its own default applies.", self.url, ", ".join(refused)
                    )
                self._extensions = {name: value for name, value in self._extensions.items() if name not in refused}

    def _retokenized(self, text: str, finish_reason: str) -> list[int]:
        if self._tokenizer is None:
            raise UserError(f"{self.url} gives no token ids (return_token_ids). Use vLLM, llama.cpp or serve-head.")
        tokens = encode(self._tokenizer, text, add_special_tokens=False)
        if finish_reason == "length" or not self._eos or (tokens and tokens[-1] in self._eos):
            return tokens
        own_eos = self._tokenizer.eos_token_id
        return [*tokens, own_eos if own_eos in self._eos else min(self._eos)]

    def _json(self, method: str, path: str, body: Any = None) -> Any:
        response = self._send(method, path, body)
        try:
            return response.json()
        except ValueError:
            raise self._not_openai(path) from None

    def _send(self, method: str, path: str, body: Any = None) -> httpx.Response:
        """Send a request, and retry temporary failures.

        A server that has never answered gets fewer retries, since its URL is probably wrong.
        """
        retries = RETRIES if self._has_answered else RETRIES_BEFORE_FIRST_ANSWER
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(_TemporaryFailure),
            stop=tenacity.stop_after_attempt(1 + retries),
            wait=_pause_seconds,
            sleep=self._pause,
            reraise=True,
        )
        return retrying(self._send_once, method, path, body)

    def _pause(self, seconds: float) -> None:
        if self._closed.wait(seconds):
            raise UserError(f"the connection to {self.url} was closed while a request waited to be retried.")

    def _send_once(self, method: str, path: str, body: Any) -> httpx.Response:
        try:
            response = self._client.request(method, self.url + path, json=body)
        except httpx.RequestError as error:
            cause = self._without_key(first_line(error))
            raise _TemporaryFailure(f"{self.url} cannot be reached ({cause}). Check that it is running.") from None
        if response.is_success:
            self._has_answered = True
            return response
        if response.status_code not in _TEMPORARY_STATUSES:
            raise self._refusal(path, response)
        message = f"{self.url} keeps answering {response.status_code} to {path} ({self._cause(response)}). See its log."
        raise _TemporaryFailure(message, response.headers.get("retry-after", ""))

    def _refusal(self, path: str, response: httpx.Response) -> EndpointRefusal:
        status, cause = response.status_code, self._cause(response)
        if status in (401, 403):
            message = f"refused the key in ${KEY_VARIABLE}." if self._key else f"needs an API key. Set ${KEY_VARIABLE}."
        elif response.is_redirect:
            message = f"redirects {path} elsewhere. Give the server's own URL, and check http against https."
        else:
            message = f"answered {status} to {path}: {cause}"
        return EndpointRefusal(f"{self.url} {message}", status, cause)

    def _cause(self, response: httpx.Response) -> str:
        try:
            cause = str(response.json()["error"]["message"])
        except (ValueError, LookupError, TypeError):
            cause = response.text
        printable = "".join(each if each.isprintable() else " " for each in self._without_key(cause)[:300])
        return printable.strip() or response.reason_phrase

    def _without_key(self, text: str) -> str:
        return text.replace(self._key, "[the key]") if self._key else text

    def _not_openai(self, path: str) -> UserError:
        return UserError(f"{self.url}{path} does not answer as OpenAI's API does. Check the URL.")
