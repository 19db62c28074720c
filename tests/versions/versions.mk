# The two ends of the supported range. docs/environments.md says what each target shows.
.PHONY: test-pythons test-python-3.11 test-python-3.14 quick-python-3.11 quick-python-3.14 quick-gpu-3.14 test-oldest

VERSIONS := $(abspath $(VENV))/versions
OLDEST := $(VERSIONS)/oldest
TOO_OLD := $(VERSIONS)/too-old
PYTEST := bin/pytest -q -p no:cacheprovider

# Those left out need, in order: a later torch; a JAX that can copy on the GPU; a torch that does not crash when it
# starts CUDA after TensorFlow's import, as 2.6 does here without coexist too; and the environment of `make test`.
OLDEST_TESTS := tests/adapters tests/pickling/test_values.py tests/api/test_partition_mode.py \
	$(addprefix tests/versions/, oldest.py test_missing_names.py test_torch_contexts.py) \
	$(addprefix tests/gpu/, limits/test_budgets.py broker/test_devices.py api/test_shared_process.py) \
	$(addprefix tests/gpu/channels/, test_handoff.py test_races.py) \
	tests/gpu/cli/test_command.py::test_run_caps_an_unchanged_scripts_framework_as_it_is_imported \
	--deselect tests/gpu/limits/test_budgets.py::test_other_variables_are_kept \
	--deselect tests/gpu/api/test_shared_process.py::test_convert_stays_on_the_gpu \
	--deselect tests/gpu/api/test_shared_process.py::test_too_late_says_what_started_the_framework \
	--deselect tests/gpu/channels/test_handoff.py::test_a_tensor_stays_on_the_gpu_between_two_environments

# One core each.
test-pythons: simgpu
	$(MAKE) --jobs 2 --output-sync --keep-going test-python-3.11 test-python-3.14

test-python-3.11 test-python-3.14: test-python-%: $(VERSIONS)/%/.installed
	$(<D)/$(PYTEST) -p versions.framework_free $(ARGS)

# For `make test`. Its main suite runs on 3.11 too, so there only the tests that lean on a dependency are repeated.
quick-python-3.11: SELECTED = $(addprefix tests/, config pickling versions api/test_worker.py channels gpu/cli gpu/broker/test_devices.py)
# 3.14's are in two halves, which can run side by side.
quick-python-3.14: SELECTED = --ignore=tests/gpu --ignore=tests/test_package.py
quick-gpu-3.14: SELECTED = tests/gpu $(addprefix --ignore=tests/gpu/, shim/test_hooks.py test_soak.py)
quick-python-3.11: $(VERSIONS)/3.11/.installed
quick-python-3.14 quick-gpu-3.14: $(VERSIONS)/3.14/.installed
quick-python-3.11 quick-python-3.14 quick-gpu-3.14:
	$(<D)/$(PYTEST) -p versions.framework_free -m "not slow" $(SELECTED)

# The GPU tests put the simulated runtime on this path, in the place of NVIDIA's.
test-oldest: export LD_LIBRARY_PATH := $(OLDEST)/simgpu/headers/nvidia/cuda_runtime/lib
test-oldest: export COEXIST_NEWEST_PYTHON := $(abspath $(BIN))/python
test-oldest: $(VENV)/.test $(OLDEST)/.installed $(TOO_OLD)/.installed
	$(MAKE) -C tests/simgpu OUT=$(OLDEST)/simgpu PYTHON=$(OLDEST)/bin/python JAX_CUDA=12
	$(MAKE) -C tests/simgpu OUT=$(TOO_OLD)/simgpu PYTHON=$(TOO_OLD)/bin/python JAX_CUDA=12 RELINK=
	$(OLDEST)/$(PYTEST) $(OLDEST_TESTS) $(ARGS)
	$(TOO_OLD)/$(PYTEST) tests/versions/too_old.py $(ARGS)

# A new environment with a dependency group, and whatever else the second argument names.
define environment
	$(firstword $|) -m venv --clear $(@D)
	$(@D)/bin/python -m pip install --quiet 'pip>=25.1'
	$(@D)/bin/python -m pip install --quiet --group $(1) $(2)
endef

$(VERSIONS)/3.11/.installed: PINS = $$($(@D)/bin/python tests/versions/lower_bounds.py)
$(VERSIONS)/3.11/.installed $(VERSIONS)/3.14/.installed: $(VERSIONS)/%/.installed: pyproject.toml | $(PYTHONS)/%/bin/python
	$(call environment,test-tools,--editable . $(PINS))
	$(@D)/bin/python -m compileall -q coexist adapters
	mkdir -p $(@D)/simgpu/python && touch $(@D)/simgpu/python/.built
	ln -s $(abspath $(VENV))/simgpu/lib $(@D)/simgpu/lib
	touch $@

# coexist comes last, as it does for a user, and must leave the rest as it is.
# Without NVIDIA's runtime beside it, torch takes the one on LD_LIBRARY_PATH. Nothing here uses triton.
$(OLDEST)/.installed $(TOO_OLD)/.installed: $(VERSIONS)/%/.installed: pyproject.toml | $(PYTHONS)/3.11/bin/python
	$(call environment,$*)
	$(@D)/bin/python -m pip freeze > $(@D)/before.txt
	$(@D)/bin/python -m pip install --quiet --editable .
	$(@D)/bin/python -m pip freeze > $(@D)/after.txt
	! grep --line-regexp --fixed-strings --invert-match --file $(@D)/after.txt $(@D)/before.txt
	$(@D)/bin/python -m pip uninstall --quiet --yes nvidia-cuda-runtime-cu12 triton
	touch $@
