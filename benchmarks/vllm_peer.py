"""vLLM's side of vllm_exports.py, which runs it in vLLM's own Python: vllm_peer.py JOB.json RESULT.json"""

import json
import sys
from pathlib import Path


def main() -> None:
    import vllm

    job = json.loads(Path(sys.argv[1]).read_text())
    prompts, drafts = job["prompts"], job["drafting"]["num_speculative_tokens"]
    engine = vllm.LLM(
        job["model"],
        speculative_config=job["drafting"],
        dtype="float32",
        enforce_eager=True,
        enable_prefix_caching=False,
        max_num_seqs=16,
        max_model_len=max(map(len, prompts)) + job["max_tokens"] + 2 * (drafts + 1),  # it stops drafting near this
    ).llm_engine
    params = vllm.SamplingParams(temperature=0, max_tokens=job["max_tokens"])
    for index, prompt in enumerate(prompts):
        engine.add_request(str(index), {"prompt_token_ids": prompt}, params)

    replies: list[list[list[int]]] = [[] for _ in prompts]  # each as the tokens that its rounds added
    while engine.has_unfinished_requests():
        for output in engine.step():
            rounds = replies[int(output.request_id)]
            if added := list(output.outputs[0].token_ids[sum(map(len, rounds)) :]):
                rounds.append(added)
    Path(sys.argv[2]).write_text(json.dumps({"version": vllm.__version__, "replies": replies}))


if __name__ == "__main__":
    main()
