"""Three ranks that all of these tests share, because importing JAX takes seconds."""

import pytest


@pytest.fixture(scope="session", params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def start_jax(request):
    """A function for each of three ranks, which gives it a device and calls `init`."""
    from gpus import require_gpu

    jax = pytest.importorskip("jax")
    platform = request.param
    if platform == "gpu":
        require_gpu()
        if jax.default_backend() != "gpu":
            pytest.skip("no CUDA build of jax is installed")

    def start(rank):
        import jax
        from gpus import take_gpu

        import commlib.jax as hvd

        if not hvd.is_initialized():
            devices = jax.devices(platform)
            index = take_gpu(rank, 3, len(devices)) if platform == "gpu" else 0
            jax.config.update("jax_default_device", devices[index])
            jax.config.update("jax_default_matmul_precision", "highest")
            hvd.init()

    return start


@pytest.fixture(scope="session")
def on_jax(start_jax, tmp_path_factory):
    """`@on_jax` runs a function of the rank on three ranks that have called `init`."""
    from harness import Pool

    pool = Pool(tmp_path_factory)

    def run(fn):
        on_ranks = pool.on_ranks("shm", 3, connect=False)
        on_ranks(start_jax)
        return on_ranks(fn)

    yield run
    pool.stop()
