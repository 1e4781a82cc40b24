"""Measures how far rounding moves the engine from transformers, and the self-check from the trainer, by precision.

python benchmarks/tolerances.py [HEAD]
python benchmarks/tolerances.py --target FILE.gguf
"""

from __future__ import annotations

import copy
from dataclasses import replace

import harness
import torch

from drafthead.serve.drafting.models.self_check import replay_probe
from drafthead.serve.loading import Models

PRECISIONS = {
    "float32": {"dtype": "float32"},
    "float16": {"dtype": "float16"},
    "bfloat16": {"dtype": "bfloat16"},
    "float16 KV": {"dtype": "float32", "kv_cache_dtype": "float16"},
    "q8_0": {"quantization": "q8_0"},
    "q4_0": {"quantization": "q4_0"},
}


def self_check_errors(models: Models, **changes: object) -> str:
    head = copy.copy(models.head)
    head.config = replace(head.config, **changes)
    features, drafts = replay_probe(head, head.probe, models.target)
    return f"features {features:.1e}, drafts {drafts:.1e}"


@torch.no_grad()
def main() -> None:
    parser = harness.arguments(__doc__, 8)
    parser.set_defaults(max_tokens=48)
    args = parser.parse_args()
    for name, options in ({args.target: {}} if args.target else PRECISIONS).items():
        models, prompts = harness.load(args, **options)
        outputs = harness.generate(
            harness.engine(models, num_speculative_tokens=0), prompts, args.max_tokens, logprobs=2
        )
        reference, shifts, flips = models.source.load_transformers(models.dtype).to(models.device), [], [0.0]
        for prompt, output in zip(prompts, outputs):
            logits = reference(torch.tensor([prompt + output.token_ids], device=models.device)).logits[
                0, len(prompt) - 1 :
            ]
            for row, entry in zip(logits.float(), output.logprobs):
                (first, ours_first), (second, ours_second) = entry.top.items()
                shifts.append(abs(float(row[first] - row[second]) - (ours_first - ours_second)))
                flips += [float(row.max() - row[first])] * (int(row.argmax()) != first)
        print(
            f"{name}: over {len(shifts)} positions, the gap between the two best tokens moved by up to "
            f"{max(shifts):.2g}; "
            f"{len(flips) - 1} choices flipped, by up to {max(flips):.2g}"
        )
        if models.head is not None:
            print("  self-check:", self_check_errors(models))
        if name == "q8_0" and (taps := models.head.config.taps):
            rope = models.head.config.rope_parameters
            print("  with every tap one layer off:", self_check_errors(models, taps=[tap - 1 for tap in taps]))
            print(
                "  with a tenth of the rotary base:",
                self_check_errors(models, rope_parameters=rope | {"rope_theta": rope["rope_theta"] / 10}),
            )


if __name__ == "__main__":
    main()
