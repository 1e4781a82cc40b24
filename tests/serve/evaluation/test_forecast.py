"""The forecast. Where a figure is checked, the clock counts the target's work, so the machine's speed plays no part."""

import json
import random
from collections import Counter

import pytest
from families import make_family
from gguf_files import write_gguf
from tiny import make_target, random_prompts
from work_clock import ATTENTION, PASS, ROW, use_work_clock

from drafthead.base.stats import Stats, teacher_forced_rounds
from drafthead.heads import UserError
from drafthead.serve import evaluate, forecast
from drafthead.serve.evaluation import cli
from drafthead.serve.evaluation.forecast import forecaster, run
from drafthead.serve.evaluation.forecast.lookup_replay import LookupReplay
from drafthead.serve.evaluation.forecast.result import Outlook, Prediction
from drafthead.serve.evaluation.forecast.simulation import Simulation
from drafthead.serve.options import EngineOptions
from drafthead.serve.shape import PLAIN, Shape

EAGER = {"enforce_eager": True}  # a replayed round would not advance the clock
NO_DRAFT = (0, 0)


@pytest.fixture(autouse=True)
def one_sweep(monkeypatch):
    monkeypatch.setattr(run, "ENOUGH_SWEEPS", 1)


@pytest.fixture
def work_clock(monkeypatch):
    use_work_clock(monkeypatch)


def test_the_acceptance_length_is_the_one_that_an_evaluation_counts():
    rng, lengths, rounds = random.Random(0), [1, 2, 5, 30], Counter()
    for length in lengths * 500:
        text = [0] * length
        rounds += teacher_forced_rounds(text, text, range(length), lambda _: [rng.random() > 0.6 for _ in range(3)])
    simulation = Simulation([[NO_DRAFT] * length for length in lengths], [1] * 4)
    assert simulation.acceptance_length(0.6) == pytest.approx(Stats(rounds).mean_acceptance_length, rel=0.02)
    assert simulation.accuracy_for(simulation.acceptance_length(0.6)) == pytest.approx(0.6, abs=1e-4)


def test_a_repeated_reply_takes_few_rounds_and_gains_nothing_from_a_head():
    replay, reply = LookupReplay(EngineOptions()), list(range(10, 42))
    new, repeated = (Simulation([replay.drafts_along([first, 5], reply)], [1]) for first in (3, 4))
    lookup, head = {PLAIN: 1.0, Shape(3, 3, tail=3): 1.25}, {PLAIN: 1.0, Shape(3, 3): 1.25}
    assert new.seconds(lookup, 0.0, by_grade=True) == 32
    assert new.seconds(head, 1.0, by_grade=True) == pytest.approx(8 * 1.25, rel=1e-3) == new.seconds_at_best(head)
    assert repeated.seconds(lookup, 0.0, by_grade=True) == pytest.approx(8 * 1.25)
    assert repeated.seconds(head, 0.6, by_grade=True) == pytest.approx(8 * 1.25, rel=0.1)


@pytest.mark.parametrize(
    ("lookup", "head", "verdict", "start"),
    [
        (1.1, 1.5, "train", "Train a head: "),
        (2.0, 2.1, "lookup", "Use lookup alone: "),
        (0.9, 1.05, "plain", "Do not speculate: "),
    ],
)
def test_the_advice_is_one_sentence(lookup, head, verdict, start):
    outlook = Outlook(1, 100.0, 0.2, lookup, 3.0, [], Prediction(2.2, head))
    assert outlook.verdict == verdict
    assert outlook.advice.startswith(start)
    assert ". " not in outlook.advice


@pytest.mark.parametrize(("shortest", "max_tokens"), [(4, 32), pytest.param(150, 6, marks=pytest.mark.extended)])
def test_it_predicts_what_an_evaluation_measures(target, trained, work_clock, shortest, max_tokens):
    settings = {"prompts": random_prompts(6, shortest, shortest + 10), "max_tokens": max_tokens, **EAGER}
    predicted, report = forecast(target, **settings), evaluate(target, str(trained().head_path), **settings)
    rates = report.tokens_per_second
    assert predicted.plain_tokens_per_second == pytest.approx(rates["plain"], rel=0.05)
    assert predicted.lookup_speedup == pytest.approx(rates["lookup"] / rates["plain"], rel=0.15)
    assert predicted.speedup_at(report.acceptance.mean) == pytest.approx(report.speedup, rel=0.15)
    assert report.speedup < predicted.best_speedup
    assert (predicted.prefill_share > 0.6) == (shortest > 100)


def test_a_full_batch_gains_less_and_gives_the_verdict(target, work_clock):
    predicted = forecast(target, prompts=random_prompts(4), max_tokens=24, batch_sizes=[32, 1], **EAGER)
    single, batch = predicted.by_batch_size
    assert (single.verdict, batch.verdict, predicted.verdict) == ("train", "plain", "plain")
    assert batch.plain_tokens_per_second > 3 * single.plain_tokens_per_second
    assert batch.best_speedup < 1.2 < single.best_speedup


def test_replies_of_one_token_leave_nothing_to_draft(target, work_clock):
    rows = [{"prompt": f"Is {number} even?", "max_tokens": 1} for number in range(4)]
    predicted = forecast(target, prompts=rows, **EAGER)
    assert (predicted.verdict, predicted.sample.reply_tokens, predicted.warnings) == ("plain", 4, [])
    assert [row.acceptance_length for row in predicted.speedups] == [1]
    assert predicted.best_speedup == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize("shared", [0, 1800])
def test_long_prompts_are_extrapolated_and_a_shared_prefix_counts_once(tmp_path, work_clock, monkeypatch, shared):
    monkeypatch.setattr(forecaster, "LONGEST_PROMPT", 640)
    prefix = random_prompts(1, shared, shared, seed=1)[0]
    prompts = [prefix + own for own in random_prompts(3, 2001 - shared, 2001 - shared)]
    model = make_target(tmp_path, max_position_embeddings=2048)
    predicted = forecast(model, prompts=prompts, max_tokens=8, **EAGER)

    def seconds(start):
        return sum(PASS / forecaster.CPU_CHUNK + ROW + ATTENTION * position for position in range(start, 2000))

    measured = predicted.prefill_share * predicted.sample.reply_tokens / predicted.plain_tokens_per_second
    assert measured == pytest.approx(seconds(0) + 2 * seconds(shared // 16 * 16), rel=0.02)
    assert "3 of 3 prompts were shortened to 640 tokens" in predicted.warnings[0]


def test_it_stops_on_time_however_many_and_long_the_prompts(tmp_path, monkeypatch):
    clock = use_work_clock(monkeypatch, "monotonic")
    model = make_target(tmp_path, max_position_embeddings=4096)
    rows = [{"prompt": "abcd"[row % 4] * 3000 + str(row), "ignore_eos": True} for row in range(50)]
    predicted = forecast(model, prompts=rows, max_tokens=1000, time_limit=4, **EAGER)
    assert clock() < 4 * 1.25
    for warning, words in zip(predicted.warnings, ("are rough", "were shortened", "had not ended"), strict=True):
        assert words in warning


def test_a_rows_schema_gives_drafts(target, work_clock):
    schema = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"const": "the quick brown fox jumps"}}}
    row = {"messages": [{"role": "user", "content": "Go"}], "response_format": schema}
    predicted = forecast(target, prompts=[row], **EAGER)
    assert predicted.sample.reply_tokens == 28  # with two quotes and EOS
    assert predicted.lookup_speedup > 1.5
    assert predicted.verdict == "lookup"


def test_the_command_reads_a_gguf_file_and_ends_with_the_advice(target, tmp_path, capsys):
    model, saved = write_gguf(target, tmp_path / "model.gguf"), tmp_path / "new" / "forecast.json"
    flags = ["--forecast", "--num-prompts", "2", "--max-tokens", "8", "--concurrency", "2", "--json", str(saved)]
    assert cli.run(["--target", str(model), *flags]) == 0
    found = json.loads(saved.read_text())
    assert capsys.readouterr().out.splitlines()[-1] == found["advice"]
    assert (found["format_version"], found["batch_size"], found["sample"]["requests"]) == (1, 2, 2)
    assert 0 < found["prefill_share"] < 1
    assert found["best_speedup"] >= max(found["lookup_speedup"], *(row["speedup"] for row in found["speedups"])) - 1e-9


@pytest.mark.extended
def test_a_hybrid_target_has_no_prefix_cache(tmp_path):
    prompts = [[5] * 40 + own for own in random_prompts(3)]
    assert forecast(make_family(tmp_path, "qwen3_next"), prompts=prompts, max_tokens=8).sample.cached_tokens == 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--min-gain", "1.1"], "forecast cannot be combined with min_gain"),
        (["--html", "page.html"], "no web page"),
        (["one", "two"], "one head, or none"),
        (["--num-speculative-tokens", "0"], "nothing to forecast"),
        (["--max-model-len", "4"], "nothing could be measured: prompt .* could not run"),
    ],
)
def test_what_cannot_be_forecast_is_refused(target, flags, message):
    with pytest.raises(UserError, match=message):
        cli.run(["--target", target, "--forecast", *flags])
