"""One head on several targets, and the advice on a refresh."""

import json
import weakref

import peft
import pytest
import torch
from tiny import make_head, make_target, random_prompts

from drafthead.base.models.source import ModelSource
from drafthead.heads import UserError
from drafthead.serve import Report, evaluate, forecast
from drafthead.serve.evaluation import cli
from drafthead.serve.evaluation.estimate import Acceptance, PromptAcceptance
from drafthead.serve.evaluation.reference import Reference
from drafthead.serve.evaluation.refresh_advice import advise_on_refresh
from drafthead.serve.evaluation.results import OTHER_WEIGHTS, SAME_WEIGHTS, Diagnosis, Setup
from drafthead.serve.loading import Models

BASE = [100, 50, 150, 80, 120, 100]  # the accepted drafts of each prompt, in 100 rounds


def report(name, accepted, weights):
    prompts = [PromptAcceptance(at, str(at), None, "", 100, count) for at, count in enumerate(accepted, 1)]
    diagnosis = Diagnosis([], [], target_weights=weights)
    return Report(Setup(name, "head"), Acceptance.over(prompts, [], ""), diagnosis=diagnosis)


@pytest.mark.parametrize(
    ("base", "changes", "refresh", "words"),
    [
        (BASE, [-20, -22, -18, -19, -21, -20], True, "a loss of 10%"),
        (BASE, [-2, -2, -3, -1, -2, -2], False, "a loss of only 1.0%"),
        (BASE, [1, -1, 2, -2, 0, 0], False, "rules out"),
        (BASE, [30] * 6, False, "rules out"),
        (BASE, [-40, 30, -45, 20, -30, 5], None, "do not show"),
        (BASE, [-20, -21], None, "at least 5 prompts"),
        ([2] * 6, [0] * 6, True, "not the cause"),
    ],
)
def test_the_advice_follows_the_paired_difference_in_either_order(base, changes, refresh, words):
    first = report("base", base, SAME_WEIGHTS)
    second = report("tuned", [count + change for count, change in zip(base, changes)], OTHER_WEIGHTS)
    advice = advise_on_refresh(first, second, "train {}".format)
    assert advice == advise_on_refresh(second, first, "train {}".format)
    assert (advice.target, advice.refresh, "train tuned" in advice.text) == ("tuned", refresh, bool(refresh))
    assert words in advice.text


def test_a_head_is_compared_on_a_base_and_its_adapter_one_at_a_time(target, trained, tmp_path, monkeypatch, capsys):
    torch.manual_seed(0)
    head, tuned = str(trained().head_path), str(tmp_path / "tuned")
    lora = peft.LoraConfig(r=8, lora_alpha=64, target_modules=["down_proj"], init_lora_weights=False)
    peft.get_peft_model(ModelSource(target).load_transformers(torch.float32), lora).save_pretrained(tuned)
    (tmp_path / "prompts.txt").write_text("\n".join(f"question {'abcdefgh'[at:]}" for at in range(8)))
    alone = evaluate(tuned, head, str(tmp_path / "prompts.txt"), 24, acceptance_only=True)

    loaded, load = [], Models._load_model

    def load_alone(models, source):
        assert not any(earlier() for earlier in loaded)
        loaded.append(weakref.ref(model := load(models, source)))
        return model

    monkeypatch.setattr(Models, "_load_model", load_alone)
    flags = f"--prompts {tmp_path}/prompts.txt --max-tokens 24 --json {tmp_path}/out.json --html {tmp_path}/out.html"
    assert cli.run([head, "--target", target, "--target", tuned, "--acceptance-only", *flags.split()]) == 0
    assert len(loaded) == 2

    saved, printed = json.loads((tmp_path / "out.json").read_text()), capsys.readouterr().out
    on_base, on_tuned = saved["reports"]
    assert (on_base["target"], on_tuned["target"]) == (target, tuned)
    assert on_tuned["acceptance"]["mean"] == alone.acceptance.mean
    assert saved["differences"][1]["mean"] == pytest.approx(alone.acceptance.mean - on_base["acceptance"]["mean"])
    assert saved["differences"][1]["interval"][1] < 0
    (advice,) = saved["advice"]
    assert advice["refresh"] is True
    assert advice["text"].endswith(f"train-head --target {tuned} --data FILE --output NEW head.init_from={head}")
    assert advice["text"] in printed
    assert printed.endswith(f"{tuned} accepts less than {target}.\n")
    assert f"<td>{tuned}</td>" in (tmp_path / "out.html").read_text()


def test_a_target_that_the_head_does_not_fit_is_refused_before_any_runs(target, tmp_path, monkeypatch):
    monkeypatch.delattr(Reference, "reply")
    with pytest.raises(UserError, match="hidden size 40"):
        evaluate([target, make_target(tmp_path, hidden_size=48)], make_head(), random_prompts(1))


def test_a_second_model_after_one_target_flag_gets_a_hint(target):
    with pytest.raises(UserError, match="a --target of its own"):
        evaluate(target, [make_head(), target])


@pytest.mark.parametrize(
    "options", [{"head": ["a", "b"]}, {"reference": "a"}, {"time_limit": 9}, {"server": "http://127.0.0.1:9"}]
)
def test_what_needs_a_single_target_is_refused(options):
    with pytest.raises(UserError, match="several targets"):
        evaluate(["base", "tuned"], **options)


def test_a_forecast_and_an_empty_list_are_refused():
    with pytest.raises(UserError, match="one target"):
        forecast(["base", "tuned"])
    with pytest.raises(UserError, match="targets is empty"):
        evaluate([])
