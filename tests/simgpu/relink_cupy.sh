#!/bin/sh
# CuPy's wheel links NVIDIA's runtime statically, and that runtime needs undocumented parts of the driver.
# So link to the installed CuPy file by file, but for the one module that wraps the runtime: that is compiled
# again from CuPy's unchanged source, against libcudart.so.13.
# Usage: relink_cupy.sh PYTHON HEADERS LIBCUDART OUTPUT
set -eu
python=$1 headers=$2 libcudart=$3 output=$4
module=cupy_backends/cuda/api/runtime

ask() { "$python" -c "import importlib.metadata, sysconfig; print($1)"; }
installed=$(ask 'sysconfig.get_path("purelib")')
version=$(ask 'importlib.metadata.version("cupy-cuda13x")')
binary=$module$(ask 'sysconfig.get_config_var("EXT_SUFFIX")')

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
"$python" -m pip install --quiet --target tools 'cython>=3.2,<3.3' setuptools wheel
export PYTHONPATH="$work/tools"
CUPY_INSTALL_USE_STUB=1 "$python" -m pip download --quiet --no-deps --no-binary cupy --no-build-isolation "cupy==$version"
tar xf "cupy-$version.tar.gz"
cd "cupy-$version"
"$python" -m cython --cplus -3 -I . -o $module.cpp $module.pyx \
    -E CUPY_USE_CUDA_PYTHON=False,CUPY_CUDA_VERSION=13000,CUPY_HIP_VERSION=0 2>log || { cat log; exit 1; }
${CXX:-g++} -O0 -w -std=c++17 -shared -fPIC -I"$headers" -I"$(ask 'sysconfig.get_path("include")')" \
    $module.cpp "$libcudart" -o runtime.so

rm -rf "$output"
mkdir -p "$output"
cp -rs "$installed/cupy" "$installed/cupyx" "$installed/cupy_backends" "$output"
mv -f runtime.so "$output/$binary"
