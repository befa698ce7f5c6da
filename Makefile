PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# DeepSpeed picks its accelerator when it is installed.
INSTALL := $(if $(shell command -v nvidia-smi),,DS_ACCELERATOR=cpu) \
	$(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test test-slow lint benchmarks docs

demo: $(VENV)/.core
	$(BIN)/truestep demo

test: $(VENV)/.dev $(VENV)/.timm
	$(BIN)/python -m pytest

test-slow: $(VENV)/.dev $(VENV)/.timm
	$(BIN)/python -m pytest -m slow

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmarks: $(VENV)/.dev
	$(BIN)/python -m benchmarks

docs: $(VENV)/.core
	$(BIN)/python docs/generate_config.py

$(VENV)/.core: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --editable .
	touch $@

$(VENV)/.dev: $(VENV)/.core
	$(INSTALL) --editable '.[dev]'
	touch $@

# The tests use timm's optimizers alone. timm requires torchvision, whose PyPI build breaks
# transformers beside a CPU build of torch, so it goes in a folder of its own, without dependencies.
$(VENV)/.timm: $(VENV)/.core
	$(INSTALL) --no-deps --upgrade --target $(VENV)/timm timm==1.1.0
	touch $@
