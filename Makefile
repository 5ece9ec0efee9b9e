# Needs only python3 (3.15) and make.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test test-all test-gpu survey lint

demo: $(VENV)/.installed
	$(BIN)/python train.py +experiment=tiny

test: $(VENV)/.installed
	$(BIN)/python -m pytest -n 2 --dist loadfile -m "not slow"

test-all: $(VENV)/.installed
	$(BIN)/python -m pytest -n 2 --dist loadfile

test-gpu: $(VENV)/.installed
	$(BIN)/python -m pytest -m gpu
	$(BIN)/python -m benchmarks.step_speed --shapes 1b --peers

survey: $(VENV)/.installed
	$(BIN)/python -m tests.survey

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[dev]" $(PINS)
	touch $@
