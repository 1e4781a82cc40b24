"""Each kind of head has a config of its own, and no other code depends on which kinds there are."""

import ast
import json
import re
from dataclasses import fields
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from paths import STORED
from tiny import NEW_KINDS, SHAPE, make_head

from drafthead.heads import UserError, load_head
from drafthead.heads.config import HeadConfig
from drafthead.heads.formats.checkpoint import save_head
from drafthead.heads.kinds import KINDS, kinds_that_use
from drafthead.serve.drafting.models.heads import SERVED_HEADS
from drafthead.train.fitting.new_head import new_config
from drafthead.train.objectives import OBJECTIVES
from drafthead.train.recipe import HeadRecipe

ROOT = Path(__file__).parents[2]
STORED_HEADS = ["run-v1/head", "run-v1-chats/head"]
STORED_HEADS += [f"99caffd/heads/{kind}" for kind in ("eagle3", "eagle", "medusa", "dflash", "dspark")]
FOLDERS_WITH_A_FILE_PER_KIND = ("heads", "train/objectives", "serve/drafting/models")


@pytest.mark.parametrize("kind", NEW_KINDS)
def test_a_config_is_written_in_the_current_version_with_only_its_own_keys(kind):
    config = make_head(kind).config
    saved = config.to_json()
    assert (saved["format_version"], saved["head_type"]) == (2, kind)
    assert ("medusa_depth" in saved) == (kind == "medusa")
    assert ("block_size" in saved) == (kind in ("dflash", "dspark"))
    assert HeadConfig.from_json(saved) == config


@pytest.mark.parametrize("settings", [{"sliding_window": 8}, {"num_layers": 2}], ids=str)
def test_a_head_that_earlier_releases_would_misread_has_version_3(settings):
    config = make_head(**settings).config
    assert config.to_json()["format_version"] == 3
    assert HeadConfig.from_json(config.to_json()) == config
    assert not settings.keys() & make_head().config.to_json().keys()


@pytest.mark.parametrize("name", STORED_HEADS)
def test_a_stored_head_opens_whole_and_survives_saving(tmp_path, name):
    saved, head = json.loads((STORED / name / "config.json").read_text()), load_head(STORED / name)
    assert head.config.head_type == saved["head_type"]
    unused = {"qk_norm": False, "sliding_window": None, "num_layers": 1}
    assert vars(head.config) == {item.name: (unused | saved)[item.name] for item in fields(head.config)}
    save_head(head, tmp_path)
    again = load_head(tmp_path)
    assert (again.config, again.facts) == (head.config, head.facts)
    torch.testing.assert_close(again.state_dict(), head.state_dict(), atol=0, rtol=0)
    torch.testing.assert_close(vars(again.probe), vars(head.probe), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("kind", "wrong"),
    [
        ("eagle3", {"hidden_size": True}),
        ("eagle3", {"taps": [0, "1"]}),
        ("eagle3", {"head_type": "hydra"}),
        ("eagle3", {"vocab_size": -1}),
        ("eagle3", {"fc_norm": 1}),
        ("eagle3", {"block_size": 5}),
        ("medusa", {"taps": [1]}),
        ("dflash", {"markov_rank": 4}),
        ("dspark", {"fc_norm": True}),
    ],
    ids=str,
)
def test_a_config_names_its_wrong_field(kind, wrong):
    with pytest.raises(UserError, match=next(iter(wrong))):
        HeadConfig.from_json(make_head(kind).config.to_json() | wrong)


@pytest.mark.parametrize("kind", NEW_KINDS)
def test_a_kind_lists_exactly_the_recipe_keys_that_shape_it(kind):
    changes = {
        "draft_vocab_size": 50, "taps": [1, 2], "intermediate_size": 24, "num_kv_heads": 1, "fc_norm": True,
        "norm_output": True, "norm_before_fc": True, "norm_before_residual": True, "medusa_depth": 2, "num_layers": 2,
        "block_size": 3, "sample_from_anchor": True, "mask_token_id": 9, "layer_types": ["full_attention"],
        "sliding_window": 64, "window_from_anchor": True, "causal": True, "markov_rank": 8, "confidence_head": False,
        "confidence_head_with_markov": False, "attention_init": "copying",
    }  # fmt: skip
    assert HeadRecipe.model_fields.keys() - changes.keys() == {"type", "init_from", "extend_vocab", "output_init"}
    recipe, target = HeadRecipe(type=kind, fc_norm=False, sample_from_anchor=False), SimpleNamespace(**SHAPE)
    for key, value in changes.items():
        has_effect = new_config(recipe.model_copy(update={key: value}), target) != new_config(recipe, target)
        assert has_effect == (kind in kinds_that_use(f"head.{key}")), key


def test_every_kind_has_a_row_in_each_layer():
    assert list(KINDS) == list(OBJECTIVES) == list(SERVED_HEADS)
    assert [kind.config_class.head_type for kind in KINDS.values()] == list(KINDS)


def searches_other_text(node):
    """Tell whether this looks for a word in text that is not a head's type, as `"eagle" in architecture` does."""
    return re.fullmatch(r"'\w+' in (?!.*type).*", ast.unparse(node)) is not None


def lines_that_test_the_kind(source):
    """Return the lines that compare something with the name of a kind, or match it against one."""
    lines = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Compare | ast.MatchValue) and not searches_other_text(node):
            literals = {part.value for part in ast.walk(node) if isinstance(part, ast.Constant)}
            lines += [node.lineno] if literals & KINDS.keys() else []
    return lines


def test_only_a_kinds_own_files_and_the_layouts_test_the_kind():
    for planted in ('head.head_type == "medusa"', 'kind in ("eagle", "other")', '"eagle" in recipe.type'):
        assert lines_that_test_the_kind(planted) == [1]
    own_files = {f"{folder}/{kind.module}.py" for folder in FOLDERS_WITH_A_FILE_PER_KIND for kind in KINDS.values()}
    found = {}
    for layer in ("base", "kernels", "heads", "serve", "train"):
        for file in (ROOT / layer).rglob("*.py"):
            name = file.relative_to(ROOT).as_posix()
            may_test = name in own_files or name.startswith("heads/formats/")
            if not may_test and (lines := lines_that_test_the_kind(file.read_text())):
                found[name] = lines
    assert found == {}
