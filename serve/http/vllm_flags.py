"""vLLM's command line: what translates, what is harmless, and what is refused."""

from __future__ import annotations

import argparse
import json
from typing import Any

from ...base.errors import UserError, suggest

# The values at which an option asks for what this server does anyway. None: any value. Empty: it takes none.
HARMLESS: dict[str, tuple[str, ...] | None] = {
    "tensor-parallel-size": ("1",), "pipeline-parallel-size": ("1",), "data-parallel-size": ("1",),
    "kv-cache-dtype": ("auto",), "quantization": ("none", "None"), "load-format": ("auto", "safetensors"),
    "tokenizer-mode": ("auto",), "generation-config": ("auto",), "revision": ("main",), "cpu-offload-gb": ("0",),
    "seed": ("0",), "max-logprobs": ("20",), "scheduling-policy": ("fcfs",), "task": ("auto", "generate"),
    "runner": ("auto", "generate"), "response-role": ("assistant",), "swap-space": None,
    "distributed-executor-backend": ("mp", "uni"), "enable-chunked-prefill": (), "disable-log-requests": (),
    "no-enable-log-requests": (), "disable-custom-all-reduce": (), "disable-uvicorn-access-log": (),
}  # fmt: skip
_SHORT = {"tensor-parallel-size": "-tp", "pipeline-parallel-size": "-pp", "data-parallel-size": "-dp"}
_METHODS = {"eagle3": "head", "eagle": "head", "medusa": "head", "draft_model": "draft_model", "ngram": None}
_COPIED = ("num_speculative_tokens", "tree_nodes", "prompt_lookup_min", "prompt_lookup_max")


def add_vllm_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--speculative-config", metavar="JSON", help=f"vLLM's: method, model, dtype, {', '.join(_COPIED)}"
    )
    for name, values in HARMLESS.items():
        flags = filter(None, (f"--{name}", _SHORT.get(name)))
        parser.add_argument(
            *flags, action="store_true" if values == () else "store", default=None, help=argparse.SUPPRESS
        )


def apply_vllm_flags(args: argparse.Namespace) -> dict[str, Any]:
    """Fold --speculative-config into `args`. Returns it, for the checks that need the models loaded."""
    for name, values in HARMLESS.items():
        if values and getattr(args, name.replace("-", "_")) not in (None, *values):
            raise UserError(f"--{name} is supported only as {' or '.join(values)}. Leave it out.")
    try:
        config = json.loads(args.speculative_config or "{}")
    except ValueError as error:
        raise UserError(f"--speculative-config is not valid JSON: {error}") from None
    if not isinstance(config, dict):
        raise UserError('--speculative-config must be a JSON object, such as {"method": "ngram"}.')
    config = {
        key: value
        for key, value in config.items()
        if value is not None and (key, value) != ("draft_tensor_parallel_size", 1)
    }
    known = ("method", "model", "dtype", *_COPIED)
    for key in config.keys() - known:
        raise UserError(f"--speculative-config does not support {key}. {suggest(key, known)}")
    model = config.get("model")
    method = str(config.get("method", "ngram" if model in ("ngram", "[ngram]") else "")) or None
    if method is not None and method not in _METHODS:
        raise UserError(f"--speculative-config does not support method {method}. {suggest(method, _METHODS)}")
    if config and args.head and args.target is None and (model or method == "ngram"):
        args.target, args.head = args.head, None  # as in `vllm serve MODEL --speculative-config ...`
    settings = {key: config[key] for key in _COPIED if key in config}
    if method == "ngram":
        settings |= {"lookup": True, "head": None, "draft_model": None}
        if args.head or args.draft_model or model not in (None, "ngram", "[ngram]"):
            raise UserError("--speculative-config's method ngram takes no head or draft model. Drop one of them.")
    elif model is not None:
        settings[_METHODS[method] if method else _kind_of(str(model))] = str(model)  # type: ignore[index]
    elif method and not getattr(args, _METHODS[method] or ""):
        raise UserError(f"--speculative-config's method {method} needs a model.")
    for key, value in settings.items():
        if getattr(args, key, None) not in (None, value):
            raise UserError(
                f"{key} is {getattr(args, key)} on the command line but {value} in --speculative-config. Drop one."
            )
        setattr(args, key, value)
    return config


def _kind_of(model: str) -> str:
    """A whole model has several layers, and a head does not."""
    from ...base.files import find_folder, read_json

    saved = read_json(find_folder(model, ["config.json"]) / "config.json")
    is_head = "medusa" in str(saved).lower() or saved.get("num_hidden_layers", 1) == 1
    return "head" if is_head else "draft_model"


def check_loaded(config: dict[str, Any], head_type: str | None, dtype: str) -> None:
    if head_type and config.get("method", head_type) != head_type:
        raise UserError(
            f"--speculative-config's method is {config['method']}, but the head's type is {head_type}. Correct it."
        )
    if {"half": "float16", "float": "float32"}.get(str(config.get("dtype")), config.get("dtype", "auto")) not in (
        "auto",
        dtype,
    ):
        raise UserError(
            f"--speculative-config's dtype is {config['dtype']}, but drafts run in the target's {dtype}. Set "
            "--dtype to match."
        )
