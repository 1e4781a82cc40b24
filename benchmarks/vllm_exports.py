"""Serve each head's export in a real vLLM, and compare its tokens and acceptance length with our engine's.

python benchmarks/vllm_exports.py --python VLLM_PYTHON HEAD [HEAD ...] [--prompts FILE] [--format speculators]

Both decode greedily in float32, with the chain that export-head's command asks for. The exit status is 1 if, for any
head, vLLM fails, a token differs other than at a near-tie, or the acceptance lengths are more than 2% apart.

The engines' own counters differ: ours drafts in a request's first round and vLLM does not, and vLLM counts drafts that
it accepts past the end of a reply. So our engine continues from vLLM's first token, and on both sides the acceptance
length is the mean number of tokens that a round adds, without each reply's last round.
"""

from __future__ import annotations

import argparse
import itertools
import json
import os
import shlex
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import harness

from drafthead.base.errors import UserError, run_command
from drafthead.base.turns import Turns
from drafthead.heads import export_head
from drafthead.serve import Engine, SamplingParams
from drafthead.serve.evaluation.prompts import load_prompts
from drafthead.serve.loading import Models
from drafthead.serve.options import EngineOptions

TOLERANCE = 0.02
NEAR_TIE = 1e-3  # between the target's two best log-probabilities
FEWEST_ACCEPTED = 20  # with fewer drafts accepted, a broken export would look the same
# vLLM stays on loopback and reports nothing. The last two size its CPU backend, and may be set beforehand.
ON_LOOPBACK = {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}
CPU_DEFAULTS = {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "0-1"}

Rounds = list[list[int]]  # a reply, as the tokens that each round added


@dataclass
class Comparison:
    ours: list[int] = field(default_factory=list)  # how many tokens each counted round added
    theirs: list[int] = field(default_factory=list)
    same_tokens: int = 0  # replies
    same_rounds: int = 0
    near_ties: int = 0
    mismatches: int = 0

    def add(self, ours: Rounds, theirs: Rounds, margins: list[float]) -> None:
        """`margins` has the gap between the two best log-probabilities at each of our tokens."""
        our_tokens, their_tokens = list(itertools.chain(*ours)), list(itertools.chain(*theirs))
        pairs = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(our_tokens, their_tokens))
        shared = len(list(pairs))
        if our_tokens == their_tokens:
            self.same_tokens += 1
        elif shared < min(len(our_tokens), len(their_tokens)) and margins[shared] < NEAR_TIE:
            self.near_ties += 1
        else:
            self.mismatches += 1
        self.same_rounds += ours == theirs
        self.ours += _sizes_before(ours, shared)
        self.theirs += _sizes_before(theirs, shared)

    @property
    def lengths(self) -> tuple[float, float]:
        return sum(self.ours) / max(len(self.ours), 1), sum(self.theirs) / max(len(self.theirs), 1)

    @property
    def problem(self) -> str | None:
        ours, theirs = self.lengths
        if self.mismatches:
            return f"{self.mismatches} replies differ, and not at a near-tie"
        if (accepted := sum(self.ours) - len(self.ours)) < FEWEST_ACCEPTED:
            return f"only {accepted} drafts were accepted, too few to compare. Give more prompts or a better head"
        if abs(theirs / ours - 1) > TOLERANCE:
            return f"the acceptance lengths are {abs(theirs / ours - 1):.1%} apart"
        return None


def _sizes_before(rounds: Rounds, end: int) -> list[int]:
    """Of the rounds that finish before token `end`, which neither the reply's end nor another token cut short."""
    sizes = [len(tokens) for tokens in rounds]
    return [size for size, total in zip(sizes, itertools.accumulate(sizes)) if total < end]


def run_vllm(python: str, job: dict[str, Any], folder: Path) -> dict[str, Any]:
    job_file, result_file = folder / "job.json", folder / "result.json"
    job_file.write_text(json.dumps(job))
    command = [python, Path(__file__).with_name("vllm_peer.py"), job_file, result_file]
    environment = CPU_DEFAULTS | os.environ | ON_LOOPBACK
    finished = subprocess.run(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if not result_file.exists():
        errors = [line for line in finished.stdout.splitlines() if "Error" in line or "error" in line]
        print(finished.stdout[-4000:], file=sys.stderr)
        raise UserError("vLLM did not serve it:\n" + "\n".join(errors[-8:]))
    return json.loads(result_file.read_text())


def our_rounds(engine: Engine, prompt: list[int], max_tokens: int) -> tuple[Rounds, list[float]]:
    """The reply, and the margin at each of its tokens."""
    parts = list(engine.stream(prompt, greedy(max_tokens)))
    best_two = [list(entry.top.values()) for part in parts for entry in part.logprobs or ()]
    return [part.token_ids for part in parts if part.token_ids], [first - second for first, second, *_ in best_two]


def greedy(max_tokens: int) -> SamplingParams:
    """Without the penalty that a model's generation_config.json may ask for."""
    return SamplingParams(temperature=0, repetition_penalty=1.0, max_tokens=max_tokens, logprobs=2)


def compare(head: str, args: argparse.Namespace) -> Comparison:
    models = Models(args.target, head, None, EngineOptions(dtype="float32"))
    dialogues = load_prompts(args.prompts)
    count = min(args.num_prompts or len(dialogues), len(dialogues))
    prompts = [Turns(models.source.tokenizer, dialogues[i * len(dialogues) // count]).prompt() for i in range(count)]

    with tempfile.TemporaryDirectory() as scratch:
        words = shlex.split(export_head(head, args.format, Path(scratch, "export"), args.target))
        if "--enable-lora" in words:
            raise UserError("this check serves whole models only. Merge the adapter, and name that with --target.")
        drafting = json.loads(words[words.index("--speculative-config") + 1])
        job = {"model": words[2], "drafting": drafting, "prompts": prompts, "max_tokens": args.max_tokens}
        served = run_vllm(args.python, job, Path(scratch))

    depth, comparison = drafting["num_speculative_tokens"], Comparison()
    with harness.engine(models, num_speculative_tokens=depth, tree_nodes=depth, lookup=False) as engine:
        for prompt, (first, *theirs) in zip(prompts, served["replies"], strict=True):
            our_first, margins = our_rounds(engine, prompt, 1)
            if our_first != [first] or not theirs:
                comparison.add(our_first, [first], margins)
                continue
            ours, margins = our_rounds(engine, prompt + first, args.max_tokens - 1)
            comparison.add(ours, theirs, margins)
    ours_length, their_length = comparison.lengths
    print(
        f"{head}: {drafting['method']}, chain of {depth}. Acceptance length {their_length:.3f} in vLLM "
        f"{served['version']} ({len(comparison.theirs)} rounds), {ours_length:.3f} here ({len(comparison.ours)}). "
        f"Of {count} replies, {comparison.same_tokens} have the same tokens, {comparison.same_rounds} the same "
        f"rounds too, and {comparison.near_ties} part at a near-tie.",
        flush=True,
    )
    return comparison


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("heads", nargs="+", metavar="HEAD")
    parser.add_argument("--python", required=True, help="of an environment with vLLM")
    parser.add_argument("--format", choices=["vllm", "speculators"], default="vllm")
    parser.add_argument("--target", help="default: the one that each head records")
    parser.add_argument("--prompts", help="first turns are used (default: the built-in set)")
    parser.add_argument("--num-prompts", type=int, help="spread evenly over the file")
    parser.add_argument("--max-tokens", type=int, default=128)
    args = parser.parse_args()
    failed = False
    for head in args.heads:
        try:
            problem = compare(head, args).problem
        except UserError as error:
            problem = str(error)
        print(f"{head}: " + (f"FAILED: {problem}" if problem else "passed"), flush=True)
        failed |= problem is not None
    return int(failed)


if __name__ == "__main__":
    run_command(main)
