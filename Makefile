PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
TRAIN := $(BIN)/python -m elastic_fsdp.train

.PHONY: install demo test test-long lint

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

demo: $(VENV)/.package
	rm -rf runs/demo
	RAY_ADDRESS=local $(TRAIN) --run runs/demo --device cpu --workers 2 --steps 30
	RAY_ADDRESS=local $(TRAIN) --run runs/demo --device cpu --workers 3 --steps 60
	$(BIN)/elastic-fsdp ls runs/demo

test: $(VENV)/.dev
	$(BIN)/python -m pytest -m 'not long' --numprocesses 2 --dist loadgroup --no-loadscope-reorder

test-long: $(VENV)/.dev
	$(BIN)/python -m pytest -m long

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
