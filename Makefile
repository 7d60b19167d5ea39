PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
ENGINES ?= $(VENV)/engines
# The tests start over a hundred interpreters, and each would compile all that it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-gpu test-engines lint setup setup-dev setup-engines

run: setup
	$(BIN)/hal report
	$(BIN)/python examples/deepseek_v4.py

# LANE=cpu, nvidia, rocm or hcu runs one lane.
test: setup-dev
	$(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist loadgroup $(if $(LANE),--lane $(LANE))

# Without a GPU it selects no test, which fails.
test-gpu: setup-dev
	$(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist loadgroup tests/gpu

# The plugins in the published vLLM and SGLang, on the CPU.
test-engines: setup-engines
	CUDA_VISIBLE_DEVICES= PYTHONPATH=$(abspath $(ENGINES)) $(BIN)/pytest --numprocesses 2 --dist loadfile tests/engines

lint: setup-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/mypy
	$(BIN)/mypy scripts benchmarks examples

setup:
	@$(PYTHON) scripts/setup_env.py $(VENV)

setup-dev:
	@$(PYTHON) scripts/setup_env.py $(VENV) --dev

setup-engines: setup-dev
	@$(BIN)/python scripts/setup_engines.py $(ENGINES)
