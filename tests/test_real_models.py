"""Small runs on real models, which are downloaded."""

import json

import openai
from servers import running_server
from tiny import SMOLLM, quick_recipe

from drafthead.heads import load_head
from drafthead.train import train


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


def test_gpt2_is_a_teacher_though_the_engine_cannot_run_it(tmp_path, caplog):
    run = train(
        **quick_recipe("distilbert/distilgpt2", tmp_path, num_samples=8, max_steps=2)
        | {"head.draft_vocab_size": 512, "train.optimizer": "adamw"}
    )
    assert "architecture is gpt2" in caplog.text
    assert "export-head" in caplog.text
    assert (run.report.teacher_forced, run.report.passed, len(run.report.acceptance_by_position)) == (True, False, 3)
    assert load_head(run.head_path).config.hidden_size == 768
