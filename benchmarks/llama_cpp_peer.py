"""llama.cpp's side of a comparison, in an environment of its own: pip install llama-cpp-python

Usage: FILE.gguf THREADS FLASH_ATTENTION CONTEXT. It prints the build's CPU features, and then answers each line of JSON
with one of its own. llama_cpp_client.py sends them.
"""

import json
import sys
import time

import llama_cpp
import numpy as np


def last_logits(model: llama_cpp.Llama) -> np.ndarray:
    return np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(model.ctx, -1), (model.n_vocab(),))


def generate(model: llama_cpp.Llama, prompt: list[int], max_tokens: int, stop_ids: list[int]) -> dict:
    started = time.perf_counter()
    model.eval(prompt)
    reply, first_token_at = [int(last_logits(model).argmax())], time.perf_counter()  # quicker than its own samplers
    while len(reply) < max_tokens and reply[-1] not in stop_ids:
        model.eval(reply[-1:])
        reply.append(int(last_logits(model).argmax()))
    return {"tokens": reply, "prefill": first_token_at - started, "decoding": time.perf_counter() - first_token_at}


def save_logits(model: llama_cpp.Llama, prompt: list[int], reply: list[int], path: str) -> dict:
    """Save the logits from which each token of the reply would be chosen."""
    rows = []
    for unread in (prompt, *([token] for token in reply[:-1])):
        model.eval(unread)
        rows.append(last_logits(model).copy())
    np.save(path, np.stack(rows))
    return {}


def main() -> None:
    path, (threads, flash, context) = sys.argv[1], map(int, sys.argv[2:])
    settings = {"n_ctx": context, "n_threads": threads, "n_threads_batch": threads, "flash_attn": bool(flash)}
    model = llama_cpp.Llama(path, **settings, verbose=False)
    features = llama_cpp.llama_print_system_info().decode().strip()
    print(f"llama-cpp-python {llama_cpp.__version__}: {features}", flush=True)
    for line in sys.stdin:
        request = json.loads(line)
        model.reset()
        print(json.dumps((save_logits if "path" in request else generate)(model, **request)), flush=True)


if __name__ == "__main__":
    main()
