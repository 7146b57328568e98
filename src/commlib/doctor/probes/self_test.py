"""A real job of two ranks on this host."""

from typing import Any

import commlib
from commlib.doctor.facts import SelfTestFacts
from commlib.doctor.probes.child import ProbeError, step
from commlib.doctor.probes.frameworks import FRAMEWORK_APIS

# The first is sent inline with the agreement. The second is too large to be sent eagerly, so it
# needs registered memory over RDMA, and its odd length leaves the vector kernels a remainder.
_LENGTHS = (3, 2**19 + 1)


def probe(
    settings: dict[str, str], framework: str | None = None, devices: list[int] | None = None
) -> SelfTestFacts:
    """Use NumPy arrays, or else a framework's tensors on `devices`, one for each rank."""
    step("the job")
    try:
        return commlib.run(_rank, 2, args=(settings, framework, devices))[0]
    except commlib.RankError as error:
        raise ProbeError(error) from None


def _rank(settings: dict[str, Any], framework: str | None, devices: list[int]) -> SelfTestFacts:
    import numpy as np

    api = FRAMEWORK_APIS[framework]() if framework else None
    with commlib.init(**settings) as comm:

        def tensor(values: Any) -> Any:
            return api.tensor(values, devices[comm.rank]) if api else values

        def expect(call: str, result: Any, values: Any) -> None:
            if not np.array_equal(api.values(result) if api else result, values):
                raise ProbeError(f"{call} of {length} float32 values gave a wrong result")

        for length in _LENGTHS:
            # Small integers, whose sums are exact.
            parts = [np.arange(length, dtype=np.float32) * (rank + 1) + rank for rank in range(2)]
            mine, other = parts[comm.rank], 1 - comm.rank
            expect("allreduce", comm.allreduce(tensor(mine)), parts[0] + parts[1])
            expect("allgather", comm.allgather(tensor(mine)), np.concatenate(parts))
            expect("broadcast", comm.broadcast(tensor(mine.copy()), root=1), parts[1])
            if not api:  # recv writes in place, which two of the frameworks do not allow.
                sending = comm.isend(mine, other)
                expect("recv", comm.recv(np.empty_like(mine), other), parts[other])
                sending.wait()
        return SelfTestFacts(transport=comm.transport, kernel=comm.kernel)
