PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
CUDA_VENV ?= .venv-cuda
TRAIN := $(BIN)/python -m elastic_fsdp.train

.PHONY: install demo test test-long test-stub gpu-check lint

install: $(VENV)/.dev

$(VENV)/.package: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable .
	touch $@

$(VENV)/.dev: $(VENV)/.package
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	@# Only its optimizers are tested. It would bring a torchvision that fails to import beside torch's CPU wheel.
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --no-deps timm
	touch $@

# About 5 GB. The stub is written for the CUDA 13 build of this version.
$(CUDA_VENV)/.stub: pyproject.toml constraints.txt
	test -x $(CUDA_VENV)/bin/python || $(PYTHON) -m venv $(CUDA_VENV)
	grep -v '^torch==' constraints.txt > $(CUDA_VENV)/constraints.txt
	$(CUDA_VENV)/bin/python -m pip install --quiet --constraint $(CUDA_VENV)/constraints.txt \
		torch==2.14.1 hypothesis pytest pytest-timeout pytest-xdist --editable '.[hf]'
	touch $@

demo: $(VENV)/.package
	rm -rf runs/demo
	RAY_ADDRESS=local $(TRAIN) --run runs/demo --device cpu --workers 2 --steps 30
	RAY_ADDRESS=local $(TRAIN) --run runs/demo --device cpu --workers 3 --steps 60
	$(BIN)/elastic-fsdp ls runs/demo

test: $(VENV)/.dev
	$(BIN)/python -m pytest -m 'not long' --numprocesses 2 --dist loadgroup --no-loadscope-reorder

test-long: $(VENV)/.dev
	$(BIN)/python -m pytest -m long

test-stub: $(CUDA_VENV)/.stub
	@tests/cuda/stub/run $(CUDA_VENV)/bin/python -m pytest tests/cuda

# It installs nothing, since a machine with GPUs may have no network, and has its own build of torch.
gpu-check:
	$(PYTHON) -m benchmarks.gpu.check

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
