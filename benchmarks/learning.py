"""Measures acceptance against minutes of training: it runs train-head, and then scores the head on other prompts.

python benchmarks/learning.py demo 2m 5m 20m --prompts MT_BENCH [--baseline FOLDER]
python benchmarks/learning.py dflash dspark
python benchmarks/learning.py refresh --prompts GSM8K --head runs/demo/head

    demo             the demo recipe
    2m, 5m, 20m      that time budget on the demo's target, with no recipe
    dflash, dspark   4 minutes on 64 prompts of one template, scored on 32 others of that template
    refresh          5 minutes from --head on the first rows of --prompts, scored on its last 64

The acceptance length is for a chain of 3, without lookup. With --baseline, each run is also made by the release whose
`drafthead` package is in that folder. This checkout's engine scores the heads of both.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from repetitive_traffic import questions

from drafthead.heads import load_head
from drafthead.serve.evaluation import evaluate

TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATED_PROMPTS, UNSEEN_TEMPLATED, UNSEEN_ROWS = 64, 32, 64


class Case(NamedTuple):
    arguments: list[str]  # of train-head
    prompts: str
    max_tokens: int = 128


def save_lines(path: Path, lines: list[str]) -> str:
    path.write_text("\n".join(lines) + "\n")
    return str(path)


def make_case(name: str, args: argparse.Namespace) -> Case:
    if name in ("dflash", "dspark"):
        rows = [
            json.dumps({"prompt": text}) for text in questions("templated", TEMPLATED_PROMPTS + UNSEEN_TEMPLATED, 0)
        ]
        seen = save_lines(args.output / "templated.jsonl", rows[:TEMPLATED_PROMPTS])
        unseen = save_lines(args.output / "templated-unseen.jsonl", rows[TEMPLATED_PROMPTS:])
        flags = ["--target", TARGET, "--head-type", name, "--time", "4m", "--data", seen, "data.max_new_tokens=64"]
        return Case(flags, unseen, 64)
    if args.prompts is None:
        sys.exit(f"{name} needs --prompts.")
    if name == "refresh":
        rows = Path(args.prompts).read_text().splitlines()
        seen = save_lines(args.output / "refresh.jsonl", rows[:-UNSEEN_ROWS])
        unseen = save_lines(args.output / "refresh-unseen.jsonl", rows[-UNSEEN_ROWS:])
        flags = ["--target", TARGET, "--time", "5m", "--data", seen, "data.max_new_tokens=128"]
        return Case([*flags, f"head.init_from={args.head}"], unseen)
    return Case(["demo"] if name == "demo" else ["--target", TARGET, "--time", name], args.prompts)


def measure(case: Case, folder: Path, release: str | None) -> str:
    """Train in a process of its own, whose messages go to a log beside `folder`, and return the figures."""
    environment = os.environ | ({"PYTHONPATH": release} if release else {})
    command = [sys.executable, "-m", "drafthead.train", *case.arguments, "--output", str(folder)]
    started = time.monotonic()
    with folder.with_suffix(".log").open("w") as log:
        subprocess.run(command, env=environment, stdout=log, stderr=log, check=True)
    seconds, head = time.monotonic() - started, folder / "head"
    report = evaluate(
        TARGET, str(head), prompts=case.prompts, max_turns=1, max_tokens=case.max_tokens, acceptance_only=True,
        quantization=load_head(head).config.target_quantization,
    )  # fmt: skip
    steps = json.loads((folder / "report.json").read_text())["learning"]["points"][-1]["step"]
    return f"{seconds:.0f} s, {steps} steps, acceptance length {report.acceptance.mean:.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="+")
    parser.add_argument("--prompts")
    parser.add_argument("--head", default="runs/demo/head")
    parser.add_argument("--baseline", help="a folder that holds an earlier release, as its subfolder drafthead")
    parser.add_argument("--output", type=Path, default=Path("runs/learning"))
    args = parser.parse_args()
    args.output.mkdir(parents=True, exist_ok=True)
    for name in args.runs:
        case = make_case(name, args)
        print(f"{name}: {measure(case, args.output / name, None)}", flush=True)
        if args.baseline:
            print(f"{name}, baseline: {measure(case, args.output / f'{name}-baseline', args.baseline)}", flush=True)


if __name__ == "__main__":
    main()
