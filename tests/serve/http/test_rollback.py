"""A server names its head, counts each head's drafts, and goes back from one that does clearly worse."""

import logging
import random
import shutil
import signal
from types import SimpleNamespace

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families
from servers import running_server, wait_until
from tiny import make_head

from drafthead.heads import UserError, export_head, load_head
from drafthead.heads.formats.checkpoint import save_head
from drafthead.serve.http.rollback import HeadSwitch, is_clearly_worse
from drafthead.serve.http.served_heads import MAX_LISTED_HEADS, Counts, HeadIdentity, ServedHeads, head_id

A, B, C = (make_head(seed=seed) for seed in range(3))


class Rig:
    """A switch in front of an engine whose heads have their first drafts accepted at the rates that a test gives."""

    def __init__(self, seed=0, **options):
        self.engine = SimpleNamespace(head=A, load_head=lambda head: setattr(self.engine, "head", head))
        self.metrics = SimpleNamespace(heads=ServedHeads(HeadIdentity.of(A, "a")), totals=Counts(), rollbacks=0)
        self.switch, self.random = HeadSwitch(self.engine, self.metrics, **options), random.Random(seed)

    def serve(self, requests, rates):
        """Answer requests of 20 rounds each, and return the head that is in use afterwards."""
        for _ in range(requests):
            hits = sum(self.random.random() < rates[self.engine.head] for _ in range(20))
            self.metrics.totals += Counts(20, hits, 20, hits, 1)
            self.switch.review()
        return self.engine.head

    def swap(self, head):
        self.switch.swap_in(head, "live")


def test_a_clearly_worse_head_is_rolled_back_and_the_log_says_so(caplog):
    rig, rates = Rig(), {A: 0.5, B: 0.1}
    rig.serve(20, rates)
    rig.swap(B)
    assert rig.serve(5, rates) is A and rig.serve(500, rates) is A
    assert f"rolled back from head {head_id(B)} to {head_id(A)}" in caplog.text
    counts = rig.metrics.heads.counts_by_head(rig.metrics.totals)
    assert counts[head_id(B)].first_draft_rate < 0.2 < 0.45 < counts[head_id(A)].first_draft_rate
    assert (rig.metrics.rollbacks, sum(counts.values(), Counts())) == (1, rig.metrics.totals)


@pytest.mark.parametrize("new_rate", [0.45, 0.5, 0.7])
def test_a_head_that_is_about_as_good_stays_even_if_the_traffic_changes_later(new_rate):
    for seed in range(10):
        rig = Rig(seed)
        rig.serve(20, {A: 0.5})
        rig.swap(B)
        rig.serve(200, {A: 0.5, B: new_rate})
        assert (rig.serve(200, {A: 0.1, B: 0.1}), rig.metrics.rollbacks) == (B, 0)


def test_a_roll_back_that_harder_traffic_caused_is_undone_once(caplog):
    rig = Rig()
    rig.serve(50, {A: 0.7})
    rig.swap(B)
    assert (rig.serve(300, {A: 0.15, B: 0.25}), rig.metrics.rollbacks) == (B, 1)
    assert "The traffic had changed" in caplog.text


def test_the_previous_head_is_judged_by_its_recent_drafts():
    rig = Rig()
    rig.serve(2000, {A: 0.9})
    rig.serve(200, {A: 0.3})
    rig.swap(B)
    assert (rig.serve(200, {A: 0.3, B: 0.3}), rig.metrics.rollbacks) == (B, 0)


def test_a_head_that_was_never_judged_is_not_the_measure_for_the_next():
    rig, rates = Rig(), {A: 0.5, B: 0.1, C: 0.1}
    rig.serve(20, rates)
    rig.swap(B)
    rig.swap(C)
    assert rig.serve(20, rates) is A


def test_nothing_is_rolled_back_without_evidence_or_with_the_option_off(caplog):
    caplog.set_level(logging.INFO)
    rates, unused, switched_off = {A: 0.5, B: 0.0}, Rig(), Rig(rolls_back=False)
    switched_off.serve(20, rates)
    for rig in (unused, switched_off):
        rig.swap(B)
        assert rig.serve(50, rates) is B
    assert caplog.text.count("too little to be compared") == 1
    old = Counts(first_drafts=1000, first_drafts_accepted=400, requests=50)
    verdicts = [
        is_clearly_worse(Counts(0, 0, 100, hits, requests), old) for hits, requests in [(25, 5), (15, 5), (0, 1)]
    ]
    assert verdicts == [False, True, False]


@pytest.mark.parametrize("go_back", [lambda rig: rig.switch.go_back(), lambda rig: rig.swap(make_head(seed=0))])
def test_an_operator_may_go_back_to_a_worse_head_and_is_not_overruled(go_back, caplog):
    rig = Rig()
    rig.serve(20, {A: 0.1})
    rig.swap(B)
    rig.serve(20, {B: 0.7})
    go_back(rig)
    older = rig.engine.head
    assert head_id(older) == head_id(A) and rig.serve(200, {older: 0.1, B: 0.7}) is older
    rig.switch.go_back()
    assert rig.engine.head is older and "no earlier head" in caplog.text


def test_going_back_after_a_roll_back_does_not_restore_the_bad_head():
    rig, rates = Rig(), {A: 0.5, B: 0.0}
    rig.serve(20, rates)
    rig.swap(B)
    rig.serve(4, rates)
    rig.switch.go_back()
    assert (rig.engine.head, rig.metrics.rollbacks) == (A, 1)


def test_a_head_that_fails_to_load_leaves_the_trial_as_it_was():
    rig, rates = Rig(), {A: 0.5, B: 0.0}
    rig.serve(20, rates)
    rig.swap(B)
    working = rig.engine.load_head

    def refuse(head):
        raise UserError("it does not fit")

    rig.engine.load_head = refuse
    with pytest.raises(UserError):
        rig.swap(C)
    rig.engine.load_head = working
    assert rig.serve(10, rates) is A


def test_copies_of_a_head_share_an_id_and_only_recent_heads_are_listed(tmp_path):
    export_head(make_head(target="/a/local/folder"), "drafthead", tmp_path / "copy")
    assert head_id(load_head(tmp_path / "copy")) == head_id(A) != head_id(B)
    heads = ServedHeads(HeadIdentity("0", "eagle3", "live"))
    for number in range(1, 20):
        heads = heads.after_swap(HeadIdentity(str(number), "eagle3", "live"), Counts())
    assert list(heads.counts_by_head(Counts())) == [str(number) for number in range(20 - MAX_LISTED_HEADS, 20)]


@pytest.mark.slow
def test_a_server_names_its_head_and_goes_back_on_a_signal_although_the_files_were_replaced(target, tmp_path):
    save_head(A, tmp_path / "live")
    save_head(B, tmp_path / "new")
    options = ["--target", target, "--watch", "--num-speculative-tokens", 2]
    with running_server(tmp_path / "live", *options) as server:

        def in_use():
            return httpx.get(f"{server.url}/v1/models").json()["data"][0]["head"]

        def reply():
            body = {"prompt": "a", "temperature": 0, "max_tokens": 8, "ignore_eos": True}
            return httpx.post(f"{server.url}/v1/completions", json=body, timeout=60).json()["choices"][0]["text"]

        assert in_use() == {
            "id": head_id(A),
            "type": "eagle3",
            "source": str(tmp_path / "live"),
            "since": in_use()["since"],
        }
        replies = {reply()}
        shutil.copytree(tmp_path / "new", tmp_path / "live", dirs_exist_ok=True)
        wait_until(lambda: in_use()["id"] == head_id(B))
        replies.add(reply())
        server.process.send_signal(signal.SIGUSR2)
        wait_until(lambda: "On request, rolled back" in server.log.read_text())
        assert in_use()["id"] == head_id(A) and replies == {reply()}

        families = text_string_to_metric_families(httpx.get(f"{server.url}/metrics").text)
        values = {
            (sample.name, sample.labels.get("head")): sample.value for each in families for sample in each.samples
        }
        assert [head for name, head in values if name == "drafthead:head_info"] == [head_id(A)]
        assert values["drafthead:head_rounds_total", head_id(A)] > values["drafthead:head_rounds_total", head_id(B)] > 0
        assert values["drafthead:head_rollbacks_total", None] == 1
