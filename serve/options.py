"""The engine's options, and the command-line flags that are derived from them."""

# ruff: noqa: RUF009 (the calls in the defaults return dataclass fields)
import argparse
import json
import os
import re
from dataclasses import dataclass, fields
from decimal import Decimal
from numbers import Integral
from typing import Any

from ..base.errors import UserError, suggest
from .settings import (
    Integer,
    Integers,
    Number,
    Spec,
    Switch,
    add_flags,
    check_fields,
    check_number,
    choice,
    given_flags,
    is_within,
    number,
    setting,
    switch,
)  # fmt: skip

MAX_DEPTH = 16
MAX_NODES = 128
MAX_NGRAM = 32
QUANTIZATIONS = ("q8_0", "q4_0", "int8", "fp8")
DTYPES = {"auto": "auto", "float": "float32", "half": "float16"} | {
    name: name for name in ("float32", "bfloat16", "float16", "float64")
}


def count_or_auto(text: str) -> int | str:
    return text if text == "auto" else int(text)


def integer_list(text: str) -> list[int]:
    return [int(item) for item in text.split(",")]


def token_count(text: str) -> int:
    """Parse a count as vLLM does: 32k is 32,000, 32K is 32,768, and 1.5m is 1,500,000."""
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?)([kmgKMG])", text.strip())):
        return int(text)
    amount, suffix = match.groups()
    base = 1024 if suffix.isupper() else 1000
    return int(Decimal(amount) * base ** ("kmg".index(suffix.lower()) + 1))


def token_count_or_auto(text: str) -> int | None:
    return None if text in ("auto", "-1") else token_count(text)


def name_or_none(text: str) -> str | None:
    return None if text.lower() == "none" else text.lower()


def json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"it is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError('it must be a JSON object, such as {"key": 1}.')
    return value


def _auto_or_count(low: int, high: int, help: str) -> Any:
    def accepts(value: Any) -> bool:
        return value == "auto" if isinstance(value, str) else is_within(value, low, high)

    expected = f"'auto' or an integer from {low} to {high}"
    return setting("auto", expected, accepts, help=help, type=count_or_auto, metavar="N")


@dataclass(frozen=True)
class EngineOptions:
    """Each field is a keyword argument of `Engine`, and a flag of serve-head and eval-head."""

    # Drafting
    lookup: Switch = switch(True, help="Draft from n-grams in the prompt and in the reply so far.")
    shared_lookup: Switch = switch(
        True, help="Let lookup also draft from earlier replies that have the same API key, user and cache_salt."
    )
    num_speculative_tokens: Integer | str = _auto_or_count(
        0, MAX_DEPTH, help="Draft this many tokens deep. 0 is plain decoding."
    )
    tree_nodes: Integer | str = _auto_or_count(
        1, MAX_NODES, help="Verify this many draft tokens per round. A fixed depth without this flag gives a chain."
    )
    prompt_lookup_min: Integer = number(1, 1, MAX_NGRAM, whole=True, help="Match n-grams of at least this length.")
    prompt_lookup_max: Integer = number(6, 1, MAX_NGRAM, whole=True, help="Match n-grams of at most this length.")
    taps: Integers | None = setting(
        None, "a list of layer numbers", help="Override the head's tapped layers.", type=integer_list, metavar="A,B,C"
    )
    rope_theta: Number | None = setting(
        None, "a number", help="Override the head's rotary base.", type=float, metavar="F"
    )

    # The target
    dtype: str = choice("auto", DTYPES, help="Run in this dtype. auto is float32 on a CPU and 16 bits on a GPU.")
    device: Any = setting("auto", "a torch device", help="Run on cpu, cuda or cuda:N.")  # checked by choose_device
    kernels: str = choice(
        "auto",
        ("auto", "reference"),
        help="auto runs C kernels on a CPU and Triton kernels on a GPU. reference runs the slower PyTorch kernels.",
    )
    quantization: str | None = choice(
        None,
        QUANTIZATIONS,
        help="Round the weights at load to q8_0, q4_0, int8 or fp8. This changes the model's output.",
        aliases=["-q"],
        type=name_or_none,
        choices=None,
        metavar="FORMAT",
    )
    model_impl: str = choice(
        "auto",
        ("auto", "transformers"),
        help="transformers runs any model through transformers' modules, unfused.",
    )
    chat_template: str | None = setting(
        None,
        "a Jinja template or the path of one",
        help="Use this Jinja chat template, or the one in this file.",
        metavar="TEMPLATE",
    )
    hf_overrides: Spec | None = setting(
        None,
        "a mapping from keys of config.json to their values",
        help="Override these keys of the model's config.json, for example to turn YaRN on.",
        type=json_object,
        metavar="JSON",
    )
    generation_config: str = setting(
        "auto",
        "'auto', 'vllm' or the path of a folder",
        bool,
        help="Take the sampling defaults from the generation_config.json in this folder. auto is the model's own, and "
        "vllm is none.",
        metavar="DIR",
    )
    override_generation_config: Spec | None = setting(
        None,
        "a mapping from keys of generation_config.json to their values",
        help='Override these sampling defaults, such as {"temperature": 0.5}.',
        type=json_object,
        metavar="JSON",
    )
    trust_remote_code: Switch = switch(False, help="Run the code that comes with the model's config or tokenizer.")
    enforce_eager: Switch = switch(False, help="Do not capture CUDA graphs.")

    # Scheduling and the KV cache
    max_model_len: Integer | None = number(
        None,
        2,
        whole=True,
        help="Limit a prompt plus its reply to this many tokens, such as 4096 or 32k. (default: the model's limit)",
        type=token_count_or_auto,
    )
    max_num_seqs: Integer = number(64, 1, whole=True, help="Decode at most this many requests at once.")
    max_num_batched_tokens: Integer = number(
        2048, 1, whole=True, help="Prefill at most this many prompt tokens per step.", type=token_count
    )
    kv_cache_tokens: Integer | None = number(
        None,
        2,
        whole=True,
        help="Allocate a KV cache for this many tokens. (default: sized from the free memory)",
        type=token_count,
    )
    kv_cache_dtype: str = choice(
        "auto",
        ("auto", "float32", "bfloat16", "float16"),
        help="Store the KV cache in this dtype. auto is float16 with integer arithmetic, and --dtype otherwise.",
    )
    block_size: Integer = number(16, 1, whole=True, help="Put this many tokens in each page of the KV cache.")
    enable_prefix_caching: Switch = switch(True, help="Reuse the KV of prompts that were seen before.")
    gpu_memory_utilization: Number = number(0.9, 0.01, 1, help="Use this share of the GPU's memory.")

    def __post_init__(self) -> None:
        for name in ("dtype", "kv_cache_dtype"):
            object.__setattr__(self, name, str(getattr(self, name) or "auto").removeprefix("torch."))
        for item in fields(self):
            object.__setattr__(self, item.name, _normalize(getattr(self, item.name), item.default))
        check_fields(self)
        depth, nodes = self.num_speculative_tokens, self.tree_nodes
        if not isinstance(depth, str) and not isinstance(nodes, str):
            check_number("tree_nodes, if not 'auto',", nodes, max(depth, 1), MAX_NODES, whole=True)
        check_number("prompt_lookup_max", self.prompt_lookup_max, self.prompt_lookup_min, MAX_NGRAM, whole=True)
        object.__setattr__(self, "dtype", DTYPES[self.dtype])

    @staticmethod
    def parse(options: dict[str, Any]) -> "EngineOptions":
        """Build the options from keyword arguments, and suggest the right name for one that is misspelled."""
        known = [item.name for item in fields(EngineOptions)]
        for name in options.keys() - known:
            raise UserError(f"{name} is not an engine option. {suggest(name, known)}")
        return EngineOptions(**options)


def _normalize(value: Any, default: Any) -> Any:
    """Convert a value to the built-in type that the engine expects. It recognizes a count by `isinstance(_, int)`."""
    if value is None and not isinstance(default, bool):
        return default
    if isinstance(value, Integral) and not isinstance(value, bool):
        return int(value)
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def add_engine_flags(
    parser: argparse.ArgumentParser,
    head_help: str = "Draft with this head (a folder or Hub name).",
    several_targets: bool = False,
) -> None:
    """Add the arguments that name the models, and a flag for each engine option."""
    parser.add_argument("head", nargs="?", metavar="HEAD", help=head_help)
    parser.add_argument(
        "--target",
        "--model",
        metavar="MODEL",
        action="append" if several_targets else "store",
        help="Run this model: a folder, a Hub name or a GGUF file. "
        + "Repeat the flag to compare HEAD on several, such as a base and its fine-tune. " * several_targets
        + "(default: the model that HEAD was trained for)",
    )
    parser.add_argument("--draft-model", metavar="MODEL", help="Draft with this smaller model instead of a head.")
    add_flags(parser.add_argument_group("engine options"), EngineOptions)


def engine_arguments(args: argparse.Namespace, needs_model: bool = True) -> dict[str, Any]:
    """Return the keyword arguments for `Engine`, from the arguments that `add_engine_flags` added."""
    if needs_model and args.target is None and args.head is None:
        raise UserError("name a head (such as runs/demo/head), or a model with --target MODEL.")
    return {"target": args.target, "head": args.head, "draft_model": args.draft_model} | given_flags(
        args, EngineOptions
    )
