import gc
import os

os.environ |= {
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "OMP_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
}

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

from kernel_rigs import BACKENDS, GPU
from tiny import make_target, quick_recipe


def pytest_addoption(parser):
    parser.addoption("--extended", action="store_true", help="also run the tests that are too slow for `make test`")


@pytest.hookimpl(tryfirst=True)  # The marks must be in place before -m selects by them.
def pytest_collection_modifyitems(items):
    for item in items:
        if "trained" in item.fixturenames:
            item.add_marker(pytest.mark.slow)


def pytest_runtest_setup(item):
    if item.get_closest_marker("extended") and not item.config.getoption("--extended"):
        pytest.skip("runs only with --extended")
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def short_collections():
    """Keep old objects out of the garbage collections that free each model, which would take 40% of a run's time."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def ours(request):
    if request.param == "triton":
        pytest.importorskip("triton")
    torch.manual_seed(0)
    with torch.device("cuda" if GPU and request.param != "c" else "cpu"):
        yield BACKENDS[request.param]()


@pytest.fixture(scope="session")
def target(tmp_path_factory):
    return make_target(tmp_path_factory.mktemp("target"))


@pytest.fixture(scope="session")
def trained(target, tmp_path_factory):
    """Return a function that gives a run for a kind of head, trained until several drafts in a row are accepted."""
    from drafthead.train import train

    folder, runs = tmp_path_factory.mktemp("runs"), {}

    def run(head_type="eagle3"):
        if head_type not in runs:
            settings = {
                "head_type": head_type, "num_samples": 192, "max_steps": 200, "data.max_new_tokens": 32,
                "data.shard_size": 192, "data.temperature": 0.5, "data.cache_dir": str(folder / "data"),
                "train.batch_size": 8, "train.learning_rate": 0.01, "train.muon_learning_rate": 0.02,
                "train.feature_cache_gb": 1, "train.optimizer": "muon", "train.prompt_weight": 0,
            }  # fmt: skip
            runs[head_type] = train(**quick_recipe(target, folder / head_type, **settings))
        return runs[head_type]

    return run


@pytest.fixture(scope="session")
def browser_page():
    import shutil

    if not (chromium := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs chromium on PATH")
    import contextlib

    from playwright.sync_api import sync_playwright

    @contextlib.contextmanager
    def page():
        quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
        with (
            sync_playwright() as playwright,
            playwright.chromium.launch(executable_path=chromium, args=quiet) as browser,
        ):
            yield browser.new_page()

    return page
