"""The export-head command."""

from __future__ import annotations

import argparse

from ..base.errors import UserError, run_command
from ..base.flags import CommandParser
from ..base.package import version


def build_parser() -> CommandParser:
    parser = CommandParser(
        prog="export-head",
        description="Write a head in the layout that another engine loads, or push it to the Hugging Face Hub.",
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {version()}")
    parser.add_argument("head", metavar="HEAD", help="the head's folder, or its name on the Hub")
    parser.add_argument(
        "--format",
        choices=["vllm", "sglang", "speculators", "gguf", "drafthead"],
        help="the layout to write; with --push-to-hub, the default is drafthead's own",
    )
    parser.add_argument(
        "--output", metavar="PATH", help="the folder to write, which must be new or empty, or for gguf a new file"
    )
    parser.add_argument(
        "--push-to-hub",
        metavar="REPO",
        help="upload the head to the repository OWNER/NAME, which is private if it is new",
    )
    parser.add_argument(
        "--target",
        metavar="MODEL",
        help="the model that the head drafts for, or for gguf its GGUF file (default: the one that HEAD records)",
    )
    return parser


def _run(args: argparse.Namespace) -> None:
    if args.format is None and args.push_to_hub is None:
        raise UserError("choose a layout with --format: vllm, sglang, speculators, gguf or drafthead.")
    from .formats.export import export_head

    command = export_head(args.head, args.format or "drafthead", args.output, args.target, push_to_hub=args.push_to_hub)
    if args.push_to_hub is not None:
        print(f"Pushed it to {args.push_to_hub}.")
    written = "" if args.output is None else f"Wrote {args.output}. "
    print(f"{written}Serve it with:\n{command}")


def main() -> None:
    run_command(lambda: _run(build_parser().parse_command()))
