# Each target but test-gpu makes the environment that it needs: see docs/maintaining.md.

IN := scripts/environment run
# Sets shell variables to the MPI environments, and fails if one cannot be made.
FIND_MPI := openmpi=$$(scripts/environment path openmpi) && mpich=$$(scripts/environment path mpich)
WITH_MPI := $(FIND_MPI) && TEST_OPENMPI="$$openmpi" TEST_MPICH="$$mpich"
# Runs test files side by side. ARGS=-n0 runs them one after the other.
PYTEST := python -m pytest -p tools.parallel_tests -n auto --dist loadgroup --no-loadscope-reorder

.PHONY: $(shell sed -n 's/^\([a-z-]*\):.*/\1/p' Makefile)
# Tests and benchmarks disturb each other.
.NOTPARALLEL:

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-20s %s\n", $$1, $$2 }' Makefile

demo: ## Train a classifier on two ranks, then time allreduce
	@$(IN) demo commlib run -n 2 python examples/digits.py
	@echo
	@$(IN) demo commlib bench allreduce -n 2 --rounds 3 --buffers reused

test: ## Run the tests; ARGS go to pytest
	@$(WITH_MPI) $(IN) test $(PYTEST) $(ARGS)

test-oldest: ## Run the tests on Python 3.11 with NumPy 1.23
	@$(IN) oldest $(PYTEST) --ignore tests/core $(ARGS)

test-torch-versions: ## Test the torch.distributed back end on the oldest and the newest PyTorch
	@$(IN) torch-oldest python -m pytest tests/torch_distributed $(ARGS)
	@$(IN) torch-newest python -m pytest tests/torch_distributed $(ARGS)

test-adapters-oldest: ## Test the adapters on the oldest PyTorch, TensorFlow, Keras and JAX
	@$(IN) torch-tensorflow-jax-oldest $(PYTEST) tests/adapters/pytorch \
		tests/adapters/tensorflow_adapter tests/adapters/keras_adapter tests/adapters/jax_adapter $(ARGS)

# One environment for each, so that no framework's requirements hold another back.
FRAMEWORKS ?= pytorch tensorflow jax ray-spark
TESTS_pytorch := tests/adapters/pytorch tests/adapters/keras_adapter tests/torch_distributed
TESTS_tensorflow := tests/adapters/tensorflow_adapter tests/adapters/keras_adapter
TESTS_jax := tests/adapters/jax_adapter tests/adapters/jax_distributed tests/adapters/keras_adapter
TESTS_ray-spark := tests/ray_jobs tests/adapters/spark_adapter

test-adapters-newest: $(FRAMEWORKS:%=newest-%) ## Test the adapters on the newest releases; FRAMEWORKS may name some

# The environment is made again, or it would keep the releases of its first run.
newest-%:
	@scripts/environment remove $@
	@$(IN) $@ python -m pip list
	@$(IN) $@ $(PYTEST) $(TESTS_$*) $(ARGS)

test-algorithms: ## Train on the digits with each algorithm, and compare the accuracies
	@$(IN) test python -m pytest -m accuracy tests/adapters/pytorch $(ARGS)

test-borrowed: ## Run the shared suite over Gloo, Open MPI and MPICH
	@$(WITH_MPI) $(IN) test $(PYTEST) -m borrowed tests/communicator $(ARGS)

test-elastic: ## Take TensorFlow, JAX and Keras through a rank failure and a new worker
	@$(IN) test $(PYTEST) -m elastic tests/elastic $(ARGS)

test-spark: ## Run the slower tests on Spark
	@$(IN) test python -m pytest -m spark tests/adapters/spark_adapter $(ARGS)

# One at a time, since some make thousands of small calls, which are slow on a busy machine.
test-thorough: ## Run the slow tests that need nothing more than `make test` does
	@$(WITH_MPI) $(IN) test python -m pytest -m thorough $(ARGS)

test-mxnet: ## Test commlib.mxnet against MXNet, on Python 3.11
	@$(IN) mxnet python -m pytest tests/adapters/mxnet_adapter \
		tests/adapters/horovod_alias/test_modules.py tests/manual/test_examples.py::test_mxnet $(ARGS)

test-gpu: ## Build with what is installed, and test on NVIDIA GPUs; ARGS may name stages
	@scripts/test-gpu $(ARGS)

test-rdma: ## Run the collectives over real verbs, on Soft-RoCE in a QEMU guest
	@$(IN) test python -m pytest -m rdma tests/ucx $(ARGS)

test-slurm: ## Start jobs under a real Slurm, in network namespaces
	@$(WITH_MPI) $(IN) test python -m pytest -m slurm tests/rendezvous $(ARGS)

test-neon: ## Run the aarch64 kernels under qemu-user
	@$(IN) test python -m pytest -m neon tests/neon $(ARGS)

test-install: ## Install with pip, and check the channel that `make packages` built
	@$(IN) test $(PYTEST) -m "install and not thorough" \
		tests/feedstock tests/install $(ARGS)

test-wheels: ## Install what `make wheels` built, with no compiler, and run jobs beside PyPI's PyTorch
	@$(IN) wheels python -m pytest -m wheels tests/wheels $(ARGS)

test-release: ## Take two versions to a local channel with the real tools
	@$(IN) feedstock python -m pytest -m "release or not release" tests/release $(ARGS)

sanitize: ## Run the core's tests under ASan with UBSan, and under TSan
	@$(IN) test python -m pytest tests/core --sanitize=address $(ARGS)
	@$(IN) test python -m pytest tests/core --sanitize=thread $(ARGS)

fuzz: ## Fuzz the core's parsers under ASan with UBSan
	@FUZZ_ROUNDS=$${FUZZ_ROUNDS:-30000} $(IN) test python -m pytest tests/core/test_fuzz.py \
		--sanitize=address $(ARGS)

chaos: ## Kill, freeze or cut off ranks in 200 seeded jobs, 100 elastic ones and 75 of DDP; ARGS may name seeds
	@$(IN) test python -m tools.chaos $(ARGS)

test-silence: ## Run the slower tests of frozen ranks and cut links
	@$(IN) test $(PYTEST) -m silence $(ARGS)

coverage: ## Measure which Python lines the tests run, into htmlcov/
	@$(IN) test coverage erase
	@$(WITH_MPI) $(IN) test coverage run -m pytest $(ARGS)
	@$(IN) test sh -c 'coverage combine --quiet && coverage html --quiet && coverage report'

docs: ## Build the manual into build/docs/
	@$(IN) test sphinx-build --quiet --fail-on-warning docs build/docs

servedocs: ## Serve the manual on this machine, and build it again after each change
	@$(IN) test sphinx-autobuild docs build/docs $(ARGS)

lint: ## Run ruff, mypy, the check of the layers, clang-format, shellcheck and actionlint
	@$(IN) lint scripts/lint

format: ## Repair what the linters can, then lint
	@$(IN) lint scripts/lint --fix

# The OSU set. On the CPU its peers are Open MPI, MPICH, Intel MPI and Gloo, and on a GPU NCCL.
WORLD_SIZE ?= 2
DEVICE ?= cpu
BENCHMARKS := hello latency multi-latency bandwidth bidirectional-bandwidth allreduce allgather \
	alltoall barrier broadcast gather reduce scatter reducescatter p2p collectives all \
	halo-rows halo-columns master-buffers master-objects patterns
.PHONY: $(BENCHMARKS)
# In the environment, it would make the benchmark take itself for a rank.
unexport WORLD_SIZE
# Intel MPI exists only for x86-64.
ifeq ($(shell uname -m),x86_64)
FIND_INTEL_MPI := intelmpi=$$(scripts/environment path intelmpi) &&
INTEL_MPI_PEER := --peer "intelmpi=$$intelmpi"
endif

$(BENCHMARKS):
ifeq ($(DEVICE),cpu)
	@$(FIND_MPI) && $(FIND_INTEL_MPI) gloo=$$(scripts/environment path gloo) && \
		$(IN) demo commlib bench $@ -n "$(WORLD_SIZE)" \
		--peer "openmpi=$$openmpi" --peer "mpich=$$mpich" $(INTEL_MPI_PEER) --peer "gloo=$$gloo" $(ARGS)
else
	@COMMLIB_CUDA=ON $(IN) gpu commlib bench $@ -n "$(WORLD_SIZE)" --device "$(DEVICE)" --peer nccl $(ARGS)
endif

bench: allreduce ## Time allreduce beside its peers; each benchmark is a target too, as in `make p2p`

bench-ucx: ## Time allreduce beside Open MPI, on UCX's shared memory and on its TCP
	@openmpi=$$(scripts/environment path openmpi) && for tls in sm tcp; do \
		$(IN) test commlib bench allreduce --transport ucx --ucx-tls $$tls \
		--peer "openmpi=$$openmpi" $(ARGS) || exit; done

bench-network: ## Time allreduce over TCP with and without encryption, beside Open MPI and Gloo, and start 64 ranks on 16 hosts
	@openmpi=$$(scripts/environment path openmpi) && \
		$(IN) test python -m benchmarks.network --openmpi "$$openmpi" $(ARGS)

bench-compression: ## Time the codecs, train with each compressor, and time them on slow links
	@$(IN) test python -m benchmarks.compression $(ARGS)

bench-slow-network: ## Time the compressors and algorithms beside PyTorch's, on four slow hosts
	@$(IN) test python -m benchmarks.slow_network $(ARGS)

bench-recovery: ## Time the recovery from a kill, with shrink and in the elastic API, beside torchrun's restart
	@$(IN) test python -m benchmarks.recovery $(ARGS)

bench-torch: ## Time small calls from PyTorch beside Gloo, and bfloat16 sums beside DeepSpeed
	@$(IN) torch-deepspeed python -m benchmarks.torch_calls $(ARGS)

bench-jax: ## Time a jitted allreduce beside mpi4jax
	@mpi4jax=$$(scripts/environment path mpi4jax) && \
		$(IN) test python -m benchmarks.jax_calls --mpi4jax "$$mpi4jax" $(ARGS)

bench-jax-psum: ## Time a psum under shard_map beside JAX's Gloo
	@$(IN) test python -m benchmarks.jax_psum $(ARGS)

bench-generate: ## Time tensor-parallel generation with a small Llama, beside Gloo
	@$(IN) test commlib bench generate $(ARGS)

bench-train: ## Time a training step beside DDP on Gloo, and Horovod
	@horovod=$$(scripts/environment path horovod) && \
		$(IN) test python -m benchmarks.training --peer "horovod=$$horovod" $(ARGS)

packages: ## Build and test the CPU conda packages, into build_artifacts/
	@$(IN) feedstock python build-locally.py $(ARGS)

wheels: ## Build the manylinux wheels, into dist/wheels/; ARGS may name abi3, cp311, cuda13 and horovod
	@$(IN) wheels python -m tools.wheels $(ARGS)

matrix: ## Build and test every configuration, then check the channel
	@$(IN) feedstock python build-locally.py --all
	@$(IN) test python -m pytest -m matrix tests/feedstock $(ARGS)

rerender: ## Render .ci_support/ again with conda-smithy
	@$(IN) feedstock scripts/rerender

bump: ## Record the newest release and conda-forge's newest pins in the recipe
	@$(IN) feedstock python -m tools.release bump $(ARGS)

release: ## Build, test, tag and publish this version to CHANNEL
	@$(IN) feedstock python -m tools.release release --channel="$$CHANNEL" $(ARGS)

publish: ## Publish the folder PACKAGES to CHANNEL, overwriting nothing
	@$(IN) feedstock python -m tools.release publish --channel="$$CHANNEL" -- "$$PACKAGES"

clean: ## Remove this checkout's environments, builds and packages
	home=$$(scripts/environment home) && rm -rf "$$home"
	rm -rf build build_artifacts dist htmlcov .coverage .coverage.* .hypothesis .*_cache
	find . -name __pycache__ -prune -exec rm -r {} +
