"""Loads the library that the `backend` setting names, before the rendezvous."""

from typing import Any

from commlib.communicator.backends.mpi_backend import mpi_world
from commlib.errors import CommError
from commlib.rendezvous import is_one_of_several


def prepare(backend: str, mpi: Any) -> Any:
    """Load the library, and return the MPI communicator to use for the rendezvous, if any."""
    if backend == "torch":
        # Now, since a framework that another thread is importing cannot be asked about tensors.
        try:
            from commlib.communicator.backends.torch_backend import backend_for
        except ImportError as error:
            raise CommError(f"the back end torch needs PyTorch: {error}") from error
        backend_for("cpu")
    if backend != "mpi":
        return mpi
    world = mpi_world()
    if mpi is None and world.size == 1 and is_one_of_several():
        raise CommError(
            "the back end mpi needs ranks that MPI knows of: start them with the mpirun or srun "
            "that goes with mpi4py's library"
        )
    return world if mpi is None else mpi
