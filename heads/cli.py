"""export-head"""

from __future__ import annotations

import argparse

from ..base.errors import run_command
from ..base.version import version


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="export-head", description="Write a head in another engine's layout.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {version()}")
    parser.add_argument("head", metavar="HEAD", help="a head's folder or Hub name")
    parser.add_argument("--format", required=True, choices=["vllm", "sglang", "speculators"])
    parser.add_argument("--output", required=True, metavar="DIR", help="a new or empty folder")
    parser.add_argument("--target", metavar="MODEL", help="the model it drafts for (default: the one HEAD records)")
    return parser


def _run(args: argparse.Namespace) -> None:
    from .formats.export import export_head

    command = export_head(args.head, args.format, args.output, args.target)
    print(f"Wrote {args.output}. Serve it with:\n{command}")


def main() -> None:
    run_command(lambda: _run(build_parser().parse_args()))
