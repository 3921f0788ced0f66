# Every target builds the environment it needs under .venv on first use.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -q

.PHONY: demo test lint test-slow perf

$(VENV)/.run: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -e .
	touch $@

$(VENV)/.dev: $(VENV)/.run
	$(BIN)/python -m pip install -e '.[dev]'
	touch $@

demo: $(VENV)/.run
	$(BIN)/python examples/train_gpt.py $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test: lint
	$(PYTEST) -n 2 --backend=cpu
	$(PYTEST) -n 2 --backend=interpreter
	if $(BIN)/python -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then $(PYTEST) --backend=cuda; fi

test-slow: $(VENV)/.dev
	$(PYTEST) -m slow --timeout=1200

perf: $(VENV)/.dev
	$(PYTEST) perf
