"""The train-head command. Its flags are declared with the recipe's keys, in recipe.py.

Slow imports are made inside the functions, where Ctrl-C is handled.
"""

from __future__ import annotations

import argparse
import gc
import json
import os
import shlex
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..base.errors import UserError, run_command
from ..base.flags import CommandParser
from ..base.interrupts import InterruptibleCommand, stop_with_parent
from ..base.package import version

if TYPE_CHECKING:
    from .planning.hardware import Hardware
    from .recipe import Recipe


def build_parser() -> CommandParser:
    from .recipe import flags
    from .recipe_reader import shipped_recipes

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
        help="Continue the run in DIR, if there is one, with its stored recipe. More steps or samples extend it.",
    )
    parser.add_argument(
        "--generate-only",
        action="store_true",
        help="Generate the text into DIR and stop. Commands that share DIR divide the rows. Train with --data DIR.",
    )
    parser.add_argument(
        "--dry-run",
        action="store_true",
        help="Print the recipe, one example and the memory and disk needed, then stop.",
    )
    parser.add_argument(
        "--hardware",
        metavar="16x80GB",
        help="Make --dry-run plan for these GPUs and project the time. A card may be named, as in 8xH100.",
    )
    return parser


def _parse_value(text: str) -> Any:
    """Read lists and null as YAML does. The recipe converts the rest, so a name such as "no" or "007" stays text."""
    import yaml

    try:
        value = yaml.safe_load(text)
    except yaml.YAMLError:
        return text
    return value if value is None or isinstance(value, list) or str(value) == text else text


def _recipe_and_overrides(args: argparse.Namespace) -> tuple[str | None, dict[str, Any]]:
    from .recipe import flags

    names = [word for word in args.words if "=" not in word]
    if len(names) > 1:
        raise UserError(f"{names[1]} is neither the recipe ({names[0]}) nor an override such as train.epochs=2.")
    assignments = (word.split("=", 1) for word in args.words if "=" in word)
    overrides = {key: _parse_value(text) for key, text in assignments}
    overrides |= {flag.name: getattr(args, flag.name) for flag in flags().values() if flag.name in args}
    return names[0] if names else None, overrides


def _described_hardware(args: argparse.Namespace) -> Hardware | None:
    if args.hardware is None:
        return None
    if not args.dry_run:
        raise UserError(
            "--hardware only plans a run, so add --dry-run. To train on several GPUs, leave it out and start one rank "
            "per GPU: torchrun --nproc-per-node N -m drafthead.train ..."
        )
    from .planning.hardware import Hardware

    return Hardware.parse(args.hardware)


def _run(command: InterruptibleCommand) -> int:
    started = time.monotonic()  # A time budget includes the slow imports below.
    from .recipe_reader import load_recipe

    args = build_parser().parse_command()
    hardware = _described_hardware(args)
    name, overrides = _recipe_and_overrides(args)
    recipe = None if args.resume else load_recipe(name, overrides)  # This reports a mistake before those imports.

    gc.disable()  # The imports create millions of objects that live on. Each collection would go through them all.
    import transformers.modeling_utils  # noqa: F401

    from .export import NO_TIME_TO_EVALUATE
    from .generation_stage import INTERRUPTED, generate_only, plan_generation
    from .planning.dry_run import describe
    from .planning.plan import make_plan
    from .run import recipe_to_resume, run_recipe
    from .state.run_folder import RunFolder

    gc.freeze()
    gc.enable()
    recipe = recipe or recipe_to_resume(name, overrides)
    if args.dry_run:
        print(describe((plan_generation if args.generate_only else make_plan)(recipe, hardware), args.generate_only))
        return 0
    if args.generate_only:
        command.message = lambda: INTERRUPTED
        generate_only(recipe, started)
        return 0
    command.message = RunFolder(recipe.folder).describe_interruption
    run = run_recipe(recipe, args.resume, started)
    if run.report is None:
        return 0
    print(f"\n{run.report}\n\nReport: {recipe.folder / 'report.html'}")
    is_unevaluated = NO_TIME_TO_EVALUATE in run.report.findings.problems
    can_serve = is_unevaluated or not run.report.teacher_forced
    print(f"Next: {next_command(recipe, run.head_path, can_serve, is_unevaluated)}")
    return int(run.report.is_failure)


def next_command(recipe: Recipe, head: Path, can_serve: bool, is_unevaluated: bool = False) -> str:
    """Return the command that serves or evaluates the head on the target as training loaded it, or that exports it."""
    if not can_serve:
        return shlex.join(["export-head", str(head), "--format", "vllm", "--output", str(recipe.folder / "vllm")])
    words = ["eval-head" if is_unevaluated else "serve-head", str(head)]
    if is_unevaluated and recipe.eval.prompts:
        words += ["--prompts", recipe.eval.prompts]
    if recipe.quantization:
        words += ["--quantization", recipe.quantization]
    if recipe.dtype != "auto":
        words += ["--dtype", recipe.dtype]
    if recipe.trust_remote_code:
        words.append("--trust-remote-code")
    if recipe.data.chat_template_kwargs and not is_unevaluated:  # eval-head reads them from the run's folder.
        words += ["--default-chat-template-kwargs", json.dumps(recipe.data.chat_template_kwargs)]
    return shlex.join(words)


def main() -> None:
    if "TORCHELASTIC_RUN_ID" in os.environ:
        stop_with_parent()
    command = InterruptibleCommand(lambda: "interrupted before any work was done. Run the same command again.")
    run_command(lambda: command.run(lambda: _run(command)))
