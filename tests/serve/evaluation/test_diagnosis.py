"""The figures of the diagnosis on real heads, and the gain over lookup with its minimum."""

import json
import random
from dataclasses import replace

import pytest
from changed_targets import changed_target
from paths import STORED
from tiny import make_head, random_prompts

from drafthead.heads import UserError, load_head
from drafthead.serve import Report, evaluate
from drafthead.serve.evaluation import TrainingRecord, cli
from drafthead.serve.evaluation.diagnosis import compare_weights
from drafthead.serve.evaluation.gain import check_gain, with_gain
from drafthead.serve.evaluation.results import Performance, Reply

PROMPTS = random_prompts(8)


def diagnosed(target, head, prompts=PROMPTS):
    return evaluate(target, head, prompts, 40, acceptance_only=True)


def test_the_groups_add_up_to_the_headline(target, trained):
    run, rows = trained(), [{"prompt": "ab" * length, "category": "xy"[length > 9]} for length in (1, 5, 30)]
    report = diagnosed(target, run.head_path, rows)
    found = report.diagnosis
    assert [(group.name, group.num_prompts) for group in found.by_kind] == [("x", 2), ("y", 1)]
    assert [group.mean for group in found.by_kind] == pytest.approx(list(report.acceptance.by_category.values()))
    assert [group.name for group in found.by_context][:2] == ["0 to 63", "64 to 127"]
    assert sum(group.rounds for group in found.by_context) == report.acceptance.rounds
    tokens = sum(group.rounds * group.mean for group in found.by_context)
    assert tokens == pytest.approx(sum(len(reply.pieces) for reply in report.replies))
    best = max(reversed(run.report.learning.points), key=lambda point: point.held_out)
    assert (found.training_length, found.held_out_length) == pytest.approx((best.training, best.held_out), abs=0.006)
    assert found.target_weights == "same"
    for text in (str(report), report.to_html()):
        assert f"{best.training:.2f} on training rows" in text
        assert "64 to 127" in text


def test_misses_are_blamed_on_the_vocabulary_only_if_it_lacks_their_tokens(target, trained):
    head = load_head(trained().head_path)
    head.probe, sound = None, diagnosed(target, head)
    head.token_ids.fill_(0)  # the target never generates this token
    planted = diagnosed(target, head)
    assert sound.diagnosis.vocabulary_miss_share < 0.1
    assert "vocabulary" not in [advice.cause for advice in sound.advice]
    assert planted.diagnosis.vocabulary_miss_share == 1
    assert planted.diagnosis.misses == planted.acceptance.rounds - len(PROMPTS)  # a reply's last round is no miss
    assert planted.advice[0].cause == "vocabulary"
    assert planted.advice[0].text in str(planted)
    assert "head.draft_vocab_size=null" in planted.to_html()


def test_a_changed_target_is_named(trained, tmp_path):
    fine_tuned = changed_target(tmp_path, lambda tensors: tensors["model.layers.0.mlp.down_proj.weight"].mul_(30))
    report = diagnosed(fine_tuned, trained().head_path)
    assert report.diagnosis.target_weights == "other weights"
    assert [advice.cause for advice in report.advice] == ["target"]
    report.save_json(tmp_path / "report.json")
    assert Report.load(tmp_path / "report.json") == report


def test_what_is_not_recorded_is_not_claimed(target):
    found = diagnosed(target, make_head("eagle"), PROMPTS[:1]).diagnosis
    assert (found.training_length, found.held_out_length, found.target_weights) == (None, None, None)
    assert (found.draft_vocab_size, found.vocabulary_miss_share) == (None, 0)
    assert compare_weights("ab+q8_0", "ab") == "other rounding"
    damaged = {"Held-out examples": "none", "Acceptance length on training examples": "nan"}
    assert TrainingRecord.from_facts(damaged) == TrainingRecord()


def timing(seconds, from_head=0.3):
    """Return the performance of prompts that took these pairs of seconds, with lookup alone and with the head."""
    sources = ["head"] * round(100 * from_head) + ["target"] * round(100 * (1 - from_head))
    replies = [Reply(1, 1, None, "", "identical", sources, sources, None, None, None)]
    rates = dict(zip(("lookup", "speculative"), (1 / sum(column) for column in zip(*seconds))))
    by_prompt = [{"lookup": lookup, "speculative": speculative} for lookup, speculative in seconds]
    return with_gain(Performance(replies=replies, tokens_per_second=rates), by_prompt)


CLEAR = [(1.3, 1), (2.5, 2), (1.35, 1), (3.9, 3)]


@pytest.mark.parametrize(
    ("performance", "minimum", "passed", "words"),
    [
        (timing(CLEAR), 1.25, True, "1.293, and the minimum is 1.25"),
        (timing(CLEAR), 1.35, False, "1.293, and the minimum is 1.35"),
        (timing(CLEAR, from_head=0), 1.25, False, "drafted only 0 of 100"),
        (timing([(1, 1.1), (1, 1.1), (1, 1.1), (4, 1.1)]), 1, False, "does not rule out"),  # lookup stalled once
        (timing(CLEAR[:1]), 1, False, "one prompt"),
        (timing(CLEAR[:1], from_head=0), 0.9, True, "1.300"),
        (Performance(), 0, False, "not measured"),
    ],
)
def test_the_minimum_gain(performance, minimum, passed, words):
    check = check_gain(performance, minimum)
    assert check["passed"] == passed
    assert words in check["summary"]


def test_a_head_that_only_costs_time_hardly_ever_passes_on_a_noisy_machine():
    rng = random.Random(0)
    runs = [timing([(rng.uniform(1, 2), 1.03 * rng.uniform(1, 2)) for _ in range(6)]) for _ in range(300)]
    assert sum(run.gain >= 1 for run in runs) > 90
    assert sum(check_gain(run, 1)["passed"] for run in runs) < 8


@pytest.mark.slow
@pytest.mark.parametrize(("minimum", "status", "words"), [("0", 0, "Passed"), ("99", 1, "below the minimum gain")])
def test_the_verdict_gives_the_gain_and_the_minimum_sets_the_status(trained, tmp_path, capsys, minimum, status, words):
    flags = f"--num-prompts 2 --max-tokens 4 --min-gain {minimum} --json {tmp_path}/r.json --html {tmp_path}/r.html"
    assert cli.run([str(trained().head_path), *flags.split()]) == status
    saved, verdict = json.loads((tmp_path / "r.json").read_text()), capsys.readouterr().out.splitlines()[-1]
    assert saved["gain"] == saved["tokens_per_second"]["speculative"] / saved["tokens_per_second"]["lookup"]
    assert words in verdict
    assert f"{saved['gain']:.2f}x the speed of lookup alone" in verdict == saved["verdict"]
    assert verdict in (tmp_path / "r.html").read_text()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"head": None}, "Name a head"),
        ({"head": ["a", None]}, "Name a head"),
        ({"lookup": False}, "lookup is off"),
        ({"num_speculative_tokens": 0}, "num_speculative_tokens is 0"),
        ({"acceptance_only": True}, "acceptance_only cannot be combined with min_gain"),
        ({"server": "http://127.0.0.1:1"}, "server cannot be combined with min_gain"),
    ],
)
def test_a_gain_that_cannot_be_measured_is_refused(target, options, words):
    with pytest.raises(UserError, match=words):
        evaluate(target, min_gain=1, **{"head": "a"} | options)


def test_an_older_report_gets_its_gain_from_its_speeds():
    report = Report.load(STORED / "99caffd/report.json")
    assert report.gain == report.tokens_per_second["speculative"] / report.tokens_per_second["lookup"]
    assert (report.diagnosis, report.advice) == (None, [])
    assert report.verdict.endswith("but these prompts do not tell the two apart.")
    clear = replace(report, performance=replace(report.performance, gain=1.3, gain_interval=[1.2, 1.4]))
    assert clear.verdict.endswith("The head gives 1.30x the speed of lookup alone.")
