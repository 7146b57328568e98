# The newest release, which `make bump` or conda-forge's bot records with its url and sha256.
{% set version = "0.0.0" %}
{% set build_number = 0 %}

# COMMLIB_SOURCE is "release", or the folder of a checkout, by default the one around this recipe.
# With no checkout there, which is how conda-forge's bot and linter see it, it is the release.
{% set checkout = environ.get("COMMLIB_SOURCE") or ".." %}
{% set local = load_file_data(checkout ~ "/pyproject.toml", from_recipe_dir=True, permit_undefined_jinja=True).get("project") %}
# Jinja cannot raise an error, but it does print the name of a template that it cannot find.
{% if checkout == "release" and version == "0.0.0" %}
{% include "no release is recorded in this recipe yet: run `make bump`, or build the checkout" %}
{% endif %}
{% if checkout not in ("..", "release") and not local %}
{% include "COMMLIB_SOURCE is not a checkout of commlib, nor the word release" %}
{% endif %}

{% set cuda = cuda_compiler_version | default("None") | string %}
{% set cuda_major = cuda.split(".")[0] | int %}
{% set device = "cuda" ~ cuda.replace(".", "") if cuda_major else "cpu" %}
# Solvers take the highest build number that they can install. docs/maintaining.md has the order.
{% set ranked = build_number + (100 * (cuda_major - 10) if cuda_major else 100) %}

package:
  name: commlib-split
  version: {{ local["version"] if local else version }}

source:
{% if local %}
  path: {{ checkout }}
{% else %}
  url: https://example.invalid/commlib/archive/v{{ version }}.tar.gz
  sha256: 0000000000000000000000000000000000000000000000000000000000000000
{% endif %}

build:
  number: {{ build_number }}
  skip: true  # [not linux]

# Each output compiles its own part, in the environment whose run_exports it gets. So the first
# three do not depend on the CUDA version, and every configuration gives them the same file names.
outputs:
  - name: libcommlib
    script: build.sh
    build:
      run_exports:
        # Until 1.0 a minor release may change the C ABI.
        - {{ pin_subpackage("libcommlib", max_pin="x.x") }}
    requirements:
      build:
        - {{ compiler("c") }}
        - {{ compiler("cxx") }}
        - {{ stdlib("c") }}
        - cmake >=3.24
        - ninja
      host:
        - openssl
    test:
      requires:
        - {{ compiler("c") }}
        - {{ stdlib("c") }}
        - cmake >=3.24
        - ninja
      source_files:
        - examples/c
      commands:
        - cmake -G Ninja -S examples/c -B example -DCMAKE_PREFIX_PATH="$PREFIX"
        - cmake --build example
        - timeout 60 example/allreduce
    about:
      summary: The core of commlib, with its C headers and CMake configuration
      license: Apache-2.0
      license_file:
        - LICENSE.txt
        - licenses/gcc-runtime.txt

  - name: commlib-base
    script: build-python.sh
    build:
      # Solvers rank a build for one Python first, and would give a new environment 3.11.
      number: {{ build_number + 100 }}  # [py>=312]
      python_version_independent: true  # [py>=312]
      # No entry_points: pip writes the command, and conda would install it twice in that build.
    requirements:
      build:
        - {{ compiler("c") }}
        - {{ compiler("cxx") }}
        - {{ stdlib("c") }}
        - cmake >=3.24
        - ninja
      host:
        - {{ pin_subpackage("libcommlib", exact=True) }}
        - python
        - python-abi3  # [py>=312]
        # The bounds here and below are those of pyproject.toml.
        - nanobind >=2.10,<4
        - pip
        - scikit-build-core >=0.11
      run:
        # Exact, because the module and the core are only tested as a pair.
        - {{ pin_subpackage("libcommlib", exact=True) }}
        - python
        - cloudpickle >=2.2
        - ml_dtypes >=0.2
        - numpy >=1.23
        - pyyaml >=6
        - rich >=13
    test:
      requires:
        - hypothesis
        - pip
        - pytest
        - pytest-timeout
      source_files:
        - pyproject.toml
        - tests/*.py
        - tests/communicator/test_collectives.py
      commands:
        - pip check
        - pytest tests/test_package.py tests/communicator/test_collectives.py
    about:
      summary: The Python package and command of commlib, with no optional transport
      # nanobind and its hash table are linked into the compiled modules.
      license: Apache-2.0 AND BSD-3-Clause AND MIT
      license_file:
        - LICENSE.txt
        - licenses/gcc-runtime.txt
        - licenses/nanobind.txt
        - licenses/robin-map.txt

  - name: libcommlib-ucx
    script: build.sh
    build:
      ignore_run_exports_from:
        - openssl
    requirements:
      build:
        - {{ compiler("c") }}
        - {{ compiler("cxx") }}
        - {{ stdlib("c") }}
        - cmake >=3.24
        - ninja
      host:
        # Only because the core is configured too.
        - openssl
        - rdma-core
        - ucx
      run:
        # Exact, because the table between the core and a plugin may change in any release.
        - {{ pin_subpackage("libcommlib", exact=True) }}
    test:
      requires:
        - commlib-base
      files:
        - tests/allreduce.py
      commands:
        - COMMLIB_TRANSPORT=ucx timeout 120 commlib run -n 2 python tests/allreduce.py ucx
    about:
      summary: The UCX transport of commlib, for InfiniBand and RoCE
      license: Apache-2.0
      license_file:
        - LICENSE.txt
        - licenses/gcc-runtime.txt

  - name: libcommlib-cuda
    script: build.sh
    build:
      skip: true  # [cuda_compiler_version == "None"]
      number: {{ ranked }}
      string: {{ device }}_h{{ PKG_HASH }}_{{ ranked }}
    requirements:
      build:
        - {{ compiler("c") }}
        - {{ compiler("cxx") }}
        - {{ compiler("cuda") }}  # [cuda_compiler_version != "None"]
        - {{ stdlib("c") }}
        - cmake >=3.24
        - ninja
      host:
        # The network plugin for NCCL calls its TLS.
        - {{ pin_subpackage("libcommlib", exact=True) }}
        # Picks the builds of the next two that go with the compiler.
        - cuda-version {{ cuda_compiler_version }}  # [cuda_compiler_version != "None"]
        - cuda-cudart-dev
        - nccl
      run:
        - {{ pin_subpackage("libcommlib", exact=True) }}
        # A driver serves every runtime of its own major version, and older ones.
        - __cuda >={{ cuda_major }}
    test:
      requires:
        - commlib-base
      files:
        - tests/cuda_plugin.py
      commands:
        - timeout 120 python tests/cuda_plugin.py {{ cuda }}
    about:
      summary: The CUDA and NCCL back end of commlib
      license: Apache-2.0
      license_file:
        - LICENSE.txt
        - licenses/gcc-runtime.txt

  - name: commlib
    build:
      # The second build is the same but for its rank. If the "any" cells below depended on the
      # first, asking for commlib beside one of them would make them the solver's first choice.
      skip: true  # [framework_build == "any" and cuda_compiler_version == "None"]
      number: {{ ranked }}  # [framework_build != "any"]
      string: {{ device }}_h{{ PKG_HASH }}_{{ ranked }}  # [framework_build != "any"]
      number: {{ build_number }}  # [framework_build == "any"]
      string: {{ device }}_any_h{{ PKG_HASH }}_{{ build_number }}  # [framework_build == "any"]
    requirements:
      run:
        # By version, so that one package serves both Python builds of commlib-base.
        - {{ pin_subpackage("commlib-base", min_pin="x.x.x", max_pin="x.x.x") }}
        - {{ pin_subpackage("libcommlib", exact=True) }}
        - {{ pin_subpackage("libcommlib-ucx", exact=True) }}
        - {{ pin_subpackage("libcommlib-cuda", exact=True) }}  # [cuda_compiler_version != "None"]
    test:
      files:
        - tests/allreduce.py
      commands:
        - timeout 120 commlib run -n 2 python tests/allreduce.py shm
        - timeout 120 commlib doctor

  - name: commlib-{{ framework }}
    build:
      # A "matching" cell needs the framework's build for its own CUDA version, so a solver passes
      # over it until there is one. An "any" cell takes any build, and ranks below the CPU cell.
      skip: true  # [framework_build == "any" and cuda_compiler_version == "None"]
      number: {{ ranked }}  # [framework_build != "any"]
      string: {{ device }}_h{{ PKG_HASH }}_{{ ranked }}  # [framework_build != "any"]
      number: {{ build_number }}  # [framework_build == "any"]
      string: {{ device }}_any_h{{ PKG_HASH }}_{{ build_number }}  # [framework_build == "any"]
    requirements:
      run:
        - {{ pin_subpackage("commlib", exact=True) }}
        # No upper bounds: tensors cross as DLPack, and nothing is compiled against a framework.
        # The lower ones are those of the adapters.
        - pytorch >=2.7  # [framework == "pytorch"]
        - tensorflow >=2.18  # [framework == "tensorflow"]
        - jax >=0.6  # [framework == "jax"]
{% if cuda_major and framework_build != "any" %}
        - pytorch * cuda{{ cuda_major }}*  # [framework == "pytorch"]
        - tensorflow * cuda{{ cuda_major }}*  # [framework == "tensorflow"]
        - jaxlib * cuda{{ cuda_major }}*  # [framework == "jax"]
{% else %}
    # With the CPU build: a CUDA one is gigabytes that do nothing more on a builder with no GPU.
    test:
      requires:
        - pytorch * cpu*  # [framework == "pytorch"]
        - tensorflow * cpu*  # [framework == "tensorflow"]
        - jaxlib * cpu*  # [framework == "jax"]
      files:
        - tests/train.py
      commands:
        - timeout 300 commlib run -n 2 python tests/train.py {{ framework }}
        - timeout 300 commlib run -n 2 python tests/train.py sharded_jax  # [framework == "jax"]
{% endif %}
    about:
      summary: commlib with {{ framework }}, for one CUDA version or for none
      license: Apache-2.0
      license_file: LICENSE.txt

  # The rest go with every build of commlib, and so are the same in every configuration.
  - name: commlib-keras
    build:
      noarch: generic
    requirements:
      run:
        - commlib {{ local["version"] if local else version }}.*
        # It has no back end: a cell beside it brings one.
        - keras >=3.5
    test:
      requires:
        - jax
        - jaxlib * cpu*
      files:
        - tests/train.py
      commands:
        - KERAS_BACKEND=jax timeout 300 commlib run -n 2 python tests/train.py keras
    about:
      summary: commlib with Keras 3
      license: Apache-2.0
      license_file: LICENSE.txt

  - name: commlib-ray
    build:
      noarch: generic
    requirements:
      run:
        - commlib {{ local["version"] if local else version }}.*
        # For placement groups that name their node.
        - ray-core >=2.50
    test:
      files:
        - tests/ray_job.py
      commands:
        - timeout 300 python tests/ray_job.py
    about:
      summary: commlib with Ray
      license: Apache-2.0
      license_file: LICENSE.txt

  - name: commlib-spark
    build:
      noarch: generic
    requirements:
      run:
        - commlib {{ local["version"] if local else version }}.*
        - fsspec >=2023.1
        # pyspark's own package brings no Java, and Spark 4.1 runs on 17 and 21.
        - openjdk >=17,<22
        - pandas >=2.2
        - pyarrow >=15
        - pyspark >=4.1
    test:
      files:
        - tests/spark_job.py
      commands:
        - timeout 300 python tests/spark_job.py
    about:
      summary: commlib with Spark
      license: Apache-2.0
      license_file: LICENSE.txt

  - name: commlib-horovod
    script: build-horovod.sh
    build:
      noarch: python
      entry_points:
        - horovodrun = horovod.runner.launch:run_commandline
    requirements:
      host:
        - python {{ python_min }}
        - pip
        - scikit-build-core >=0.11.2
      run:
        - python >={{ python_min }}
        - commlib {{ local["version"] if local else version }}.*
      run_constrained:
        # Both would own the module `horovod`.
        - horovod <0a0
    test:
      requires:
        - python {{ python_min }}
        - pytorch * cpu*
      files:
        - tests/horovod_script.py
      commands:
        - timeout 300 horovodrun -np 2 python tests/horovod_script.py
    about:
      summary: horovodrun and Horovod's module names, as aliases of commlib
      license: Apache-2.0
      license_file: LICENSE.txt

about:
  summary: Fast collectives for distributed training, with errors in place of hangs
  license: Apache-2.0
  license_file: LICENSE.txt

extra:
  feedstock-name: commlib
