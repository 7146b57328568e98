"""Multi-process JAX, with commlib carrying XLA's CPU collectives.

    import commlib.jax.distributed

    commlib.jax.distributed.initialize()  # in place of jax.distributed.initialize()

docs/jax.md is the manual.
"""

from commlib.jax.distributed.lifecycle import initialize, shutdown

__all__ = ["initialize", "shutdown"]
