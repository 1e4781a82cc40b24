"""Support for command lines written for `vllm serve`. Each flag is translated, accepted as harmless, or refused."""

from __future__ import annotations

import argparse
import json
import logging
import os
import sys
from collections.abc import Sequence
from typing import Any

from ...base.errors import UserError, suggest
from ...base.flags import CommandParser
from ...heads.kinds import KINDS, NATIVE_HEAD
from ..options import DTYPES, MAX_DEPTH, json_object

logger = logging.getLogger(__name__)
# Each of these options is accepted with the listed values, which ask for what this server does anyway. None means that
# any value is accepted.
HARMLESS_VALUES: dict[str, tuple[str, ...] | None] = {
    "tensor-parallel-size": ("1",), "pipeline-parallel-size": ("1",), "data-parallel-size": ("1",),
    "speculative-draft-tensor-parallel-size": ("1",), "api-server-count": ("1",), "num-scheduler-steps": ("1",),
    "distributed-executor-backend": ("mp", "uni"),
    "load-format": ("auto", "safetensors", "gguf"), "config-format": ("auto", "hf"), "tokenizer-mode": ("auto", "hf"),
    "revision": ("main",), "tokenizer-revision": ("main",),
    "cpu-offload-gb": ("0",), "seed": ("0",), "max-logprobs": ("20",), "logprobs-mode": ("raw_logprobs",),
    "scheduling-policy": ("fcfs",), "preemption-mode": ("recompute",), "task": ("auto", "generate"),
    "runner": ("auto", "generate"), "response-role": ("assistant",), "chat-template-content-format": ("auto", "string"),
    "swap-space": None, "max-log-len": None, "max-seq-len-to-capture": None, "max-lora-rank": None, "max-loras": None,
    "compilation-config": None, "attention-backend": None, "stream-interval": ("1",),
    "max-cudagraph-capture-size": None, "guided-decoding-backend": None, "prefix-caching-hash-algo": None,
    # These apply to images, audio and video, and a request that has any is refused.
    "limit-mm-per-prompt": None, "mm-processor-kwargs": None, "mm-processor-cache-gb": None, "media-io-kwargs": None,
    "mm-processor-cache-type": None, "mm-encoder-tp-mode": None,
}  # fmt: skip
# These switches ask for what this server does anyway, or they tune a part of vLLM that changes no reply.
HARMLESS_SWITCHES = (
    "enable-chunked-prefill", "no-enable-chunked-prefill", "async-scheduling", "no-async-scheduling",
    "disable-custom-all-reduce", "no-disable-custom-all-reduce", "disable-cascade-attn", "no-disable-cascade-attn",
    "disable-log-requests", "no-enable-log-requests", "no-enable-log-outputs", "disable-fastapi-docs",
    "disable-frontend-multiprocessing", "disable-async-output-proc", "use-v2-block-manager", "no-enable-lora",
    "no-enable-expert-parallel", "language-model-only", "no-language-model-only", "skip-mm-profiling",
    "disable-mm-preprocessor-cache", "enable-request-id-headers", "enable-reasoning",
)  # fmt: skip
_SHORT_FLAGS = {
    "tensor-parallel-size": "-tp", "pipeline-parallel-size": "-pp", "data-parallel-size": "-dp",
    "compilation-config": "-cc",
}  # fmt: skip
_CONFIG_FLAGS = ("--speculative-config", "-sc")
# These flags take a JSON object, which may also be given key by key.
_OBJECT_FLAGS = (
    "--hf-overrides", "--override-generation-config", "--default-chat-template-kwargs", "--structured-outputs-config",
    "--limit-mm-per-prompt", "--mm-processor-kwargs", "--media-io-kwargs", "--compilation-config", "-cc",
)  # fmt: skip
# Each of these flags stands for a key of --speculative-config, and has a value of this type.
_KEY_FLAGS = {
    "spec-method": ("method", str),
    "spec-model": ("model", str),
    "spec-tokens": ("num_speculative_tokens", int),
    "speculative-model": ("model", str),
    "ngram-prompt-lookup-min": ("prompt_lookup_min", int),
    "ngram-prompt-lookup-max": ("prompt_lookup_max", int),
}
_NGRAM = ("ngram", "[ngram]")
# For each method, this is the argument of `Engine` that takes the config's model.
_MODEL_ROLES = dict.fromkeys(KINDS, "head") | {"draft_model": "draft_model"}
_COPIED_KEYS = ("num_speculative_tokens", "tree_nodes", "prompt_lookup_min", "prompt_lookup_max")
_CONFIG_KEYS = ("method", "model", "dtype", *_COPIED_KEYS)
_HARMLESS_ENTRIES = (("draft_tensor_parallel_size", 1), ("revision", "main"))
_HARMLESS_KEYS = ("attention_backend", "disable_padded_drafter_batch", "enforce_eager", "max_model_len")
_BLOCK_METHODS = {"dflash", "dspark"}  # Some heads go by one of these names in vLLM, and by the other here.


class VllmStyleParser(CommandParser):
    """A parser that also accepts vLLM's spellings: underscores in flags, and dotted keys of JSON objects."""

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        return super().parse_known_args(_respell(sys.argv[1:] if args is None else args), namespace)


def _respell(arguments: Sequence[str]) -> list[str]:
    """Rewrite vLLM's spellings in the form that argparse knows.

    `--max_model_len=9 -sc.method ngram` becomes `-sc={"method": "ngram"} --max-model-len=9`.
    """
    respelled: list[str] = []
    objects: dict[str, dict[str, Any]] = {}
    rest = iter(arguments)
    for argument in rest:
        if argument == "--":
            respelled += [argument, *rest]
            break
        name, equals, value = argument.partition("=")
        flag, dot, key = name.partition(".")
        if flag.startswith("--"):
            flag = flag.replace("_", "-")
        if not dot or flag not in (*_CONFIG_FLAGS, *_OBJECT_FLAGS):
            respelled.append(flag + dot + key + equals + value)
            continue
        if not equals and (value := next(rest, "--")).startswith("--"):
            raise UserError(f"{name} needs a value.")
        *parents, last = key.replace("-", "_").split(".")
        section = objects.setdefault(flag, {})
        for parent in parents:
            if not isinstance(section := section.setdefault(parent, {}), dict):
                raise UserError(f"{name} sets a key inside {parent}, which has a value already. Drop one.")
        section[last] = _json_or_text(value)
    for flag in objects.keys() & {argument.partition("=")[0] for argument in respelled} - {*_CONFIG_FLAGS}:
        raise UserError(f"{flag} is given both as JSON and key by key. Put all the keys in the JSON.")
    return [*(f"{flag}={json.dumps(value)}" for flag, value in objects.items()), *respelled]


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text


def add_vllm_flags(parser: argparse.ArgumentParser) -> None:
    text = f"Configure drafting in vLLM's way, with a JSON object. Its keys may be {', '.join(_CONFIG_KEYS)}."
    parser.add_argument(*_CONFIG_FLAGS, action="append", default=[], metavar="JSON", help=text)
    for name, (_, kind) in _KEY_FLAGS.items():
        parser.add_argument(f"--{name}", type=kind, help=argparse.SUPPRESS)
    parser.add_argument("--rope-scaling", type=json_object, help=argparse.SUPPRESS)
    parser.add_argument("--structured-outputs-config", type=json_object, default={}, help=argparse.SUPPRESS)
    parser.add_argument("--enable-lora", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--lora-modules", nargs="+", default=[], help=argparse.SUPPRESS)
    for name in HARMLESS_VALUES:
        short = [_SHORT_FLAGS[name]] if name in _SHORT_FLAGS else []
        parser.add_argument(f"--{name}", *short, help=argparse.SUPPRESS)
    for name in HARMLESS_SWITCHES:
        parser.add_argument(f"--{name}", action="store_true", help=argparse.SUPPRESS)


def apply_vllm_flags(args: argparse.Namespace) -> dict[str, Any]:
    """Translate vLLM's flags into our own in `args`. Return the speculative config, for `check_speculative_config`."""
    for name, values in HARMLESS_VALUES.items():
        if values and _value_of(args, name) not in (None, *values):
            raise UserError(f"--{name} is supported only as {' or '.join(values)}. Leave it out.")
    config = _speculative_config(args)
    if args.head and args.target is None:
        names_a_drafter = "model" in config or config.get("method") == "ngram"
        if names_a_drafter or not _is_head(args.head):  # The name is the target, as in `vllm serve MODEL`.
            args.target, args.head = args.head, None
    settings = {key: config[key] for key in _COPIED_KEYS if key in config} | _drafter_settings(args, config)
    for key, value in settings.items():
        if (given := getattr(args, key, None)) not in (None, value):
            raise UserError(f"{key} is {given} on the command line but {value} in --speculative-config. Drop one.")
        setattr(args, key, value)
    if args.rope_scaling is not None:  # This flag is older than --hf-overrides.
        args.hf_overrides = {"rope_scaling": args.rope_scaling} | getattr(args, "hf_overrides", {})
    _apply_structured_outputs_config(args)
    if args.enable_lora or args.lora_modules:
        _serve_adapter(args)
    return config


def _apply_structured_outputs_config(args: argparse.Namespace) -> None:
    for key, value in args.structured_outputs_config.items():
        if key == "reasoning_parser" and value:
            args.reasoning_parser = getattr(args, "reasoning_parser", value)
        elif key != "backend" and value:
            per_request = ", and set it in each request's structured_outputs" if key == "disable_any_whitespace" else ""
            raise UserError(f"--structured-outputs-config does not support {key}. Leave it out{per_request}.")


def _serve_adapter(args: argparse.Namespace) -> None:
    """Make the one adapter of --lora-modules the target, under its name. It is merged, so its base is not served."""
    from ...base.files import find_folder, read_json

    if len(args.lora_modules) != 1:
        raise UserError("--enable-lora is not supported, except with one adapter in --lora-modules. Name just one.")
    module = _json_or_text(args.lora_modules[0])
    name, _, path = args.lora_modules[0].partition("=")
    if isinstance(module, dict):
        name, path = module.get("name"), module.get("path")
    if not (name and path and isinstance(name, str) and isinstance(path, str)):
        raise UserError('--lora-modules must be NAME=PATH, or {"name": NAME, "path": PATH}.')
    base = read_json(find_folder(path, ["adapter_config.json"]) / "adapter_config.json").get("base_model_name_or_path")
    if args.target is not None and os.path.realpath(args.target) != os.path.realpath(str(base)):
        raise UserError(
            f"the adapter {path} names {base} as its base, and not {args.target}. Serve {base}, or change "
            "base_model_name_or_path in the adapter's adapter_config.json."
        )
    logger.info("Serving only the adapter %s, which is merged into %s.", name, base)
    args.target, args.served_model_name = path, [name]


def _value_of(args: argparse.Namespace, flag: str) -> Any:
    return getattr(args, flag.replace("-", "_"))


def _speculative_config(args: argparse.Namespace) -> dict[str, Any]:
    """Merge every --speculative-config and the flags for its keys, and drop the entries that change nothing."""
    config: dict[str, Any] = {}
    for text in args.speculative_config:
        try:
            entries = json.loads(text or "{}")
        except ValueError as error:
            raise UserError(f"--speculative-config is not valid JSON: {error}") from None
        if not isinstance(entries, dict):
            raise UserError('--speculative-config must be a JSON object, such as {"method": "ngram"}.')
        config |= {key: value for key, value in entries.items() if value is not None}
    for flag, (key, _) in _KEY_FLAGS.items():
        value = _value_of(args, flag)
        if value is not None and config.setdefault(key, value) != value:
            raise UserError(f"--{flag} is {value}, but --speculative-config's {key} is {config[key]}. Drop one.")
    config = {
        key: value
        for key, value in config.items()
        if (key, value) not in _HARMLESS_ENTRIES and key not in _HARMLESS_KEYS
    }
    for key in config.keys() - _CONFIG_KEYS:
        raise UserError(f"--speculative-config does not support {key}. {suggest(key, _CONFIG_KEYS)}")
    if config.get("model") in _NGRAM:
        config.setdefault("method", "ngram")
    if config.get("method") == "ngram_gpu":
        config["method"] = "ngram"
    if str(config.get("method")).endswith("_mtp"):  # vLLM used to have a name for each family, such as deepseek_mtp.
        config["method"] = NATIVE_HEAD
    if type(depth := config.get("num_speculative_tokens")) is int and depth > MAX_DEPTH:  # A block may be longer.
        logger.info("Drafting %d tokens deep, which is the limit here, instead of %d.", MAX_DEPTH, depth)
        config["num_speculative_tokens"] = MAX_DEPTH
    methods = (*_MODEL_ROLES, "ngram")
    if (method := config.get("method", "ngram")) not in methods:
        raise UserError(f"--speculative-config does not support method {method}. {suggest(str(method), methods)}")
    return config


def _drafter_settings(args: argparse.Namespace, config: dict[str, Any]) -> dict[str, Any]:
    """Return the values of our own flags that the config's method and model stand for."""
    method, model = config.get("method"), config.get("model")
    if method == "ngram":
        if args.head or args.draft_model or model not in (None, *_NGRAM):
            raise UserError("--speculative-config's method ngram takes no head or draft model. Drop one of them.")
        return {"lookup": True}
    if model is None and method == NATIVE_HEAD and not args.head:
        return {"head": args.target if os.path.isdir(NATIVE_HEAD) else NATIVE_HEAD}  # Either names the target's layer.
    if model is None:
        if method and not getattr(args, _MODEL_ROLES[method]):
            raise UserError(f"--speculative-config's method {method} needs a model. Give one as the key model.")
        return {}
    if method:
        return {_MODEL_ROLES[method]: str(model)}
    return {"head" if _is_head(str(model)) else "draft_model": str(model)}


def _is_head(name: str) -> bool:
    from ...heads.formats.checkpoint import is_head  # This imports torch, which --help must not.

    return is_head(name)


def check_speculative_config(config: dict[str, Any], head_type: str | None, dtype: str) -> None:
    """Refuse a config whose method or dtype does not match the head and the target that were opened."""
    method = config.get("method", head_type)
    if head_type and method != head_type and {method, head_type} != _BLOCK_METHODS:
        raise UserError(
            f"--speculative-config's method is {method}, but the head's type is {head_type}. Leave the method out."
        )
    if DTYPES.get(str(config.get("dtype", "auto"))) not in ("auto", dtype):
        raise UserError(
            f"--speculative-config's dtype is {config['dtype']}, but drafts run in the target's {dtype}. Leave "
            "that key out. --dtype sets both."
        )
