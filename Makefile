PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist loadfile --no-loadscope-reorder
VLLM_ENV ?= .venv-vllm
LLAMA_CPP_ENV ?= .venv-llama-cpp
LLAMA_STACK_ENV ?= .venv-llama-stack
COOKBOOK_ENV ?= .venv-cookbook
OPENENV_ENV ?= .venv-openenv

.PHONY: install demo test test-quick test-gpu test-engines test-llama-cpp test-llama-stack test-cookbook test-openenv families lint bench gpu-report bench-memory bench-sharding bench-scaling bench-accuracy

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/burnish train quickstart

test: install
	$(PYTEST) $(ARGS)

test-quick: install
	$(PYTEST) -m 'not (slow or gpu or engines or llama_cpp or llama_stack or cookbook or openenv)' $(ARGS)

test-gpu: install
	$(BIN)/pytest -m gpu

test-engines: install $(VLLM_ENV)/installed
	BURNISH_TEST_VLLM='$(abspath $(VLLM_ENV))/bin/vllm' $(BIN)/pytest -m engines

$(VLLM_ENV)/installed: scripts/install_vllm.sh
	PYTHON='$(PYTHON)' scripts/install_vllm.sh '$(VLLM_ENV)'
	touch $@

test-llama-cpp: install $(LLAMA_CPP_ENV)/installed
	BURNISH_TEST_LLAMA_CPP='$(abspath $(LLAMA_CPP_ENV))/bin' $(BIN)/pytest -m llama_cpp

$(LLAMA_CPP_ENV)/installed: scripts/install_llama_cpp.sh
	scripts/install_llama_cpp.sh '$(abspath $(LLAMA_CPP_ENV))'
	touch $@

test-llama-stack: install $(LLAMA_STACK_ENV)/installed
	BURNISH_TEST_LLAMA_STACK='$(abspath $(LLAMA_STACK_ENV))' $(BIN)/pytest -m llama_stack

$(LLAMA_STACK_ENV)/installed: scripts/install_llama_stack.sh
	PYTHON='$(PYTHON)' scripts/install_llama_stack.sh '$(LLAMA_STACK_ENV)'
	touch $@

test-openenv: install $(OPENENV_ENV)/installed
	BURNISH_TEST_OPENENV='$(abspath $(OPENENV_ENV))/bin/python' $(BIN)/pytest -m openenv

$(OPENENV_ENV)/installed: scripts/install_openenv.sh
	PYTHON='$(PYTHON)' scripts/install_openenv.sh '$(OPENENV_ENV)'
	touch $@

test-cookbook: install $(COOKBOOK_ENV)/installed
	BURNISH_TEST_COOKBOOK='$(abspath $(COOKBOOK_ENV))/bin/python' $(BIN)/pytest -m cookbook

$(COOKBOOK_ENV)/installed: scripts/install_cookbook.sh
	PYTHON='$(BIN)/python' scripts/install_cookbook.sh '$(COOKBOOK_ENV)'
	touch $@

families: install
	$(BIN)/python -m scripts.families $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install
	$(BIN)/python -m benchmarks.compare $(ARGS)

# It installs nothing, since a borrowed GPU often has its own Python and no network.
gpu-report:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.gpu_report $(ARGS)

bench-memory: install
	$(BIN)/python -m benchmarks.memory $(ARGS)

bench-sharding: install
	$(BIN)/python -m benchmarks.sharding $(ARGS)

bench-scaling: install
	$(BIN)/python -m benchmarks.scaling

bench-accuracy: install
	$(BIN)/python -m benchmarks.accuracy $(ARGS)
