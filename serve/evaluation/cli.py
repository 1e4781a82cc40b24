"""The eval-head command."""

from __future__ import annotations

import argparse
import contextlib
from pathlib import Path
from typing import Any

from ...base.errors import UserError, run_command
from ...base.flags import CommandParser
from ...base.interrupts import InterruptibleCommand
from ...base.package import version
from ..options import add_engine_flags, engine_arguments, integer_list
from ..settings import add_flags, given_flags
from .settings import EvalSettings


def build_parser() -> CommandParser:
    parser = CommandParser(
        prog="eval-head",
        description="Check that drafting leaves the greedy output unchanged, and measure what drafting gains. "
        "The exit status is 1 if the output changed or a minimum was missed.",
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {version()}")
    head_help = "Evaluate this head: a folder, a Hub name, or mtp for the target's own MTP layer."
    add_engine_flags(parser, head_help, several_targets=True)
    parser.add_argument("more_heads", nargs="*", metavar="HEAD", help="Compare these heads with the first.")
    source = parser.add_mutually_exclusive_group()
    source.add_argument(
        "--prompts",
        metavar="FILE",
        help="Read the prompts from any data that train-head reads. (default: a built-in set)",
    )
    source.add_argument(
        "--prompt-ids", type=integer_list, metavar="A,B,C", help="Use these token ids as the only prompt, for a replay."
    )
    parser.add_argument("--prompt-request", metavar="JSON", help="Give --prompt-ids these settings, for a replay.")
    parser.add_argument(
        "--forecast",
        action="store_true",
        help="Predict in under a minute, without a head, what lookup and a head would gain on these prompts. "
        "--batch-sizes gives the number of concurrent requests.",
    )
    add_flags(parser, EvalSettings)
    parser.add_argument("--json", metavar="FILE", help="Save the report as JSON.")
    parser.add_argument("--html", metavar="FILE", help="Save the report as a web page.")
    parser.add_argument("--wandb", metavar="PROJECT", help="Log the figures to W&B, offline if nobody is logged in.")
    parser.add_argument(
        "--wandb-text", action="store_true", help="Also send W&B the prompts, the replies and the command line."
    )
    return parser


def run(argv: list[str] | None = None) -> int:
    """Run the command with these arguments, and return its exit status."""
    args = build_parser().parse_command(argv)
    arguments = engine_arguments(args, needs_model="server" not in args) | given_flags(args, EvalSettings)
    if args.wandb_text and not args.wandb:
        raise UserError("--wandb-text needs a project to send the text to. Add --wandb PROJECT.")
    if args.forecast and (args.html or args.wandb):
        raise UserError("a forecast has no web page, and is not logged to W&B. Save it with --json FILE.")
    if args.target and len(args.target) == 1:
        arguments["target"] = args.target[0]
    if args.more_heads:
        arguments["head"] = [args.head, *args.more_heads]
    for path in map(Path, filter(None, (args.json, args.html))):
        if path.is_dir() or (args.prompts and path.resolve() == Path(args.prompts).resolve()):
            raise UserError(f"{path} is a folder, or the file of prompts. Name another file for the report.")
        path.parent.mkdir(parents=True, exist_ok=True)

    from .forecast.run import forecast  # these are imported late, so that --help does not wait for torch
    from .report import ReportComparison
    from .run import evaluate
    from .tracking import log_in_new_run

    prompts = _prompts(args)
    if args.forecast:
        predicted = forecast(prompts=prompts, progress=True, **arguments)
        print(predicted)
        if args.json:
            predicted.save_json(args.json)
        return 0
    result = evaluate(prompts=prompts, progress=True, **arguments)
    print(result)
    if args.json:
        result.save_json(args.json)
    if args.html:
        result.save_html(args.html)
    if args.wandb:
        for report in result.reports if isinstance(result, ReportComparison) else [result]:
            log_in_new_run(args.wandb, report, args.wandb_text)
    return int(result.is_failure)


def _prompts(args: argparse.Namespace) -> Any:
    if args.prompt_request is None:
        return args.prompts if args.prompt_ids is None else [args.prompt_ids]
    from ...base.data.conversations import Dialogue
    from ...base.data.row_requests import RowRequest

    if args.prompt_ids:
        with contextlib.suppress(ValueError):
            return [Dialogue.of_tokens(args.prompt_ids, RowRequest.from_json(args.prompt_request))]
    raise UserError("--prompt-request goes with --prompt-ids. Give both as a report's replay command has them.")


def main() -> None:
    message = "interrupted before the report. Run the command again; --num-prompts and --max-tokens make it shorter."
    run_command(lambda: InterruptibleCommand(lambda: message).run(run))
