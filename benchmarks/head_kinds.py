"""All five kinds of head, trained on the demo's text for equal time: acceptance, the cost of drafting, and speed.

python benchmarks/head_kinds.py --prompts FILE [FILE ...] [--seconds 240] [--cache runs/demo/data]

A head that is in --output already is measured without being trained again.
"""

from __future__ import annotations

import argparse
import functools
import statistics
from pathlib import Path

import harness
from training_runs import Workshop

from drafthead.serve import Engine
from drafthead.serve.loading import Models
from drafthead.serve.shape import Shape
from drafthead.train.export import export
from drafthead.train.state.run_folder import Progress

RECIPES = {"eagle3": "demo", **{kind: f"demo-{kind}" for kind in ("eagle", "medusa", "dflash", "dspark")}}
SHAPES = {"chain": Shape(3, 3), "tree": Shape(3, 16)}


def train_missing(output: Path, cache: str, seconds: float) -> None:
    workshop = functools.cache(lambda: Workshop(cache))
    for kind, recipe in RECIPES.items():
        if (output / kind).exists():
            continue
        plan = workshop().plan(recipe)
        trainer = workshop().train(plan, seconds)
        rounds = trainer.acceptance().rounds_by_accepted
        progress = Progress(trainer.steps, trainer.steps, [rounds[accepted] for accepted in range(4)])
        config = trainer.objective.head.config
        export(plan, trainer.accelerator, trainer.batches, config, trainer.weights(), progress, output / kind)
        epochs = trainer.steps / trainer.batches.steps_per_epoch
        held_out = progress.best_stats.mean_acceptance_length
        print(f"{kind}: {trainer.steps} steps, {epochs:.1f} epochs, held out {held_out:.2f}", flush=True)


def pinned(models: Models, shape: Shape) -> Engine:
    return harness.engine(models, num_speculative_tokens=shape.depth, tree_nodes=shape.drafts, lookup=False)


def drafting_ms(models: Models, shape: Shape) -> float:
    """For one request, replayed as in a round."""
    executor = pinned(models, shape)._loop.executor
    return 1e3 * statistics.median(executor.time_drafting(1, shape) for _ in range(9))


def measure(heads: dict[str, Models], prompts: list[list[int]], timed: int, max_tokens: int) -> None:
    """Speed is at batch 1, with `auto` and without lookup, over every few prompts."""
    plain = harness.engine(heads["eagle3"], num_speculative_tokens=0)
    engines = {"plain": plain} | {kind: harness.engine(models, lookup=False) for kind, models in heads.items()}
    arms = {
        name: lambda prompt, engine=engine: harness.count_tokens(harness.generate(engine, [prompt], max_tokens))
        for name, engine in engines.items()
    }
    rates = harness.rates(arms, prompts[:: max(1, len(prompts) // timed)])
    expected = harness.generate(plain, prompts, max_tokens)
    print(f"plain   {rates['plain']:.1f} tok/s", flush=True)
    for kind, models in heads.items():
        cells = []
        for name, shape in SHAPES.items():
            engine = pinned(models, shape)
            if harness.generate(engine, prompts, max_tokens) != expected:
                raise SystemExit(f"{kind}'s {name} changed a reply.")
            cells.append(f"{name} {engine.stats.mean_acceptance_length:.3f}")
        print(f"{kind:<8}{rates[kind]:.1f} tok/s ({rates[kind] / rates['plain']:.2f}), {', '.join(cells)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--prompts", nargs="*", default=[])
    parser.add_argument("--num-prompts", type=int, default=40, help="spread evenly over each file")
    parser.add_argument("--timed-prompts", type=int, default=10)
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--seconds", type=float, default=240, help="of training, for each head")
    parser.add_argument("--cache", default="runs/demo/data")
    parser.add_argument("--output", type=Path, default=Path("runs/kinds"))
    args = parser.parse_args()
    train_missing(args.output, args.cache, args.seconds)
    for file in args.prompts:
        one = argparse.Namespace(target=None, head=args.output / "eagle3", prompts=file, num_prompts=args.num_prompts)
        models, prompts = harness.load(one)
        heads = {kind: models.with_head(args.output / kind) for kind in RECIPES}
        print(file)
        measure(heads, prompts, args.timed_prompts, args.max_tokens)
        for kind, each in heads.items() if file == args.prompts[-1] else ():
            costs = ", ".join(f"{name} {drafting_ms(each, shape):.2f} ms" for name, shape in SHAPES.items())
            print(f"{kind:<8}drafting: {costs}")


if __name__ == "__main__":
    main()
