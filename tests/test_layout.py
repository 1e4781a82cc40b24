"""The import rules, and the package as users install it."""

import ast
import graphlib
import json
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from collections import Counter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LAYERS = [
    "base", "kernels", "heads", "serve", "serve/targets", "serve/drafting", "serve/execution", "serve/scheduling",
    "serve/loading", "serve/startup", "serve/core", "serve/engine", "serve/chat", "serve/openai",
    "serve/transformers_replies", "serve/remote_replies", "serve/evaluation", "serve/http", "train",
]  # fmt: skip
FILES = [file.relative_to(ROOT) for layer in LAYERS if "/" not in layer for file in (ROOT / layer).rglob("*.py")]
HOMES = {
    "accelerate": ["train"], "deepspeed": ["train"], "triton": ["kernels"], "pydantic": ["train", "serve/openai"],
    "datasets": ["train", "base"], "wandb": ["train", "serve/evaluation"], "fastapi": ["serve/http"],
    "starlette": ["serve/http"], "uvicorn": ["serve/http"], "prometheus_client": ["serve/http", "serve/evaluation"],
}  # fmt: skip


def python(*args, cwd=ROOT):
    return subprocess.run([sys.executable, *args], cwd=cwd, capture_output=True, text=True, check=True).stdout


def imports_of(file):
    """The packages that it imports by name, and our own modules that it imports relatively, late imports included."""
    packages, modules = set(), set()
    for node in ast.walk(ast.parse((ROOT / file).read_text())):
        if isinstance(node, ast.Import):
            packages |= {alias.name.split(".")[0] for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and not node.level:
            packages.add(node.module.split(".")[0])
        elif isinstance(node, ast.ImportFrom):
            base = file.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            modules |= {base.with_suffix(".py"), *(base / f"{alias.name}.py" for alias in node.names)} & set(FILES)
    return packages, modules


def layer_of(file):
    """The position of the most specific entry of LAYERS that holds it."""
    holders = [layer for layer in LAYERS if file.with_suffix("").is_relative_to(layer)]
    return LAYERS.index(max(holders, key=len))


def test_imports_run_one_way():
    assert len(FILES) > 50
    for file in FILES:
        packages, modules = imports_of(file)
        for module in modules if file.name != "__init__.py" else ():  # those only hand out the public names
            assert layer_of(module) <= layer_of(file), (file, module)
        for package in packages:
            assert package != "drafthead", file
            assert any(file.is_relative_to(home) for home in HOMES.get(package, ["."])), (file, package)


def test_imports_have_no_cycle():
    graph = {file: imports_of(file)[1] for file in FILES}
    assert Path("serve/evaluation/display.py") in graph[Path("serve/evaluation/report.py")]
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(FILES)


def test_the_host_side_holds_no_tensor_and_the_device_side_no_request():
    for file in FILES:
        packages, modules = imports_of(file)
        assert not (file.is_relative_to("serve/scheduling") and packages & {"torch", "numpy"}), file
        assert not (file.is_relative_to("serve/execution") and Path("serve/request.py") in modules), file


def test_no_class_name_means_two_things():
    names = [name for file in FILES for name in re.findall(r"^class ([A-Z]\w+)", (ROOT / file).read_text(), re.M)]
    assert [name for name, count in Counter(names).items() if count > 1] == []


@pytest.mark.slow
def test_kernels_folder_does_not_shadow_the_kernels_package(tmp_path):
    assert not (ROOT / "kernels/__init__.py").exists()
    (tmp_path / "kernels").mkdir()
    (tmp_path / "kernels/__init__.py").write_text("MAKER = 'Hugging Face'")
    installed_later = f"import sys; sys.path.insert(1, {str(tmp_path)!r}); import kernels; print(kernels.MAKER)"
    assert python("-c", installed_later) == "Hugging Face\n"  # although the checkout comes first on the path
    loaded = python(
        "-c", "import sys, transformers.models.llama.modeling_llama, drafthead.serve.engine; print(*sys.modules)"
    ).split()
    assert not {"datasets", "wandb", "fastapi", "deepspeed"} & set(loaded)


@pytest.mark.parametrize("module", ["train", "serve.http", "serve.evaluation", "heads"])
def test_help_does_not_load_torch(module):
    code = f"import sys; from drafthead.{module}.cli import build_parser as p; p().format_help(); print(*sys.modules)"
    assert "torch" not in python("-c", code).split()


@pytest.mark.slow
def test_an_installed_wheel_runs_a_shipped_recipe(target, tmp_path):
    source = shutil.copytree(
        ROOT, tmp_path / "source", ignore=shutil.ignore_patterns(".*", "runs", "build", "*.egg-info")
    )
    python("-m", "pip", "wheel", "--no-deps", "-w", tmp_path, source)
    shutil.rmtree(source)
    venv.create(tmp_path / "env")
    python("-m", "pip", "--python", tmp_path / "env/bin/python", "install", "--no-deps", *tmp_path.glob("*.whl"))
    # Borrow the dependencies. A folder named in a .pth file does not bring its editable installs along.
    (next(tmp_path.glob("env/lib/*/site-packages")) / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    command = [
        tmp_path / "env/bin/train-head",
        "demo",
        "--target",
        target,
        "--num-samples",
        "8",
        "--max-steps",
        "2",
        "eval.num_prompts=1",
        "wandb.mode=disabled",
    ]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "Next: serve-head runs/demo/head" in result.stdout
    assert {"head", "report.json", "report.html"} <= {path.name for path in (tmp_path / "runs/demo").iterdir()}
    assert json.loads((tmp_path / "runs/demo/report.json").read_text())["settings"]["exact"]  # the C sources came along
    assert list(tmp_path.glob("env/lib/*/site-packages/drafthead/serve/http/playground.html"))
    assert list(tmp_path.glob("env/lib/*/site-packages/drafthead/recipes/launch/zero3.yaml"))
