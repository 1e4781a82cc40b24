"""The manual's links lead somewhere, and it mentions every setting."""

import dataclasses
import re

import pytest
from paths import ROOT

from drafthead.serve.options import EngineOptions
from drafthead.train.recipe import Recipe

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def prose_of(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.S | re.M)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose_of(page)):
        linked = page.parent / path if path else page
        assert linked.exists(), path
        assert not anchor or anchor in anchors_of(linked), f"{path}#{anchor}"


def test_every_recipe_key_is_documented():
    words = set(re.findall(r"\w+", " ".join(re.findall(r"`[^`]+`", prose_of(ROOT / "docs/training.md")))))
    assert [key for key in Recipe(target="").flat() if key.rpartition(".")[2] not in words] == []


def test_every_engine_option_is_documented():
    page = prose_of(ROOT / "docs/serving.md")
    assert [field.name for field in dataclasses.fields(EngineOptions) if f"`{field.name}`" not in page] == []
