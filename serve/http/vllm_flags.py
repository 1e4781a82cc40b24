"""Support for command lines written for `vllm serve`. Each flag is translated, accepted as harmless, or refused."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Sequence
from typing import Any

from ...base.errors import UserError, suggest
from ...heads.kinds import KINDS
from ..options import DTYPES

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
    "swap-space": None, "max-log-len": None, "max-seq-len-to-capture": None,
}  # fmt: skip
# These switches ask for what this server does anyway, or they tune a part of vLLM that changes no reply.
HARMLESS_SWITCHES = (
    "enable-chunked-prefill", "no-enable-chunked-prefill", "async-scheduling", "no-async-scheduling",
    "disable-custom-all-reduce", "no-disable-custom-all-reduce", "disable-cascade-attn", "no-disable-cascade-attn",
    "disable-log-requests", "no-enable-log-requests", "no-enable-log-outputs", "disable-fastapi-docs",
    "disable-frontend-multiprocessing", "disable-async-output-proc", "use-v2-block-manager", "no-enable-lora",
    "no-enable-expert-parallel", "enable-prompt-tokens-details",
)  # fmt: skip
_SHORT_FLAGS = {"tensor-parallel-size": "-tp", "pipeline-parallel-size": "-pp", "data-parallel-size": "-dp"}
_CONFIG_FLAGS = ("--speculative-config", "-sc")
# These flags are older than --speculative-config. Each maps to the key that replaced it, and to the type of its value.
_OLDER_FLAGS = {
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
# Only a head's config.json has these keys.
_HEAD_KEYS = {"speculators_model_type", "speculators_config", "medusa_num_heads", "draft_vocab_size", "eagle_config"}


class VllmStyleParser(argparse.ArgumentParser):
    """A parser that also accepts vLLM's spellings: underscores in flags, and dotted keys of --speculative-config."""

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        return super().parse_known_args(_respell(sys.argv[1:] if args is None else args), namespace)


def _respell(arguments: Sequence[str]) -> list[str]:
    """Rewrite vLLM's spellings in the form that argparse knows.

    `--max_model_len=9 -sc.method ngram` becomes `--max-model-len=9 -sc {"method": "ngram"}`.
    """
    respelled: list[str] = []
    rest = iter(arguments)
    for argument in rest:
        if argument == "--":
            return [*respelled, argument, *rest]
        name, equals, value = argument.partition("=")
        flag, dot, key = name.partition(".")
        if flag.startswith("--"):
            flag = flag.replace("_", "-")
        if flag in _CONFIG_FLAGS and dot:
            if not equals and (value := next(rest, "--")).startswith("--"):
                raise UserError(f"{name} needs a value.")
            respelled += [flag, json.dumps({key.replace("-", "_"): _json_or_text(value)})]
        else:
            respelled.append(flag + dot + key + equals + value)
    return respelled


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text


def add_vllm_flags(parser: argparse.ArgumentParser) -> None:
    text = f"Configure drafting in vLLM's way, with a JSON object. Its keys may be {', '.join(_CONFIG_KEYS)}."
    parser.add_argument(*_CONFIG_FLAGS, action="append", default=[], metavar="JSON", help=text)
    for name, (_, kind) in _OLDER_FLAGS.items():
        parser.add_argument(f"--{name}", type=kind, help=argparse.SUPPRESS)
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
    return config


def _value_of(args: argparse.Namespace, flag: str) -> Any:
    return getattr(args, flag.replace("-", "_"))


def _speculative_config(args: argparse.Namespace) -> dict[str, Any]:
    """Merge every --speculative-config and the older flags into one object, and drop entries that change nothing."""
    config: dict[str, Any] = {}
    for text in args.speculative_config:
        try:
            entries = json.loads(text or "{}")
        except ValueError as error:
            raise UserError(f"--speculative-config is not valid JSON: {error}") from None
        if not isinstance(entries, dict):
            raise UserError('--speculative-config must be a JSON object, such as {"method": "ngram"}.')
        config |= {key: value for key, value in entries.items() if value is not None}
    for flag, (key, _) in _OLDER_FLAGS.items():
        value = _value_of(args, flag)
        if value is not None and config.setdefault(key, value) != value:
            raise UserError(f"--{flag} is {value}, but --speculative-config's {key} is {config[key]}. Drop one.")
    config = {key: value for key, value in config.items() if (key, value) not in _HARMLESS_ENTRIES}
    for key in config.keys() - _CONFIG_KEYS:
        raise UserError(f"--speculative-config does not support {key}. {suggest(key, _CONFIG_KEYS)}")
    if config.get("model") in _NGRAM:
        config.setdefault("method", "ngram")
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
    if model is None:
        if method and not getattr(args, _MODEL_ROLES[method]):
            raise UserError(f"--speculative-config's method {method} needs a model. Give one as the key model.")
        return {}
    if method:
        return {_MODEL_ROLES[method]: str(model)}
    return {"head" if _is_head(str(model)) else "draft_model": str(model)}


def _is_head(name: str) -> bool:
    """Return whether `name` is a head rather than a whole model or an adapter. This downloads no weights."""
    from ...base.files import find_folder, open_safetensors, read_json
    from ...base.models.gguf.file import is_gguf

    if is_gguf(name):
        return False
    folder = find_folder(name, ["config.json", "adapter_config.json"])
    if (folder / "adapter_config.json").exists():
        return False
    if not (folder / "config.json").exists():
        return True  # The head's loader gives the best message about what is missing.
    saved = read_json(folder / "config.json")
    kind = f"{saved.get('model_type')} {saved.get('architectures')}".lower()
    if saved.get("format") == "drafthead" or saved.keys() & _HEAD_KEYS or "eagle" in kind or "medusa" in kind:
        return True
    if saved.get("num_hidden_layers") != 1:
        return False
    # An EAGLE head has the config of a model with one layer. Only the tensors tell them apart.
    weights = folder / "model.safetensors"
    tensors = open_safetensors(weights).keys() if weights.exists() else []
    return "model.embed_tokens.weight" not in tensors or any(tensor.endswith("fc.weight") for tensor in tensors)


def check_speculative_config(config: dict[str, Any], head_type: str | None, dtype: str) -> None:
    """Refuse a config whose method or dtype does not match the head and the target that were opened."""
    if head_type and config.get("method", head_type) != head_type:
        raise UserError(
            f"--speculative-config's method is {config['method']}, but the head's type is {head_type}. Correct it."
        )
    if DTYPES.get(str(config.get("dtype", "auto"))) not in ("auto", dtype):
        raise UserError(
            f"--speculative-config's dtype is {config['dtype']}, but drafts run in the target's {dtype}. Set "
            "--dtype to match."
        )
