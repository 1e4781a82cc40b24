"""The serve-head command: its settings, and the steps from a command line to a running server."""

# ruff: noqa: RUF009 (the calls in the defaults return dataclass fields)
import argparse
import logging
import math
import os
import socket
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...base.data.call_forms import REASONING_PARSERS, TOOL_CALL_PARSERS
from ...base.errors import UserError, run_command
from ...base.package import version
from ..options import EngineOptions, add_engine_flags, engine_arguments, token_count
from ..settings import (
    Integer,
    Number,
    Strings,
    Switch,
    add_flags,
    check_fields,
    choice,
    given_flags,
    number,
    setting,
    switch,
)
from .head_watcher import HeadWatcher
from .vllm_flags import VllmStyleParser, add_vllm_flags, apply_vllm_flags, check_speculative_config

if TYPE_CHECKING:
    from .app import HttpServer
    from .worker import Worker

logger = logging.getLogger(__name__)
LOG_LEVELS = ("critical", "error", "warning", "info", "debug", "trace")
API_KEY_VARIABLES = ("DRAFTHEAD_API_KEY", "VLLM_API_KEY")


def _byte_count(text: str) -> int:
    try:
        return token_count(text.removesuffix("B").removesuffix("i"))
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size. Write it like 500M or 2G.") from None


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
    record_max_size: Integer = number(
        2**30, 2**12, whole=True, type=_byte_count, metavar="BYTES",
        help="Delete the oldest records when the folder grows past this size. (default: 1G)",
    )  # fmt: skip
    watch: Switch = switch(False, help="Load the head again whenever its folder changes.")

    enable_auto_tool_choice: Switch = switch(
        False, help="Offer tools even to a model whose chat template has no support for them."
    )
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
        if not all(self.api_key):
            raise UserError("--api-key is empty. Give a key, or leave the option out.")


@dataclass(frozen=True)
class ServeCommand:
    """A checked command line of serve-head, with vLLM's flags already translated."""

    target: str | None
    head: str | None
    draft_model: str | None
    engine: EngineOptions
    server: ServerOptions
    speculative_config: dict[str, Any]  # Its method and dtype can be checked only once the models are open.


def build_parser() -> argparse.ArgumentParser:
    parser = VllmStyleParser(
        prog="serve-head",
        description="Serve a model and its draft head through an OpenAI-compatible API.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {version()}")
    add_engine_flags(
        parser, "Draft with this head, a folder or a Hub name. As with `vllm serve`, it may also name the model itself."
    )
    add_flags(parser.add_argument_group("server options"), ServerOptions)
    add_vllm_flags(parser)
    return parser


def parse_command(arguments: Sequence[str] | None = None) -> ServeCommand:
    args, unknown = build_parser().parse_known_args(arguments)
    if unknown:
        raise UserError(f"{unknown[0].split('=')[0]} is not supported. serve-head --help lists the options.")
    speculative_config = apply_vllm_flags(args)
    engine = engine_arguments(args)
    target, head, draft_model = engine.pop("target"), engine.pop("head"), engine.pop("draft_model")
    server = ServerOptions(**given_flags(args, ServerOptions))
    return ServeCommand(target, head, draft_model, EngineOptions(**engine), server, speculative_config)


def serve(command: ServeCommand) -> int:
    """Load the models and serve requests until a signal or a failure of the engine. Return the exit status."""
    options = command.server
    watcher = HeadWatcher(command.head) if options.watch else None
    with _bind(options.host, options.port) as listener:  # This comes first, so that a taken port is reported at once.
        worker = start_worker(command)
        http = _http_server(worker, options)
        listener.listen(http.config.backlog)
        http.stop_on_signals()
        host = f"[{options.host}]" if ":" in options.host else options.host
        logger.info("Serving %s at http://%s:%d", worker.metrics.model_name, host, listener.getsockname()[1])
        if watcher:
            watcher.start(worker.engine.load_head)
        try:
            http.run([listener])
        finally:
            if watcher:
                watcher.stop()
            worker.stop()
    if worker.failure is not None:
        logger.error("error: the server stopped because its engine failed. Start it again.")
        return 1
    return 0


def start_worker(command: ServeCommand) -> "Worker":
    """Start the engine on its own thread. Everything that can be refused is checked before the weights load."""
    from ..core import EngineCore
    from ..loading import Models
    from .metrics import RetrainingAdvice
    from .recorder import Recorder, RecordStore
    from .worker import Worker

    options, store = command.server, None

    def load() -> EngineCore:
        nonlocal store
        models = Models(command.target, command.head, command.draft_model, command.engine)
        head_type = models.head.config.head_type if models.head else None
        check_speculative_config(command.speculative_config, head_type, str(models.dtype).removeprefix("torch."))
        if options.record is not None:
            store = RecordStore(Path(options.record).expanduser(), options.record_max_size, models.source)
            logger.info("Recording prompts and replies in %s, up to %d bytes.", options.record, options.record_max_size)
        return EngineCore(models, command.engine)

    model_name = next(iter(options.served_model_name), None)
    worker = Worker(load, model_name, math.inf if options.disable_log_stats else options.log_interval)
    if store is not None:
        worker.recorder = Recorder(store)
    worker.metrics.advice = RetrainingAdvice(
        target=worker.target_name,
        head=str(command.head),
        records=options.record,
        is_watched=options.watch,
        quantization=command.engine.quantization,
        trust_remote_code=command.engine.trust_remote_code,
    )
    return worker


def _http_server(worker: "Worker", options: ServerOptions) -> "HttpServer":
    from ...base.data.dialect import Dialect
    from .app import HttpServer, Server

    tokenizer = worker.engine.tokenizer
    dialect = Dialect(tokenizer, options.tool_call_parser, options.reasoning_parser, options.enable_auto_tool_choice)
    dialect.log_limits()
    keys = options.api_key or [key for name in API_KEY_VARIABLES if (key := os.environ.get(name))]
    server = Server(
        worker, options.served_model_name, keys, options.max_num_queued_reqs, options.public_metrics, dialect
    )
    logs_access = not options.disable_uvicorn_access_log
    return HttpServer(server, options.shutdown_timeout, options.uvicorn_log_level, logs_access)


def _bind(host: str, port: int) -> socket.socket:
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        message = f"cannot listen on {host} port {port}: {error.strerror}. Choose another --host or --port."
        raise UserError(message) from None
    return listener


def main() -> None:
    run_command(lambda: serve(parse_command()))
