c_compiler:
- gcc
c_compiler_version:
- '14'
c_stdlib:
- sysroot
c_stdlib_version:
- '2.28'
channel_sources:
- conda-forge
channel_targets:
- conda-forge main
cuda_compiler:
- cuda-nvcc
cuda_compiler_version:
- '12.9'
cxx_compiler:
- gxx
cxx_compiler_version:
- '14'
docker_image:
- quay.io/condaforge/linux-anvil-x86_64:alma9
framework:
- jax
- pytorch
- tensorflow
framework_build:
- any
- matching
nccl:
- '2'
openssl:
- '3.5'
pin_run_as_build:
  python:
    min_pin: x.x
    max_pin: x.x
python:
- 3.11.* *_cpython
- 3.12.* *_cpython
python_min:
- '3.11'
rdma_core:
- '65'
target_platform:
- linux-64
ucx:
- '1.22'
zip_keys:
- - c_compiler_version
  - cxx_compiler_version
  - c_stdlib_version
  - cuda_compiler_version
