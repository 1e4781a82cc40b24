"""Each rule of the advice, on simulated rounds: with its cause planted, without it, and with too few prompts."""

import random
import shlex
from dataclasses import replace

import pytest
from tiny import make_head

from drafthead.heads.modules import Head
from drafthead.heads.mtp import MtpConfig
from drafthead.serve.evaluation.advice import DEFAULT_MAX_LENGTH, Observations, advise
from drafthead.serve.evaluation.diagnosis import CountedRound, TrainingRecord
from drafthead.serve.evaluation.results import Performance, Reply
from drafthead.serve.options import EngineOptions
from drafthead.train import cli
from drafthead.train.recipe import DataRecipe
from drafthead.train.recipe_reader import load_recipe

HEADS = {kind: make_head(kind, draft_vocab_size=20) for kind in ("eagle3", "medusa")}
HEADS["mtp"] = Head(MtpConfig(hidden_size=40, vocab_size=263, layer={"model_type": "qwen2", "hidden_size": 40}))
RECORD = TrainingRecord(held_out_examples=64, training_length=1.9, trained_depth=3, long_example=200)
SAME = "0123456789abcdef"


def observe(prompts=24, chances=(0.5, 0.5, 0.5), *, odd=None, outside=0.05, seed=0, kind="eagle3", **others):
    """Simulate a head whose drafts are right with `chances`, for an acceptance length of 1.88 by default.

    Prompts vary in difficulty. `odd` changes the rounds of every second prompt, and may give them other chances.
    """
    rng, head, rounds = random.Random(seed), HEADS[kind], []
    head.config = replace(head.config, acceptance_length=others.pop("held_out", 1.88))
    head.config = replace(head.config, target_fingerprint=SAME)
    head.facts, head.probe = others.pop("record", RECORD).to_facts(), others.pop("probe", "a probe")
    known = 0 if head.token_ids is None else int(head.token_ids[0])
    for prompt in range(prompts):
        changes = dict(odd or {}) if prompt % 2 else {}
        own, ease = changes.pop("chances", chances), rng.uniform(0.7, 1.3)
        for at in range(60):
            accepted = next((at for at, chance in enumerate(own) if rng.random() > ease * chance), 3)
            missed = None if accepted == 3 else -1 if rng.random() < outside else known
            plain = CountedRound(prompt, "ab"[prompt % 2], False, 20 + 2 * at, accepted, False, missed)
            rounds.append(plain._replace(**changes))
    values = {"target_fingerprint": SAME, "fails_self_check": False, "is_standard_shape": True}
    values |= {"has_own_prompts": True, "performance": Performance(), "options": EngineOptions()}
    return Observations(rounds, head, "my runs/head", "org/model", **values | others)


def timed(prompts, interval):
    replies = [Reply(number, 1, None, "", "identical", [], [], None, None, None) for number in range(prompts)]
    return Performance(replies=replies, gain=sum(interval) / 2, gain_interval=interval)


def causes(seen):
    return [advice.cause for advice in advise(seen)]


LOW, NONE, FADING = (0.2, 0.2, 0.2), (0.01, 0.01, 0.01), (0.75, 0.15, 0.15)
CHANGED = {"target_fingerprint": "fedcba9876543210", "fails_self_check": True}
LONG = {"kind": "a", "context": 5000, "chances": LOW}
PLANTED = [  # the cause, how to plant it, and words of the advice
    ("target", CHANGED | {"chances": LOW}, "'head.init_from=my runs/head'"),
    ("untrained", {"chances": NONE, "held_out": 1.01}, "--max-steps"),
    ("untrained", {"chances": NONE, "held_out": None, "probe": None}, "--taps and --rope-theta"),
    ("vocabulary", {"outside": 0.4}, "head.draft_vocab_size=80"),
    ("vocabulary", {"outside": 0.95, "chances": NONE, "held_out": 1.01}, "head.draft_vocab_size=80"),
    ("overfitting", {"record": replace(RECORD, training_length=2.9, is_overfitted=True)}, "(2.90)"),
    ("prompts", {"chances": LOW}, "was 1.88"),
    ("context", {"odd": LONG | {"kind": "b"}, "held_out": 1.2}, "beyond 4096 tokens"),
    ("kind", {"odd": {"chances": LOW}, "has_own_prompts": False}, "kind 'b'"),
    ("position", {"chances": FADING, "kind": "medusa"}, "--head-type eagle3"),
    ("position", {"chances": FADING, "record": replace(RECORD, trained_depth=1)}, "train.unroll_steps=3"),
    ("position", {"chances": FADING, "kind": "mtp", "record": replace(RECORD, trained_depth=None)}, "an MTP layer"),
    ("speed", {"performance": timed(6, [0.8, 0.95])}, "serve without this head"),
]


@pytest.mark.parametrize(("cause", "planted", "words"), PLANTED)
def test_a_planted_cause_is_named_and_no_other(cause, planted, words):
    (advice,) = advise(observe(**planted))
    assert advice.cause == cause
    assert words in advice.text
    if "train-head " in advice.text:  # the command must be one that train-head takes
        command = shlex.split(advice.text.partition("train-head ")[2])
        recipe = load_recipe(*cli._recipe_and_overrides(cli.build_parser().parse_intermixed_args(command)))
        assert recipe.head.init_from == "my runs/head"
        assert recipe.data.max_length == (8192 if cause == "context" else DEFAULT_MAX_LENGTH)


@pytest.mark.parametrize(("cause", "planted", "_"), PLANTED)
def test_three_prompts_show_only_what_is_known_without_them(cause, planted, _):
    seen = observe(3, **planted | {"performance": timed(3, [0.8, 0.95])})
    assert causes(seen) == ([cause] if cause in ("target", "overfitting") else [])


@pytest.mark.parametrize(
    "absent",
    [
        CHANGED | {"held_out": 1.5},  # the head does as well as ever
        CHANGED | {"fails_self_check": False},  # the change does not reach the head's inputs
        {"outside": 0.12},
        {"chances": LOW, "has_own_prompts": False},  # nobody should train for the built-in prompts
        {"chances": LOW, "is_standard_shape": False},
        {"chances": LOW, "record": replace(RECORD, held_out_examples=2)},
        {"odd": {"context": 5000}},
        {"odd": LONG, "held_out": 1.2, "record": replace(RECORD, long_example=6000)},
        {"odd": {"chances": (0.9, 0.9, 0.9)}},  # one kind is easy, and the other is not weak
        {"odd": {"chances": LOW, "is_sampled": True}},
        {"chances": FADING},  # it was trained three deep already
        {"kind": "medusa"},
        {"performance": timed(6, [0.8, 1.05])},
    ],
)
def test_no_advice_without_its_cause(absent):
    assert causes(observe(**absent)) == []


def test_a_larger_vocabulary_is_not_advised_for_a_head_that_has_learned_nothing():
    assert causes(observe(chances=NONE, held_out=1.01, outside=0.35)) == ["untrained"]


@pytest.mark.parametrize("prompts", [5, 10, 20])
def test_chance_gives_a_sound_head_no_advice(prompts):
    assert [cause for seed in range(20) for cause in causes(observe(prompts, odd={"context": 900}, seed=seed))] == []


def test_the_default_length_is_the_recipes():
    assert DataRecipe().max_length == DEFAULT_MAX_LENGTH
