"""The verdict of benchmarks/vllm_exports.py, on rounds that are made up. Running it needs vLLM."""

import pytest
from vllm_exports import Comparison

TWO_A_ROUND = [[token, token + 1] for token in range(0, 60, 2)]
ONE_MISS = [[0], [1], *TWO_A_ROUND[1:]]
OTHER_END = [*TWO_A_ROUND[:-1], [58, 7]]


@pytest.mark.parametrize(
    ("theirs", "margin", "problem"),
    [
        (TWO_A_ROUND, 1.0, None),
        ([*TWO_A_ROUND[:-1], [58], [59]], 1.0, None),
        (ONE_MISS, 1.0, "3.3% apart"),
        (OTHER_END, 1.0, "not at a near-tie"),
        (OTHER_END, 1e-5, None),
        (TWO_A_ROUND[:-1], 1e-5, "not at a near-tie"),
    ],
)
def test_the_verdict(theirs, margin, problem):
    comparison = Comparison()
    comparison.add(TWO_A_ROUND, theirs, [margin] * 60)
    assert comparison.lengths[0] == 2
    assert comparison.problem is None if problem is None else problem in comparison.problem


def test_a_head_that_drafts_nothing_proves_nothing():
    comparison, plain = Comparison(), [[token] for token in range(60)]
    comparison.add(plain, plain, [1.0] * 60)
    assert "too few to compare" in comparison.problem
