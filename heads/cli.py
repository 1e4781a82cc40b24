"""export-head"""

from __future__ import annotations

import argparse

from ..base.errors import UserError, run_command
from ..base.version import version


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="export-head",
        description="Write a head in another engine's layout, or push it to the Hub.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {version()}")
    parser.add_argument("head", metavar="HEAD", help="a head's folder or Hub name")
    parser.add_argument(
        "--format",
        choices=["vllm", "sglang", "speculators", "drafthead"],
        help="drafthead is our own, and the default with --push-to-hub",
    )
    parser.add_argument("--output", metavar="DIR", help="a new or empty folder")
    parser.add_argument("--push-to-hub", metavar="REPO", help="upload it to OWNER/NAME; a new repository is private")
    parser.add_argument("--target", metavar="MODEL", help="the model it drafts for (default: the one HEAD records)")
    return parser


def _run(args: argparse.Namespace) -> None:
    if args.format is None and args.push_to_hub is None:
        raise UserError("choose a layout with --format: vllm, sglang, speculators or drafthead.")
    from .formats.export import export_head

    command = export_head(args.head, args.format or "drafthead", args.output, args.target, push_to_hub=args.push_to_hub)
    if args.push_to_hub is not None:
        print(f"Pushed it to {args.push_to_hub}.")
    written = "" if args.output is None else f"Wrote {args.output}. "
    print(f"{written}Serve it with:\n{command}")


def main() -> None:
    run_command(lambda: _run(build_parser().parse_args()))
