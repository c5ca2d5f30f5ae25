PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest -n auto --maxprocesses 4 --dist loadfile
# `make install TORCH_INDEX=URL` takes torch from another index, such as the CPU-only one.
TORCH_INDEX ?=

.PHONY: report install test test-all lint lab docs

report: .venv/installed
	$(BIN)/benchlib run $(wildcard params/*/quick.yaml)

install: .venv/installed

test: .venv/installed
	$(PYTEST) -m "not slow"

test-all: .venv/installed
	$(PYTEST)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

lab: .venv/installed
	PATH="$(CURDIR)/$(BIN):$$PATH" jupyter lab

# docs/api.md comes from the docstrings. sed drops the types, whose links lead nowhere.
docs: .venv/installed
	{ echo '# API reference'; echo; echo '`make docs` writes this page from the docstrings.'; \
	  for module in "" .plots .notebook .models .flops .sparse .binary; do \
	    echo; $(BIN)/griffe2md benchlib$$module || exit 1; done; } > docs/api.md
	sed -i -E 's/ \(<code>.*<\/code>\)//; s/\[(\*\*[^]]*)\]\(#[^)]*\)/\1/; s/<\/?code>//g; s/\[([^][]*)\]\(#[^)]*\)/\1/g' docs/api.md
	$(BIN)/ruff format -q docs/api.md

.venv/installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 10) and "benchlib needs Python 3.10 or later: try make PYTHON=python3.12")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(if $(TORCH_INDEX),$(BIN)/pip install torch torchvision --index-url "$(TORCH_INDEX)")
	$(BIN)/pip install -e '.[dev]'
	touch $@
