framework:
  - pytorch
  - tensorflow
  - jax
# What a CUDA cell asks of its framework: the build for its own CUDA version, or any build.
framework_build:
  - matching
  - any

# The 3.12 build uses the stable ABI and serves every later Python. nanobind has none before 3.12.
python:
  - 3.11.* *_cpython
  - 3.12.* *_cpython
is_python_min:
  - true
  - false
# The oldest Python of pyproject.toml, for the noarch packages.
python_min:
  - "3.11"

# One row for each configuration. They share the core, so they need one compiler and one glibc.
# conda-forge zips these five keys, and takes its own values unless all five are replaced.
cuda_compiler_version:  # [linux]
  - None  # [linux]
  - "12.9"  # [linux and os.environ.get("CF_CUDA_ENABLED", "False") == "True"]
  - "13.0"  # [linux and os.environ.get("CF_CUDA_ENABLED", "False") == "True"]
# CUDA 12.9 refuses a later GCC.
c_compiler_version:  # [linux]
  - "14"  # [linux]
  - "14"  # [linux and os.environ.get("CF_CUDA_ENABLED", "False") == "True"]
  - "14"  # [linux and os.environ.get("CF_CUDA_ENABLED", "False") == "True"]
cxx_compiler_version:  # [linux]
  - "14"  # [linux]
  - "14"  # [linux and os.environ.get("CF_CUDA_ENABLED", "False") == "True"]
  - "14"  # [linux and os.environ.get("CF_CUDA_ENABLED", "False") == "True"]
fortran_compiler_version:  # [linux]
  - "14"  # [linux]
  - "14"  # [linux and os.environ.get("CF_CUDA_ENABLED", "False") == "True"]
  - "14"  # [linux and os.environ.get("CF_CUDA_ENABLED", "False") == "True"]
# glibc declares memfd_create from 2.27 on.
c_stdlib_version:  # [linux]
  - "2.28"  # [linux]
  - "2.28"  # [linux and os.environ.get("CF_CUDA_ENABLED", "False") == "True"]
  - "2.28"  # [linux and os.environ.get("CF_CUDA_ENABLED", "False") == "True"]
