"""Runs the example in docs/extending.md: a new kind of head is trained with a new loss, and then served."""

import importlib
import re
import sys
from pathlib import Path
from types import ModuleType

import pytest
from rigs import engine, target_of
from tiny import quick_recipe, random_prompts

from drafthead.heads import UserError, export_head, load_head
from drafthead.serve import SamplingParams
from drafthead.serve.drafting.models.self_check import replay_probe
from drafthead.train import losses, train

PAGE = Path(__file__).parents[1] / "docs/extending.md"
# A code block starts with a comment that names its file, and also the table if the block is a row.
CODE_BLOCK = re.compile(r"```python\n# (\S+)\.py(?:, in (\w+))?\n(.*?)```", re.S)


@pytest.fixture
def extended(monkeypatch):
    """Add the page's files and rows to the running package, and take them out again afterwards."""
    blocks, defined = CODE_BLOCK.findall(PAGE.read_text()), {}
    assert len(blocks) == PAGE.read_text().count("```python")
    for path, table, code in blocks:
        name = "drafthead." + path.removesuffix("/__init__").replace("/", ".")
        if not (PAGE.parents[1] / f"{path}.py").exists():
            module = ModuleType(name)
            module.__package__ = name.rpartition(".")[0]
            monkeypatch.setitem(sys.modules, name, module)
            exec(code, vars(module))
            defined |= vars(module)
        elif not table:
            exec(f"from __future__ import annotations\n{code}", defined)
        else:
            holder = vars(importlib.import_module(name))
            for key, row in eval(f"{{{code}}}", defined | holder).items():
                monkeypatch.setitem(holder[table], key, row)


def test_a_new_head_trains_with_a_new_loss_and_serves(extended, target, tmp_path, monkeypatch):
    calls, loss = [], losses.LOSSES["tv"]
    counting = loss._replace(function=lambda *tensors: calls.append(1) or loss.function(*tensors))
    monkeypatch.setitem(losses.LOSSES, "tv", counting)
    run = train(**quick_recipe(target, tmp_path / "run", head_type="recurrent", **{"train.loss": "tv"}))
    head = load_head(run.head_path)
    assert (head.config.head_type, head.config.intermediate_size) == ("recurrent", 160)
    assert calls
    assert head.down.weight.any()  # it started at zero

    prompts, params = random_prompts(4), SamplingParams(temperature=0, max_tokens=24, ignore_eos=True)
    fast = engine(target, run.head_path, dtype="float32", num_speculative_tokens=3, tree_nodes=7)
    found, expected = fast.generate(prompts, params), engine(target, dtype="float32").generate(prompts, params)
    assert [reply.token_ids for reply in found] == [reply.token_ids for reply in expected]
    assert fast.stats.accepted_tokens > 0
    assert replay_probe(head, head.probe, target_of(fast)).drafts < 1e-4

    with pytest.raises(UserError, match=r"type recurrent\. Use --format drafthead"):
        export_head(head, "vllm", tmp_path / "vllm")
