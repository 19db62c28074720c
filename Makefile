PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTHONS := $(abspath $(VENV))/pythons
SHIM := coexist/shim/libsleep.so

.PHONY: demo bench bench-release bench-serving bench-shim bench-sweeps soak soak-steps test test-main test-slow test-differential test-benchmarks lint simgpu clean

demo: $(VENV)/.demo
	$(BIN)/python examples/digits.py

bench: $(VENV)/.bench
	$(BIN)/python benchmarks/bench.py $(ARGS)

bench-release: $(VENV)/.bench
	$(BIN)/python benchmarks/against_commit.py $(ARGS)

bench-serving: $(VENV)/.bench
	$(BIN)/python benchmarks/serving.py $(ARGS)

# bench-shim and the soaks need only the simulated GPU's driver and NVML.
ON_SIMGPU = LD_LIBRARY_PATH=$(abspath $(VENV))/simgpu/lib SIMGPU_LEDGER=$(abspath $(VENV))/simgpu/$@ SIMGPU_MIB=8192

bench-shim: simgpu
	$(ON_SIMGPU) $(BIN)/python benchmarks/shim/overhead.py $(ARGS)

# PyTorch needs the simulated runtime too, and its RPATH beats the library path.
bench-sweeps: simgpu
	$(ON_SIMGPU) SIMGPU_MIB=8192,4096 SIMGPU_LAZY=1 LD_PRELOAD=$(abspath $(VENV))/simgpu/lib/libcudart.so.13 \
		XDG_STATE_HOME=$(abspath $(VENV))/simgpu/state COEXIST_STATE_DIR=$(abspath $(VENV))/simgpu/entries \
		$(BIN)/python benchmarks/sweeps.py $(ARGS)

soak: simgpu
	$(ON_SIMGPU) $(BIN)/python benchmarks/soak $(ARGS)

soak-steps: simgpu
	$(ON_SIMGPU) $(BIN)/python benchmarks/soak/every_step.py $(ARGS)
	$(ON_SIMGPU) $(BIN)/python benchmarks/soak/every_step.py --alarm $(ARGS)

# With ARGS, only the main suite runs. Otherwise, steps that each leave a core idle run side by side.
ifdef ARGS
test: test-main
else
test:
	$(MAKE) --jobs 2 --output-sync simgpu rehearsal-simgpu
	$(MAKE) test-main
	$(MAKE) --jobs 3 --output-sync --keep-going gpu-rehearsal quick-python-3.14 quick-gpu-3.14 quick-python-3.11
endif

# Three processes keep two cores busy, since tests spend much of their time waiting.
test-main: lint simgpu build/wheels/.fetched
	$(BIN)/pytest --numprocesses 3 --dist worksteal -m "not slow" $(ARGS)

test-slow: simgpu build/wheels/.fetched
	$(BIN)/pytest --numprocesses 3 --dist worksteal -m slow $(ARGS)

# Every program, where `test-main` runs only the quick ones.
test-differential: simgpu
	$(BIN)/pytest --numprocesses 2 --dist worksteal $(wildcard tests/differential/every_*.py tests/gpu/differential/every_*.py) $(ARGS)

test-benchmarks: $(VENV)/.test
	$(BIN)/pytest tests/test_benchmarks.py tests/slow_benchmarks.py $(ARGS)

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy gpu_check
	$(BIN)/lint-imports
	$(BIN)/python shim/build.py build/lint -Wall -Wextra -Wno-unused-parameter -Werror

simgpu: $(VENV)/.test $(SHIM)
	$(MAKE) -C tests/simgpu OUT=$(abspath $(VENV))/simgpu PYTHON=$(abspath $(BIN))/python

# Installing builds it too, but not again after its source has changed.
$(SHIM): $(wildcard shim/*.[ch] shim/*/*.[ch]) shim/build.py
	$(PYTHON) shim/build.py $(@D)

clean:
	rm -rf $(VENV) coexist/shim/*.so build dist *.egg-info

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
