"""Serves each head's GGUF export in llama.cpp's own server, and compares its acceptance length with our engine's.

python benchmarks/llama_cpp_exports.py --target FILE.gguf HEAD [HEAD ...] [--llama-server COMMAND] [--prompts FILE]

The server runs the command that export-head prints, and answers greedily. The two engines round differently, so their
replies would soon part. Our engine is therefore made to follow llama.cpp's reply, with the same chain of drafts. The
first token is left out, since llama.cpp drafts nothing for it. The exit status is 1 if, for any head, llama.cpp's
acceptance length is below 0.97 of ours.
"""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path

import harness
from llama_server import llama_server

from drafthead.base.errors import UserError, run_command
from drafthead.heads import export_head
from drafthead.serve import SamplingParams
from drafthead.serve.loading import Models
from drafthead.serve.options import EngineOptions

LOWEST_SHARE = 0.97
LOWEST_LENGTH = 1.05  # with fewer drafts accepted, a broken export would pass


def our_rounds(models: Models, depth: int, prompts: list[list[int]], replies: list[list[int]]) -> int:
    """Count the rounds that our engine takes for these replies, after their first tokens."""
    with harness.engine(models, num_speculative_tokens=depth, tree_nodes=depth, lookup=False) as engine:
        requests = []
        for prompt, (first, *rest) in zip(prompts, replies, strict=True):
            if rest:
                params = SamplingParams(temperature=0, repetition_penalty=1.0, max_tokens=len(rest), ignore_eos=True)
                requests.append(engine.intake.new_request([*prompt, first], params, rest))
        engine.complete(requests)
        return engine.stats.rounds


def problem_with(head: str, args: argparse.Namespace) -> str | None:
    models = Models(args.target, head, None, EngineOptions())
    prompts = harness.first_turns(models, args.prompts, args.num_prompts)
    context = max(map(len, prompts)) + args.max_tokens + 64
    with tempfile.TemporaryDirectory() as scratch:
        command = export_head(head, "gguf", Path(scratch, "head.gguf"), args.target)
        with llama_server(args.llama_server, command, Path(scratch, "log"), context=context) as complete:
            answers = [complete(prompt, args.max_tokens) for prompt in prompts]

    replies, depth = [answer["tokens"] for answer in answers], int(command.split()[-1])
    tokens = sum(len(reply) - 1 for reply in replies)
    accepted = sum(answer["timings"].get("draft_n_accepted", 0) for answer in answers)
    theirs, ours = tokens / max(tokens - accepted, 1), tokens / max(our_rounds(models, depth, prompts, replies), 1)
    print(
        f"{head}: chain of {depth}, {tokens} tokens. Acceptance length {theirs:.3f} in llama.cpp and {ours:.3f} here, "
        f"a share of {theirs / max(ours, 1):.3f}."
    )
    if ours < LOWEST_LENGTH:
        raise UserError("too few drafts were accepted to compare. Give a better head.")
    return None if theirs >= LOWEST_SHARE * ours else f"the share is below {LOWEST_SHARE}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("heads", nargs="+", metavar="HEAD")
    parser.add_argument("--target", required=True, help="the GGUF file")
    parser.add_argument("--llama-server", default="llama-server", help="the command that stands for llama-server")
    parser.add_argument("--prompts", help="first turns are used (default: the built-in set)")
    parser.add_argument("--num-prompts", type=int, help="spread evenly over the file")
    parser.add_argument("--max-tokens", type=int, default=128)
    args = parser.parse_args()
    return harness.check_heads(args.heads, lambda head: problem_with(head, args))


if __name__ == "__main__":
    run_command(main)
