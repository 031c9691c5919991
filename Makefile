PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
SIMULATOR := PATH="$(abspath $(BIN)):$$PATH" tests/cuda_sim/run

.PHONY: install demo lint test pytest quick simulated gpu-check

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
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy -p dali_imagenet

# Side by side: the simulator takes the core that pytest leaves idle.
test: lint
	$(MAKE) --jobs 2 --keep-going pytest simulated

pytest: install
	$(BIN)/pytest

# The gpu tests, as part of gpu-check. Where the simulator cannot run, it says why.
simulated: install
	@if $(SIMULATOR) true; then $(SIMULATOR) nice -n 19 $(BIN)/python tests/gpu/check.py gpu-check-simulated.md; \
	else echo "Skipped the gpu tests on the simulator."; test -z "$$REQUIRE_CUDA_SIM"; fi

# A machine that has torch already, as a container does, needs no .venv.
gpu-check:
	@if test ! -e $(INSTALLED) && $(PYTHON) -c "import pytest, timm, xxhash, numba" 2>/dev/null; \
	then $(PYTHON) tests/gpu/check.py gpu-check.md; \
	else $(MAKE) install && $(BIN)/python tests/gpu/check.py gpu-check.md; fi

quick: install
	$(BIN)/pytest -m "not slow"
