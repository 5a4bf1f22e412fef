# Every target sets itself up: in .venv, or in the active conda environment if that already holds fslkit.
PYTHON ?= python3
ENV := $(if $(and $(CONDA_PREFIX),$(wildcard $(CONDA_PREFIX)/bin/fslkit)),$(CONDA_PREFIX),.venv)
BIN := $(ENV)/bin
COLAB := .venv-colab
OLDEST := .venv-oldest

.PHONY: reproduce test test-colab test-oldest test-gpu lab notebooks learn2learn

reproduce: $(ENV)/.fslkit
	$(BIN)/fslkit run $(ARGS)

test: $(ENV)/.fslkit-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -n 2 --dist worksteal $(ARGS)

# Every notebook at `smoke`, on Colab's Python and library versions.
test-colab: $(COLAB)/.fslkit
	rm -rf $(COLAB)/smoke
	FSLKIT_OFFLINE=1 $(COLAB)/bin/fslkit run --profile smoke --out $(COLAB)/smoke $(ARGS)

# The tests, on the oldest Python and library versions that pyproject.toml allows.
test-oldest: $(OLDEST)/.fslkit
	$(OLDEST)/bin/pytest -n 2 --dist worksteal $(ARGS)

# Every notebook on the GPU, held to the CPU's results. It needs no network, and fails if there is no GPU.
test-gpu: $(ENV)/.fslkit
	$(BIN)/python tools/check_gpu.py $(ARGS)

# Serves the whole repository, so that the notebooks' links to the manual work. tools/lab shows those pages rendered.
lab: $(ENV)/.fslkit
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/jupyter lab --ServerApp.root_dir=. --LabApp.app_settings_dir=tools/lab \
		--LabApp.default_url=/lab/tree/notebooks/start_here.ipynb $(ARGS)

notebooks: $(ENV)/.fslkit
	rm -rf results/runs/notebooks
	$(BIN)/fslkit run --out results/runs/notebooks
	$(BIN)/python tools/keep_outputs.py results/runs/notebooks

# Needs a C compiler. Its published C files predate Python 3.11, so Cython has to write them afresh.
learn2learn: $(ENV)/.fslkit
	$(BIN)/python -m pip install --quiet cython wheel setuptools gym scipy requests tqdm
	CYTHON_FORCE_REGEN=1 $(BIN)/python -m pip install --quiet --no-cache-dir --no-deps --no-build-isolation \
		--use-pep517 --config-settings=--global-option=build_ext learn2learn==0.2.0

# $(call is_recent,PYTHON) and $(call is_usable,PYTHON) are shell tests. The second adds pip, if that is all it lacks.
is_recent = $1 -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null
is_usable = $(call is_recent,$1) && { $1 -m pip --version || $1 -m ensurepip; } >/dev/null 2>&1
fail = { echo "$1" >&2; exit 1; }

# Keeps a usable .venv, and replaces one that is half made or of too old a Python.
define make_venv
$(call is_usable,.venv/bin/python) || { \
	$(call is_recent,$(PYTHON)) || \
		$(call fail,fslkit needs Python 3.11 or newer; $(PYTHON) is older or missing. Name another: make PYTHON=python3.11); \
	$(PYTHON) -c 'import ensurepip' 2>/dev/null || \
		$(call fail,$(PYTHON) has no ensurepip. Install it (Debian and Ubuntu: apt install python3-venv) and run make again.); \
	$(PYTHON) -m venv --clear .venv; }
endef

# $(call make_test_env,VERSION,COMMAND) installs the kit into the target's folder, on that version of Python and under
# the constraints that the command prints.
define make_test_env
@$(call is_usable,$(@D)/bin/python) || \
	if python$1 -c 'import ensurepip' 2>/dev/null; then \
		python$1 -m venv --clear $(@D); \
	elif command -v micromamba >/dev/null; then \
		rm -rf $(@D) && \
		micromamba create --yes --quiet --prefix "$(abspath $(@D))" --override-channels --channel conda-forge python=$1 pip; \
	else \
		$(call fail,This needs python$1 (with its venv module) or micromamba on PATH. Install either and run make again.); \
	fi
@echo "Installing into $(@D). With torch this takes some minutes and several GB."
$(@D)/bin/python -m pip install --quiet uv
$2 > $(@D)/constraints.txt
$(@D)/bin/uv pip install --quiet --python $(@D)/bin/python --constraint $(@D)/constraints.txt --editable '.[dev]'
touch $@
endef

$(COLAB)/.fslkit: pyproject.toml constraints/colab.txt
	$(call make_test_env,3.13,cat constraints/colab.txt)

$(OLDEST)/.fslkit: pyproject.toml
	$(call make_test_env,3.11,sed -n 's/^ *"\([^"]*\)>=\([^"]*\)".*/\1==\2/p' pyproject.toml)

$(ENV)/.fslkit: pyproject.toml
	@$(if $(filter .venv,$(ENV)),$(make_venv))
	@echo "Installing into $(ENV). With torch this takes some minutes and several GB."
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(ENV)/.fslkit-dev: $(ENV)/.fslkit
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@

# An environment whose Python has since been removed is made again.
ifeq ($(realpath $(BIN)/python),)
.PHONY: $(ENV)/.fslkit
endif
