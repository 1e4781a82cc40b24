"""Engine settings, and the command-line flags for them."""

# ruff: noqa: RUF009 (the calls in the defaults return dataclass fields)
import argparse
import os
import re
from dataclasses import dataclass, fields
from decimal import Decimal
from numbers import Integral
from typing import Any

from ..base.errors import UserError, suggest
from .params import Integer, Integers, Number, Switch, check_fields, check_number, number, setting, switch

MAX_DEPTH = 16
MAX_NODES = 128
MAX_NGRAM = 32
KERNELS = ("auto", "reference")
QUANTIZATIONS = ("q8_0", "q4_0", "int8", "fp8")
KV_CACHE_DTYPES = ("auto", "float32", "bfloat16", "float16")
MODEL_IMPLS = ("auto", "transformers")
_CHOICES = {
    "kernels": KERNELS,
    "quantization": QUANTIZATIONS,
    "kv_cache_dtype": KV_CACHE_DTYPES,
    "model_impl": MODEL_IMPLS,
}
DTYPES = {"auto": "auto", "float": "float32", "half": "float16"} | {
    name: name for name in ("float32", "bfloat16", "float16", "float64")
}


def _auto_or_count(low: int, high: int) -> Any:
    def accepts(value: Any) -> bool:
        return value == "auto" or (not isinstance(value, str | bool) and low <= value <= high)

    return setting("auto", f"'auto' or an integer from {low} to {high}", accepts)


def _plain(value: Any, default: Any) -> Any:
    """`value` in the type that the engine expects: it tells a count from "auto" by whether it is an int."""
    if value is None and not isinstance(default, bool):
        return default
    if isinstance(value, Integral) and not isinstance(value, bool):
        return int(value)
    return os.fspath(value) if isinstance(value, os.PathLike) else value


@dataclass(frozen=True)
class EngineOptions:
    lookup: Switch = switch(True)
    num_speculative_tokens: Integer | str = _auto_or_count(0, MAX_DEPTH)
    tree_nodes: Integer | str = _auto_or_count(1, MAX_NODES)
    dtype: str = setting("auto", "a torch dtype or its name")
    device: Any = "auto"  # whatever torch.device takes; checked when it is chosen
    kernels: str = setting("auto", " or ".join(KERNELS))
    quantization: str | None = setting(None, " or ".join(QUANTIZATIONS))
    model_impl: str = setting("auto", " or ".join(MODEL_IMPLS))
    max_model_len: Integer | None = number(None, 2, whole=True)
    kv_cache_tokens: Integer | None = number(None, 2, whole=True)
    max_num_seqs: Integer = number(64, 1, whole=True)
    max_num_batched_tokens: Integer = number(2048, 1, whole=True)
    enable_prefix_caching: Switch = switch(True)
    block_size: Integer = number(16, 1, whole=True)
    gpu_memory_utilization: Number = number(0.9, 0.01, 1)
    enforce_eager: Switch = switch(False)
    prompt_lookup_min: Integer = number(1, 1, MAX_NGRAM, whole=True)
    prompt_lookup_max: Integer = number(6, 1, MAX_NGRAM, whole=True)
    taps: Integers | None = setting(None, "a list of layer numbers")
    rope_theta: Number | None = setting(None, "a number")
    chat_template: str | None = setting(None, "a Jinja template or the path of one")
    trust_remote_code: Switch = switch(False)
    shared_lookup: Switch = switch(True)
    kv_cache_dtype: str = setting("auto", "a torch dtype or its name")

    def __post_init__(self) -> None:
        for name in ("dtype", "kv_cache_dtype"):
            object.__setattr__(self, name, str(getattr(self, name) or "auto").removeprefix("torch."))
        for item in fields(self):
            object.__setattr__(self, item.name, _plain(getattr(self, item.name), item.default))
        check_fields(self)
        depth, nodes = self.num_speculative_tokens, self.tree_nodes
        if not isinstance(depth, str) and not isinstance(nodes, str):
            check_number("tree_nodes, if not 'auto',", nodes, max(depth, 1), MAX_NODES, whole=True)
        check_number("prompt_lookup_max", self.prompt_lookup_max, self.prompt_lookup_min, MAX_NGRAM, whole=True)
        for name, known in _CHOICES.items():
            if (value := getattr(self, name)) not in (None, *known):
                raise UserError(f"{name} {value!r} is unknown. {suggest(str(value), known)}")
        if self.dtype not in DTYPES:
            raise UserError(f"dtype {self.dtype!r} is unknown. {suggest(self.dtype, DTYPES)}")
        object.__setattr__(self, "dtype", DTYPES[self.dtype])

    @staticmethod
    def parse(options: dict[str, Any]) -> "EngineOptions":
        known = [item.name for item in fields(EngineOptions)]
        for name in options.keys() - known:
            raise UserError(f"{name} is not an engine option. {suggest(name, known)}")
        return EngineOptions(**options)


def count_or_auto(text: str) -> int | str:
    return text if text == "auto" else int(text)


def integer_list(text: str) -> list[int]:
    return [int(item) for item in text.split(",")]


def token_count(text: str) -> int:
    """A count as vLLM spells them: 32k is 32,000, 32K is 32,768, and 1.5m is 1,500,000."""
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?)([kmgKMG])", text.strip())):
        return int(text)
    amount, suffix = match.groups()
    base = 1024 if suffix.isupper() else 1000
    return int(Decimal(amount) * base ** ("kmg".index(suffix.lower()) + 1))


def token_count_or_auto(text: str) -> int | None:
    return None if text in ("auto", "-1") else token_count(text)


def name_or_none(text: str) -> str | None:
    return None if text.lower() == "none" else text.lower()


def add_engine_flags(parser: argparse.ArgumentParser, head_help: str = "a head's folder or Hub name") -> None:
    parser.add_argument("head", nargs="?", metavar="HEAD", help=head_help)
    parser.add_argument("--target", "--model", metavar="MODEL", help="a folder, Hub name or GGUF (default: HEAD's own)")
    parser.add_argument("--draft-model", metavar="MODEL", help="draft with a smaller model instead of a head")
    group = parser.add_argument_group("engine options")

    def flag(name: str, text: str, *short: str, **settings: Any) -> None:
        default = getattr(EngineOptions, name.replace("-", "_"))
        text += "" if default is None or default is False else f" (default: {default})"
        group.add_argument(f"--{name}", *short, help=text, default=argparse.SUPPRESS, **settings)

    on_or_off = argparse.BooleanOptionalAction
    flag("lookup", "n-gram drafts from the prompt and the reply so far", action=on_or_off)
    flag("shared-lookup", "with lookup, also from earlier replies of the same key and cache_salt", action=on_or_off)
    flag("num-speculative-tokens", "draft depth; 0 is plain decoding", type=count_or_auto, metavar="N")
    flag(
        "tree-nodes",
        "draft tokens verified a round; a fixed depth alone gives a chain",
        type=count_or_auto,
        metavar="N",
    )
    flag("dtype", "auto is float32 on a CPU and 16 bits on a GPU", choices=list(DTYPES))
    flag("device", "cpu, cuda or cuda:N")
    flag("kernels", "auto is C on a CPU and Triton on a GPU; reference is their PyTorch twins", choices=KERNELS)
    flag("kv-cache-dtype", "auto is float16 with integer arithmetic, and else the dtype", choices=KV_CACHE_DTYPES)
    flag(
        "quantization",
        "q8_0, q4_0, int8 or fp8: round the weights at load, which changes the model's output",
        "-q",
        type=name_or_none,
        metavar="FORMAT",
    )
    flag("model-impl", "transformers runs even a Llama through transformers' modules", choices=MODEL_IMPLS)
    flag(
        "max-model-len",
        "longest prompt plus reply, such as 4096 or 32k (default: the model's)",
        type=token_count_or_auto,
        metavar="N",
    )
    flag("kv-cache-tokens", "size of the KV pool (default: from free memory)", type=token_count, metavar="N")
    flag("max-num-seqs", "requests decoded at once", type=int, metavar="N")
    flag("max-num-batched-tokens", "prompt tokens prefilled a step", type=token_count, metavar="N")
    flag("enable-prefix-caching", "reuse the KV of prompts seen before", action=on_or_off)
    flag("block-size", "tokens a KV page", type=int, metavar="N")
    flag("gpu-memory-utilization", "share of the GPU's memory to use", type=float, metavar="F")
    flag("enforce-eager", "do not capture CUDA graphs", action=on_or_off)
    flag("prompt-lookup-min", "shortest n-gram to match", type=int, metavar="N")
    flag("prompt-lookup-max", "longest n-gram to match", type=int, metavar="N")
    flag("taps", "replace the head's tapped layers", type=integer_list, metavar="A,B,C")
    flag("rope-theta", "replace the head's rotary base", type=float, metavar="F")
    flag("chat-template", "a Jinja template, or a file that holds one", metavar="TEMPLATE")
    flag("trust-remote-code", "run code that comes with the model's config or tokenizer", action=on_or_off)


def engine_arguments(args: argparse.Namespace, needs_model: bool = True) -> dict[str, Any]:
    """Keyword arguments for `Engine`, from flags that `add_engine_flags` declared."""
    if needs_model and args.target is None and args.head is None:
        raise UserError("name a head (such as runs/demo/head), or a model with --target MODEL.")
    options = {item.name: getattr(args, item.name) for item in fields(EngineOptions) if hasattr(args, item.name)}
    return {"target": args.target, "head": args.head, "draft_model": args.draft_model, **options}
