"""serve-head"""

from __future__ import annotations

import argparse
import logging
import math
import os
import socket
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...base.errors import UserError, run_command
from ...base.version import version
from ..options import EngineOptions, add_engine_flags, engine_arguments, token_count
from ..params import check_number
from .advice import RefreshAdvice
from .chat.forms import REASONING_PARSERS, TOOL_CALL_PARSERS
from .head_watcher import HeadWatcher
from .vllm_flags import VllmStyleParser, add_vllm_flags, apply_vllm_flags, check_loaded

if TYPE_CHECKING:
    from ...base.models.source import ModelSource
    from ..engine import Engine
    from .worker import Worker

logger = logging.getLogger(__name__)
LOG_LEVELS = ("critical", "error", "warning", "info", "debug", "trace")
SMALLEST_RECORD_BYTES = 2**12


def build_parser() -> argparse.ArgumentParser:
    parser = VllmStyleParser(
        prog="serve-head", description="Serve a model and its draft head over OpenAI's API.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {version()}")
    add_engine_flags(parser, "a head's folder or Hub name; or a whole model's, as `vllm serve` takes it")
    parser.add_argument("--host", default="127.0.0.1", help="(default: 127.0.0.1)")
    parser.add_argument("--port", type=int, default=8000, help="0 picks a free one (default: 8000)")
    parser.add_argument("--served-model-name", nargs="+", default=[], metavar="NAME", help="(default: the target's)")
    parser.add_argument(
        "--api-key", nargs="+", metavar="KEY", help="require one of these keys (default: $DRAFTHEAD_API_KEY, or none)"
    )
    parser.add_argument("--record", metavar="DIR", help="keep finished requests there, for train-head --data DIR")
    parser.add_argument(
        "--record-max-size",
        type=_byte_count,
        default="1G",
        metavar="BYTES",
        help="past this, the oldest records are deleted (default: 1G)",
    )
    parser.add_argument(
        "--watch",
        action=argparse.BooleanOptionalAction,
        default=False,
        help="swap in the head whenever its folder changes",
    )
    parser.add_argument("--public-metrics", action="store_true", help="serve /metrics without the API key")
    parser.add_argument(
        "--enable-auto-tool-choice",
        action=argparse.BooleanOptionalAction,
        default=False,
        help="offer tools even to a model whose chat template knows none",
    )
    for flag, parsers in (("--tool-call-parser", TOOL_CALL_PARSERS), ("--reasoning-parser", REASONING_PARSERS)):
        parser.add_argument(flag, choices=parsers, metavar="NAME", help=f"{', '.join(parsers)} (default: the model's)")
    parser.add_argument(
        "--max-num-queued-reqs",
        type=int,
        default=1024,
        metavar="N",
        help="answer 429 past this many waiting (default: 1024)",
    )
    parser.add_argument(
        "--shutdown-timeout", type=int, default=60, metavar="S", help="seconds to drain after SIGTERM (default: 60)"
    )
    parser.add_argument(
        "--log-interval", type=float, default=10, metavar="S", help="seconds between statistics lines (default: 10)"
    )
    parser.add_argument(
        "--disable-log-stats", action=argparse.BooleanOptionalAction, default=False, help="log no statistics lines"
    )
    parser.add_argument(
        "--uvicorn-log-level",
        choices=LOG_LEVELS,
        default="warning",
        help="info also logs health checks (default: warning)",
    )
    parser.add_argument(
        "--disable-uvicorn-access-log",
        action=argparse.BooleanOptionalAction,
        default=False,
        help="log no requests",
    )
    add_vllm_flags(parser)
    return parser


def _byte_count(text: str) -> int:
    try:
        return token_count(text.removesuffix("B").removesuffix("i"))
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size. Write it like 500M or 2G.") from None


def _bind(host: str, port: int) -> socket.socket:
    """Before the model loads, so that a taken port is reported at once."""
    check_number("--port", port, 0, 65535, whole=True)
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        raise UserError(
            f"cannot listen on {host} port {port}: {error.strerror}. Choose another --host or --port."
        ) from None
    return listener


def _load(
    engine: dict[str, Any],
    options: EngineOptions,
    speculative: dict[str, Any],
    before_weights: Callable[[ModelSource], None] | None = None,
) -> Engine:
    from ..engine import Engine
    from ..loading import Models

    models = Models(engine["target"], engine["head"], engine["draft_model"], options)
    check_loaded(
        speculative, models.head.config.head_type if models.head else None, str(models.dtype).removeprefix("torch.")
    )
    if before_weights:
        before_weights(models.source)
    return Engine.on(models, options)


def _start_worker(
    args: argparse.Namespace, engine: dict[str, Any], options: EngineOptions, speculative: dict[str, Any]
) -> Worker:
    from .recorder import Recorder, RecordStore
    from .worker import Worker

    recorder = None

    def open_records(source: ModelSource) -> None:
        nonlocal recorder
        if args.record is not None:
            recorder = Recorder(RecordStore(Path(args.record).expanduser(), args.record_max_size, source))
            logger.info("Recording prompts and replies in %s, up to %d bytes.", args.record, args.record_max_size)

    name = next(iter(args.served_model_name), None)
    log_interval = math.inf if args.disable_log_stats else args.log_interval
    worker = Worker(lambda: _load(engine, options, speculative, open_records), name, log_interval)
    worker.recorder = recorder
    worker.metrics.advice = RefreshAdvice(
        worker.target_name, str(args.head), args.record, args.watch, options.quantization, options.trust_remote_code
    )
    return worker


def _run(args: argparse.Namespace, unknown: list[str]) -> int:
    if unknown:
        raise UserError(f"{unknown[0].split('=')[0]} is not supported. serve-head --help lists the options.")
    speculative = apply_vllm_flags(args)
    engine = engine_arguments(args)
    options = EngineOptions.parse(
        {key: value for key, value in engine.items() if key not in ("target", "head", "draft_model")}
    )
    check_number("--max-num-queued-reqs", args.max_num_queued_reqs, 0, whole=True)
    check_number("--shutdown-timeout", args.shutdown_timeout, 0, 10**6, whole=True)
    check_number("--log-interval", args.log_interval, 0.1, 1e6)
    check_number("--record-max-size", args.record_max_size, SMALLEST_RECORD_BYTES, whole=True)
    if args.record == "":
        raise UserError("--record is empty. Give a folder, or leave the option out.")
    watcher = HeadWatcher(args.head) if args.watch else None
    keys = args.api_key or [key for name in ("DRAFTHEAD_API_KEY", "VLLM_API_KEY") if (key := os.environ.get(name))]
    if not all(keys):
        raise UserError("--api-key is empty. Give a key, or leave the option out.")
    with _bind(args.host, args.port) as listener:
        from .app import HttpServer, Server
        from .chat.dialect import Dialect

        worker = _start_worker(args, engine, options, speculative)
        tokenizer = worker.engine.tokenizer
        dialect = Dialect(tokenizer, args.tool_call_parser, args.reasoning_parser, args.enable_auto_tool_choice)
        dialect.log_limits()
        server = Server(worker, args.served_model_name, keys, args.max_num_queued_reqs, args.public_metrics, dialect)
        http = HttpServer(server, args.shutdown_timeout, args.uvicorn_log_level, not args.disable_uvicorn_access_log)
        listener.listen(http.config.backlog)
        host = f"[{args.host}]" if ":" in args.host else args.host
        http.stop_on_signals()
        logger.info("Serving %s at http://%s:%d", server.names[0], host, listener.getsockname()[1])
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


def main() -> None:
    run_command(lambda: _run(*build_parser().parse_known_args()))
