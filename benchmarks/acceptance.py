"""Mean acceptance length at fixed shapes, and acceptance at temperature 1 against the rejection-sampling bound.

python benchmarks/acceptance.py [HEAD] [--prompts FILE] [--shapes 3,3 3,6,lookup] [--sampling]
"""

from __future__ import annotations

import harness
import torch

from drafthead.serve.loading import Models


def sampling_bound(models: Models, prompts: list[list[int]], max_tokens: int) -> None:
    """The bound is the mean of sum(min(p, q)) over the very rounds whose acceptance is counted."""
    core = harness.engine(models, num_speculative_tokens=1, lookup=False, enforce_eager=True)
    drafter, target, drafted, bounds, hits = core.runner.drafter, core.runner.target, [], [], []
    step, logits, run = drafter.step, target.logits, core.rounds.run

    def record_step(*args):
        result = step(*args)
        drafted.append(result[0][:, 0].softmax(-1))
        return result

    def record_logits(hidden: torch.Tensor) -> torch.Tensor:
        result = logits(hidden)
        bounds.extend(torch.minimum(result[::2].softmax(-1)[:, drafter.token_ids], drafted.pop()).sum(-1).tolist())
        return result

    def record_round(*args):
        rows = run(*args)
        hits.extend(row[0] for row in rows)
        return rows

    drafter.step, target.logits, core.rounds.run = record_step, record_logits, record_round
    harness.generate(core, prompts, max_tokens, temperature=1)
    rate, bound = sum(hits) / len(hits), sum(bounds) / len(bounds)
    print(f"temperature 1, {len(hits)} rounds: first position {rate:.3f}, bound {bound:.3f}, ratio {rate / bound:.1%}")


def main() -> None:
    parser = harness.arguments(__doc__)
    parser.add_argument("--shapes", nargs="*", default=["3,3", "3,6,lookup"], metavar="DEPTH,NODES[,lookup]")
    parser.add_argument("--sampling", action="store_true")
    args = parser.parse_args()
    models, prompts = harness.load(args)
    plain = (
        harness.generate(harness.engine(models, num_speculative_tokens=0), prompts, args.max_tokens)
        if args.shapes
        else []
    )
    for shape in args.shapes:
        depth, nodes, *lookup = shape.split(",")
        core = harness.engine(
            models, num_speculative_tokens=int(depth), tree_nodes=int(nodes), lookup=bool(lookup), max_num_seqs=16
        )
        same = sum(ours == theirs for ours, theirs in zip(harness.generate(core, prompts, args.max_tokens), plain))
        by_position = " ".join(f"{rate:.2f}" for rate in core.stats.acceptance_by_position)
        print(
            f"{shape}: {core.stats.mean_acceptance_length:.3f} ({by_position}); {same} of {len(prompts)} equal "
            "plain decoding",
            flush=True,
        )
    if args.sampling:
        sampling_bound(models, prompts, args.max_tokens)


if __name__ == "__main__":
    main()
