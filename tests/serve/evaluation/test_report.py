"""Reports as data: their JSON, its format version, and the reports that earlier releases saved."""

import json
from dataclasses import FrozenInstanceError, replace

import pytest
from paths import STORED

from drafthead.heads import UserError
from drafthead.serve import Report
from drafthead.serve.evaluation.report import HeadComparison

LATEST = STORED / "99caffd/report.json"


@pytest.mark.parametrize("path", [STORED / "report-v1.json", LATEST])
def test_a_report_without_a_version_keeps_every_value(path, tmp_path):
    old, report = json.loads(path.read_text()), Report.load(path)
    report.save_json(tmp_path / "report.json")
    new = json.loads((tmp_path / "report.json").read_text())
    assert new["format_version"] == 2
    assert all(hasattr(report, key) for key in old)
    for old_reply, new_reply in zip(old.pop("replies"), new.pop("replies"), strict=True):
        assert old_reply.items() <= new_reply.items()
    assert old.items() <= new.items()
    assert Report.load(tmp_path / "report.json") == report


@pytest.mark.parametrize(
    ("change", "words"),
    [({"format_version": 3}, "format 3.*Upgrade drafthead"), ({"divergences": [{}]}, "not a whole report")],
)
def test_a_newer_or_damaged_report_is_refused(tmp_path, change, words):
    (tmp_path / "report.json").write_text(json.dumps(json.loads(LATEST.read_text()) | change))
    with pytest.raises(UserError, match=words):
        Report.load(tmp_path / "report.json")


def test_a_report_cannot_be_changed():
    with pytest.raises(FrozenInstanceError):
        Report.load(LATEST).prompt_source = "other prompts"


@pytest.mark.parametrize("save", ["save_json", "save_html"])
@pytest.mark.parametrize("replaces_a_public_file", [False, True])
def test_only_the_owner_can_read_a_saved_report(tmp_path, save, replaces_a_public_file):
    report, path = Report.load(LATEST), tmp_path / "report"
    for result in (report, HeadComparison([report, report])):
        path.unlink(missing_ok=True)
        if replaces_a_public_file:
            path.touch()
            path.chmod(0o664)
        getattr(result, save)(path)
        assert path.stat().st_mode & 0o777 == 0o600


def test_the_logged_acceptance_is_that_of_the_head_alone():
    report = Report.load(LATEST)
    timed = replace(report.performance, mean_acceptance_length=9.0, acceptance_by_position=[1.0] * 8)
    metrics = replace(report, performance=timed).metrics()
    assert metrics["eval/mean_acceptance_length"] == report.acceptance.mean
    assert (metrics["eval/acceptance_0"], "eval/acceptance_7" in metrics) == (report.acceptance.by_position[0], False)
    assert metrics["eval/timed_acceptance_length"] == 9
