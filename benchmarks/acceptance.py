"""Mean acceptance length at fixed shapes, and acceptance at temperature 1 against the rejection-sampling bound.

python benchmarks/acceptance.py [HEAD] [--prompts FILE] [--shapes 3,3 3,6,lookup] [--sampling]
"""

from __future__ import annotations

import harness
import torch

from drafthead.serve.loading import Models


def sampling_bound(models: Models, prompts: list[list[int]], max_tokens: int) -> None:
    """The bound is the mean of sum(min(p, q)) over the very rounds whose acceptance is counted."""
    engine = harness.engine(models, num_speculative_tokens=1, lookup=False, enforce_eager=True)
    runner, drafted, bounds = engine._loop.executor.runner, [], []
    model, step, logits = runner.drafter.model, runner.drafter.model.step, runner.target.logits

    def record_step(*args):
        result = step(*args)
        drafted.append(result[0][:, 0].softmax(-1))
        return result

    def record_logits(hidden: torch.Tensor) -> torch.Tensor:
        result = logits(hidden)
        bounds.extend(torch.minimum(result[::2].softmax(-1)[:, model.token_ids], drafted.pop()).sum(-1).tolist())
        return result

    model.step, runner.target.logits = record_step, record_logits
    harness.generate(engine, prompts, max_tokens, temperature=1)
    runner.target.logits = logits
    rate, bound = engine.stats.acceptance_by_position[0], sum(bounds) / len(bounds)
    print(
        f"temperature 1, {len(bounds)} rounds: first position {rate:.3f}, bound {bound:.3f}, ratio {rate / bound:.1%}"
    )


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
        engine = harness.engine(
            models, num_speculative_tokens=int(depth), tree_nodes=int(nodes), lookup=bool(lookup), max_num_seqs=16
        )
        same = sum(ours == theirs for ours, theirs in zip(harness.generate(engine, prompts, args.max_tokens), plain))
        by_position = " ".join(f"{rate:.2f}" for rate in engine.stats.acceptance_by_position)
        print(
            f"{shape}: {engine.stats.mean_acceptance_length:.3f} ({by_position}); {same} of {len(prompts)} equal "
            "plain decoding",
            flush=True,
        )
    if args.sampling:
        sampling_bound(models, prompts, args.max_tokens)


if __name__ == "__main__":
    main()
