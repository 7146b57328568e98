#!/usr/bin/env bash
# Compiles and installs one CMake component: the core or a plugin.
set -euo pipefail

# conda-build would take a variable called "ucx" for the pin, and hash it into every output.
with_ucx=OFF with_cuda=OFF
case $PKG_NAME in
libcommlib) component=core ;;
libcommlib-ucx) component=ucx with_ucx=ON ;;
libcommlib-cuda) component=cuda with_cuda=ON ;;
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
