"""Comparing the engine's output with the reference's, and showing the result."""

import json
import shlex
import subprocess
import sys
import weakref
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from changed_targets import changed_target
from families import make_family
from tiny import make_head, make_target

from drafthead.heads import UserError
from drafthead.kernels.reference import trees
from drafthead.serve import Report, SamplingParams, evaluate
from drafthead.serve.core import EngineCore
from drafthead.serve.evaluation import CurvePoint, LearningCurve, cli
from drafthead.serve.evaluation.job import EvalJob
from drafthead.serve.evaluation.modes import DecodingModes
from drafthead.serve.evaluation.reference import Reference
from drafthead.serve.execution.cache import KVCache
from drafthead.serve.loading import Models
from drafthead.serve.options import EngineOptions
from drafthead.serve.targets.weights import WeightLoader

PROMPTS = ["Hello there", "one two one two"]
MARKUP = "<script>document.title='x'</script><img src=x> {{ verdict }}"
DRAFTING = {"num_speculative_tokens": 3, "tree_nodes": 8}


@pytest.fixture(scope="module")
def report(target, trained):
    prompts = [
        {"turns": ["Hello", "And then?"], "category": "chat"},
        {"prompt": MARKUP, "category": MARKUP},
        [{"role": "user", "content": "Hello!"}],
    ]
    return evaluate(target, trained().head_path, prompts, 24, stress=True, batch_sizes=[2], block_size=4, **DRAFTING)


def test_a_sound_head_passes(report, tmp_path):
    assert (report.passed, report.num_prompts, report.identical, report.identical_to_plain) == (True, 3, 3, 3)
    assert [(reply.prompt, reply.turn) for reply in report.replies] == [(1, 1), (1, 2), (2, 1), (3, 1)]
    assert report.compared_tokens == sum(len(reply.sources) for reply in report.replies)
    assert report.mean_acceptance_length == pytest.approx(1 + sum(report.acceptance_by_position))
    assert report.mean_acceptance_length > 1.1
    assert set(report.by_category) == {"chat", MARKUP}
    assert list(report.tokens_per_second) == ["transformers", "plain", "lookup", "speculative"]
    assert report.checks["stress"]["passed"]
    assert report.checks["sampling"]["summary"].startswith("4 of 4")
    assert [row["batch_size"] for row in report.batch_sweep] == [2]
    report.save_json(tmp_path / "report.json")
    assert json.loads((tmp_path / "report.json").read_text())["identical"] == 3
    assert Report.load(tmp_path / "report.json") == report
    assert (report.acceptance.shape, report.acceptance.num_prompts) == ("tree of 8 drafts, 3 deep, no lookup", 3)
    assert report.settings["draft_shape"] == "tree of 8 drafts, 3 deep, with lookup"


@pytest.mark.slow
def test_the_stress_check_preempts(target, trained):
    stress = evaluate(target, trained().head_path, list("abcdef"), 40, stress=True, **DRAFTING).checks["stress"]
    assert stress["passed"]
    assert stress["preemptions"] > 1


@pytest.mark.slow
@pytest.mark.parametrize(("max_tokens", "passed"), [(12, True), (1, False)])
def test_the_stress_check_fails_unless_it_preempted(target, max_tokens, passed):
    stress = evaluate(target, None, ["a"], max_tokens, stress=True).checks["stress"]
    assert (stress["passed"], stress["preemptions"]) == (passed, int(passed))


def test_the_reference_is_gone_before_the_engine_loads(target, monkeypatch):
    references, alive, reply, load = [], [], Reference.reply, WeightLoader.load
    monkeypatch.setattr(
        Reference, "reply", lambda r, *a, **k: references.append(weakref.ref(r.model)) or reply(r, *a, **k)
    )
    monkeypatch.setattr(WeightLoader, "load", lambda self: alive.append(references[0]() is not None) or load(self))
    assert evaluate(target, None, ["a"], 4, stress=True).passed
    assert alive == [False]


@pytest.mark.slow
def test_text_stays_text_in_the_page(report, tmp_path, browser_page):
    replies = [replace(report.replies[0], id=MARKUP, pieces=[MARKUP], sources=["head"]), *report.replies[1:]]
    learning = LearningCurve([CurvePoint(0, 1.0, 1.0), CurvePoint(5, 1.4, 1.9), CurvePoint(9, 1.5, 2.6)], MARKUP)
    setup = replace(report.setup, target=MARKUP, prompt_source=MARKUP)
    findings = replace(report.findings, problems=[MARKUP], warnings=[MARKUP])
    performance = replace(report.performance, replies=replies)
    marked_up = replace(report, setup=setup, findings=findings, performance=performance, learning=learning)
    marked_up.save_html(tmp_path / "report.html")
    with browser_page() as page:
        page.goto((tmp_path / "report.html").as_uri())
        assert page.locator("script, img").count() == 0
        assert page.inner_text("h1") == page.locator("article span.head").first.inner_text() == MARKUP
        assert page.locator("figure").count() == 6
        assert page.inner_text(".chart p") == MARKUP
        held_out, training = (page.locator(f".line{line} circle").last.bounding_box() for line in (0, 1))
        assert held_out["x"] == training["x"]
        assert held_out["y"] > training["y"] > page.locator("svg").bounding_box()["y"]


@pytest.mark.slow
def test_generation_config_applies_to_the_reference_and_the_engine_alike(tmp_path):
    settings = {"repetition_penalty": 1.4, "eos_token_id": list(range(2, 12)), "do_sample": True, "max_length": 9}
    result = evaluate(make_target(tmp_path, generation=settings), None, list("abcd"), 60)
    assert result.identical == 4
    assert result.compared_tokens < 240
    assert (result.settings["repetition_penalty"], len(result.settings["eos_token_ids"])) == (1.4, 10)


def shifted_positions(rows):
    return replace(rows, positions=rows.positions + (rows.ancestors[:, :, 0].flatten() > 0))


def parents_hidden(rows):
    ancestors = rows.ancestors.clone()
    ancestors[:, :, 1:] = 0
    return replace(rows, ancestors=ancestors)


@pytest.mark.slow
@pytest.mark.parametrize("fault", [shifted_positions, parents_hidden])
def test_planted_faults_are_mismatches(tmp_path, monkeypatch, fault):
    place_tree = trees.place_tree
    monkeypatch.setattr(trees, "place_tree", lambda *args: fault(place_tree(*args)))
    target = make_target(tmp_path, mixing=0.25)
    result = evaluate(
        target, None, PROMPTS, 40, draft_model=target, lookup=False, num_speculative_tokens=4, kernels="reference"
    )
    assert (result.passed, result.mismatches, result.near_ties) == (False, 2, 0)
    assert not any(divergence.near_tie for divergence in result.divergences)


@pytest.mark.slow
@pytest.mark.parametrize("acceptance_only", [False, True])
def test_the_self_checks_warning_is_in_the_report_of_its_own_head(trained, tmp_path, acceptance_only):
    fine_tuned = changed_target(tmp_path, lambda tensors: tensors["model.layers.0.mlp.down_proj.weight"].mul_(8))
    heads = [trained().head_path, make_head(), trained().head_path]
    result = evaluate(fine_tuned, heads, PROMPTS[:1], 4, acceptance_only=acceptance_only)
    assert result.passed
    for show in (str, Report.to_html):
        assert ["trained on other weights" in show(report) for report in result.reports] == [True, False, True]


def test_a_replay_command_repeats_every_kind_of_option(target):
    options = {"override_generation_config": {"suppress_tokens": [5]}, "lookup": False, "max_model_len": 64}
    job = EvalJob.prepare([None], PROMPTS, None, taps=[0, 1, 2], **options)
    command = job.replay_command(
        Models(target, None, None, EngineOptions()), None, SimpleNamespace(tokens=[7, 8], own=None)
    )
    parsed = vars(cli.build_parser().parse_intermixed_args(shlex.split(command)[1:]))
    assert options.items() <= parsed.items()
    assert "taps" not in parsed  # they would be refused without a head


@pytest.mark.slow
def test_perturbed_weights_fail_and_replay(target, tmp_path, monkeypatch):
    other = changed_target(tmp_path, lambda tensors: tensors["model.layers.1.mlp.down_proj.weight"].mul_(8))
    result = evaluate(target, None, PROMPTS, 40, other)
    assert (result.passed, result.mismatches) == (False, 2)
    assert result.compared_tokens == evaluate(other, None, PROMPTS, 40).compared_tokens
    assert result.injections == len(result.divergences) > 2
    assert result.largest_gap == max(divergence.gap for divergence in result.divergences)
    first = result.divergences[0]
    assert first.reference_probability > first.probability

    command = [str(Path(sys.executable).with_name("eval-head")), *shlex.split(first.replay)[1:], "--wandb", "tests"]
    replayed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert replayed.returncode == 1, replayed.stderr
    assert f"position {first.position}: reference {first.reference_text!r}" in replayed.stdout
    (table,) = tmp_path.glob("wandb/offline-run-*/files/media/table/*/*")
    (row,) = json.loads(table.read_text())["data"]
    assert "mismatch" in row
    stored = b"".join(file.read_bytes() for file in tmp_path.glob("wandb/**/*") if file.is_file())
    assert b"eval/mismatches" in stored
    assert b"Hello there" not in stored
    assert command[command.index("--prompt-ids") + 1].encode() not in stored

    monkeypatch.setenv("DRAFTHEAD_INJECTION", "0")
    stopped = evaluate(target, None, PROMPTS[:1], 40, other)
    assert (stopped.passed, stopped.injections, stopped.compared_tokens) == (False, 0, first.position + 1)
    monkeypatch.setenv("DRAFTHEAD_TOLERANCE", "50")
    assert evaluate(target, None, PROMPTS, 40, other).near_ties == 2


@pytest.mark.slow
def test_a_near_tie_is_tolerated_and_the_comparison_goes_on(tmp_path):
    def nearly_equal_rows(sign):
        return lambda tensors: tensors["lm_head.weight"][131:262].copy_(
            tensors["lm_head.weight"][:131] * (1 + sign * 1e-5)
        )

    target, other = (
        changed_target(tmp_path / str(sign), nearly_equal_rows(sign), eos_token_id=262) for sign in (1, -1)
    )
    result = evaluate(target, None, PROMPTS, 12, other)
    assert (result.passed, result.near_ties, result.compared_tokens) == (True, 2, 24)
    assert not evaluate(target, None, PROMPTS, 12, other, tolerance=0).passed


def test_a_reference_with_more_tokens_is_refused(target, tmp_path):
    with pytest.raises(UserError, match="the reference's reply holds"):
        evaluate(target, None, ["Hi"], 8, make_target(tmp_path, vocab_size=3000))


@pytest.mark.slow
def test_empty_and_truncated_comparisons_fail(target, tmp_path):
    assert not evaluate(target, None, []).passed
    too_long = evaluate(target, None, ["Hi", "x" * 300], 4)
    assert (too_long.passed, too_long.identical, too_long.mismatches) == (False, 1, 1)
    broken = changed_target(tmp_path, lambda tensors: tensors["model.norm.weight"].fill_(torch.nan))
    assert "truncated" in evaluate(broken, None, ["Hi"], 4, target).problems[0]
    with pytest.raises(UserError, match="Did you mean tree_nodes"):
        evaluate(target, tree_node=3)
    with pytest.raises(UserError, match="Did you mean max_turns"):
        evaluate(target, max_turn=3)


def test_lookup_never_drafts_from_a_prompts_own_earlier_reply(target):
    """A prompt is repeated by the warm-up, when it is listed twice, and when a batch has to be filled."""
    hardly_repeating = SamplingParams(temperature=100, seed=0, max_tokens=40, ignore_eos=True)
    options = EngineOptions(device="cpu", num_speculative_tokens=4, max_num_seqs=1, kv_cache_tokens=256)
    modes = DecodingModes(Models(target, None, None, options), options)
    speculative = modes.engines["speculative"]
    prompts = [speculative.intake.new_request([5, 6, 7], hardly_repeating)]
    modes.warm_up(prompts)
    modes.run("speculative", prompts)
    modes.run("speculative", prompts)
    modes.time_batch(prompts, batch_size=3)
    assert speculative.stats.generated_tokens == 12 * hardly_repeating.max_tokens
    assert speculative.stats.accepted_tokens == 0


def test_the_modes_cache_alike_and_never_for_each_other(target):
    options = EngineOptions(device="cpu", num_speculative_tokens=2, max_num_seqs=1, kv_cache_tokens=256, block_size=4)
    modes = DecodingModes(Models(target, make_head(), None, options), options)
    intake, params = modes.engines["plain"].intake, SamplingParams(temperature=0, max_tokens=6)
    for last, cached in ((20, 0), (21, 8)):
        request = intake.new_request([*range(5, 14), last], params)
        outputs = [modes.run(mode, [request])[0][0].output for mode in modes.engines]
        assert [output.cached_tokens for output in outputs] == [cached] * 3
        assert outputs[0] == outputs[1] == outputs[2]
    assert len(modes.engines["lookup"].shapes) > 1  # the head's fixed depth is not forced on it


@pytest.mark.slow
def test_an_evaluation_holds_one_engines_caches_at_a_time(tmp_path, monkeypatch):
    caches, held, step = weakref.WeakSet(), set(), EngineCore.step
    allocate = KVCache.allocate
    monkeypatch.setattr(KVCache, "allocate", lambda self, *args: caches.add(self) or allocate(self, *args))

    def counting_step(engine):
        states = {id(cache.state) for cache in caches if cache.state}
        held.add((len({cache.target.data_ptr() for cache in caches}), len(states), engine.options.max_num_seqs <= 6))
        return step(engine)

    monkeypatch.setattr(EngineCore, "step", counting_step)
    report = evaluate(
        make_family(tmp_path, "qwen3_5_text"),
        make_head(),
        PROMPTS,
        6,
        stress=True,
        batch_sizes=[2],
        num_speculative_tokens=2,
    )
    assert report.passed
    assert held == {(1, 1, True)}
