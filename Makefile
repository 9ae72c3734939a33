# Each target creates the environment in .venv if it is missing or out of date. Pass options with ARGS=...
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

.PHONY: train test lint bench notebook install

train: .venv/.base
	$(BIN)/llmenv train $(ARGS)

test: .venv/.dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: .venv/.base
	$(BIN)/python -m benchmarks $(ARGS)

notebook: .venv/.notebook
	$(BIN)/jupyter lab $(ARGS) notebooks/4-play.ipynb

install: .venv/.base

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "llmenv needs Python 3.11 or later: pass PYTHON=...")'
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing PyTorch and the rest into .venv. This takes a few minutes, once."
	$(INSTALL) .
	touch $@

.venv/.dev .venv/.notebook: .venv/.%: .venv/.base
	$(INSTALL) '.[$*]'
	touch $@
