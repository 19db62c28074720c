PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTHONS := $(abspath $(VENV))/pythons
REPORT ?= build/gpu-check/report.json
GPU_CHECK_NEEDS := cloudpickle nvidia-ml-py platformdirs psutil pytest pytest-timeout rich threadpoolctl typer
OFFLINE_INSTALL = $(PYTHON) -m pip install --quiet --no-index --find-links build/wheels --target build/gpu-check/site

.PHONY: demo bench test lint simgpu gpu-check gpu-wheels clean

demo: $(VENV)/.demo
	$(BIN)/python examples/digits.py

bench: $(VENV)/.bench
	$(BIN)/python benchmarks/bench.py $(ARGS)

test: lint simgpu
	$(BIN)/pytest --numprocesses 2 --dist worksteal $(ARGS)

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

simgpu: $(VENV)/.test
	$(MAKE) -C tests/simgpu OUT=$(abspath $(VENV))/simgpu PYTHON=$(abspath $(BIN))/python

# For a machine with a real GPU. PYTHON has the frameworks to check; the rest comes from build/wheels.
gpu-check: | build/wheels
	rm -rf build/gpu-check/site
	$(OFFLINE_INSTALL) $(GPU_CHECK_NEEDS)
	$(OFFLINE_INSTALL) --no-deps .
	PYTHONPATH=$(abspath build/gpu-check/site) $(PYTHON) -m pytest tests/gpu --real-gpu=$(REPORT) $(ARGS)
	-PYTHONPATH=$(abspath build/gpu-check/site) $(PYTHON) benchmarks/gpu.py > $(dir $(REPORT))times.json

# The one step that downloads. For a machine with no network, take it elsewhere and carry the folder over.
gpu-wheels build/wheels:
	$(PYTHON) -m pip download --quiet --dest build/wheels setuptools $(GPU_CHECK_NEEDS)

clean:
	rm -rf $(VENV) build dist *.egg-info

# Another version of Python, as in $(PYTHONS)/3.14/bin/python.
$(PYTHONS)/%/bin/python:
	@command -v micromamba >/dev/null || { echo "Python $* comes from conda-forge: install micromamba." >&2; exit 1; }
	micromamba create --yes --quiet --no-rc --prefix $(PYTHONS)/$* --channel conda-forge python=$* pip

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "coexist needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

# A stamp for each dependency group in pyproject.toml.
$(VENV)/.demo $(VENV)/.bench $(VENV)/.test: $(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet 'pip>=25.1'
	$(BIN)/python -m pip install --group $* --editable .
	$(BIN)/python -m compileall -q coexist adapters
	touch $@

-include tests/versions/versions.mk gpu_check/gpu_check.mk
