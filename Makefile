PYTHON ?= python3
BIN := .venv/bin
SOURCE := base heads kernels recipes serve train

# Runs a command with the checkout importable as `drafthead`, installed or not.
linked = dir=$$(mktemp -d) && ln -s "$$PWD" "$$dir/drafthead" && trap 'rm -r "$$dir"' EXIT && \
	PYTHONPATH="$$dir:$$PYTHONPATH" MYPYPATH="$$dir"
# The GPU targets install nothing: they use .venv if it exists, and the current environment otherwise.
GPU_PYTHON := $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON))

.PHONY: demo test test-extended lint gpu-check gpu-bench refresh-versions test-newest test-lowest

demo: .venv/installed
	$(BIN)/train-head demo --resume

test: .venv/installed
	$(BIN)/pytest -q -n 2 --dist worksteal

# Opt-in: also the tests that would take `make test` past 15 minutes on two cores.
test-extended: .venv/installed
	$(BIN)/pytest -q -n 2 --dist worksteal --extended

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(linked) $(BIN)/mypy $(addprefix -p drafthead.,$(SOURCE))

# Each ends within 10 minutes and writes one report. ARGS=--help lists the options.
gpu-check:
	$(linked) $(GPU_PYTHON) benchmarks/gpu_check.py $(ARGS)

gpu-bench:
	$(linked) $(GPU_PYTHON) benchmarks/gpu.py $(ARGS)

# torch goes first and alone, so that a CPU build of it is taken where the package index offers one.
.venv/installed: pyproject.toml tested-versions.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -c tested-versions.txt torch
	$(BIN)/pip install -c tested-versions.txt -e '.[dev]'
	touch $@

# Moves every dependency to its newest version, except torch, whose version is chosen in constraints.txt.
refresh-versions: .venv/installed
	$(BIN)/uv pip compile --quiet --upgrade --universal --python-version 3.11 --no-annotate --no-header \
		--extra dev -c constraints.txt -o tested-versions.txt pyproject.toml

# Opt-in: the tests on the newest versions that pyproject.toml allows, or on the lowest ones that it states.
test-newest test-lowest: test-%:
	$(PYTHON) -m venv --clear build/$*
	$(if $(filter lowest,$*),sed -nE 's/.*"([a-z-]+)>=([0-9.]+)".*/\1==\2/p' pyproject.toml,true) > build/$*/versions.txt
	build/$*/bin/pip install -c build/$*/versions.txt -e '.[dev]'
	build/$*/bin/pytest -q -n 2 --dist worksteal
