"""The model card, the training facts, and pushing to a mock of the Hub."""

import json
import shlex
import sys
from types import SimpleNamespace
from unittest import mock

import huggingface_hub
import pytest
import safetensors.torch
import torch
from huggingface_hub import ModelCard
from paths import STORED
from tiny import make_head, make_tokenizer, quick_recipe

from drafthead.heads import UserError, cli, export_head, load_head
from drafthead.heads.formats.checkpoint import save_head
from drafthead.train import train

STORED_HEAD = STORED / "run-v1/head"
FACTS = {"Steps": "600", "Speed": "90 tok/s"}


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    """Replace the Hub's client by an offline mock with the same signatures. `hub.files` holds the last upload."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    api = mock.create_autospec(huggingface_hub.HfApi, instance=True)
    api.files = {}
    api.create_repo.side_effect = lambda name, **_: SimpleNamespace(repo_id=name if "/" in name else f"me/{name}")
    api.model_info.return_value = SimpleNamespace(siblings=[], tags=[])
    api.upload_folder.side_effect = lambda folder_path, **_: api.files.update(
        {file.name: file.read_bytes() for file in folder_path.iterdir()}
    )
    monkeypatch.setattr(huggingface_hub, "HfApi", lambda: api)
    return api


def with_facts(facts=FACTS, kind="eagle3", **settings):
    head = make_head(kind, **settings)
    head.facts = facts
    return head


@pytest.mark.parametrize("format", ["drafthead", "vllm"])
def test_facts_travel_from_the_head_to_its_exports_card(tmp_path, format):
    save_head(with_facts(target="someone/base_model", acceptance_length=1.5), tmp_path / "head")
    export_head(tmp_path / "head", format, tmp_path / "out")
    commands = {"drafthead": "serve-head .\n", "vllm": "vllm serve someone/base_model --speculative-config"}
    for folder, command in ((tmp_path / "head", commands["drafthead"]), (tmp_path / "out", commands[format])):
        card = ModelCard.load(folder / "README.md")
        assert card.data.base_model == "someone/base_model"
        assert "| Steps | 600 |\n| Speed | 90 tok/s |" in card.text
        assert "| 1.50 |" in card.text
        assert command in card.text
        assert load_head(folder).facts == FACTS


@pytest.mark.parametrize("format", ["drafthead", "vllm", "sglang"])
def test_no_local_path_is_in_a_card_or_pushed(target, tmp_path, hub, format):
    facts = {"Data": f"{tmp_path}/my chats/a.jsonl", "Start": f"warm, from {tmp_path}/old and ~/b"}
    save_head(with_facts(facts, "dflash", target=target, taps=[1, 2]), tmp_path / "head")
    command = export_head(tmp_path / "head", format, tmp_path / "out", push_to_hub="head")
    assert hub.files.keys() == {"README.md", "config.json", "model.safetensors", "training_facts.json"}
    for content in (*hub.files.values(), (tmp_path / "head/README.md").read_bytes()):
        assert tmp_path.parent.name.encode() not in content
    card = ModelCard(hub.files["README.md"].decode())
    assert card.data.base_model is None
    assert "| Data | a.jsonl |\n| Start | warm, from old and b |" in card.text
    assert "me/head" in card.text
    assert "In place of TARGET" in card.text
    assert str(tmp_path / "out") in command
    assert load_head(tmp_path / "head").config.target == target


def test_an_adapters_paths_stay_out_of_the_card(target, tmp_path):
    (tmp_path / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": target}))
    export_head(make_head(target=str(tmp_path)), "vllm", tmp_path / "out")
    card = (tmp_path / "out/README.md").read_text()
    assert "vllm serve BASE_OF_TARGET" in card
    assert tmp_path.parent.name not in card


def test_a_target_in_the_hub_cache_gets_its_name_back(target, tmp_path, hub):
    snapshot = tmp_path / "models--someone--model/snapshots/0123abc"
    snapshot.parent.mkdir(parents=True)
    snapshot.symlink_to(target)
    export_head(make_head(target=str(snapshot)), "speculators", None, push_to_hub="me/head")
    assert json.loads(hub.files["config.json"])["speculators_config"]["verifier"]["name_or_path"] == "someone/model"
    assert ModelCard(hub.files["README.md"].decode()).data.base_model == "someone/model"


def test_the_commands_serve_the_target_as_it_was_quantized_for_training(tmp_path):
    head = make_head(target="a/b", target_fingerprint="0123456789abcdef+int8")
    assert shlex.split(export_head(head, "drafthead", tmp_path))[2:] == ["--quantization", "int8"]
    assert "eval-head . --quantization int8\n" in (tmp_path / "README.md").read_text()


def test_facts_stay_text(tmp_path):
    save_head(with_facts({"a | b": "<img src=x>\n\n# [c](d)"}, target="x\nlicense: mit"), tmp_path)
    card = ModelCard.load(tmp_path / "README.md")
    assert card.text.endswith("| a \\| b | \\<img src=x\\> \\# \\[c\\](d) |\n")
    assert "mit" not in card.content


def test_facts_are_optional(tmp_path, caplog):
    save_head(with_facts(), tmp_path)
    (tmp_path / "training_facts.json").write_text('{"facts": ')
    assert load_head(tmp_path).facts == {}
    assert "training facts are left out" in caplog.text
    save_head(make_head(), tmp_path)
    assert not (tmp_path / "training_facts.json").exists()


def test_the_command_pushes_our_own_format(tmp_path, hub, monkeypatch, capsys):
    monkeypatch.setattr(cli, "run_command", lambda command: command())
    monkeypatch.setattr(sys, "argv", ["export-head", str(STORED_HEAD), "--push-to-hub", "me/head", "--target", "a/b"])
    cli.main()
    assert shlex.split(capsys.readouterr().out.splitlines()[-1]) == ["serve-head", "me/head"]
    hub.create_repo.assert_called_once_with("me/head", private=True, exist_ok=True)
    for name, content in hub.files.items():
        (tmp_path / name).write_bytes(content)
    pushed, stored = load_head(tmp_path), load_head(STORED_HEAD)
    assert pushed.config.target == "a/b"
    torch.testing.assert_close(pushed.state_dict(), stored.state_dict(), atol=0, rtol=0)
    assert torch.equal(pushed.probe.draft_logprobs, stored.probe.draft_logprobs)


def test_what_cannot_be_pushed_is_refused_before_anything_is_written(target, tmp_path, hub):
    head, out = make_head(target=target), tmp_path / "out"
    with pytest.raises(UserError, match="--output DIR, --push-to-hub"):
        export_head(head, "vllm", None)
    with pytest.raises(UserError, match="not a name on the Hub"):
        export_head(head, "vllm", out, push_to_hub="a/b/c")
    with pytest.raises(UserError, match="is a local folder"):
        export_head(head, "speculators", out, push_to_hub="me/head")
    hub.create_repo.assert_not_called()
    hub.model_info.return_value = SimpleNamespace(siblings=[SimpleNamespace(rfilename="config.json")], tags=["llama"])
    with pytest.raises(UserError, match="a model that drafthead did not write"):
        export_head(head, "vllm", out, push_to_hub="me/model")
    hub.create_repo.side_effect = OSError("401 Unauthorized")
    with pytest.raises(UserError, match=r"401 Unauthorized.*\n.*hf auth login"):
        export_head(head, "vllm", out, push_to_hub="me/head")
    assert not out.exists()
    hub.upload_folder.assert_not_called()


def put_on_hub(hub, files, tags):
    hub.model_info.return_value = SimpleNamespace(siblings=[SimpleNamespace(rfilename=x) for x in files], tags=tags)


@pytest.mark.parametrize(
    ("files", "tags"),
    [
        (["adapter_model.safetensors", "README.md"], []),
        (["q4/model.gguf", "README.md"], []),
        (["README.md", ".gitattributes"], []),
        (["notes.txt"], []),
        (["model.gguf", "README.md"], ["drafthead"]),
        (["tokenizer.json", "config.json", "model.safetensors"], ["drafthead"]),
        (["model-00001-of-00002.safetensors", "config.json"], ["drafthead"]),
    ],
)
def test_a_repository_that_holds_anything_else_is_left_alone(hub, files, tags):
    put_on_hub(hub, files, tags)
    with pytest.raises(UserError, match=f"such as {files[0]}"):
        export_head(make_head(), "drafthead", None, push_to_hub="me/model")
    hub.upload_folder.assert_not_called()


@pytest.mark.parametrize(
    ("files", "tags"),
    [([".gitattributes", "LICENSE"], []), (["config.json", "model.safetensors", "README.md", "a.png"], ["drafthead"])],
)
def test_an_empty_repository_or_an_earlier_heads_is_used(hub, files, tags):
    put_on_hub(hub, files, tags)
    export_head(make_head(), "drafthead", None, push_to_hub="me/head")
    assert "model.safetensors" in hub.files
    assert hub.upload_folder.call_args.kwargs["delete_patterns"] == ["training_facts.json"]


def test_files_that_reach_the_output_during_an_export_are_kept(tmp_path, hub):
    def create_repo(name, **_):
        (tmp_path / "README.md").write_text("mine")
        return SimpleNamespace(repo_id=name)

    hub.create_repo.side_effect = create_repo
    with pytest.raises(UserError, match="already exists"):
        export_head(make_head(), "drafthead", tmp_path, push_to_hub="me/head")
    assert (tmp_path / "README.md").read_text() == "mine"


@pytest.mark.slow
def test_no_training_text_is_pushed(target, tmp_path, hub):
    secret, data = "the PIN is 40213", tmp_path / "patients.jsonl"
    data.write_text("".join(json.dumps({"prompt": f"{n}: {secret}?", "response": secret}) + "\n" for n in range(8)))
    settings = {"data": str(data), "num_samples": 8, "max_steps": 1, "data.regenerate": False}
    run = train(**quick_recipe(target, tmp_path / "run", **settings))
    (run.head_path / "notes.txt").write_text(secret)
    export_head(run.head_path, "drafthead", None, push_to_hub="me/head")
    for content in hub.files.values():
        assert b"40213" not in content
        assert b"patients" not in content
    probe_text = make_tokenizer().decode(safetensors.torch.load(hub.files["model.safetensors"])["probe.tokens"])
    assert len(probe_text) > 50
    assert "40213" not in probe_text


def test_an_earlier_head_is_replaced_and_a_failed_upload_keeps_the_folder(target, tmp_path, hub):
    hub.model_info.return_value.siblings = [SimpleNamespace(rfilename="config.json")]
    save_head(make_head(), tmp_path / "earlier")
    hub.model_info.return_value.tags = ModelCard.load(tmp_path / "earlier/README.md").data.tags
    hub.upload_folder.side_effect = ConnectionError("reset")
    with pytest.raises(UserError, match="not pushed to me/head"):
        export_head(make_head(target=target), "vllm", tmp_path / "out", push_to_hub="me/head")
    assert load_head(tmp_path / "out").config.head_type == "eagle3"
