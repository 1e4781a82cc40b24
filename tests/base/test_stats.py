"""Teacher-forced acceptance, on examples that are small enough to count by hand."""

from drafthead.base.stats import teacher_forced_rounds


def test_a_round_ends_at_a_wrong_draft_or_before_the_last_token():
    text, chains = "pppabcdef", {3: "abx", 6: "xef", 7: "efg"}
    assert teacher_forced_rounds(text, text, range(3, 9), chains.__getitem__) == {2: 1, 0: 1, 1: 1}


def test_a_draft_that_is_the_targets_choice_but_not_the_texts_token_is_the_last_of_its_round():
    text, choices, chains = "pabcd", "pXbcd", {1: "Xbc", 3: "zzz", 4: "zzz"}
    assert teacher_forced_rounds(text, choices, range(1, 5), chains.__getitem__) == {1: 1, 0: 2}
