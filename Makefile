PYTHON ?= python3
BIN := .venv/bin
FOLDERS := cli compiler quantize runtime targets

# Set-up compiles no bytecode, so let each module be compiled once, when it is first used.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo lint test gpu-check

setup: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: setup
	$(BIN)/precast compile HuggingFaceTB/SmolLM2-135M-Instruct --quant int4 -o artifacts/demo
	$(BIN)/precast run artifacts/demo -p "What is the capital of France?"

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p build/links/precast
	for folder in $(FOLDERS); do ln -sfn ../../../$$folder build/links/precast/$$folder; done
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

test: lint
	OPENBLAS_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal $(ARGS)

gpu-check: setup
	$(BIN)/python tests/gpu_check/bundle.py $(ARGS)
