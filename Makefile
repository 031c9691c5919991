PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

.PHONY: install demo lint test quick

install: $(INSTALLED)

$(INSTALLED): pyproject.toml requirements.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --editable ".[all,dev]"
	touch $@

demo: install
	$(BIN)/dali-imagenet demo

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p dali_imagenet

test: lint
	$(BIN)/pytest

quick: install
	$(BIN)/pytest -m "not slow"
