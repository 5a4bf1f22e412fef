# Every target sets itself up: in .venv, or in the active conda environment if that already holds fslkit.
PYTHON ?= python3
ENV := $(if $(and $(CONDA_PREFIX),$(wildcard $(CONDA_PREFIX)/bin/fslkit)),$(CONDA_PREFIX),.venv)
BIN := $(ENV)/bin

.PHONY: reproduce test lab notebooks learn2learn

reproduce: $(ENV)/.fslkit
	$(BIN)/fslkit run $(ARGS)

test: $(ENV)/.fslkit-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -n 2 --dist worksteal $(ARGS)

lab: $(ENV)/.fslkit
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/jupyter lab notebooks $(ARGS)

notebooks: $(ENV)/.fslkit
	rm -rf results/runs/notebooks
	$(BIN)/fslkit run --out results/runs/notebooks
	$(BIN)/python tools/keep_outputs.py results/runs/notebooks

# Needs a C compiler. Its published C files predate Python 3.11, so Cython has to write them afresh.
learn2learn: $(ENV)/.fslkit
	$(BIN)/python -m pip install --quiet cython wheel setuptools gym scipy requests tqdm
	CYTHON_FORCE_REGEN=1 $(BIN)/python -m pip install --quiet --no-cache-dir --no-deps --no-build-isolation \
		--use-pep517 --config-settings=--global-option=build_ext learn2learn==0.2.0

$(BIN)/python:
	$(PYTHON) -m venv $(ENV)

$(ENV)/.fslkit: pyproject.toml | $(BIN)/python
	@echo "Installing into $(ENV). With torch this takes some minutes and several GB."
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(ENV)/.fslkit-dev: $(ENV)/.fslkit
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@
