"""The warning about a head with low acceptance, and the advice that comes with it."""

import shlex

import pytest
from http_rigs import (
    MODEL,
)
from rigs import engine
from tiny import make_head, random_prompts

from drafthead.serve import SamplingParams
from drafthead.serve.http.metrics import Metrics, RetrainingAdvice
from drafthead.train import cli as train_cli


@pytest.mark.parametrize(("recorded", "warns"), [(2.5, True), (1.0, False)])
def test_low_acceptance_is_reported(target, caplog, recorded, warns):
    useless = engine(target, make_head(acceptance_length=recorded), num_speculative_tokens=1)
    metrics = Metrics(useless, MODEL, 1000)
    useless.generate(["a"] * 20, SamplingParams(max_tokens=30, ignore_eos=True))
    metrics.refresh()
    assert ("first drafts were accepted" in caplog.text) == warns


def test_lookup_does_not_hide_a_useless_head(target, caplog):
    useless = engine(target, make_head(acceptance_length=1.25), num_speculative_tokens=1, lookup=True)
    metrics = Metrics(useless, MODEL, 1000)
    useless.generate(random_prompts(60, 1, 1), SamplingParams(temperature=0, max_tokens=80, ignore_eos=True))
    metrics.refresh()
    assert useless.stats.acceptance_by_position[0] > 0.1  # This is half of the 20% that 1.25 implies.
    assert "first drafts were accepted" in caplog.text


def test_the_advice_is_a_command_that_warm_starts_on_the_records():
    command = str(RetrainingAdvice("org/model", "my head", "my records", is_watched=True)).splitlines()[1]
    training, copying = map(shlex.split, command.split(" && "))
    args = train_cli.build_parser().parse_intermixed_args(training[1:])
    assert (args.target, args.data, args.words) == ("org/model", "my records", ["head.init_from=my head"])
    assert copying == ["cp", "-R", f"{args.output}/head/.", "my head"]
