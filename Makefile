# Every target but gpu-check builds the environment it needs under .venv on first use.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -q $(SELECT)
# Each worker gets a stretch of neighbouring tests, which share their kernels and their pools of ranks.
TWO_WORKERS := -n 2 --dist=worksteal
# For targets that each keep one core busy.
TWO_AT_ONCE := --no-print-directory -j 2 $(if $(filter output-sync,$(.FEATURES)),--output-sync=target)

# Most of what is installed is never imported. Python compiles the rest on first use, and must be able to keep that.
INSTALL := $(BIN)/python -m pip install --no-compile
unexport PYTHONDONTWRITEBYTECODE

ON_OLDEST := --no-print-directory VENV=$(VENV)-oldest PINS="'torch==2.11.*'"
# Exact, because the audit's baseline holds this compiler's machine code.
TRITON_oldest := triton==3.6.0
TRITON_newest := triton
# What the interpreter and the other Triton releases run: every kind of kernel, against the CPU's bits.
KERNEL_TESTS := tests/kernels/test_reproducibility.py tests/kernels/test_large_offsets.py
# `make test-formats` adds every number format and layout.
FORMAT_TESTS := tests/optim/test_masters.py tests/engine/test_layouts.py
AUDIT := PYTHONPATH='$(abspath $(VENV))/triton-oldest' $(BIN)/python -m mpt audit
AUDIT_BASELINE := perf/baselines/audit-sm_90.json
REV ?= HEAD

.PHONY: demo lint test test-cpu test-emulator test-cuda test-interpreter test-formats
.PHONY: test-triton-oldest test-triton-newest test-thorough oldest-environment test-oldest test-slow
.PHONY: audit-gate audit-baseline audit-blackwell perf perf-gate gpu-check

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.run: pyproject.toml | $(BIN)/pip
	$(INSTALL) -e . $(PINS)
	touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/pip
	$(INSTALL) -e '.[dev]' $(PINS)
	touch $(VENV)/.run $@

# Beside the environment's own Triton, whose version torch dictates.
$(VENV)/triton-oldest/.done $(VENV)/triton-newest/.done: $(VENV)/triton-%/.done: pyproject.toml | $(BIN)/pip
	$(INSTALL) --no-deps --upgrade --target $(@D) '$(TRITON_$*)'
	touch $@

demo: $(VENV)/.run
	$(BIN)/python examples/train_gpt.py $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test:
	$(MAKE) $(TWO_AT_ONCE) lint test-interpreter
	$(MAKE) --no-print-directory test-cpu test-cuda

test-cpu: $(VENV)/.dev
	$(PYTEST) $(TWO_WORKERS) --backend=cpu

ifeq ($(shell uname -s),Linux)
test-emulator: $(VENV)/.dev
	$(PYTEST) $(TWO_WORKERS) --backend=emulator

test-interpreter: $(VENV)/.dev
	$(PYTEST) --backend=interpreter $(KERNEL_TESTS)

test-cuda: $(VENV)/.dev
	if $(BIN)/python -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then $(PYTEST) --backend=cuda; fi

test-triton-oldest test-triton-newest: test-triton-%: $(VENV)/.dev $(VENV)/triton-%/.done
	PYTHONPATH='$(abspath $(VENV))/triton-$*' $(PYTEST) --backend=emulator $(KERNEL_TESTS)

# On the oldest Triton they are part of test-oldest, whose torch brings that one.
test-formats:
	$(MAKE) --no-print-directory test-triton-newest KERNEL_TESTS='$(KERNEL_TESTS) $(FORMAT_TESTS)'

audit-gate: $(VENV)/.dev $(VENV)/triton-oldest/.done
	$(AUDIT) --target sm_90 --json $(VENV)/audit.json > /dev/null
	$(BIN)/python -m mpt gate $(AUDIT_BASELINE) $(VENV)/audit.json \
		|| { echo "If the change is meant, run 'make audit-baseline' and commit the result."; exit 1; }

audit-baseline: $(VENV)/.dev $(VENV)/triton-oldest/.done
	$(AUDIT) --target sm_90 --json $(AUDIT_BASELINE)

# This Triton's assembler for Blackwell is the one that would fuse multiplies and adds.
audit-blackwell: $(VENV)/.dev $(VENV)/triton-oldest/.done
	$(AUDIT) --target sm_100
	$(AUDIT) --target sm_100 sm_120 --scenario adamw-bf16 adamw-bf16-no-master --candidates
else
test-emulator test-interpreter test-cuda test-triton-oldest test-triton-newest test-formats \
audit-gate audit-baseline audit-blackwell:
	@echo "Skipped $@: Triton has wheels for Linux only."
endif

test-thorough: $(VENV)/.dev
	$(PYTEST) $(TWO_WORKERS) -m thorough --backend=cpu
	$(MAKE) --no-print-directory test-emulator SELECT="-m 'not slow'"

oldest-environment:
	$(MAKE) $(ON_OLDEST) $(VENV)-oldest/.dev

# With those thorough tests that read this Triton's machine code.
test-oldest:
	$(MAKE) $(ON_OLDEST) test-cpu test-emulator test-interpreter test-cuda \
		SELECT="-m 'not slow' -k 'not thorough or audit or test_faults or test_launches or tuning'"

test-slow: $(VENV)/.dev
	$(PYTEST) -m slow --timeout=1200
	$(PYTEST) $(TWO_WORKERS) --backend=interpreter
	$(MAKE) $(TWO_AT_ONCE) test-triton-oldest test-triton-newest KERNEL_TESTS='--backend=interpreter $(KERNEL_TESTS)'

perf: $(VENV)/.dev
	$(PYTEST) perf

# ARGS go to `mpt bench`, and GATE_ARGS to `mpt gate`. A shared core needs about 140 samples to tell 20% from 10%.
unless-given = $(if $(filter $(1) $(1)=%,$(ARGS)),,$(1) $(2))
perf-gate: $(VENV)/.run
	$(BIN)/python -m mpt gate --against '$(REV)' --runs 2 $(GATE_ARGS) -- $(BIN)/python -m mpt bench $(ARGS) \
		$(call unless-given,--workload,resnet50 2000x64) $(call unless-given,--recipe,stock) \
		$(call unless-given,--repeats,70) --json {json}

# Installs nothing: it runs on whatever $(PYTHON) has.
gpu-check:
	$(PYTHON) tools/gpu_check.py $(if $(filter-out 0,$(REHEARSE)),--rehearse)
