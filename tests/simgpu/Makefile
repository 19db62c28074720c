# Builds the simulated GPU into OUT. PYTHON is the test environment's. Both are absolute paths.
LIB := $(OUT)/lib
CUDA12 := $(OUT)/headers/nvidia/cuda_runtime/include
CUDA13 := $(OUT)/headers/nvidia/cu13/include
# The CUDA version of JAX's plug-in, and the command that relinks CuPy: empty where CuPy is not installed.
JAX_CUDA ?= 13
RELINK ?= sh relink_cupy.sh $(PYTHON) $(CUDA13) $(LIB)/libcudart.so.13 $(OUT)/python
COMMON := machine.c ledger.c trace.c

# TensorFlow registers no GPU unless it can load CUDA 12's maths libraries, though it calls nothing in them here.
# cuSPARSE and cuDNN are not among these: PyTorch needs the real ones, which have the same names.
EMPTY := $(addprefix $(OUT)/empty/, libcublas.so.12 libcublasLt.so.12 libcufft.so.11 libcusolver.so.11)

all: $(LIB)/libnvidia-ml.so.1 $(LIB)/libcudart.so.12 $(LIB)/libcudart.so.13 $(EMPTY) $(OUT)/python/.built

# Arguments: the kind of library for generate.py, its headers, and more for the compiler.
define library
	$(PYTHON) generate.py $(1) $(2) $(OUT)/generated/$(@F)
	@mkdir -p $(@D)
	$(CC) -O1 -g -Wall -Wno-deprecated-declarations -D_GNU_SOURCE -shared -fPIC -pthread \
		-isystem $(2) -idirafter $(CUDA13) -I$(OUT)/generated/$(@F) \
		$(filter %.c,$^) $(OUT)/generated/$(@F)/stubs.c -o $@ $(3) \
		-Wl,-soname,$(@F),-Bsymbolic,-z,nodelete,-rpath,'$$ORIGIN'
endef

BASE := $(COMMON) simgpu.h generate.py $(OUT)/headers/.installed

$(LIB)/libcuda.so.1: $(wildcard driver/*) $(BASE)
	$(call library,driver,$(CUDA13),-ldl)

$(LIB)/libnvidia-ml.so.1: nvml.c $(BASE)
	$(call library,nvml,$(CUDA13))

# --default-symver gives each symbol the version "libcudart.so.N", which PyTorch asks for.
$(LIB)/libcudart.so.%: runtime.c $(BASE) | $(LIB)/libcuda.so.1
	$(call library,runtime,$(CUDA$*),-ldl -Xlinker --default-symver)

# A PyTorch for CUDA 12 brings a real cuBLAS and cuFFT and needs them, so those are linked to instead.
$(OUT)/empty/libcublas% $(OUT)/empty/libcufft%: REAL = $(wildcard $(dir $(PYTHON))../lib/python3.*/site-packages/nvidia/*/lib/$(@F))
$(OUT)/empty/%:
	@mkdir -p $(@D)
	$(if $(REAL),ln -s $(REAL) $@,$(CC) -shared -x c /dev/null -o $@ -Wl,-soname,$*)

$(OUT)/headers/.installed:
	$(PYTHON) -m pip install --quiet --upgrade --no-deps --target $(@D) nvidia-cuda-runtime-cu12==12.9.79 \
		$(foreach name,nvml-dev cuda-runtime cuda-crt cuda-cccl cuda-profiler-api,'nvidia-$(name)==13.0.*')
	touch $@

# What goes first on the module path: a CuPy that starts here, and JAX's own CUDA plug-in.
$(OUT)/python/.built: relink_cupy.sh jax_plugin.py ../../pyproject.toml | $(LIB)/libcudart.so.13
	rm -rf $(@D)
	$(RELINK)
	version=$$($(PYTHON) -c 'import importlib.metadata as m; print(m.version("jax"))') && $(PYTHON) -m pip install \
		--quiet --no-deps --target $(@D) jax-cuda$(JAX_CUDA)-plugin==$$version jax-cuda$(JAX_CUDA)-pjrt==$$version
	cp jax_plugin.py $(@D)/jax_plugins/simgpu.py
	touch $@
