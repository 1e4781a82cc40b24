"""The import rules, and the package as users install it."""

import ast
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LAYERS = ["base", "kernels", "heads", "serve", "train"]
HOMES = {
    "accelerate": ["train"], "deepspeed": ["train"], "triton": ["kernels"], "pydantic": ["train", "serve/http"],
    "datasets": ["train", "base"], "wandb": ["train", "serve/evaluation"], "fastapi": ["serve/http"],
    "starlette": ["serve/http"], "uvicorn": ["serve/http"], "prometheus_client": ["serve/http"],
}  # fmt: skip


def python(*args, cwd=ROOT):
    return subprocess.run([sys.executable, *args], cwd=cwd, capture_output=True, text=True, check=True).stdout


def test_imports_run_one_way():
    files = [file.relative_to(ROOT) for layer in LAYERS for file in (ROOT / layer).rglob("*.py")]
    assert len(files) > 50
    for file in files:
        for node in ast.walk(ast.parse((ROOT / file).read_text())):
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            if isinstance(node, ast.ImportFrom) and node.level == len(file.parts):
                assert LAYERS.index(node.module.split(".")[0]) < LAYERS.index(file.parts[0]), file
            elif isinstance(node, ast.ImportFrom) and not node.level:
                names = [node.module]
            for package in (name.split(".")[0] for name in names):
                assert package != "drafthead", file
                assert any(file.is_relative_to(home) for home in HOMES.get(package, ["."])), (file, package)


def test_kernels_folder_does_not_shadow_the_kernels_package():
    assert not (ROOT / "kernels/__init__.py").exists()
    loaded = python(
        "-c", "import sys, transformers.models.llama.modeling_llama, drafthead.serve.engine; print(*sys.modules)"
    ).split()
    assert not {"datasets", "wandb", "fastapi", "deepspeed"} & set(loaded)


@pytest.mark.parametrize("module", ["train", "serve.http", "serve.evaluation", "heads"])
def test_help_does_not_load_torch(module):
    code = f"import sys; from drafthead.{module}.cli import build_parser as p; p().format_help(); print(*sys.modules)"
    assert "torch" not in python("-c", code).split()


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
    assert list(tmp_path.glob("env/lib/*/site-packages/drafthead/serve/http/playground.html"))
    assert list(tmp_path.glob("env/lib/*/site-packages/drafthead/recipes/launch/zero3.yaml"))
