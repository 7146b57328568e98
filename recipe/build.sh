#!/usr/bin/env bash
# Compiles and installs the core or a plugin: the CMake component of the output that runs it.
set -euo pipefail

# conda-build would take a variable called "ucx" for the pin, and hash it into every output.
with_ucx=OFF with_cuda=OFF
case $PKG_NAME in
# conda-build first runs a script of this name for the recipe as a whole, which has no compiler.
commlib-split) exit 0 ;;
libcommlib) component=core ;;
libcommlib-ucx) component=ucx with_ucx=ON ;;
libcommlib-cuda) component=cuda with_cuda=ON ;;
*) echo "build.sh does not know how to build $PKG_NAME" >&2 && exit 1 ;;
esac

# Code for x.0 runs on every x.y, so this serves all that nvcc's own list does, in half the size.
export CUDAARCHS=all-major
# The glibc that we build against keeps these apart from libc.
glibc="-ldl -lpthread -lrt"
export CUDAFLAGS=$glibc
# libgcc.a brings debug sections, with the paths of the machine that built it.
export LDFLAGS="$LDFLAGS -Wl,--strip-debug"

read -ra conda_flags <<<"$CMAKE_ARGS"
cmake -G Ninja -S . -B "build-$component" "${conda_flags[@]}" -DCMAKE_BUILD_TYPE=Release \
    -DCMAKE_CXX_STANDARD_LIBRARIES="$glibc" -DOPENSSL_ROOT="$PREFIX" \
    -DCOMMLIB_UCX=$with_ucx -DCOMMLIB_CUDA=$with_cuda
cmake --build "build-$component" --parallel "$CPU_COUNT" --target "${PKG_NAME#lib}"
cmake --install "build-$component" --prefix "$PREFIX" --component "$component"
