"""Batch 1 on the CPU in float32: transformers, plain decoding, lookup, the head, and llama.cpp.

python benchmarks/cpu.py [HEAD] [--prompts FILE] [--llama-bench PATH]

llama.cpp needs `pip install gguf`. It decodes as many tokens as we do from an empty context, with no prompt to read,
whereas our figures include prefill.
"""

from __future__ import annotations

import json
import subprocess
import tempfile
from pathlib import Path

import harness
import torch

from drafthead.base.source import ModelSource
from drafthead.serve.evaluation.reference import Reference
from drafthead.serve.params import SamplingParams


def write_gguf(source: ModelSource, path: Path) -> None:
    """The target's tensors in float32, for timing only: without a tokenizer or llama.cpp's rotary order."""
    import gguf

    config, writer = source.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, read in source.weights(torch.float32).items():
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), read().float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main() -> None:
    parser = harness.arguments(__doc__)
    parser.add_argument("--llama-bench")
    args = parser.parse_args()
    models, prompts = harness.load(args, device="cpu")
    cores = {
        "plain": harness.core(models, num_speculative_tokens=0),
        "lookup": harness.core(models, False),
        "head": harness.core(models),
    }
    reference, greedy = (
        Reference(models.source, models.dtype, models.device),
        SamplingParams(temperature=0, max_tokens=args.max_tokens),
    )
    arms = {
        name: lambda prompt, core=core: harness.count_tokens(harness.generate(core, [prompt], args.max_tokens))
        for name, core in cores.items()
    }
    arms["transformers"] = lambda prompt: len(reference.reply(cores["plain"].new_request(prompt, greedy)).tokens)
    harness.rates(arms, prompts[:1])
    llama: list[float] = []
    with tempfile.TemporaryDirectory() as folder:
        if args.llama_bench:
            write_gguf(models.source, Path(folder) / "f32.gguf")
            flags = f"-p 0 -n {args.max_tokens} -r 1 -t {torch.get_num_threads()} -o json".split()

            def run_llama(prompt: list[int]) -> int:
                if prompts.index(prompt) % 4 == 0:
                    printed = subprocess.run(
                        [args.llama_bench, "-m", f"{folder}/f32.gguf", *flags], capture_output=True, check=True
                    )
                    llama.append(json.loads(printed.stdout)[0]["avg_ts"])
                return 0

            arms["llama.cpp"] = run_llama
        rates = harness.rates(arms, prompts)
    if llama:
        rates["llama.cpp"] = len(llama) / sum(1 / rate for rate in llama)  # by its own clock, which leaves out loading
    for name, rate in rates.items():
        acceptance = f"  acceptance length {cores[name].stats.mean_acceptance_length:.2f}" if name in cores else ""
        print(f"{name:<14}{rate:6.1f} tok/s{acceptance}")
    for fast, slow in (("plain", "transformers"), ("head", "plain"), ("head", "lookup"), ("head", "llama.cpp")):
        if slow in rates:
            print(f"{fast} / {slow}: {rates[fast] / rates[slow]:.2f}")


if __name__ == "__main__":
    main()
