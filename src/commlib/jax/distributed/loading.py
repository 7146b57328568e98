"""What happens to a program of several processes between its compilation and its first run."""

from typing import Any

import jax

from commlib.jax.distributed import _compat, groups
from commlib.jax.distributed.program import BFLOAT16, FLOAT16, Collective, Program
from commlib.jax.ordering import join_shared_queue

# The dtypes that XLA can give to MPI, by their numbers there, and their sizes in bytes.
_SIZES = {1: 1, 2: 1, 3: 2, 4: 4, 5: 8, 6: 1, 7: 2, 8: 4, 9: 8, 11: 4, 12: 8, 15: 8, 18: 16}
_NAMES = {FLOAT16: "float16", BFLOAT16: "bfloat16"}
# XLA passes these as bytes, whatever their dtype.
_UNTYPED = ("all_to_all", "permute")
# XLA cuts a larger count down to a C int, with no error.
_MAX_COUNT = 2**31 - 1


def install() -> None:
    join_shared_queue()
    _compat.before_dispatch(join_shared_queue)
    _compat.on_load(_prepare)
    # XLA cannot serialize such an executable again, so `_prepare` could not change it later.
    _compat.on_deserialize(lambda serialized: _read(serialized).adapted() or serialized)


def _read(serialized: bytes) -> Program:
    try:
        return Program(serialized)
    except (LookupError, ValueError) as error:
        raise RuntimeError(
            f"commlib cannot read the programs of JAX {jax.__version__}. Install JAX "
            f"{_compat.SUPPORTED}, or a newer commlib"
        ) from error


def _prepare(executable: Any, backend: Any, callbacks: Any) -> Any:
    """Check a program, and make its groups. Return the executable to run in its place."""
    program = _read(backend.serialize_executable(executable))
    devices = {device.id: device for device in backend.devices()}
    (own,) = backend.local_devices()
    if own.id not in program.devices:  # It can be compiled here, but not run.
        return executable
    collectives = list(program.collectives(own.id))
    for collective in collectives:
        _check(collective)
    for ids in dict.fromkeys(collective.devices for collective in collectives):
        groups.register([devices[each] for each in ids])
    if (adapted := program.adapted(was_compiled_here=True)) is None:
        return executable
    return _compat.deserialize(backend, adapted, [devices[i] for i in program.devices], callbacks)


def _check(collective: Collective) -> None:
    what = f"the {collective.operation} '{collective.name}' of this program"
    for dtype, count in collective.operands:
        if collective.operation in _UNTYPED:
            count *= _SIZES.get(dtype, 2 if dtype in _NAMES else 1)
        elif dtype not in _SIZES and not (collective.operation == "all_gather" and dtype in _NAMES):
            raise TypeError(
                f"{what} is on {_NAMES.get(dtype, 'a dtype of 8 bits or fewer')}, which XLA cannot "
                "pass to commlib. Convert the array to float32 first"
            )
        elif collective.operation == "reduce_scatter":
            count //= len(collective.devices)
        if count > _MAX_COUNT:
            unit = "bytes" if collective.operation in _UNTYPED else "elements"
            raise ValueError(
                f"{what} has {count:,} {unit} for a rank, but XLA can pass at most "
                f"{_MAX_COUNT:,} to commlib. Split the array"
            )
