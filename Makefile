PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test test-gpu lint bench bench-memory bench-accuracy

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/burnish train quickstart

test: install
	$(BIN)/pytest

test-gpu: install
	$(BIN)/pytest -m gpu

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install
	$(BIN)/python -m benchmarks.compare $(ARGS)

bench-memory: install
	$(BIN)/python -m benchmarks.memory $(ARGS)

bench-accuracy: install
	$(BIN)/python -m benchmarks.accuracy $(ARGS)
