"""eval-head"""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...base.errors import UserError, run_command
from ...base.version import version
from ...base.wandb_login import wandb_arguments
from ..options import add_engine_flags, engine_arguments, integer_list

if TYPE_CHECKING:
    from .report import Report

PASSED_ON = (
    "column", "split", "subset", "chat_template_kwargs", "num_prompts", "max_turns", "max_tokens", "temperature",
    "reference", "tolerance", "injection", "batch_sizes", "stress", "acceptance_only", "min_acceptance", "min_speedup",
    "server", "server_model",
)  # fmt: skip


def _json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError(f"""{text!r} is not a JSON object such as '{{"enable_thinking": false}}'""")
    return value


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="eval-head",
        description="Check that drafting leaves greedy output unchanged, and measure what it gains. Exits "
        "with 1 if the output changed or a minimum was missed.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {version()}")
    add_engine_flags(parser)
    parser.add_argument("more_heads", nargs="*", metavar="HEAD", help="more heads, to compare with the first")
    parser.add_argument(
        "--server",
        metavar="URL",
        help="evaluate this running OpenAI-compatible server; its key is read from OPENAI_API_KEY",
    )
    parser.add_argument("--server-model", metavar="NAME", help="the model to ask that server for, if it has several")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--prompts", metavar="FILE", help="any data that train-head reads (default: a built-in set)")
    source.add_argument(
        "--prompt-ids", type=integer_list, metavar="A,B,C", help="one prompt as token ids, to replay a divergence"
    )
    parser.add_argument("--column", metavar="NAME", help="the column that holds the prompts")
    parser.add_argument("--split", default="train", metavar="NAME", help="of a folder or dataset (default: train)")
    parser.add_argument("--subset", metavar="NAME", help="of a folder or dataset")
    parser.add_argument(
        "--chat-template-kwargs",
        type=_json_object,
        metavar="JSON",
        help="options of the chat template, which a row's own override (default: those of the head's run)",
    )
    parser.add_argument("--num-prompts", type=int, metavar="N", help="use the first N prompts")
    parser.add_argument("--max-turns", type=int, metavar="N", help="use the first N turns of each")
    parser.add_argument("--max-tokens", type=int, default=128, metavar="N", help="tokens a reply (default: 128)")
    parser.add_argument(
        "--temperature", type=float, default=0.0, metavar="T", help="measure sampled replies (default: 0, greedy)"
    )
    parser.add_argument(
        "--acceptance-only", action="store_true", help="measure acceptance in batches; compare and time nothing"
    )
    parser.add_argument("--min-acceptance", type=float, metavar="X", help="fail if the acceptance length is below X")
    parser.add_argument("--min-speedup", type=float, metavar="X", help="fail if the speed-up is below X")
    parser.add_argument(
        "--reference", metavar="MODEL", help="the transformers model to compare with (default: the target)"
    )
    parser.add_argument(
        "--tolerance", type=float, metavar="F", help="largest logprob gap of a near-tie (default: by dtype)"
    )
    parser.add_argument(
        "--injection",
        action=argparse.BooleanOptionalAction,
        help="force the reference's token at a divergence and go on (default: on)",
    )
    parser.add_argument(
        "--batch-sizes", type=integer_list, default=[], metavar="A,B,C", help="also measure speed at these batch sizes"
    )
    parser.add_argument("--stress", action="store_true", help="also compare under preemption and small chunks")
    parser.add_argument("--json", metavar="FILE", help="write the report as JSON")
    parser.add_argument("--html", metavar="FILE", help="write the report as a web page")
    parser.add_argument("--wandb", metavar="PROJECT", help="log the report to W&B (offline if nobody is logged in)")
    return parser


def _run(args: argparse.Namespace) -> int:
    engine = engine_arguments(args, needs_model=args.server is None)
    if args.more_heads:
        engine["head"] = [args.head, *args.more_heads]
    for path in map(Path, filter(None, (args.json, args.html))):
        if path.is_dir() or (args.prompts and path.resolve() == Path(args.prompts).resolve()):
            raise UserError(f"{path} is a folder or the prompts themselves. Name another file for the report.")
        path.parent.mkdir(parents=True, exist_ok=True)

    from .run import evaluate
    from .several_heads import HeadComparison

    prompts = args.prompts if args.prompt_ids is None else [args.prompt_ids]
    result: Report | HeadComparison = evaluate(
        prompts=prompts, progress=True, **{name: getattr(args, name) for name in PASSED_ON}, **engine
    )
    print(result)
    if args.json:
        result.save_json(args.json)
    if args.html:
        result.save_html(args.html)
    if args.wandb:
        for report in result.reports if isinstance(result, HeadComparison) else [result]:
            _log_to_wandb(args.wandb, report)
    return int(result.is_failure)


def _log_to_wandb(project: str, report: Report) -> None:
    import wandb

    from .tracking import log_report

    config = {"target": report.target, "head": report.head, "prompts": report.prompt_source, **report.settings}
    with wandb.init(project=project, job_type="evaluation", config=config, **wandb_arguments()) as run:
        run.log(report.metrics(), commit=False)
        log_report(run, report)


def main() -> None:
    run_command(lambda: _run(build_parser().parse_intermixed_args()))
