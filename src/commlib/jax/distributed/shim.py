"""Makes jaxlib take commlib for its MPI library.

jaxlib has a private copy of MPItrampoline, which calls MPI through variables that hold its
functions and constants. It would fill them from the library that MPITRAMPOLINE_LIB names, but only
during `import jax`, which most programs have run before they call us. So they are filled here, from
`commlib._xla_mpi`. No other MPI in the process is affected.
"""

import ctypes

import jaxlib

from commlib import _xla_mpi
from commlib.jax.distributed import _compat, elf

_FUNCTIONS = ("MPIABI_", "MPIXABI_")
_POINTER_SIZE = ctypes.sizeof(ctypes.c_void_p)


def find() -> dict[str, elf.Variable]:
    """Return MPItrampoline's variables. Raise `RuntimeError` if this jaxlib cannot use commlib."""
    library = _compat.native_library()
    variables = elf.variables(library, "MPI")
    if _compat.is_too_old():
        problem = "is too old"
    elif not _compat.has_mpi_collectives() or variables == {}:
        problem = "was built without MPI collectives"
    elif variables is None:
        problem = "has been stripped of its symbol table"
    elif missing := [
        name
        for name, _, size in _xla_mpi.symbols()
        if name not in variables or variables[name].size != size
    ]:
        problem = f"has another interface to MPI than commlib knows, with no {missing[0]}"
    else:
        return variables
    raise RuntimeError(
        f"commlib.jax.distributed cannot use jaxlib {jaxlib.__version__} in {library.parent}, "
        f"which {problem}. Install jaxlib {_compat.SUPPORTED} from conda-forge or PyPI"
    )


def install(variables: dict[str, elf.Variable]) -> None:
    for name, variable in variables.items():
        if name.startswith(_FUNCTIONS) and variable.size == _POINTER_SIZE:
            ctypes.c_size_t.from_address(variable.address).value = _xla_mpi.UNSUPPORTED_FUNCTION
    for name, value, size in _xla_mpi.symbols():
        kind = ctypes.c_size_t if size == _POINTER_SIZE else ctypes.c_int
        kind.from_address(variables[name].address).value = value
