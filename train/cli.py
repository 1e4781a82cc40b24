"""The train-head command. Its flags are declared with the recipe's keys, in recipe.py."""

from __future__ import annotations

import argparse
import json
import shlex
import time
from pathlib import Path
from typing import Any

import yaml

from ..base.errors import UserError, run_command
from ..base.flags import CommandParser
from ..base.package import version
from .recipe import Recipe, flags
from .recipe_reader import load_recipe, shipped_recipes


def build_parser() -> CommandParser:
    parser = CommandParser(
        prog="train-head",
        description="Train a draft head for a target model, then export and evaluate it.",
        epilog=f"The shipped recipes are {', '.join(sorted(shipped_recipes()))}. --dry-run lists the keys.",
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {version()}")
    parser.add_argument(
        "words",
        nargs="*",
        metavar="RECIPE | section.key=value",
        help="Name a shipped recipe or a YAML file, and override any of its keys.",
    )
    for flag in flags().values():
        parser.add_argument(
            f"--{flag.name.replace('_', '-')}",
            help=flag.help,
            metavar=flag.metavar,
            type=flag.parse,
            choices=flag.choices,
            default=argparse.SUPPRESS,
        )
    parser.add_argument(
        "--resume",
        action="store_true",
        help="Continue the run in DIR, if there is one, with the recipe that it stored.",
    )
    parser.add_argument(
        "--dry-run",
        action="store_true",
        help="Print the recipe, one example and the memory and disk needed, then stop.",
    )
    return parser


def _parse_value(text: str) -> Any:
    """Read lists and null as YAML does. The recipe converts the rest, so a name such as "no" or "007" stays text."""
    try:
        value = yaml.safe_load(text)
    except yaml.YAMLError:
        return text
    return value if value is None or isinstance(value, list) or str(value) == text else text


def _recipe_and_overrides(args: argparse.Namespace) -> tuple[str | None, dict[str, Any]]:
    names = [word for word in args.words if "=" not in word]
    if len(names) > 1:
        raise UserError(f"{names[1]} is neither the recipe ({names[0]}) nor an override such as train.epochs=2.")
    assignments = (word.split("=", 1) for word in args.words if "=" in word)
    overrides = {key: _parse_value(text) for key, text in assignments}
    overrides |= {flag.name: getattr(args, flag.name) for flag in flags().values() if flag.name in args}
    return names[0] if names else None, overrides


def _run(args: argparse.Namespace) -> int:
    started = time.monotonic()  # A time budget includes the slow imports below.
    name, overrides = _recipe_and_overrides(args)
    recipe = None if args.resume else load_recipe(name, overrides)  # This reports a mistake before those imports.

    from .planning.dry_run import describe
    from .planning.plan import make_plan
    from .run import recipe_to_resume, run_recipe

    recipe = recipe or recipe_to_resume(name, overrides)
    if args.dry_run:
        print(describe(make_plan(recipe)))
        return 0
    run = run_recipe(recipe, args.resume, started)
    if run.report is None:
        return 0
    print(f"\n{run.report}\n\nReport: {recipe.folder / 'report.html'}")
    print(f"Next: {next_command(recipe, run.head_path, can_serve=not run.report.teacher_forced)}")
    return 0 if run.report.teacher_forced or run.report.passed else 1


def next_command(recipe: Recipe, head: Path, can_serve: bool) -> str:
    """Return the command that serves the head on the target as it was loaded for training, or else exports the head."""
    if not can_serve:
        return shlex.join(["export-head", str(head), "--format", "vllm", "--output", str(recipe.folder / "vllm")])
    words = ["serve-head", str(head)]
    if recipe.quantization:
        words += ["--quantization", recipe.quantization]
    if recipe.dtype != "auto":
        words += ["--dtype", recipe.dtype]
    if recipe.trust_remote_code:
        words.append("--trust-remote-code")
    if recipe.data.chat_template_kwargs:
        words += ["--default-chat-template-kwargs", json.dumps(recipe.data.chat_template_kwargs)]
    return shlex.join(words)


def main() -> None:
    run_command(lambda: _run(build_parser().parse_command()))
