"""A jitted `commlib.jax.allreduce`, beside mpi4jax's."""

#: The sums in one call of the variant "loop".
LOOP_LENGTH = 100
