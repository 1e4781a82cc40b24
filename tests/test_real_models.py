"""Short end-to-end runs on real models, which these tests download."""

import json

import openai
import pytest
from rigs import threads
from servers import running_server
from tiny import SMOLLM, quick_recipe

from drafthead.heads import load_head
from drafthead.serve import Engine, SamplingParams
from drafthead.train import train

pytestmark = pytest.mark.slow


def test_train_export_serve_and_evaluate(tmp_path):
    run = train(
        "demo",
        **quick_recipe(SMOLLM, tmp_path, num_samples=8, max_steps=2)
        | {"eval.max_tokens": 12, "train.optimizer": "adamw"},
    )
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["passed"], report["identical"], report["compared_tokens"]) == (True, 1, 12)
    with running_server(run.head_path, "--num-speculative-tokens", "3") as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
        messages = [{"role": "user", "content": run.report.replies[0].question}]
        reply = client.chat.completions.create(model=SMOLLM, messages=messages, temperature=0, max_tokens=12)
    assert reply.choices[0].message.content == "".join(run.report.replies[0].pieces)


def test_a_real_models_logits_have_the_same_bits():
    """Drafting, batching, chunked prefill, prefix hits, preemption and another thread count together change no bit."""
    base = "One, two, three, four. One, two, three, four. One, two,"
    prompts = [base, base + " and so", "The capital of France is"]
    params = [
        SamplingParams(temperature=temperature, seed=1, max_tokens=16, logprobs=20) for temperature in (0, 0, 0.8)
    ]
    with Engine(SMOLLM, num_speculative_tokens=0, enable_prefix_caching=False, device="cpu") as plain:
        expected = [plain.generate(prompt, each)[0] for prompt, each in zip(prompts, params)]
    tight = {"kv_cache_tokens": 44, "block_size": 4, "max_num_batched_tokens": 7, "device": "cpu"}
    with threads(2), Engine(SMOLLM, draft_model=SMOLLM, num_speculative_tokens=2, tree_nodes=4, **tight) as fast:
        assert fast.exact
        assert fast.generate(prompts, params) == expected
        assert min(fast.stats.preemptions, fast.stats.cached_tokens, fast.stats.accepted_by_position[1]) > 0


@pytest.mark.extended
def test_gpt2_trains_and_passes_its_evaluation(tmp_path):
    run = train(
        **quick_recipe("distilbert/distilgpt2", tmp_path, num_samples=8, max_steps=2)
        | {"head.draft_vocab_size": 512, "train.optimizer": "adamw"}
    )
    assert (run.report.passed, run.report.identical, run.report.settings["exact"]) == (True, 1, True)
    assert load_head(run.head_path).config.hidden_size == 768
