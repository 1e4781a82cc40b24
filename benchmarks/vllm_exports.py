"""Serves each head's export in a real vLLM, and compares its tokens and acceptance length with our engine's.

python benchmarks/vllm_exports.py --python VLLM_PYTHON HEAD [HEAD ...] [--prompts FILE] [--format speculators]

Both decode greedily in float32, with the chain that export-head's command asks for. The exit status is 1 if, for any
head, vLLM fails, a token differs other than at a near-tie, or the acceptance lengths are more than 2% apart. That
is judged with the head's weights unrounded on both sides.

The engines' own counters differ: ours drafts in a request's first round and vLLM does not, and vLLM counts drafts that
it accepts past the end of a reply. So our engine continues from vLLM's first token, and on both sides the acceptance
length is the mean number of tokens that a round adds, without each reply's last round.

vLLM 0.32's CPU backend normalises the context's keys of every DFlash layer with the first layer's k_norm, so a head of
several layers drafts differently there. --one-key-norm checks all the rest, on a copy whose layers share one k_norm.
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
from drafthead.heads import export_head, load_head
from drafthead.heads.block import BlockHead
from drafthead.serve import Engine, SamplingParams
from drafthead.serve.drafting.models.heads import serve_head
from drafthead.serve.drafting.models.protocol import DraftModel
from drafthead.serve.loading import Models
from drafthead.serve.options import EngineOptions

TOLERANCE = 0.02
NEAR_TIE = 1e-3  # between the target's two best log-probabilities
FEWEST_ACCEPTED = 20  # with fewer drafts accepted, a broken export would look the same
# vLLM stays on loopback and reports nothing. The last two size its CPU backend, and may be set beforehand.
ON_LOOPBACK = {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}
CPU_DEFAULTS = {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "0-1"}

Rounds = list[list[int]]  # a reply, as the tokens that each round added


class ExactHeadModels(Models):
    """Our engine drafts with a head's weights in 8 bits, which changes a few drafts. These keep them as vLLM does."""

    rounds_head = False

    def draft_model(self, page_size: int, requests: int) -> DraftModel:
        assert self.head is not None
        return serve_head(self.head, self._load()[0], page_size, requests, rounded=self.rounds_head)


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
    """Return the sizes of the rounds that finish before token `end`, since later ones may have been cut short."""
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
    """Return the reply, and the gap between the two best logprobs at each of its tokens."""
    parts = list(engine.stream(prompt, greedy(max_tokens)))
    best_two = [list(entry.top.values()) for part in parts for entry in part.logprobs or ()]
    return [part.token_ids for part in parts if part.token_ids], [first - second for first, second, *_ in best_two]


def greedy(max_tokens: int) -> SamplingParams:
    """Return greedy settings without the penalty that a model's generation_config.json may ask for."""
    return SamplingParams(temperature=0, repetition_penalty=1.0, max_tokens=max_tokens, logprobs=2)


def replay(models: Models, depth: int, prompts: list[list[int]], replies: list[Rounds], max_tokens: int) -> Comparison:
    """Answer the prompts that vLLM gave `replies` to."""
    comparison = Comparison()
    with harness.engine(models, num_speculative_tokens=depth, tree_nodes=depth, lookup=False) as engine:
        for prompt, (first, *theirs) in zip(prompts, replies, strict=True):
            our_first, margins = our_rounds(engine, prompt, 1)
            if our_first != [first] or not theirs:
                comparison.add(our_first, [first], margins)
            else:
                ours, margins = our_rounds(engine, prompt + first, max_tokens - 1)
                comparison.add(ours, theirs, margins)
    return comparison


def share_key_norms(head: BlockHead) -> None:
    weights = [layer.self_attn.k_norm.weight for layer in head.layers]
    mean = sum(weights) / len(weights)
    for weight in weights:
        weight.copy_(mean)
    head.probe = None  # it no longer computes what its trainer did


def compare(name: str, args: argparse.Namespace) -> Comparison:
    head = load_head(name)
    if args.one_key_norm and isinstance(head, BlockHead):
        share_key_norms(head)
        name += " with one k_norm"
    models = ExactHeadModels(args.target, head, None, EngineOptions(dtype="float32"))
    prompts = harness.first_turns(models, args.prompts, args.num_prompts)
    with tempfile.TemporaryDirectory() as scratch:
        words = shlex.split(export_head(head, args.format, Path(scratch, "export"), args.target))
        if "--enable-lora" in words:
            raise UserError("this check serves whole models only. Merge the adapter, and name that with --target.")
        drafting = json.loads(words[words.index("--speculative-config") + 1])
        job = {"model": words[2], "drafting": drafting, "prompts": prompts, "max_tokens": args.max_tokens}
        served = run_vllm(args.python, job, Path(scratch))

    depth = drafting["num_speculative_tokens"]
    comparison = replay(models, depth, prompts, served["replies"], args.max_tokens)
    models.rounds_head = True
    in_eight_bits = replay(models, depth, prompts, served["replies"], args.max_tokens)
    ours_length, their_length = comparison.lengths
    print(
        f"{name}: {drafting['method']}, chain of {depth}. Acceptance length {their_length:.3f} in vLLM "
        f"{served['version']} ({len(comparison.theirs)} rounds), {ours_length:.3f} here ({len(comparison.ours)}), "
        f"and {in_eight_bits.lengths[0]:.3f} with our usual 8-bit head. "
        f"Of {len(prompts)} replies, {comparison.same_tokens} have the same tokens, {comparison.same_rounds} the same "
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
    parser.add_argument("--one-key-norm", action="store_true", help="for block heads on vLLM's CPU backend")
    args = parser.parse_args()
    return harness.check_heads(args.heads, lambda head: compare(head, args).problem)


if __name__ == "__main__":
    run_command(main)
