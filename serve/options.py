"""Engine settings, and the command-line flags for them."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

from ..base.errors import UserError, suggest
from .params import check_number

MAX_DEPTH = 16
MAX_NODES = 128
KERNELS = ("auto", "reference")
DTYPES = {"auto": "auto", "float": "float32", "half": "float16"} | {
    name: name for name in ("float32", "bfloat16", "float16", "float64")
}


@dataclass(frozen=True)
class EngineOptions:
    lookup: bool = True
    num_speculative_tokens: int | str = "auto"
    tree_nodes: int | str = "auto"
    dtype: str = "auto"
    device: str = "auto"
    kernels: str = "auto"
    max_model_len: int | None = None
    kv_cache_tokens: int | None = None
    max_num_seqs: int = 64
    max_num_batched_tokens: int = 2048
    enable_prefix_caching: bool = True
    block_size: int = 16
    gpu_memory_utilization: float = 0.9
    enforce_eager: bool = False
    prompt_lookup_min: int = 1
    prompt_lookup_max: int = 6
    taps: Sequence[int] | None = None
    rope_theta: float | None = None
    chat_template: str | None = None
    trust_remote_code: bool = False

    def __post_init__(self) -> None:
        depth, nodes = (None if value == "auto" else value for value in (self.num_speculative_tokens, self.tree_nodes))
        check_number("num_speculative_tokens, if not 'auto',", depth, 0, MAX_DEPTH, whole=True)
        check_number("tree_nodes, if not 'auto',", nodes, int(depth or 1), MAX_NODES, whole=True)
        for name in ("max_model_len", "kv_cache_tokens"):
            check_number(name, getattr(self, name), 2, whole=True)
        for name in ("max_num_seqs", "max_num_batched_tokens", "block_size", "prompt_lookup_min"):
            check_number(name, getattr(self, name), 1, whole=True)
        check_number("prompt_lookup_max", self.prompt_lookup_max, self.prompt_lookup_min, 32, whole=True)
        check_number("gpu_memory_utilization", self.gpu_memory_utilization, 0.01, 1)
        if self.kernels not in KERNELS:
            raise UserError(f"kernels {self.kernels!r} is unknown. {suggest(str(self.kernels), KERNELS)}")
        dtype = str(self.dtype).removeprefix("torch.")
        if dtype not in DTYPES:
            raise UserError(f"dtype {dtype!r} is unknown. {suggest(dtype, DTYPES)}")
        object.__setattr__(self, "dtype", DTYPES[dtype])

    @staticmethod
    def parse(options: dict[str, Any]) -> EngineOptions:
        known = [item.name for item in fields(EngineOptions)]
        for name in options.keys() - known:
            raise UserError(f"{name} is not an engine option. {suggest(name, known)}")
        return EngineOptions(**options)


def count_or_auto(text: str) -> int | str:
    return text if text == "auto" else int(text)


def integer_list(text: str) -> list[int]:
    return [int(item) for item in text.split(",")]


def add_engine_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("head", nargs="?", metavar="HEAD", help="a head's folder or Hub name")
    parser.add_argument("--target", "--model", metavar="MODEL", help="the model to run (default: the one HEAD records)")
    parser.add_argument("--draft-model", metavar="MODEL", help="draft with a smaller model instead of a head")
    group = parser.add_argument_group("engine options")

    def flag(name: str, text: str, **settings: Any) -> None:
        default = getattr(EngineOptions, name.replace("-", "_"))
        text += "" if default is None or default is False else f" (default: {default})"
        group.add_argument(f"--{name}", help=text, default=argparse.SUPPRESS, **settings)

    switch = argparse.BooleanOptionalAction
    flag("lookup", "n-gram drafts from the prompt and the reply so far", action=switch)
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
    flag("max-model-len", "longest prompt plus reply (default: the model's)", type=int, metavar="N")
    flag("kv-cache-tokens", "size of the KV pool (default: from free memory)", type=int, metavar="N")
    flag("max-num-seqs", "requests decoded at once", type=int, metavar="N")
    flag("max-num-batched-tokens", "prompt tokens prefilled a step", type=int, metavar="N")
    flag("enable-prefix-caching", "reuse the KV of prompts seen before", action=switch)
    flag("block-size", "tokens a KV page", type=int, metavar="N")
    flag("gpu-memory-utilization", "share of the GPU's memory to use", type=float, metavar="F")
    flag("enforce-eager", "do not capture CUDA graphs", action="store_true")
    flag("prompt-lookup-min", "shortest n-gram to match", type=int, metavar="N")
    flag("prompt-lookup-max", "longest n-gram to match", type=int, metavar="N")
    flag("taps", "replace the head's tapped layers", type=integer_list, metavar="A,B,C")
    flag("rope-theta", "replace the head's rotary base", type=float, metavar="F")
    flag("chat-template", "a Jinja template, or a file that holds one", metavar="TEMPLATE")
    flag("trust-remote-code", "run code that comes with the model's config or tokenizer", action="store_true")


def engine_arguments(args: argparse.Namespace) -> dict[str, Any]:
    """Keyword arguments for `Engine`, from flags that `add_engine_flags` declared."""
    if args.target is None and args.head is None:
        raise UserError("name a head (such as runs/demo/head), or a model with --target MODEL.")
    options = {item.name: getattr(args, item.name) for item in fields(EngineOptions) if hasattr(args, item.name)}
    return {"target": args.target, "head": args.head, "draft_model": args.draft_model, **options}
