# Each target makes its own virtual environment, in .venv.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: test test-gpu gpu-report bindings lint conformance demo models bench kernels precision services drop-in

.venv/dev: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

.venv/bench: .venv/dev
	$(BIN)/pip install --quiet --editable ".[bench]"
	touch $@

.venv/triton-server: .venv/dev tests/serving/triton_server.py
	$(BIN)/python -m tests.serving.triton_server
	touch $@

test: lint .venv/triton-server
	$(BIN)/pytest --numprocesses auto --maxprocesses 4

test-gpu: .venv/dev
	$(BIN)/pytest -m gpu -rs

# A GPU host may have no network, so any Python that has the dependencies will do.
READY := -c 'import pytest, trtsub.compiler.pipeline' 2>/dev/null
gpu-report:
	@python=$(BIN)/python; $$python $(READY) || { $(PYTHON) $(READY) && python=$(PYTHON); } \
		|| $(MAKE) .venv/dev && $$python -m benchmarks.gpu_report

bindings: .venv/dev
	$(BIN)/pip install --quiet --no-deps --upgrade --target build/bindings/oldest tensorrt_cu12_bindings==10.1.0
	$(BIN)/pip install --quiet --no-deps --upgrade --target build/bindings/newest tensorrt_cu13_bindings
	$(BIN)/pytest tests/backends/test_real_bindings.py

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy trtsub
	$(BIN)/lint-imports --no-logo

conformance: .venv/dev
	$(BIN)/python -m tests.conformance

demo: .venv/dev
	$(BIN)/python -m benchmarks.demo

models: .venv/bench
	$(BIN)/python -m benchmarks.coverage
	$(BIN)/python -m benchmarks.large_model

services: .venv/bench
	$(BIN)/python -m benchmarks.services

drop-in: .venv/dev
	$(BIN)/python -m venv .venv/applications
	.venv/applications/bin/pip install --quiet --editable ".[applications]"
	.venv/applications/bin/python -m benchmarks.drop_in

bench: .venv/bench
	$(BIN)/python -m benchmarks.targets
	$(BIN)/python -m benchmarks.compile_time
	$(BIN)/python -m benchmarks.checking
	$(BIN)/python examples/generate.py --backend openvino

kernels: .venv/bench
	$(BIN)/python -m benchmarks.kernels

precision: .venv/bench
	$(BIN)/python -m benchmarks.precision
