"""Measures tokens per second with and without a head, by batch size. The two engines take turns every 8 steps.

python benchmarks/throughput.py [HEAD] [--batch-sizes 1 8 64] [--useless]

--useless scrambles the head and turns lookup off, to show what "auto" costs when drafting cannot pay.
"""

from __future__ import annotations

import itertools

import harness

from drafthead.serve import Engine
from drafthead.serve.params import SamplingParams


def main() -> None:
    parser = harness.arguments(__doc__)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 8, 64])
    parser.add_argument("--useless", action="store_true")
    args = parser.parse_args()
    models, prompts = harness.load(args)
    if args.useless:
        models.head.probe = None
        for parameter in models.head.parameters():
            parameter.data = parameter.data.clone().normal_(0, 0.02)
    params = SamplingParams(temperature=0, max_tokens=args.max_tokens, ignore_eos=args.useless)
    for size in args.batch_sizes:
        options = {"max_num_seqs": size, "lookup": not args.useless}
        engines = {
            "plain": harness.engine(models, **options, num_speculative_tokens=0),
            "head": harness.engine(models, **options),
        }
        seconds, work = dict.fromkeys(engines, 0.0), list(itertools.islice(itertools.cycle(prompts), max(size, 8)))
        before = {name: engine.stats.copy() for name, engine in engines.items()}
        for engine in engines.values():
            for prompt in work:
                engine.add(engine.intake.new_request(prompt, params))

        def few_steps(engine: Engine) -> None:
            for _ in range(8):
                engine.step()

        while any(
            engine.busy for engine in engines.values()
        ):  # they take turns often, since the machine's speed drifts
            for name, engine in engines.items():
                seconds[name] += harness.timed(lambda engine=engine: few_steps(engine))[1]
        stats = {name: engine.stats.since(before[name]) for name, engine in engines.items()}
        plain, head = (stats[name].generated_tokens / seconds[name] for name in engines)
        print(
            f"batch {size}: plain {plain:.1f} tok/s, head {head:.1f} tok/s, ratio {head / plain:.3f}; "
            "acceptance length "
            f"{stats['head'].mean_acceptance_length:.2f}, drafts in "
            f"{stats['head'].drafts / stats['head'].rounds:.0%} of rounds",
            flush=True,
        )


if __name__ == "__main__":
    main()
