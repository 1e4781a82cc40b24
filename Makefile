PYTHON ?= python3
BIN := .venv/bin
SOURCE := base heads kernels recipes serve train

# Runs a command with the checkout importable as `drafthead`, installed or not.
linked = dir=$$(mktemp -d) && ln -s "$$PWD" "$$dir/drafthead" && trap 'rm -r "$$dir"' EXIT && \
	PYTHONPATH="$$dir:$$PYTHONPATH" MYPYPATH="$$dir"
# The GPU targets install nothing: they use .venv if it exists, and the current environment otherwise.
GPU_PYTHON := $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON))
needs_gpu = $(GPU_PYTHON) -c 'import sys, torch; torch.cuda.is_available() or sys.exit("error: torch sees no GPU.")'

.PHONY: demo test lint gpu-check gpu-bench

demo: .venv/installed
	$(BIN)/train-head demo --resume

test: .venv/installed
	$(BIN)/pytest -q -n 2 --dist worksteal

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(linked) $(BIN)/mypy $(addprefix -p drafthead.,$(SOURCE))

gpu-check:
	@$(needs_gpu)
	$(linked) $(GPU_PYTHON) -m pytest -q tests/test_gpu.py tests/test_*kernels.py tests/test_startup.py

gpu-bench:
	@$(needs_gpu)
	$(linked) $(GPU_PYTHON) benchmarks/gpu.py

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -c constraints.txt torch
	$(BIN)/pip install -c constraints.txt -e '.[dev]'
	touch $@
