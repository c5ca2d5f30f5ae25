PYTHON ?= python3
BIN := .venv/bin
# `make report TORCH_INDEX=URL` takes torch from another index, such as the CPU-only one.
TORCH_INDEX ?=

.PHONY: report test lint lab

report: .venv/installed
	$(BIN)/benchlib run $(wildcard params/*/quick.yaml)

test: .venv/installed
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist loadfile

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

lab: .venv/installed
	PATH="$(CURDIR)/$(BIN):$$PATH" jupyter lab

.venv/installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 10) and "benchlib needs Python 3.10 or later: try make PYTHON=python3.12")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(if $(TORCH_INDEX),$(BIN)/pip install torch torchvision --index-url "$(TORCH_INDEX)")
	$(BIN)/pip install -e '.[dev]'
	touch $@
