# The check for a real GPU, and its rehearsal on the simulated one. docs/gpu-evidence.md describes both.
REHEARSAL := $(abspath $(VENV))/rehearsal
WHEELS := build/wheels/.fetched

.PHONY: gpu-check gpu-wheels gpu-rehearsal rehearsal-simgpu

# PYTHON has the frameworks to check. Wheels that were brought from elsewhere are used as they are.
gpu-check: | build/wheels
	$(PYTHON) gpu_check/run.py $(ARGS)

gpu-wheels build/wheels:
	$(PYTHON) gpu_check/fetch.py

gpu-rehearsal: $(VENV)/.test rehearsal-simgpu $(WHEELS)
	$(BIN)/pytest tests/gpu/rehearsal.py

rehearsal-simgpu: $(REHEARSAL)/.installed
	$(MAKE) -C tests/simgpu OUT=$(REHEARSAL)/simgpu PYTHON=$(REHEARSAL)/bin/python

$(WHEELS): gpu_check/requirements.txt | $(BIN)/python
	$(BIN)/python gpu_check/fetch.py
	touch $@

# The check compiles what it imports into a cache of its own, so compiling here would be wasted.
$(REHEARSAL)/.installed: gpu_check/rehearsal.txt | $(PYTHONS)/3.12/bin/python
	$(PYTHONS)/3.12/bin/python -m venv --clear $(REHEARSAL)
	$(REHEARSAL)/bin/python -m pip install --quiet --no-compile --requirement $<
	touch $@
