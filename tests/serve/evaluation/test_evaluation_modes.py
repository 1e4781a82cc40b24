"""The acceptance length and its interval, several heads, minimums, temperatures and time limits."""

import json
import random
from dataclasses import replace
from unittest import mock

import pytest
from rigs import engine
from tiny import make_head, make_tokenizer, random_prompts

from drafthead.heads import UserError
from drafthead.serve import Report, SamplingParams, evaluate
from drafthead.serve.core import EngineCore
from drafthead.serve.evaluation import CurvePoint, LearningCurve, cli, time_limit
from drafthead.serve.evaluation.estimate import Acceptance, PromptAcceptance, paired_difference
from drafthead.serve.evaluation.reference import Reference
from drafthead.serve.evaluation.tracking import prompt_rows
from drafthead.serve.targets.weights import WeightLoader

PROMPTS = random_prompts(6)
CHAIN = {"num_speculative_tokens": 3, "dtype": "float32"}


@pytest.fixture(scope="module")
def head(trained):
    return str(trained().head_path)


def acceptance(*rounds_and_accepted):
    prompts = [PromptAcceptance(at, str(at), None, "", *counts) for at, counts in enumerate(rounds_and_accepted, 1)]
    return Acceptance.over(prompts, [], "")


def accepted_by_engine(target, head, params):
    chain = engine(target, head, **CHAIN)
    outputs = chain.generate(PROMPTS, params)
    return chain.stats, [output.text for output in outputs]


def test_with_equal_rounds_the_interval_is_students():
    assert acceptance((10, 5)).interval is None
    margin = 4.303 * 0.1 / 3**0.5
    assert acceptance((10, 4), (10, 5), (10, 6)).interval == pytest.approx([1.5 - margin, 1.5 + margin])


def test_the_interval_covers_the_truth_in_19_of_20_samples():
    """Prompts that accept much need few rounds. The truth is 1 + 140 / 160, not the mean of the prompts' lengths."""
    rng, population = random.Random(0), [(90, 10), (45, 55), (25, 75)]
    intervals = [acceptance(*rng.choices(population, k=24)).interval for _ in range(600)]
    assert 0.92 < sum(low <= 1.875 <= high for low, high in intervals) / 600 < 0.98


def test_pairing_shows_a_gain_that_the_spread_of_prompts_hides():
    baseline, better = acceptance((50, 10), (50, 50), (50, 90)), acceptance((50, 15), (50, 56), (50, 94))
    difference = paired_difference(better, baseline)
    assert difference.mean == pytest.approx(0.1)
    assert difference.interval[0] > 0
    assert better.interval[0] < baseline.mean


@pytest.mark.slow
def test_the_headline_is_a_chain_of_three_without_lookup(target, head, tmp_path):
    rows = [{"question_id": 80 + at, "prompt": "ab" * at} for at in (1, 2)] + [{"prompt": "c"}]
    report = evaluate(target, head, rows, 24)
    chain = engine(target, head, **CHAIN)
    chain.chat([[{"role": "user", "content": row["prompt"]}] for row in rows], SamplingParams(0, max_tokens=24))
    assert report.acceptance.mean == pytest.approx(chain.stats.mean_acceptance_length)
    assert report.acceptance.by_position == chain.stats.acceptance_by_position
    assert report.settings["draft_shape"] == "auto shape, with lookup"
    assert [reply.id for reply in report.replies] == ["81", "82", "3"]
    for reply in report.replies:
        rounds = reply.sources[:-1].count("target") + 1  # the last may end on a draft
        assert reply.acceptance_length == pytest.approx(len(reply.sources) / rounds)
        assert reply.seconds > 0

    curve = LearningCurve([CurvePoint(0, 1.0, 1.0), CurvePoint(9, 1.2, 1.6)], "More data would help.")
    report = replace(report, learning=curve)
    first, second, third, fourth, *_ = str(report).splitlines()
    assert f"{report.acceptance.mean:.2f}  (95% interval" in first
    assert "3 prompts" in first
    assert f"{report.speedup:.2f}x" in second
    assert f"{report.gain:.2f}x" in third
    assert fourth.endswith("More data would help.")
    report.save_json(tmp_path / "report.json")
    assert Report.load(str(tmp_path / "report.json")) == report


@pytest.mark.parametrize(
    ("options", "shape"),
    [
        ({}, "chain of 2, no lookup"),
        ({"num_speculative_tokens": 1, "lookup": True}, "chain of 1, with lookup"),
        ({"tree_nodes": 5}, "tree of 5 drafts, 2 deep, no lookup"),
    ],
)
def test_the_shape_follows_the_head_and_the_user(target, options, shape):
    report = evaluate(target, make_head("medusa", medusa_depth=2), ["a"], 4, acceptance_only=True, **options)
    assert report.acceptance.shape == report.settings["draft_shape"] == shape


@pytest.mark.slow
def test_acceptance_only_needs_no_reference_and_one_batch(target, head, monkeypatch):
    stats, texts = accepted_by_engine(target, head, SamplingParams(0, max_tokens=24))
    monkeypatch.delattr(Reference, "reply")
    with mock.patch.object(EngineCore, "run", autospec=True, side_effect=EngineCore.run) as run:
        report = evaluate(target, head, PROMPTS, 24, acceptance_only=True)
    assert run.call_count == 1
    assert report.acceptance.mean == report.mean_acceptance_length == pytest.approx(stats.mean_acceptance_length)
    assert ["".join(reply.pieces) for reply in report.replies] == texts
    assert (report.passed, report.speedup, report.num_prompts) == (True, None, 0)
    assert report.verdict.startswith("Not compared")
    too_long = evaluate(target, head, ["a", "x" * 300], 4, acceptance_only=True)
    assert (too_long.passed, too_long.acceptance.num_prompts) == (False, 1)
    assert not evaluate(target, head, [], acceptance_only=True).passed


def test_token_ids_are_shown_as_the_users_last_message(target):
    tokenizer = make_tokenizer()
    roles = ("system", "user", "assistant", "user")
    messages = [{"role": role, "content": text} for role, text in zip(roles, ("Be brief.", "Hi", "Hello", "Why?"))]
    chat = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    report = evaluate(target, None, [chat, tokenizer.encode("bare text")], 1, acceptance_only=True)
    assert [reply.question for reply in report.replies] == ["Why?", "bare text"]


@pytest.mark.slow
def test_a_temperature_measures_sampled_replies_and_compares_greedy_ones(target, head):
    seeded = [SamplingParams(1.5, seed=number, max_tokens=16) for number in range(1, len(PROMPTS) + 1)]
    stats, texts = accepted_by_engine(target, head, seeded)
    report = evaluate(target, head, PROMPTS, 16, temperature=1.5, lookup=False, **CHAIN)
    assert report.acceptance.mean == pytest.approx(stats.mean_acceptance_length)
    assert report.mean_acceptance_length == pytest.approx(stats.mean_acceptance_length)
    assert ["".join(reply.pieces) for reply in report.replies] == texts
    assert (report.passed, report.identical, report.settings["temperature"]) == (True, 6, 1.5)


@pytest.mark.slow
def test_the_sampled_replies_learn_nothing_from_the_greedy_ones(target):
    """At so low a temperature both are the same text, which lookup would draft perfectly if it remembered it."""
    greedy, cold = (evaluate(target, None, PROMPTS[:2], 24, temperature=heat, **CHAIN) for heat in (0, 1e-4))
    assert [reply.pieces for reply in cold.replies] == [reply.pieces for reply in greedy.replies]
    assert cold.mean_acceptance_length == greedy.mean_acceptance_length < 2


@pytest.mark.slow
def test_heads_share_the_reference_and_the_target(target, head, tmp_path):
    with (
        mock.patch.object(Reference, "__init__", autospec=True, side_effect=Reference.__init__) as reference,
        mock.patch.object(WeightLoader, "load", autospec=True, side_effect=WeightLoader.load) as load,
    ):
        result = evaluate(target, [head, make_head(), head], PROMPTS, 24, min_acceptance=1.1, **CHAIN)
    assert (reference.call_count, load.call_count) == (1, 1)
    good, useless, again = result.reports
    assert [report.passed for report in result.reports] == [True, False, True]
    assert useless.verdict == "FAILED: below the minimum acceptance."
    assert again.mean_acceptance_length == good.mean_acceptance_length  # no head learns from another's replies
    assert result.differences[1].mean == pytest.approx(useless.acceptance.mean - good.acceptance.mean)
    assert (
        result.verdict
        == f"head 2 accepts less than {head}. These prompts do not tell {head} from {head}. FAILED: head 2."
    )
    assert str(result.differences[1]) in str(result).splitlines()[3]

    marked_up = replace(useless, setup=replace(useless.setup, head="<b>"))
    replace(result, reports=[good, marked_up]).save_html(tmp_path / "heads.html")
    assert "<td>&lt;b&gt;" in (tmp_path / "heads.html").read_text()
    result.save_json(tmp_path / "heads.json")
    saved = json.loads((tmp_path / "heads.json").read_text())
    assert saved["format_version"] == saved["reports"][0]["format_version"] == 2
    assert (saved["passed"], saved["differences"][2], len(saved["reports"])) == (
        False,
        {"mean": 0, "interval": [0, 0]},
        3,
    )
    with pytest.raises(UserError, match="several heads"):
        Report.load(tmp_path / "heads.json")


def test_a_missing_head_is_refused_before_the_reference_runs(target, head, tmp_path, monkeypatch):
    monkeypatch.delattr(Reference, "reply")
    with pytest.raises(UserError, match="absent"):
        evaluate(target, [head, tmp_path / "absent"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "status", "words"),
    [
        ("--acceptance-only --min-acceptance 1", 0, "Not compared"),
        ("--acceptance-only --min-acceptance 4.5", 1, "below the minimum acceptance"),
        ("--min-speedup 99 --num-speculative-tokens 2", 1, "below the minimum speed-up"),
        ("--acceptance-only HEAD", 0, "do not tell"),
    ],
)
def test_minimums_set_the_exit_status(head, capsys, flags, status, words):
    arguments = [head if word == "HEAD" else word for word in f"HEAD --num-prompts 2 --max-tokens 4 {flags}".split()]
    assert cli.run(arguments) == status
    assert words in capsys.readouterr().out.splitlines()[-1]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"acceptance_only": True, "min_speedup": 0}, "acceptance_only cannot be combined with min_speedup"),
        ({"head": ["a", "b"], "time_limit": 9}, "time_limit cannot be combined with several heads"),
        ({"head": []}, "empty"),
        ({"min_acceptance": 0.6}, "from 1 to 100"),
        ({"temperature": float("nan")}, "temperature must be"),
        ({"server_model": "m"}, "URL"),
        ({"batch_sizes": [1, 0]}, "batch_sizes must be a list of integers from 1"),
    ],
)
def test_bad_requests_are_refused(target, options, words):
    with pytest.raises(UserError, match=words):
        evaluate(target, **options)


@pytest.fixture
def clock(monkeypatch):
    """Return a clock that advances only by 0.1 s per token of transformers, and 0.01 s per step of an engine."""
    now = mock.Mock(return_value=0.0)

    def ticking(function, seconds):
        def tick(*args, **kwargs):
            now.return_value += seconds
            return function(*args, **kwargs)

        return tick

    def load_reference(self, *args, load=Reference.__init__):
        load(self, *args)
        self.model.register_forward_hook(ticking(lambda *_: None, 0.1))

    monkeypatch.setattr(time_limit, "monotonic", now)
    monkeypatch.setattr(Reference, "__init__", load_reference)
    monkeypatch.setattr(EngineCore, "step", ticking(EngineCore.step, 0.01))
    return now


@pytest.mark.slow
def test_a_time_limit_is_used_up_and_kept(target, head, clock):
    """Without the limit, transformers alone would take three minutes."""
    report = evaluate(target, head, random_prompts(60), 30, time_limit=8, max_num_seqs=2, **CHAIN)
    assert clock() == pytest.approx(8, rel=0.05)
    assert report.passed
    measured, timed = report.acceptance.num_prompts, len(report.replies)
    assert 1 <= report.num_prompts == timed < measured
    assert [prompt.prompt for prompt in report.acceptance.prompts] == list(range(1, measured + 1))
    assert f"{measured} of 60 prompts for acceptance, and {report.num_prompts} for transformers" in str(report)
    assert [row[0] for row in prompt_rows(report)] == list(range(1, measured + 1))


@pytest.mark.slow
def test_a_limit_of_zero_still_allows_one_prompt_and_an_ample_limit_allows_all(target, head, clock):
    hurried = evaluate(target, head, PROMPTS, 30, time_limit=0, **CHAIN)
    assert (hurried.passed, hurried.identical, hurried.acceptance.num_prompts) == (True, 1, 1)
    assert hurried.compared_tokens == 16
    ample = evaluate(target, head, PROMPTS[:3], 8, time_limit=1000, **CHAIN)
    assert (ample.identical, ample.acceptance.num_prompts, ample.cut_short) == (3, 3, None)
