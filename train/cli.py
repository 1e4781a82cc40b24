"""train-head"""

from __future__ import annotations

import argparse
import shlex
import time
from typing import Any, get_args

import yaml

from ..base.errors import UserError, run_command
from ..base.version import version
from ..heads.kinds import HeadType
from ..serve.options import name_or_none
from .recipe import load_recipe, shipped_recipes


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="train-head",
        description="Distil a draft head from a target model, export it and evaluate it.",
        epilog=f"Shipped recipes: {', '.join(sorted(shipped_recipes()))}. --dry-run lists every key.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {version()}")
    parser.add_argument(
        "words", nargs="*", metavar="RECIPE | section.key=value", help="a recipe's name or YAML file, and overrides"
    )
    parser.add_argument("--target", metavar="MODEL", help="a Hub name, a folder, a GGUF file or a LoRA adapter")
    parser.add_argument(
        "--quantization", metavar="FORMAT", help="q8_0, q4_0, int8, fp8 or none: learn from the model rounded to that"
    )
    parser.add_argument("--head-type", choices=get_args(HeadType))
    parser.add_argument(
        "--data",
        metavar="FILE|FOLDER|HUB_ID",
        help="prompts, conversations, logs or a --record folder (default: the target writes its own prompts)",
    )
    parser.add_argument("--output", metavar="DIR")
    parser.add_argument("--time", metavar="90s|20m|2h", help="plan the samples and steps to take this long in all")
    parser.add_argument("--max-steps", type=int, metavar="N", help="train for exactly this many steps")
    parser.add_argument("--num-samples", type=int, metavar="N", help="rows to use, or prompts to write")
    parser.add_argument("--resume", action="store_true", help="go on with the run in DIR, if there is one")
    parser.add_argument("--dry-run", action="store_true", help="print the recipe, an example and estimates, then stop")
    return parser


def _value(text: str) -> Any:
    """Lists and null as in YAML. The recipe's schema converts the rest, so a name such as 'no' or '007' stays text."""
    try:
        value = yaml.safe_load(text)
    except yaml.YAMLError:
        return text
    return value if value is None or isinstance(value, list) or str(value) == text else text


def _run(args: argparse.Namespace) -> int:
    started = time.monotonic()  # --time includes the imports below
    names = [word for word in args.words if "=" not in word]
    if len(names) > 1:
        raise UserError(f"{names[1]} is neither the recipe ({names[0]}) nor an override such as train.epochs=2.")
    overrides = {}
    for word in args.words:
        key, is_override, text = word.partition("=")
        if is_override:
            overrides[key] = _value(text)
    flags = ("target", "head_type", "data", "output", "time", "max_steps", "num_samples")
    overrides |= {name: getattr(args, name) for name in flags if getattr(args, name) is not None}
    if args.quantization is not None:
        overrides["quantization"] = name_or_none(args.quantization)
    name = names[0] if names else None
    recipe = load_recipe(name, overrides)

    from .planning.dry_run import describe
    from .run import make_plan, recipe_to_resume, run_recipe

    if args.resume:
        recipe = recipe_to_resume(recipe, name, overrides)
    if args.dry_run:
        print(describe(make_plan(recipe)))
        return 0
    run = run_recipe(recipe, args.resume, started)
    if run.report is None:
        return 0
    head = shlex.quote(str(run.head_path))
    print(f"\n{run.report}\n\nReport: {recipe.folder / 'report.html'}")
    if run.report.teacher_forced:
        print(f"Next: export-head {head} --format vllm --output {shlex.quote(str(recipe.folder / 'vllm'))}")
        return 0
    print(f"Next: serve-head {head}" + (f" --quantization {recipe.quantization}" if recipe.quantization else ""))
    return 0 if run.report.passed else 1


def main() -> None:
    run_command(lambda: _run(build_parser().parse_intermixed_args()))
