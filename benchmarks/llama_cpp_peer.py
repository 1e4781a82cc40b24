"""llama.cpp as an arm of cpu.py, in an environment of its own: pip install llama-cpp-python gguf safetensors

Usage: FOLDER THREADS. The folder holds a Llama's config.json and its weights in float16. It prints the build's CPU
features, then answers each line of JSON, [prompt ids, max tokens, stop ids], with a line of greedy token ids.
"""

import json
import sys
from pathlib import Path

import gguf
import llama_cpp
import numpy as np
from safetensors.numpy import load_file


def write_gguf(folder: Path, config: dict) -> Path:
    path, layers = folder / "f16.gguf", config["num_hidden_layers"]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(layers)
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_parameters"]["rope_theta"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("none")
    names, size = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers), config["head_dim"]
    for name, tensor in load_file(folder / "model.safetensors").items():
        if "q_proj" in name or "k_proj" in name:  # llama.cpp turns channel 2i with 2i + 1, not i with i + size / 2
            partners = np.arange(size).reshape(2, -1).T.flatten()
            tensor = tensor.reshape(-1, size, tensor.shape[1])[:, partners].reshape(tensor.shape)
        stored = tensor if tensor.ndim == 2 else tensor.astype(np.float32)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def main() -> None:
    folder, threads = Path(sys.argv[1]), int(sys.argv[2])
    config = json.loads((folder / "config.json").read_text())
    settings = {"n_ctx": 2048, "n_threads": threads, "n_threads_batch": threads, "flash_attn": True}
    model = llama_cpp.Llama(str(write_gguf(folder, config)), **settings, verbose=False)
    print(
        f"llama-cpp-python {llama_cpp.__version__}:", llama_cpp.llama_print_system_info().decode().strip(), flush=True
    )
    for line in sys.stdin:
        unread, max_tokens, stop_ids = json.loads(line)
        model.reset()
        reply: list[int] = []
        while len(reply) < max_tokens and not set(reply[-1:]) & set(stop_ids):
            model.eval(unread)
            logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(model.ctx, -1), (config["vocab_size"],))
            unread = [int(logits.argmax())]  # quicker than its own samplers
            reply += unread
        print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    main()
