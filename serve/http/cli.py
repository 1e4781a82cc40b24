"""The serve-head command: the steps from a command line to a running server."""

import logging
import math
import signal
import socket
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...base.errors import UserError, run_command
from ...base.flags import CommandParser
from ...base.package import version
from ..options import EngineOptions, add_engine_flags, engine_arguments
from ..settings import add_flags, given_flags
from .head_watcher import HeadWatcher
from .options import ServerOptions, api_keys
from .vllm_flags import VllmStyleParser, add_vllm_flags, apply_vllm_flags, check_speculative_config

if TYPE_CHECKING:
    from .connections import HttpServer
    from .worker import Worker

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ServeCommand:
    """A checked command line of serve-head, with vLLM's flags already translated."""

    target: str | None
    head: str | None
    draft_model: str | None
    engine: EngineOptions
    server: ServerOptions
    speculative_config: dict[str, Any]  # Its method and dtype can be checked only once the models are open.


def build_parser() -> CommandParser:
    parser = VllmStyleParser(
        prog="serve-head",
        description="Serve a model and its draft head through an OpenAI-compatible API.",
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {version()}")
    add_engine_flags(
        parser,
        "Draft with this head: a folder, a Hub name, or mtp for the target's own MTP layer. As with `vllm serve`, it "
        "may also name the model itself.",
    )
    add_flags(parser.add_argument_group("server options"), ServerOptions)
    add_vllm_flags(parser)
    return parser


def parse_command(arguments: Sequence[str] | None = None) -> ServeCommand:
    parser = build_parser()
    args, unknown = parser.parse_known_args(arguments)
    if unknown:
        raise UserError(parser.describe_unknown(unknown))
    speculative_config = apply_vllm_flags(args)
    engine = engine_arguments(args)
    target, head, draft_model = engine.pop("target"), engine.pop("head"), engine.pop("draft_model")
    server = ServerOptions(**given_flags(args, ServerOptions))
    server = replace(server, api_key=api_keys(server.api_key))
    return ServeCommand(target, head, draft_model, EngineOptions(**engine), server, speculative_config)


def serve(command: ServeCommand) -> int:
    """Load the models and serve requests until a signal or a failure of the engine. Return the exit status."""
    from .rollback import HeadSwitch

    options = command.server
    watcher = HeadWatcher(command.head, command.engine) if options.watch else None
    signal.signal(signal.SIGUSR2, lambda *_: _ask_to_go_back(watcher))
    with _bind(options.host, options.port) as listener:  # This comes first, so that a taken port is reported at once.
        worker = start_worker(command)
        http = _http_server(worker, options)
        listener.listen(http.config.backlog)
        http.stop_on_signals()
        host = f"[{options.host}]" if ":" in options.host else options.host
        logger.info("Serving %s at http://%s:%d", worker.metrics.model_name, host, listener.getsockname()[1])
        if watcher:
            watcher.start(HeadSwitch(worker.engine, worker.metrics, options.auto_rollback))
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


def _ask_to_go_back(watcher: HeadWatcher | None) -> None:
    if watcher is None:
        logger.warning("warning: there is no earlier head to go back to, since the server runs without --watch.")
    else:
        watcher.is_asked_to_go_back = True


def start_worker(command: ServeCommand) -> "Worker":
    """Start the engine on its own thread. Everything that can be refused is checked before the weights load."""
    from ...base.hardware import share_one_heap
    from ..core import EngineCore
    from ..loading import Models
    from .metrics import RetrainingAdvice
    from .recorder import Recorder, RecordStore
    from .served_heads import HeadIdentity, ServedHeads
    from .worker import Worker

    options, store = command.server, None

    def load() -> EngineCore:
        nonlocal store
        models = Models(command.target, command.head, command.draft_model, command.engine)
        head_type = models.head.config.head_type if models.head else None
        check_speculative_config(command.speculative_config, head_type, str(models.dtype).removeprefix("torch."))
        if not command.speculative_config:
            models.suggest_mtp_layer("""To draft with it, add --speculative-config '{"method": "mtp"}'""")
        if options.record is not None:
            store = RecordStore(Path(options.record).expanduser(), options.record_max_size, models.source)
            logger.info("Recording prompts and replies in %s, up to %d bytes.", options.record, store.max_bytes)
        return EngineCore(models, command.engine)

    model_name = next(iter(options.served_model_name), None)
    share_one_heap()
    worker = Worker(load, model_name, math.inf if options.disable_log_stats else options.log_interval)
    if store is not None:
        worker.recorder = Recorder(store)
    if (head := worker.engine.head) is not None:
        worker.metrics.heads = ServedHeads(HeadIdentity.of(head, str(command.head)))
        logger.info("Drafting with head %s.", worker.metrics.heads.current.id)
    worker.metrics.advice = RetrainingAdvice(
        target=worker.target_name,
        head=str(command.head),
        records=options.record,
        is_watched=options.watch,
        quantization=command.engine.quantization,
        trust_remote_code=command.engine.trust_remote_code,
        is_overridden=command.engine.taps is not None or command.engine.rope_theta is not None,
    )
    return worker


def _http_server(worker: "Worker", options: ServerOptions) -> "HttpServer":
    from ...base.data.dialect import Dialect
    from .app import Server
    from .connections import HttpServer

    tokenizer = worker.engine.tokenizer
    dialect = Dialect(tokenizer, options.tool_call_parser, options.reasoning_parser, options.enable_auto_tool_choice)
    dialect.log_limits()
    server = Server(worker, options, dialect)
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
