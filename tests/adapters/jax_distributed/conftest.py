"""Four ranks that most of these tests share, because importing JAX takes seconds."""

import pytest


@pytest.fixture(scope="session")
def on_mesh(tmp_path_factory):
    """`@on_mesh` runs a function of the rank on four ranks, on two hosts, after `initialize`."""
    from harness import Pool

    pytest.importorskip("jax")
    pool = Pool(tmp_path_factory)

    def start(_):
        import jax

        import commlib.jax.distributed

        if not jax.distributed.is_initialized():
            jax.config.update("jax_platforms", "cpu")
            jax.config.update("jax_enable_x64", True)
            commlib.jax.distributed.initialize()

    def run(fn):
        on_ranks = pool.on_ranks("mixed", 4, connect=False)
        on_ranks(start)
        return on_ranks(fn)

    yield run
    pool.stop()
