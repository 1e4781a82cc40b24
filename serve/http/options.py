"""The settings that serve-head has in addition to the engine's."""

# ruff: noqa: RUF009 (the calls in the defaults return dataclass fields)
import argparse
import json
import os
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from ...base.data.call_forms import REASONING_PARSERS, TOOL_CALL_PARSERS
from ...base.errors import UserError
from ..options import json_object, token_count
from ..settings import Integer, Number, Spec, Strings, Switch, check_fields, choice, number, setting, switch

LOG_LEVELS = ("critical", "error", "warning", "info", "debug", "trace")
API_KEY_VARIABLES = ("DRAFTHEAD_API_KEY", "VLLM_API_KEY")


def _byte_count(text: str) -> int:
    try:
        return token_count(text.removesuffix("B").removesuffix("i"))
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size. Write it like 500M or 2G.") from None


def _origins(text: str) -> list[str]:
    """Parse a JSON list of origins, as vLLM takes it, or a single origin."""
    return json.loads(text) if text.lstrip().startswith("[") else [text]


def _is_host_name(name: str) -> bool:
    return re.fullmatch(r"\*|[\w.:\[\]-]+", name) is not None


def _is_origin(origin: Any) -> bool:
    return isinstance(origin, str) and re.fullmatch(r"\*|null|[\w+.-]+://[^/]*", origin) is not None


def _parser_choice(what: str, known: Collection[str]) -> Any:
    text = f"Parse {what} in this format: {', '.join(known)}. (default: the format of the model's chat template)"
    return choice(None, known, metavar="NAME", help=text)


@dataclass(frozen=True)
class ServerOptions:
    """The settings that serve-head has in addition to the engine's. Each field is also a flag."""

    host: str = setting("127.0.0.1", "a host name or address", help="Listen on this address.")
    port: Integer = number(8000, 0, 65535, whole=True, help="Listen on this port. With 0, a free port is chosen.")
    served_model_name: Strings = setting(
        (), "a list of names", nargs="+", metavar="NAME",
        help="Serve the model under these names. (default: the target's name)",
    )  # fmt: skip
    api_key: Strings = setting(
        (), "a list of keys", nargs="+", metavar="KEY",
        help="Require clients to send one of these keys. (default: $DRAFTHEAD_API_KEY, or no key)",
    )  # fmt: skip
    public_metrics: Switch = switch(False, action="store_true", help="Serve /metrics without asking for an API key.")
    allowed_hosts: Strings = setting(
        (), "a list of host names, such as llm.example.com", lambda hosts: all(map(_is_host_name, hosts)),
        nargs="+", metavar="NAME",
        help="Answer requests whose Host header has one of these names, as behind a proxy. * allows any name.",
    )  # fmt: skip
    allowed_origins: Strings = setting(
        (), "a list of origins, such as https://chat.example.com", lambda origins: all(map(_is_origin, origins)),
        type=_origins, metavar="ORIGINS",
        help="Let web pages from this origin, or from this JSON list of origins, call the server.",
    )  # fmt: skip
    share_across_users: Switch = switch(
        False, help="Let requests share the caches even if their user or safety_identifier differs."
    )
    enable_prompt_tokens_details: Switch = switch(
        False, help="Report cached_tokens, which tells a client whether its prompt has been sent before."
    )
    shared_token_sources: Switch = switch(
        False, help="Let requests that ask for token_sources share the caches. They can then read earlier replies."
    )
    max_num_queued_reqs: Integer = number(
        1024, 0, whole=True, help="Refuse new requests with a 429 while this many are waiting."
    )
    shutdown_timeout: Integer = number(
        60, 0, 10**6, whole=True, metavar="S", help="After SIGTERM, give open requests this many seconds to finish."
    )

    record: str | None = setting(
        None, "the path of a folder", bool, metavar="DIR",
        help="Save finished requests in this folder, for train-head --data DIR.",
    )  # fmt: skip
    record_max_size: Integer | None = number(
        None, 2**12, whole=True, type=_byte_count, metavar="BYTES",
        help="Delete the oldest records when the folder grows past this size. (default: as last set, or 1G)",
    )  # fmt: skip
    watch: Switch = switch(False, help="Load the head again whenever its folder changes.")
    auto_rollback: Switch = switch(True, help="Go back to the previous head if a new one does clearly worse.")

    enable_auto_tool_choice: Switch = switch(
        False, help="Offer tools even to a model whose chat template has no support for them."
    )
    default_chat_template_kwargs: Spec | None = setting(
        None, "a JSON object", type=json_object, metavar="JSON",
        help="Give the chat template these variables, unless a request sets them.",
    )  # fmt: skip
    tool_call_parser: str | None = _parser_choice("tool calls", TOOL_CALL_PARSERS)
    reasoning_parser: str | None = _parser_choice("reasoning", REASONING_PARSERS)

    log_interval: Number = number(10, 0.1, 1e6, metavar="S", help="Log statistics once in this many seconds.")
    disable_log_stats: Switch = switch(False, help="Do not log statistics.")
    uvicorn_log_level: str = choice(
        "warning", LOG_LEVELS, help="Set uvicorn's log level. At info or below, health checks are logged too."
    )
    disable_uvicorn_access_log: Switch = switch(False, help="Do not log requests.")

    def __post_init__(self) -> None:
        try:
            check_fields(self)
        except UserError as error:  # The message starts with the field's name, but operators know only its flag.
            name, _, problem = str(error).partition(" ")
            raise UserError(f"--{name.replace('_', '-')} {problem}") from None
        if not all(key.strip() for key in self.api_key):
            raise UserError("--api-key is empty. Give a key, or leave the option out.")


def api_keys(given: Strings) -> list[str]:
    """Return the keys of --api-key, or else those in the environment. A variable that is empty never means no key.

    White space around a key is dropped, since a header cannot carry it and a secret's file often ends in a newline.
    """
    in_environment = {name: os.environ[name] for name in API_KEY_VARIABLES if name in os.environ}
    keys = [key.strip() for key in given or in_environment.values() if key.strip()]
    if in_environment and not keys:
        names = " and ".join(in_environment)
        raise UserError(f"the API key in {names} is empty. Set a key, or unset {names} to serve without one.")
    return keys
