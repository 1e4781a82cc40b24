"""serve-head"""

from __future__ import annotations

import argparse
import logging
import os
import signal
import socket
from typing import TYPE_CHECKING, Any

from ...base.errors import UserError, run_command
from ..options import EngineOptions, add_engine_flags, engine_arguments
from ..params import SamplingParams, check_number
from .vllm_flags import add_vllm_flags, apply_vllm_flags, check_loaded

if TYPE_CHECKING:
    from ..core import Core

logger = logging.getLogger(__name__)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="serve-head", description="Serve a model and its draft head over OpenAI's API.", allow_abbrev=False
    )
    add_engine_flags(parser)
    parser.add_argument("--host", default="127.0.0.1", help="(default: 127.0.0.1)")
    parser.add_argument("--port", type=int, default=8000, help="0 picks a free one (default: 8000)")
    parser.add_argument("--served-model-name", nargs="+", default=[], metavar="NAME", help="(default: the target's)")
    parser.add_argument(
        "--api-key", nargs="+", metavar="KEY", help="require one of these keys (default: $DRAFTHEAD_API_KEY, or none)"
    )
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
    add_vllm_flags(parser)
    return parser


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


def _load(engine: dict[str, Any], options: EngineOptions, speculative: dict[str, Any]) -> Core:
    from ..core import Core
    from ..loading import Models

    models = Models(engine["target"], engine["head"], engine["draft_model"], options)
    check_loaded(
        speculative, models.head.config.head_type if models.head else None, str(models.dtype).removeprefix("torch.")
    )
    core = Core(models, options)
    warm_up = SamplingParams(temperature=0, max_tokens=min(8, core.capacity - 1), ignore_eos=True)
    core.complete([core.new_request([0], warm_up)])
    core.stats = type(core.stats)()
    return core


def _run(args: argparse.Namespace, unknown: list[str]) -> None:
    if unknown:
        raise UserError(f"{unknown[0].split('=')[0]} is not supported. serve-head --help lists the options.")
    speculative = apply_vllm_flags(args)
    engine = engine_arguments(args)
    options = EngineOptions.parse(
        {key: value for key, value in engine.items() if key not in ("target", "head", "draft_model")}
    )
    check_number("--max-num-queued-reqs", args.max_num_queued_reqs, 0, whole=True)
    check_number("--log-interval", args.log_interval, 0.1, 1e6)
    keys = args.api_key or [key for name in ("DRAFTHEAD_API_KEY", "VLLM_API_KEY") if (key := os.environ.get(name))]
    if not all(keys):
        raise UserError("--api-key is empty. Give a key, or leave the option out.")
    with _bind(args.host, args.port) as listener:
        import uvicorn

        from .app import Server
        from .worker import Worker

        worker = Worker(
            lambda: _load(engine, options, speculative), next(iter(args.served_model_name), None), args.log_interval
        )
        server = Server(worker, args.served_model_name, keys, args.max_num_queued_reqs)
        config = uvicorn.Config(
            server.app(), log_level="warning", timeout_graceful_shutdown=args.shutdown_timeout, ws="none"
        )
        http = uvicorn.Server(config)
        for number in (signal.SIGINT, signal.SIGTERM):  # uvicorn raises the signal again once it has drained
            signal.signal(number, lambda *_: setattr(http, "should_exit", True))
        listener.listen(config.backlog)
        host = f"[{args.host}]" if ":" in args.host else args.host
        logger.info("Serving %s at http://%s:%d", server.names[0], host, listener.getsockname()[1])
        try:
            http.run([listener])
        finally:
            worker.stop()


def main() -> None:
    run_command(lambda: _run(*build_parser().parse_known_args()))
