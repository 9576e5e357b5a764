# Each target makes its own virtual environment, in .venv, with the versions in locks/.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: test test-gpu gpu-report bindings lint floors lock conformance demo models bench kernels decoders precision services drop-in

.venv/dev: pyproject.toml locks/dev.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint locks/dev.txt --editable ".[dev]"
	touch $@

# Some of these packages ask for ONNX Runtime's CPU wheel, which would overwrite the GPU one. So the
# lock is installed as it stands, without that wheel.
LOCKED = grep -v '^onnxruntime==' $(2) | $(1)/pip install --quiet --no-deps --requirement /dev/stdin

.venv/bench: .venv/dev
	$(call LOCKED,$(BIN),locks/dev.txt)
	touch $@

.venv/triton-server: .venv/dev tests/serving/triton_server.py
	$(BIN)/python -m tests.serving.triton_server
	touch $@

# Moves the locks to the newest versions. With `UPGRADE=`, it only follows a change of pyproject.toml.
UPGRADE ?= --upgrade
LOCK = .venv/uv/bin/uv pip compile pyproject.toml --quiet --universal --python-version 3.11 \
	--no-annotate --custom-compile-command "make lock" $(UPGRADE)
lock:
	$(PYTHON) -m venv .venv/uv
	.venv/uv/bin/pip install --quiet uv
	$(LOCK) --extra dev --extra bench --output-file locks/dev.txt
	$(LOCK) --extra applications --output-file locks/applications.txt
	$(LOCK) --extra dev --resolution lowest-direct --upgrade --output-file locks/floors.txt
	$(subst pyproject.toml,--group exporters,$(LOCK)) --output-file locks/exporters.txt

# The tests, on the lowest version of each requirement that pyproject.toml admits.
floors:
	$(PYTHON) -m venv .venv/floors
	.venv/floors/bin/pip install --quiet --constraint locks/floors.txt --editable ".[dev]"
	.venv/floors/bin/python -m tests.serving.triton_server
	.venv/floors/bin/pytest --numprocesses auto --maxprocesses 4

# The tests start many processes. With PYTHONDONTWRITEBYTECODE set, each would compile the source
# again, so it is compiled once beforehand.
test: lint .venv/triton-server
	$(BIN)/python -m compileall -q trtsub converters tellers tests benchmarks
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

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

build/foreign: locks/exporters.txt benchmarks/foreign_exports.py
	$(PYTHON) -m venv .venv/exporters
	.venv/exporters/bin/pip install --quiet --requirement locks/exporters.txt
	.venv/exporters/bin/python benchmarks/foreign_exports.py $@
	touch $@

models: .venv/bench build/foreign
	$(BIN)/python -m benchmarks.coverage
	$(BIN)/python -m benchmarks.large_model
	$(BIN)/python -m benchmarks.survey
	$(BIN)/python -m benchmarks.experts

services: .venv/bench
	$(BIN)/python -m benchmarks.services

drop-in: .venv/dev
	$(BIN)/python -m venv .venv/applications
	.venv/applications/bin/pip install --quiet --constraint locks/applications.txt --editable .
	$(call LOCKED,.venv/applications/bin,locks/applications.txt)
	.venv/applications/bin/python -m benchmarks.drop_in

bench: .venv/bench
	$(BIN)/python -m benchmarks.targets
	$(BIN)/python -m benchmarks.compile_time
	$(BIN)/python -m benchmarks.checking
	$(BIN)/python -m benchmarks.planted_faults
	$(BIN)/python -m benchmarks.other_rounding

# Both tables are printed, and a miss in either fails the target.
kernels: .venv/bench
	$(BIN)/python -m benchmarks.tasks; tasks=$$?; $(BIN)/python -m benchmarks.kernels && exit $$tasks

decoders: .venv/bench
	$(BIN)/python -m benchmarks.decoders
	$(BIN)/python -m benchmarks.batches
	$(BIN)/python examples/generate.py --backend openvino
	$(BIN)/python examples/chat_server.py --backend openvino

precision: .venv/bench
	$(BIN)/python -m benchmarks.precision
