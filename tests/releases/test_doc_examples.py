"""A program that follows a release's user docs keeps working. So the examples of each release, and today's, are run."""

import json
import re
import shutil

import pytest
from doc_examples import Reader, examples_in
from paths import ROOT, STORED
from safetensors.torch import load_file, save_file
from tiny import EOS, SMOLLM, make_target, make_tokenizer

from drafthead.train import train
from drafthead.train.recipe_reader import load_recipe

pytestmark = pytest.mark.slow

MODEL_NAMES = [
    SMOLLM,
    "HuggingFaceTB/SmolLM2-360M-Instruct",
    "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "Qwen/Qwen3-8B",
    "path/or/hub-name",
    "MODEL",
]
TOOL_CALLER = "ibm-granite/granite-3.1-1b-a400m-instruct"
# The widths can be rounded to q8_0, and the context holds a prompt that describes a tool in one token per byte.
SIZES = {"hidden_size": 96, "intermediate_size": 64, "head_dim": 16, "max_position_embeddings": 1024}
SIZES |= {"num_attention_heads": 6, "num_key_value_heads": 3, "num_hidden_layers": 3}

# Commands that need what this test lacks, each with the reason.
NOT_RUN = {
    r"^make ": "CI runs make itself, and the fixture below stands in for `make demo`",
    r"^torchrun ": "tests/train/test_training.py starts two ranks",
    r"--push-to-hub": "tests/heads/formats pushes to a mock of the Hub",
    r"vllm_exports\.py|speculators|llama_?cpp": "these need another tool's environment",
    r"^train-head qwen3-8b": "it needs an 80 GB GPU; its recipe is loaded below",
    r"\.gguf|^serve-head runs/mine": "tests/base/models runs each command on a GGUF file",
}

# The first three are not user docs. The last two need root, a container engine or a real model.
PAGES_NOT_RUN = ("benchmarks", "architecture", "extending", "deployment", "walkthrough")


def pages():
    """Return the examples by page. One that an earlier page has is left out, unless later ones may depend on it."""
    texts = {}
    for release in sorted((STORED / "examples").glob("*.md")):
        for section in re.split(r"^## ", release.read_text(), flags=re.M)[1:]:
            texts[f"{release.stem}:{section.split()[0]}"] = section
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]:
        if page.stem not in PAGES_NOT_RUN:
            texts[f"today:{page.relative_to(ROOT)}"] = page.read_text()

    seen, by_page = set(), {}
    for name, text in texts.items():
        runnable = [each for each in examples_in(text) if not any(re.search(rule, each.text) for rule in NOT_RUN)]
        new = [each for each in runnable if each not in seen]
        needs_earlier_steps = any(re.search(r"127\.0\.0\.1|live-head", each.text) for each in new)
        seen.update(new)
        if new:
            by_page[name] = runnable if needs_earlier_steps else new
    return by_page


PAGES = pages()


def make_terse_model(folder):
    """Save a model that ends its reply, or else its JSON string, as soon as it may. A random one never ends a call."""
    make_target(folder, mixing=0.001, **SIZES)
    weights = load_file(folder / "model.safetensors")
    weights["model.embed_tokens.weight"].fill_(1)
    output_rows = weights["lm_head.weight"].zero_()
    output_rows[EOS], output_rows[make_tokenizer().convert_tokens_to_ids('"')] = 0.2, 0.1
    save_file(weights, folder / "model.safetensors")


@pytest.fixture(scope="module")
def after_the_demo(tmp_path_factory):
    """Return a folder with the models, prompt files and trained heads that the docs assume."""
    folder = tmp_path_factory.mktemp("docs")
    make_target(folder / SMOLLM, mixing=0.005, **SIZES)
    for name in MODEL_NAMES[1:]:
        shutil.copytree(folder / SMOLLM, folder / name)
    make_terse_model(folder / TOOL_CALLER)
    for name in ("prompts", "seen", "unseen"):
        rows = [{"question": f"What is {number} plus {len(name)}?"} for number in range(12)]
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    short = {"data.max_new_tokens": 24, "data.self_prompt_tokens": 8, "eval.num_prompts": 1, "wandb.mode": "disabled"}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        train("demo", num_samples=96, max_steps=80, **short)
        train("demo-medusa", num_samples=16, max_steps=2, **short)
    return folder


@pytest.mark.parametrize("page", PAGES)
def test_the_examples_of_a_page_run(page, after_the_demo, tmp_path):
    reader = Reader(shutil.copytree(after_the_demo, tmp_path / "reader"))
    try:
        for example in PAGES[page]:
            reader.run(example)
    finally:
        reader.close()


def test_every_release_has_examples_that_run():
    assert {page.partition(":")[0] for page in PAGES} >= {"ccf14ad", "99caffd"}


@pytest.mark.parametrize("kind", ["dflash", "dspark"])
def test_the_recipes_that_are_too_large_to_run_still_load(kind):
    assert load_recipe(f"qwen3-8b-{kind}", {}).head.type == kind
